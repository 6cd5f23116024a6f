"""Very large ids and blocks, closing under a running call, and the stated limits."""

import contextlib
import gc
import os
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.insides import Insides
from support.processes import PATIENCE
from support.self_checking import GAMMA, check, fields, rows

import shmreplay as sr
from shmreplay.kernels.layout import FLOOR, HEAD

STEP = {"step": sr.Field((), "int64")}


def skip_to(buffer, first_id):
    insides = Insides(buffer)
    insides.control[HEAD] = insides.control[FLOOR] = first_id
    for head in insides.frame_heads:
        head[0] = first_id


def check_every_way_of_reading(buffer, ids, written):
    assert np.array_equal(buffer.ids(), ids)
    assert np.array_equal(buffer.get(ids)["payload"], written["payload"][-len(ids) :])
    transitions = buffer.sample(64, n_step=3, gamma=GAMMA)
    assert transitions.steps.max() == 3
    for batch in (
        transitions,
        buffer.sample(16, replace=False),
        buffer.sample(16, latest=5),
        buffer.sample_starts(),
        buffer.sample_sequences(16, 4, burn_in=2),
        buffer.sample_sequences(4, None, by="episode"),
    ):
        assert check(batch) > 0
        assert np.isin(batch.ids, [-1, *ids]).all()


@pytest.mark.parametrize("priority", [None, sr.Proportional(), sr.Rank()], ids=repr)
@pytest.mark.parametrize("boundary", [2**31, 2**32, 50 * 2**31, 50 * 2**32, 2**53, 2**59])
def test_ids_and_laps_pass_the_ends_of_narrower_numbers(make_buffer, tmp_path, boundary, priority):
    buffer = make_buffer(50, fields(), priority=priority)
    skip_to(buffer, boundary - 70)
    written = rows(0, np.arange(90))

    ids = buffer.extend(written)

    assert np.array_equal(ids, boundary + np.arange(-70, 20))
    check_every_way_of_reading(buffer, ids[-50:], written)
    if priority:
        assert buffer.update_priorities(ids, np.arange(90.0)) == 50
        assert np.array_equal(buffer.priorities(ids[-50:]), np.arange(40, 90))
    buffer.save(tmp_path / "saved")
    with sr.ReplayBuffer.load(tmp_path / "saved", seed=0) as loaded:
        check_every_way_of_reading(loaded, ids[-50:], written)
        assert loaded.add(rows(1, 0)) == ids[-1] + 1


@pytest.mark.parametrize("large", ["rows", "frames"])
def test_a_block_beyond_four_gigabytes_is_right_at_its_far_end(make_buffer, tmp_path, large):
    """The file is only reserved, and few of its pages are touched."""
    if shutil.disk_usage(tmp_path).free < 6 << 30:
        pytest.skip("needs 6 GB of free disk")
    words, capacity = 8192, 70_000
    shape = (2, words if large == "frames" else 8)
    declared, written = fields(*shape, spare=0), rows(0, np.arange(45), shape)
    if large == "rows":
        declared["bulk"] = sr.Field(words, "int64")
        written["bulk"] = np.arange(45 * words).reshape(45, words)
    buffer = make_buffer(capacity, declared, priority=sr.Proportional(), directory=tmp_path)
    assert buffer.nbytes > 2**32
    skip_to(buffer, capacity - 30)

    ids = buffer.extend(written)

    with sr.ReplayBuffer.attach(buffer.name, directory=tmp_path, seed=0) as attached:
        check_every_way_of_reading(attached, ids, written)
        assert all(np.array_equal(attached.get(ids)[name], written[name]) for name in written)
    last = written["bulk" if large == "rows" else "next_obs"][20].ravel()[-words:]
    assert last.tobytes() in Insides(buffer).store.block.body[-(32 << 20) :].tobytes()


def test_closing_while_other_threads_call_ends_them_with_closed_error():
    episodes = rows(0, np.arange(90), (4, 512))
    calls = [
        lambda buffer: check(buffer.sample(64, n_step=3, gamma=GAMMA)),
        lambda buffer: buffer.sample(2048),
        lambda buffer: check(buffer.sample_sequences(8, 4)),
        lambda buffer: buffer.update_priorities(buffer.ids()[:1], [2.0]),
        lambda buffer: buffer.extend(episodes),
    ]

    def repeat(call, buffer, started):
        with contextlib.suppress(sr.ClosedError):
            while True:
                call(buffer)
                started.set()

    with ThreadPoolExecutor(2) as pool:
        for call in calls * 4:
            with sr.ReplayBuffer(500, fields(4, 512), priority=sr.Proportional()) as buffer:
                buffer.extend(episodes)
                batch, events = buffer.sample(8), [threading.Event(), threading.Event()]
                running = [pool.submit(repeat, call, buffer, event) for event in events]
                assert all(event.wait(PATIENCE) for event in events)
            for thread in running:
                thread.result(PATIENCE)
            assert check(batch) == 8


