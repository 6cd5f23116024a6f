"""The compiled kernels, killed or paused at each of their machine instructions in turn."""

import contextlib
import itertools
import threading
from pathlib import Path

import numpy as np
import pytest
from support.insides import Insides
from support.processes import shared_array
from support.self_checking import GAMMA, check, fields, notes, rows
from support.stepping import Stepped, can_step

import shmreplay as sr
from shmreplay.store import context, updates
from shmreplay.store.seats import claim_of

CAPACITY = 40
EPISODE = rows(0, np.arange(9))
LAP = rows(0, np.arange(9 * 24))  # Laps the rows often, and the frames just once.


@pytest.fixture(scope="module", autouse=True)
def _needs_a_debugger():
    if not can_step():
        pytest.skip("needs ptrace on x86-64")


THREE_TREES = sr.Proportional(alpha=1, eps=0, normalize="buffer", initial="max_stored")
KINDS = {
    "plain": {},
    "three_trees": {"priority": THREE_TREES},
    "overflowing": {},
    "compressed": {"compress": True},
    "mutable": {"mutable": True},
}


def of_kinds(*kinds):
    return pytest.mark.parametrize("buffer", kinds, indirect=True)


@pytest.fixture
def buffer(request, make_buffer, tmp_path, monkeypatch):
    if getattr(request, "param", None) == "overflowing":
        monkeypatch.setattr(context, "_PROBES", 0)  # As if every slot were in use.
    options = {"priority": sr.Proportional(alpha=1, eps=0)} | KINDS[
        getattr(request, "param", "plain")
    ]
    priority = options.pop("priority")
    made = make_buffer(
        CAPACITY, fields(**options), priority=priority, persist=True, directory=tmp_path
    )
    for _ in range(2):
        made.extend(LAP, priority=1 + LAP["step"])
    return made


def adder(buffer):
    """Adds the second row of an episode, which shares one frame and stores another."""
    first, second = rows(1, 0), rows(1, 1)
    acknowledged = shared_array(1)

    def start_episode(row_id):
        acknowledged[0] = row_id
        buffer.add(first)

    return Stepped(lambda: buffer.add(second, priority=500.0), start_episode), acknowledged


def newcomer(buffer):
    """Adds a first row as a new thread would, so that it shares no frame."""
    row, acknowledged = rows(1, 0), shared_array(1)

    def start_over(row_id):
        acknowledged[0], buffer._handle.local = row_id, threading.local()
        buffer._handle.appender()

    return Stepped(lambda: buffer.add(row, priority=500.0), start_over), acknowledged


def changer(buffer):
    """Gives two rows' mutable fields new values in each call."""
    ids, salt = shared_array(2), shared_array(1)
    ids[:], salt[0] = buffer.ids()[[3, 39]], 1

    def next_salt(updated):
        salt[0] += 1

    # Whichever rows the ids name, each is from stream 0 and these steps.
    steps = buffer.get(ids)["step"]
    return Stepped(lambda: buffer.update(ids, notes(0, steps, salt[0])), next_salt), ids


def updater(buffer):
    ids, priorities = shared_array(3), shared_array(3, np.float64)
    ids[:], priorities[:] = buffer.ids()[[3, 20, 39]], 1

    def raise_priorities(applied):
        priorities[:] += 1000

    return Stepped(lambda: buffer.update_priorities(ids, priorities), raise_priorities), ids


def clearer(buffer):
    return Stepped(buffer.clear, lambda _: buffer.extend(LAP)), None


def repairer(buffer):
    """Cleans up after a dead writer, again and again."""
    insides = Insides(buffer)

    def leave_a_dead_writer(batch):
        buffer.extend(LAP)
        insides.stop_inside_write(20, seat=100)
        insides.store.seats.next_probe = 0

    return Stepped(lambda: buffer.sample(1), leave_a_dead_writer), None


def assert_rows_stay(insides, acknowledged):
    due = acknowledged[acknowledged >= insides.head - CAPACITY]
    check(insides.buffer.get(due))


