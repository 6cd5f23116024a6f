"""Real processes and threads that write and read self-checking rows on a small ring."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.processes import PATIENCE
from support.rows import EXACT, NUMBER, STEP, assert_distribution, step
from support.workers import CHECKED_FIELDS, read_checked, read_through_laps, write_checked

import shmreplay as sr
from shmreplay.store import scan

FORK = multiprocessing.get_context("fork")
CAPACITY = 2048


def assert_sound(buffer, written, drawn):
    stats = buffer.stats()
    assert (stats["added"], stats["sampled"], stats["breaks"]) == (written, drawn, 0)
    read_checked(buffer)
    ids = buffer.ids()
    assert len(ids) > CAPACITY // 2
    return ids


@pytest.mark.parametrize(
    "priority", [EXACT, sr.Rank(refresh_every=20)], ids=["proportional", "rank"]
)
def test_processes_read_only_whole_rows_while_others_lap_the_ring(make_buffer, priority):
    buffer = make_buffer(CAPACITY, CHECKED_FIELDS, priority=priority)
    stop, counts = FORK.RawValue("b"), FORK.RawArray("q", 4)

    def work(index):
        if index:
            counts[index] = write_checked(buffer, index, lambda: stop.value)
        else:
            counts[index] = read_through_laps(buffer, 50)

    children = [FORK.Process(target=work, args=(index,), daemon=True) for index in range(4)]
    for child in children:
        child.start()
    try:
        drawn = read_through_laps(buffer, 50)
        children[0].join(PATIENCE)
    finally:
        stop.value = True
        children[0].kill()  # It would wait for more laps if this reader has failed.
        for child in children:
            child.join(PATIENCE)

    assert [child.exitcode for child in children] == [0] * 4
    ids = assert_sound(buffer, sum(counts[1:]), drawn + counts[0])
    if priority is EXACT:
        masses = dict(zip(ids.tolist(), buffer.priorities(ids), strict=True))
        assert_distribution(buffer.sample(100_000, keys=()).ids, masses, chance=1e-7)


def test_threads_share_one_handle(make_buffer):
    buffer, stop = make_buffer(CAPACITY, CHECKED_FIELDS, priority=EXACT), threading.Event()
    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write_checked, buffer, index, stop.is_set) for index in (1, 2)]
        try:
            readers = [pool.submit(read_through_laps, buffer, 10) for _ in range(2)]
            drawn = sum(reader.result(2 * PATIENCE) for reader in readers)
        finally:
            stop.set()
    assert_sound(buffer, sum(writer.result() for writer in writers), drawn)


@pytest.mark.parametrize(
    ("scanner", "read"),
    [
        ("links_of", lambda buffer: buffer.sample_starts(4)),
        ("links_of", lambda buffer: buffer.sample_starts()),
        ("links_of", lambda buffer: buffer.sample_sequences(4, None, by="episode")),
        ("links_of", lambda buffer: buffer.sample_sequences(4, 1, by="episode", replace=False)),
        ("links_of", lambda buffer: buffer.sample(4)),
        ("newest", lambda buffer: buffer.latest(4)),
        ("newest", lambda buffer: buffer.sample(4, latest=4)),
    ],
    ids=["starts", "all starts", "episodes", "distinct episodes", "ranks", "latest", "recent"],
)
def test_a_reader_lapped_while_it_lists_rows_lists_them_again(
    make_buffer, monkeypatch, scanner, read
):
    buffer = make_buffer(8, STEP, priority=sr.Rank())
    lap = step(np.arange(8), terminated=np.arange(8) % 2)
    buffer.extend(lap)
    original = getattr(scan, scanner)

    def scan_then_fall_behind(*arguments):
        found = original(*arguments)
        monkeypatch.undo()
        buffer.extend(lap)
        return found

    monkeypatch.setattr(scan, scanner, scan_then_fall_behind)
    ids = read(buffer).ids

    assert len(ids) == 4 and ids.min() >= 8


def test_each_thread_has_a_stream_of_its_own(make_buffer):
    buffer = make_buffer(8, STEP)
    first = buffer.add(step(0, 1))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(buffer.add, step(1, 100)).result(PATIENCE)
        pool.submit(buffer.end_episode).result(PATIENCE)
    buffer.add(step(1, 2))
    assert buffer.get([first], n_step=3, gamma=1)["reward"].tolist() == [3]


def test_a_writer_may_be_handed_to_another_thread(make_buffer):
    buffer = make_buffer(8, STEP)
    writer = buffer.writer(1, autoreset=None)
    ids = writer.add(step(0, 1))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(writer.add, step(1, 2)).result(PATIENCE)
    assert buffer.get(ids, n_step=3, gamma=1)["reward"].tolist() == [3]


def test_no_id_is_issued_twice_and_no_raise_of_the_largest_priority_is_lost(make_buffer):
    buffer = make_buffer(20_001, NUMBER, priority=EXACT)

    def write(start):
        return [buffer.add(x=x, priority=x) for x in range(start, 20_000, 4)]

    with ThreadPoolExecutor(4) as pool:
        ids = np.array([*pool.map(write, range(4), timeout=PATIENCE)]).T.ravel()

    assert buffer.get(ids)["x"].tolist() == list(range(20_000))
    assert buffer.priorities([buffer.add(x=0)]).tolist() == [19_999]


def test_clear_drops_every_earlier_row_while_others_write(make_buffer):
    buffer, stop = make_buffer(CAPACITY, CHECKED_FIELDS, priority=EXACT), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write_checked, buffer, 1, stop.is_set)
        try:
            for _ in range(30):
                buffer.wait(200, PATIENCE)
                newest = buffer.ids()[-1]
                buffer.clear()
                assert np.all(buffer.ids() > newest)
                buffer.wait(200, PATIENCE)
                assert np.all(buffer.sample(64).ids > newest)
                read_checked(buffer)
        finally:
            stop.set()
    assert buffer.stats()["added"] == writer.result()