def test_closed_handles_leave_no_seat_descriptor_or_mapping(make_buffer):
    buffer = make_buffer(100, fields(), priority=sr.Proportional())
    episode, closed = rows(0, np.arange(9)), []

    def held():
        with open("/proc/self/maps") as mappings:
            return len(os.listdir("/proc/self/fd")), mappings.read().count(buffer.name)

    gc.collect()
    before = held()
    gc.disable()
    try:
        for _ in range(20):
            with sr.ReplayBuffer.attach(buffer.name) as handle:
                handle.extend(episode)
                closed += [handle, handle.writer(2, autoreset=None), handle.sample(4)]
                closed += [handle.sample_sequences(2, 3, by="episode"), handle.sample_starts(2)]
        assert held() == before
    finally:
        gc.enable()
    assert buffer.stats()["handles"] == 1


@pytest.fixture
def many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 2048:
        pytest.skip("needs 2,048 descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_1024_handles_work_and_one_more_is_refused(make_buffer, many_descriptors):
    buffer = make_buffer(2048, STEP, priority=sr.Proportional())
    with contextlib.ExitStack() as stack:
        others = [stack.enter_context(sr.ReplayBuffer.attach(buffer.name)) for _ in range(1023)]
        for step, handle in enumerate([buffer, *others]):
            assert handle.update_priorities([handle.add(step=step)], [2.0]) == 1
        assert np.array_equal(others[-1].latest()["step"], np.arange(1024))
        assert buffer.stats()["handles"] == 1024

        with pytest.raises(sr.ReplayError, match=r"1,024 open handles.*Close some"):
            sr.ReplayBuffer.attach(buffer.name)

        others[500].close()
        assert len(stack.enter_context(sr.ReplayBuffer.attach(buffer.name)).sample(4).ids) == 4


def nested(depth, leaf):
    return {"x": nested(depth - 1, leaf)} if depth else leaf


def test_4096_fields_come_back(make_buffer):
    row = {f"f{number}": number for number in range(4096)}
    buffer = make_buffer(2, dict.fromkeys(row, sr.Field((), "int16")))
    with sr.ReplayBuffer.attach(buffer.name) as attached:
        batch = attached.get([buffer.add(row)])

    assert {name: values.item() for name, values in batch.items()} == row


def test_16_levels_of_nesting_come_back(make_buffer):
    buffer = make_buffer(2, nested(16, sr.Field()))
    with sr.ReplayBuffer.attach(buffer.name) as attached:
        assert dict(attached.get([buffer.add(nested(16, 7.0))])) == nested(16, 7.0)


def endless():
    mapping = {}
    mapping["x"] = mapping
    return mapping


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: {f"f{number}": sr.Field() for number in range(4097)}, "limit is 4,096"),
        (lambda: nested(17, sr.Field()), "limit of 16"),
        (endless, "limit of 16"),
        (lambda: {"x": sr.Field((1,) * 17)}, "axes.*16"),
        (lambda: {"x": sr.Frames(1025, stack=1025)}, "stack.*1,?024"),
        (lambda: {"x" * 257: sr.Field()}, "256 characters"),
        (lambda: {"x": sr.Field((2**15, 2**15))}, "limit is 1,073,741,824"),
    ],
    ids=["fields", "nesting", "cycle", "axes", "stack", "name", "row_bytes"],
)
def test_fields_past_a_limit_are_refused_by_naming_it(declare, message):
    with pytest.raises(sr.SchemaError, match=message):
        sr.ReplayBuffer(1, declare())


def test_a_capacity_past_the_limit_or_the_memory_is_refused_before_any_is_taken(unique_name):
    with pytest.raises(ValueError, match=r"capacity.*68,?719,?476,?736"):
        sr.ReplayBuffer(2**36 + 1, STEP, name=unique_name)
    with pytest.raises(MemoryError, match=r"needs [\d,]+ bytes.*free.*directory="):
        sr.ReplayBuffer(2**36, {"x": sr.Field(1000)}, name=unique_name)
    assert not os.path.lexists(f"/dev/shm/shmreplay.{unique_name}")