@pytest.mark.parametrize(
    ("start", "buffer"),
    [
        *itertools.product([adder, updater, clearer, repairer], ["three_trees"]),
        (adder, "compressed"),
        (newcomer, "compressed"),
        (newcomer, "overflowing"),
        (changer, "mutable"),
    ],
    indirect=["buffer"],
)
def test_a_kill_at_any_instruction_is_mended_by_the_next_call(buffer, tmp_path, start):
    """A copy of the block is what a kill leaves: the same bytes, and nobody's lock."""
    child, _ = start(buffer)
    store = Insides(buffer).store
    header = Path(store.block.path).read_bytes()[: store.block.header.body_offset]
    with child:
        acknowledged = buffer.ids()[: 0 if start is clearer else None]
        copies = (store.body[: store.block.nbytes - len(header)].tobytes() for _ in child.steps())
        states = [state for state, _ in itertools.groupby(copies)]

    assert len(states) > 10
    copy = tmp_path / "shmreplay.copy"
    copy.touch(0o600)
    for state in states:
        copy.write_bytes(header + state)
        with sr.ReplayBuffer.attach("copy", directory=tmp_path) as survivor:
            insides = Insides(survivor)
            added = survivor.add(rows(2, 0))
            assert insides.is_mended()
            assert_rows_stay(insides, np.append(acknowledged, added))
            check(survivor.get(survivor.ids(), n_step=3, gamma=GAMMA))
            assert np.array_equal(survivor.extend(LAP)[-CAPACITY:], survivor.ids())


@pytest.mark.parametrize(
    ("start", "buffer", "meanwhile"),
    [
        (adder, "plain", EPISODE),
        (adder, "plain", LAP),
        (adder, "compressed", LAP),
        (newcomer, "compressed", LAP),
        (adder, "overflowing", LAP),
    ],
    ids=["a_few_rows", "a_lap", "compressed", "new_stream", "overflowing"],
    indirect=["buffer"],
)
def test_a_writer_paused_at_any_instruction_delays_and_damages_nothing(start, buffer, meanwhile):
    insides = Insides(buffer)
    child, its_id = start(buffer)
    with child:
        for finish in child.pauses():
            acknowledged = np.append(buffer.ids(), buffer.extend(meanwhile))
            check(buffer.sample(8, n_step=2, gamma=GAMMA))
            finish()
            assert_rows_stay(insides, np.append(acknowledged, its_id))
            assert insides.is_mended()


def test_a_frame_that_is_shared_at_any_instruction_of_taking_its_slot_stays(buffer):
    insides, slow = Insides(buffer), buffer.writer(1, autoreset=None)
    head, slots = insides.frame_heads[0], len(insides.tags[0])
    first, second, lap = (
        rows(np.array([3]), 0),
        rows(np.array([3]), 1),
        rows(0, np.arange(CAPACITY)),
    )

    def aim_at_the_slow_streams_frame():
        slow.add(first)
        newest = head[0] - 1
        buffer.extend(lap)  # Now no row uses it.
        head[0] = newest + slots

    child, _ = newcomer(buffer)
    with child:
        for finish in child.pauses(before=aim_at_the_slow_streams_frame):
            shared = slow.add(second)
            finish()
            assert check(buffer.get(shared)) == 1


def test_a_frame_whose_slot_is_taken_at_any_instruction_of_sharing_it_is_stored_again(buffer):
    insides = Insides(buffer)
    head, slots = insides.frame_heads[0], len(insides.tags[0])
    lap, other, newest = rows(0, np.arange(CAPACITY)), rows(2, np.arange(2)), shared_array(1)

    def leave_its_frames_unused():
        newest[0] = head[0] - 1
        buffer.extend(lap)

    child, its_id = adder(buffer)
    with child:
        for finish in child.pauses(before=leave_its_frames_unused):
            head[0] = newest[0] + slots - 1
            buffer.extend(other)
            head[0] += slots
            finish()
            assert check(buffer.get(its_id)) == 1


@of_kinds("mutable")
def test_a_change_that_is_paused_at_any_instruction_is_whole_and_blocks_one_row(
    buffer, monkeypatch
):
    monkeypatch.setattr(updates, "PATIENCE", 0)
    insides = Insides(buffer)
    child, ids = changer(buffer)
    with child:
        for finish in child.pauses():
            seen = buffer.get(ids)
            assert check(seen) == 2
            with contextlib.suppress(sr.ReplayError):
                assert buffer.update(ids, notes(0, seen["step"], -7)) == 2
            assert check(after := buffer.get(ids)) == 2 and -7 in after["salt"]
            finish()
            assert check(buffer.get(ids)) == 2 and insides.is_mended()


