"""What a sampling thread keeps between calls."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from support.rows import STEP, episode

import shmreplay as sr
from shmreplay.kernels.layout import ENTERED, EPISODES
from shmreplay.sampling import slab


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
    monkeypatch.setattr(slab, "POOL_BYTES", 2**20)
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


@pytest.mark.parametrize("as_tensors", [False, True])
@pytest.mark.parametrize("kept", [lambda x: x["reward"], lambda x: x.weights[:2], lambda x: x.ids])
def test_keeping_one_array_of_each_batch_keeps_no_other(make_buffer, kept, as_tensors):
    buffer = make_buffer(4, {"obs": sr.Field(10_000, "uint8"), "reward": sr.Field()})
    buffer.extend(obs=np.zeros((4, 10_000), np.uint8), reward=range(4))
    draw = (lambda: buffer.sample(10).to("cpu")) if as_tensors else (lambda: buffer.sample(10))
    draw()

    tracemalloc.start()
    arrays, copies = [], []
    for _ in range(200):
        arrays.append(kept(draw()))
        copies.append(arrays[-1].tolist())
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert used < 20 * 100_000
    assert [array.tolist() for array in arrays] == copies


def test_the_index_of_episodes_does_not_grow_as_they_lengthen(make_buffer):
    capacity = 20_000
    buffer = make_buffer(capacity, {"done": sr.Field((), bool)})
    buffer.add(done=True)
    sr.Mix([buffer, buffer]).sample(2, future=sr.Future())  # Loads the kernels.

    tracemalloc.start()
    for length in 2 ** np.arange(2, 13):
        for _ in range(8):
            buffer.extend(done=np.arange(1, 4097) % length == 0)
            buffer.sample(1, future=sr.Future())
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert used < 40 * capacity


def test_a_mix_keeps_no_buffer_that_was_closed_or_dropped(make_buffer):
    buffers = [sr.ReplayBuffer(10, STEP, priority=sr.Rank()) for _ in range(3)]
    for buffer in buffers:
        buffer.extend(episode(0, 4))
    stores, mix = [weakref.ref(buffer._handle.store()) for buffer in buffers], sr.Mix(buffers)
    gc.disable()
    try:
        mix.sample(6, future=sr.Future()), mix.sample_sequences(6, None, by="episode")
        buffer.close()
        mix.shares = [1, 1, 0]

        assert mix.sample(2).source.tolist() == [0, 1] and stores[2]() is None
        del mix, buffers[1]
        assert stores[1]() is None
    finally:
        gc.enable()


BAD = {"n_step": True, "replace": "False", "beta": True, "gamma": "0.9", "latest": True}
BAD |= {"batch_size": True, "seed": True, "keys": ["nothing"]}
BAD_FOR_WINDOWS = {"length": True, "burn_in": False, "cross_episodes": "no", "pad": "False"}


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize(("name", "bad"), [*BAD.items(), *BAD_FOR_WINDOWS.items(), ("n_step", [1])])
def test_every_way_to_draw_refuses_the_same_arguments(make_buffer, name, bad, seed, mixed):
    buffer = make_buffer(10, STEP)
    buffer.extend(episode(0, 4))
    source = sr.Mix([buffer, buffer]) if mixed else buffer
    draw, good = source.sample, {"batch_size": 1, "seed": seed, "latest": 1}
    if name in BAD_FOR_WINDOWS:
        draw, good = source.sample_sequences, good | {"length": 1}
    draw(**good)  # True equals 1, but must not find that one's plan.

    with pytest.raises(ValueError, match=name) as error:
        draw(**good | {name: bad})

    assert error.value.__context__ is None


def test_a_reward_function_that_cannot_be_hashed_is_used(make_buffer):
    class Reward(list):
        def __call__(self, achieved, desired, info):
            return achieved + 1

    goals = {"achieved_goal": sr.Field(), "desired_goal": sr.Field()}
    buffer = make_buffer(4, {"reward": sr.Field(), "next_obs": goals})
    buffer.add(reward=0, next_obs={"achieved_goal": 5, "desired_goal": 0})

    assert buffer.sample(1, hindsight=sr.Hindsight(Reward(), share=1))["reward"] == 6
