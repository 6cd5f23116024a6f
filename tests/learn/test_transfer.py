"""The pinned-slab protocol, against stand-ins for CUDA whose streams lag."""

import itertools
import threading

import numpy as np
import pytest
import torch
from support.lagging_cuda import GLOBAL_MODE, LaggingCuda
from support.learners import BATCHES, LEARNERS, wrong_batches
from support.loading import PLENTY, Film, by_number, contents, plain_draw
from support.rows import add_episode, numbered_buffer, values_of

import shmreplay as sr
from shmreplay.learn import cuda
from shmreplay.learn.cuda import SLABS

OPTIONS = {
    "ahead": {"prefetch": 1},
    "on demand": {"prefetch": 0},
    "cache": {"prefetch": 1, "cache_bytes": PLENTY},
    "small cache": {"prefetch": 0, "cache_bytes": 1000},
}


@pytest.fixture
def buffer():
    with numbered_buffer(1000) as buffer:
        yield buffer


@pytest.fixture
def pictures(make_buffer):
    return Film(make_buffer).play(100, 100)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("learner", LEARNERS)
def test_batches_hold_the_rows_of_their_ids_although_copies_lag(gpu, pictures, learner, options):
    assert wrong_batches(pictures, learner, "cuda", **options) == 0


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize(("learner", "wait"), LEARNERS.items())
def test_batches_go_wrong_when_one_wait_is_removed(monkeypatch, pictures, learner, wait, options):
    LaggingCuda(monkeypatch, without=wait)

    assert wrong_batches(pictures, learner, "cuda", **options) > 0


def test_each_batch_is_one_copy_on_a_side_stream_and_memory_is_reused(gpu, buffer):
    with sr.Loader(buffer, 32, prefetch=1, gamma=0.9) as loader:
        for _ in range(BATCHES):
            next(loader)
            gpu.current_stream().run()

    assert len(gpu.copies) in (BATCHES, BATCHES + 1)
    assert all(stream is not gpu.default_stream for _, stream, _ in gpu.copies)
    assert len(gpu.pinned) == SLABS
    assert len(gpu.blocks) <= 3


def test_missing_frames_travel_in_the_same_copy_and_are_counted(gpu, pictures):
    with sr.Loader(pictures, 32, prefetch=0, cache_bytes=PLENTY) as loader:
        list(itertools.islice(loader, 40))

    sizes = [nbytes for *_, nbytes in gpu.copies]
    assert len(sizes) == 40 and sum(sizes) == loader.stats()["bytes_sent"]
    assert sizes[-1] < sizes[0] / 2
    assert len(gpu.pinned) <= 2 * SLABS