@of_kinds("mutable")
def test_a_change_that_is_lapped_at_any_instruction_never_lands_on_a_new_row(buffer):
    insides = Insides(buffer)
    child, its_ids = changer(buffer)
    steps = buffer.get(its_ids)["step"]
    with child:
        for finish in child.pauses():
            acknowledged = buffer.extend(LAP)
            finish()
            assert_rows_stay(insides, acknowledged)
            stored = buffer.latest()
            assert not stored["salt"].any() and insides.is_mended()
            its_ids[:] = [stored.ids[stored["step"] == step][-1] for step in steps]


@of_kinds("mutable")
def test_a_reader_gets_one_whole_change_whenever_others_are_made(buffer):
    ids = buffer.ids()[-2:]
    steps, salts = buffer.get(ids)["step"], itertools.count(1)
    with Stepped(lambda: buffer.get(ids, n_step=2, gamma=GAMMA), check) as child:
        for finish in child.pauses():
            for _ in range(2):  # The second lands on the copy that the reader may have chosen.
                assert buffer.update(ids, notes(0, steps, next(salts))) == 2
            finish()


@of_kinds("three_trees")
def test_an_updater_paused_at_any_instruction_leaves_the_tree_true(buffer):
    insides = Insides(buffer)
    child, _ = updater(buffer)
    ids, rng = buffer.ids(), np.random.default_rng(0)
    with child:
        for finish in child.pauses():
            buffer.update_priorities(ids, rng.uniform(1, 1e6, CAPACITY))
            finish()
            assert insides.is_mended()


def test_an_update_that_is_lapped_at_any_instruction_never_lands_on_a_new_row(buffer):
    insides = Insides(buffer)
    child, its_ids = updater(buffer)
    with child:
        for finish in child.pauses():
            ids = buffer.extend(LAP, priority=0.5)[-CAPACITY:]
            finish()
            assert (buffer.priorities(ids) == 0.5).all()
            assert insides.is_mended()
            its_ids[:] = ids[[3, 20, 39]]


def test_the_largest_priority_is_never_lost_to_a_race(buffer):
    ids, given = shared_array(1), shared_array(1, np.float64)
    ids[0], given[0] = buffer.ids()[-1], 1000

    def raise_it(applied):
        given[0] += 2

    row = rows(2, 0)
    with Stepped(lambda: buffer.update_priorities(ids, given), raise_it) as child:
        for finish in child.pauses():
            largest = given[0] + 1
            buffer.update_priorities(ids, [largest])
            finish()
            ids[0] = buffer.add(row)
            assert buffer.priorities(ids) == largest


@pytest.mark.parametrize(
    ("read", "buffer"),
    [
        (lambda buffer: buffer.sample(2, n_step=3, gamma=GAMMA), "plain"),
        (lambda buffer: buffer.sample_sequences(1, 2, burn_in=1), "plain"),
        (lambda buffer: buffer.sample(2, n_step=3, gamma=GAMMA), "compressed"),
        (lambda buffer: buffer.sample(2, n_step=3, gamma=GAMMA), "overflowing"),
    ],
    ids=["n_step", "sequences", "compressed", "overflowing"],
    indirect=["buffer"],
)
def test_a_reader_that_is_lapped_at_any_instruction_gets_whole_rows(buffer, read):
    laps = itertools.cycle([rows(stream, np.arange(9 * 24)) for stream in range(3)])
    with Stepped(lambda: read(buffer), check) as child:
        for finish in child.pauses():
            buffer.extend(next(laps))
            finish()


def test_a_row_committed_at_any_instruction_of_a_read_is_whole_or_absent(buffer):
    insides = Insides(buffer)
    ids = buffer.extend(EPISODE)[:1]
    row = insides.rows[ids[0] % CAPACITY]
    whole, half_written = row.copy(), row.copy()
    half_written[0] = claim_of(insides.store.seats.own)
    half_written[4:] = insides.rows[(ids[0] + 3) % CAPACITY, 4:]

    def read():
        with contextlib.suppress(KeyError):
            return buffer.get(ids, n_step=2, gamma=GAMMA)

    with Stepped(read, lambda batch: batch and check(batch)) as child:
        row[:] = half_written
        for finish in child.pauses():
            row[:] = whole
            finish()
            row[:] = half_written
