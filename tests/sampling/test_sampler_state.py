"""What a sampling thread keeps between calls."""

import tracemalloc

import numpy as np
import pytest

import shmreplay as sr
from shmreplay.kernels.layout import ENTERED, EPISODES
from shmreplay.sampling import blueprint


def test_episodes_that_a_killed_writer_finished_are_drawn_after_the_repair(make_buffer):
    buffer = make_buffer(100, {"done": sr.Field((), bool)})
    with pytest.raises(sr.EmptyError):
        buffer.sample_sequences(1, None, by="episode")
    with sr.ReplayBuffer.attach(buffer.name) as writer:
        writer.extend(done=[False, False, True])
        seat = writer._handle.store().seats.own
    store = buffer._handle.store()
    store.control[EPISODES] = 0  # As a death inside the call leaves it: uncounted, and busy.
    store.seats.table[seat, ENTERED] += 1
    store.seats.next_probe = 0

    assert buffer.sample_sequences(1, None, by="episode").ids.tolist() == [[0, 1, 2]]


def test_memory_kept_for_reuse_is_bounded_over_all_batch_sizes(make_buffer, monkeypatch):
    monkeypatch.setattr(blueprint, "POOL_BYTES", 2**20)
    buffer = make_buffer(1, {"x": sr.Field(1000, "uint8")})
    buffer.add(x=np.zeros(1000, np.uint8))
    sizes = range(100, 120)
    for size in sizes:
        buffer.sample(size)

    tracemalloc.start()
    held = [buffer.sample(size) for size in sizes for _ in range(8)]
    del held
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert kept < 1.5 * 2**20


@pytest.mark.parametrize("keys", [5, [["x"]], [None]])
def test_keys_that_are_no_names_are_refused_by_every_call(make_buffer, keys):
    buffer = make_buffer(4, {"x": sr.Field()})
    buffer.add(x=1)

    for read in (buffer.sample, buffer.epoch, buffer.latest, buffer.sample_starts):
        with pytest.raises(sr.SchemaError, match="keys"):
            read(1, keys=keys)
    with pytest.raises(sr.SchemaError, match="keys"):
        buffer.sample_sequences(1, 1, keys=keys)


def test_the_message_for_an_id_never_issued_is_plain_text(make_buffer):
    with pytest.raises(KeyError, match=r"^no row ever had id 99"):
        make_buffer(4, {"x": sr.Field()}).get([99])