TRANSFORMS = {
    "nothing": lambda batch: batch,
    "a little": lambda batch: batch.replace(reward=batch["reward"] * 2, step=np.float64(3)),
    "much more": lambda batch: batch.replace(large=np.repeat(batch["value"], 50, axis=1)),
    "the most of it": lambda batch: batch.replace(value=batch["value"][:, 0].astype(np.int8)),
    "all of it": lambda batch: batch.take(np.arange(0, 32, 2)),
    "views": lambda batch: batch.take(slice(1, None)).replace(again=batch["reward"]),
    "no rows": lambda batch: batch.take(slice(0)),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_what_a_transform_returns_still_goes_in_one_copy(gpu, buffer, transform):
    with sr.Loader(buffer, 32, prefetch=0, transform=transform, seed=by_number) as loader:
        held = list(itertools.islice(loader, BATCHES))

    for number, batch in enumerate(held):
        expected = transform(buffer.sample(32, seed=number))
        assert contents(batch) == contents(
            expected.replace(**{x: np.asarray(expected[x]) for x in expected})
        )
    useful = sum(
        len(found[2]) for path, found in contents(held[0]).items() if found and path != ("ids",)
    )
    assert len(gpu.copies) == BATCHES and len(gpu.pinned) <= 2 * SLABS
    assert all(nbytes <= 2 * useful + 4 * 64 for *_, nbytes in gpu.copies)


def test_source_that_draws_nothing_new_still_goes_in_one_copy(gpu, buffer):
    data = buffer.latest()

    class Table:
        def sample(self, batch_size, seed):
            return data.take(np.arange(batch_size) + seed)

    with sr.Loader(Table(), 8, prefetch=0, seed=by_number) as loader:
        held = list(itertools.islice(loader, BATCHES))

    assert [contents(x) for x in held] == [contents(Table().sample(8, n)) for n in range(BATCHES)]
    assert len(gpu.copies) == BATCHES and len(gpu.pinned) == SLABS


def test_arrays_that_the_users_code_keeps_are_never_overwritten(gpu, buffer):
    kept = []

    def keep(batch):
        kept.append((batch.ids, batch["value"][:, 1:]))
        return batch

    with sr.Loader(buffer, 32, transform=keep) as loader:
        list(itertools.islice(loader, BATCHES))

    for ids, values in kept:
        np.testing.assert_array_equal(values, values_of(ids)[:, 1:])


@pytest.mark.parametrize(("device", "index"), [(None, 1), ("cuda", 1), ("cuda:0", 0)])
def test_device_is_the_current_one_of_the_calling_thread_unless_named(gpu, buffer, device, index):
    torch.cuda.set_device(1)

    for prefetch in (0, 1):
        with sr.Loader(buffer, 4, device=device, prefetch=prefetch) as loader:
            next(loader)

    assert {device for device, *_ in gpu.copies} == {torch.device("cuda", index)}
    assert torch.cuda.current_device() == 1


def test_device_that_is_not_there_is_refused(gpu, buffer):
    with pytest.raises(ValueError, match="sees 2 CUDA devices"):
        sr.Loader(buffer, 4, device="cuda:2")


def test_slabs_grow_for_longer_episodes_while_copies_are_in_flight(gpu):
    with (
        numbered_buffer(2, 3, 40) as buffer,
        sr.Loader(buffer, 1, length=None, by="episode") as loader,
    ):
        held = list(itertools.islice(loader, 30))
        add_episode(buffer, 900)
        held += itertools.islice(loader, 30)
        gpu.current_stream().run()

    assert {batch.ids.shape[1] for batch in held} == {2, 3, 40, 900}
    assert SLABS < len(gpu.pinned) <= 4 * SLABS
    for batch in held:
        np.testing.assert_array_equal(batch["value"], values_of(batch.ids))
        np.testing.assert_array_equal(batch.mask, batch.ids >= 0)


def test_stacks_arrive_whole_while_a_writer_laps_the_ring(gpu, make_buffer):
    frames = {"camera": sr.Frames((4, 32), "int32", stack=4)}
    fields = {"obs": frames, "next_obs": frames, "reward": sr.Field(), "done": sr.Field((), bool)}
    buffer = make_buffer(256, fields, priority=sr.Proportional())
    stop = threading.Event()

    def stacks(steps):
        return (steps[:, None, None] + np.arange(4)[:, None]).repeat(32, axis=2)

    def write():
        for start in itertools.count(0, 16):
            steps = np.arange(start, start + 16)
            obs, next_obs = ({"camera": stacks(steps + ahead)} for ahead in (0, 1))
            buffer.extend(obs=obs, next_obs=next_obs, reward=np.ones(16), done=np.zeros(16))
            if stop.is_set():
                return

    writer = threading.Thread(target=write)
    writer.start()
    try:
        buffer.wait(200, timeout=60)
        with sr.Loader(buffer, 64, n_step=3, gamma=1.0) as loader:
            held = [next(loader)]
            while len(held) < BATCHES or held[-1].ids.min() < held[0].ids.max() + 4 * 256:
                assert writer.is_alive()
                held.append(next(loader))
    finally:
        stop.set()
        writer.join(60)
    gpu.current_stream().run()

    for batch in held:
        steps = batch.steps.numpy()
        np.testing.assert_array_equal(batch["obs"]["camera"], stacks(batch.ids))
        np.testing.assert_array_equal(batch["next_obs"]["camera"], stacks(batch.ids + steps))
        np.testing.assert_array_equal(batch["reward"], steps)


def test_slab_of_a_batch_lost_to_ctrl_c_is_left_alone_until_its_frames_arrive(
    gpu, pictures, monkeypatch
):
    unpack = cuda.unpack

    def interrupted(*arguments):
        unpack(*arguments)
        monkeypatch.setattr(cuda, "unpack", unpack)
        raise KeyboardInterrupt

    with sr.Loader(pictures, 8, prefetch=0, cache_bytes=PLENTY) as loader:
        list(itertools.islice(loader, 2 * SLABS))  # So that the slabs have grown.
        monkeypatch.setattr(cuda, "unpack", interrupted)
        with pytest.raises(KeyboardInterrupt):
            next(loader)
        held = list(itertools.islice(loader, BATCHES))

    assert [contents(x) for x in held] == [contents(pictures.get(x.ids)) for x in held]


def test_callers_own_draws_do_not_land_in_the_slabs(gpu, buffer):
    with sr.Loader(buffer, 32) as loader:
        next(loader)
        own = buffer.sample(32)

        assert not any(np.shares_memory(own["value"], slab) for slab in gpu.pinned)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_loader_that_is_dropped_keeps_its_slabs_until_they_are_copied(gpu, buffer, prefetch):
    batch = next(sr.Loader(buffer, 32, prefetch=prefetch, seed=0))
    for thread in threading.enumerate():
        if thread.name == "shmreplay-loader":
            thread.join(60)

    assert contents(batch) == contents(plain_draw(buffer, 32, 0))


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("without", [None, "cuThreadExchangeStreamCaptureMode"])
def test_capture_in_another_thread_survives_only_because_of_the_relaxed_mode(
    monkeypatch, make_buffer, without, options
):
    gpu = LaggingCuda(monkeypatch, without)
    buffer = Film(make_buffer, priority=sr.Proportional()).play(50)
    priorities = gpu.compute(np.ones(8))

    gpu.capturing = True
    with sr.Loader(buffer, 8, **options) as loader:
        for batch in itertools.islice(loader, BATCHES):
            loader.update_priorities(batch.ids, priorities)

    assert bool(gpu.faults) == bool(without)
    assert gpu.capture_mode() == GLOBAL_MODE
