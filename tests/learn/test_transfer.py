"""The pinned-slab protocol, against stand-ins for CUDA whose streams lag."""

import ctypes
import itertools
import threading
import types

import numpy as np
import pytest
import torch
from support.lagging_cuda import GLOBAL_MODE, LaggingCuda
from support.learners import BATCHES, LEARNERS, wrong_batches
from support.loading import PLENTY, SCREEN, Film, by_number, contents, plain_draw
from support.processes import wait_until
from support.rows import add_episode, numbered_buffer, values_of

import shmreplay as sr
from shmreplay.batch import arrays_of
from shmreplay.learn import cuda
from shmreplay.learn.cache import Cache
from shmreplay.learn.cuda import AREAS, SHARED_BYTES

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
    return Film(make_buffer, screen=SCREEN, state=sr.Field(5)).play(100, 100)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("learner", LEARNERS)
def test_batches_hold_the_rows_of_their_ids_although_copies_lag(
    gpu, any_size, pictures, learner, options
):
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
    assert len(gpu.pinned) == AREAS
    assert len(gpu.blocks) <= 3


def test_what_the_cache_lacks_is_sent_from_pinned_memory_and_counted(gpu, pictures):
    sizes = []
    with sr.Loader(pictures, 32, prefetch=0, cache_bytes=PLENTY) as loader:
        for _ in range(40):
            gpu.copies.clear()
            next(loader)
            sizes.append(sum(nbytes for *_, nbytes in gpu.copies))

    assert sum(sizes) == loader.stats()["bytes_sent"] + 40 * 32  # The flags are padded to 64 bytes.
    assert sizes[-1] < sizes[0] / 2
    assert len(gpu.pinned) <= 5 * AREAS


@pytest.mark.parametrize("options", [{}, {"cache_bytes": PLENTY}, {"transform": lambda x: x}])
def test_keeping_the_rewards_of_a_batch_keeps_no_images(gpu, make_buffer, options):
    buffer = Film(make_buffer, screen=sr.Frames((4, 32, 32), stack=4)).play(50)

    with sr.Loader(buffer, 32, prefetch=0, seed=by_number, **options) as loader:
        rewards = [next(loader)["reward"] for _ in range(10)]

    kept = sum(len(block.bytes) for block in gpu.blocks.values() if block.marks is None)
    assert kept < SHARED_BYTES < 32 * 4 * 32 * 32
    for number, reward in enumerate(rewards):
        assert reward.cpu().tolist() == buffer.sample(32, seed=number)["reward"].tolist()


@pytest.mark.parametrize("prefetch", [0, 1, 4])
def test_host_gets_no_more_than_prefetch_and_two_batches_ahead(
    gpu, make_buffer, any_size, prefetch
):
    buffer, learned = Film(make_buffer, priority=sr.Proportional()).play(50), []

    with sr.Loader(buffer, 8, prefetch=prefetch) as loader:
        ahead = []
        for batch in itertools.islice(loader, 30):
            gpu.current_stream().work.append(lambda: learned.append(True))
            ahead.append(buffer.stats()["sampled"] // 8 - len(learned))
            batch["reward"].clone()

    assert max(ahead) <= prefetch + 2 and 30 - len(learned) >= 2  # The device always has work.
    assert len(gpu.blocks) <= 2 * (prefetch + 5)


def test_priorities_are_no_older_than_that(gpu, make_buffer):
    buffer, steps = Film(make_buffer, priority=sr.Proportional()).play(50), []

    def learn():
        for batch in itertools.islice(loader, 30):
            loader.update_priorities(batch.ids, gpu.compute(np.full(8, 2.0)))
            steps.append(True)

    stream = torch.cuda.Stream()
    stream.run = lambda until=None, run=stream.run: (wait_until(lambda: moving), run(until))
    moving = []
    with sr.Loader(buffer, 8) as loader:
        learner = threading.Thread(target=lambda: (torch.cuda.set_stream(stream), learn()))
        learner.start()
        try:
            wait_until(lambda: len(steps) >= 2)
            learner.join(0.1)
            assert len(steps) <= 4
        finally:
            moving.append(True)
            learner.join(60)

    assert len(steps) == 30


@pytest.mark.parametrize("options", [*OPTIONS.values(), {"transform": lambda x: x}])
def test_loader_for_the_second_gpu_makes_no_context_on_the_first(
    gpu, make_buffer, any_size, options
):
    buffer = Film(make_buffer).play(50)

    with sr.Loader(buffer, 8, device="cuda:1", **options) as loader:
        list(itertools.islice(loader, 6))

    assert gpu.contexts == {1} and torch.cuda.current_device() == 0


def test_other_device_without_an_index_is_the_current_one_of_the_calling_thread(
    buffer, monkeypatch
):
    """Only a new tensor tells which that is, for any backend."""
    sent_to, there = set(), torch.device("xpu", 3)
    monkeypatch.setattr(torch, "empty", lambda size, device: types.SimpleNamespace(device=there))
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, to: sent_to.add(to) or tensor)

    with sr.Loader(buffer, 4, device="xpu", transform=lambda batch: batch) as loader:
        next(loader)

    assert sent_to == {there}


def test_loaders_in_a_row_use_the_same_device_memory(gpu, pictures):
    counts = []
    for _ in range(3):
        with sr.Loader(pictures, 32, prefetch=0, cache_bytes=PLENTY, seed=0) as loader:
            next(loader)
        gpu.current_stream().run()
        counts.append(len(gpu.blocks))

    assert counts[0] == counts[-1]


@pytest.mark.parametrize(
    ("hip", "library", "call"),
    [(None, "libcuda.so.1", "cuThread"), ("7.0", torch._C.__file__, "hipThread")],
    ids=["CUDA", "ROCm"],
)
def test_capture_mode_is_set_through_the_library_that_torch_was_built_for(
    monkeypatch, hip, library, call
):
    libraries = {library: types.SimpleNamespace(**{f"{call}ExchangeStreamCaptureMode": print})}
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(ctypes, "PyDLL", libraries.get)

    assert cuda._capture_mode_exchange.__wrapped__() is print


def test_batch_that_was_sent_ahead_in_inference_mode_can_be_trained_on(gpu, pictures):
    with sr.Loader(pictures, 8, cache_bytes=PLENTY) as loader:
        with torch.inference_mode():
            next(loader)

        assert not any(tensor.is_inference() for tensor in arrays_of(next(loader)))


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
    assert len(gpu.copies) == BATCHES and len(gpu.pinned) <= 2 * AREAS
    assert all(nbytes <= 2 * useful + 4 * 64 for *_, nbytes in gpu.copies)


def test_source_that_draws_nothing_new_still_goes_in_one_copy(gpu, buffer):
    data = buffer.latest()

    class Table:
        def sample(self, batch_size, seed):
            return data.take(np.arange(batch_size) + seed)

    with sr.Loader(Table(), 8, prefetch=0, seed=by_number) as loader:
        held = list(itertools.islice(loader, BATCHES))

    assert [contents(x) for x in held] == [contents(Table().sample(8, n)) for n in range(BATCHES)]
    assert len(gpu.copies) == BATCHES and len(gpu.pinned) == AREAS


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
def test_device_is_the_current_one_of_the_calling_thread_unless_named(
    gpu, buffer, threaded, device, index
):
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
    assert AREAS < len(gpu.pinned) <= 4 * AREAS
    for batch in held:
        np.testing.assert_array_equal(batch["value"], values_of(batch.ids))
        np.testing.assert_array_equal(batch.mask, batch.ids >= 0)


def test_stacks_arrive_whole_while_a_writer_laps_the_ring(gpu, make_buffer, threaded):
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
    assemble = Cache.assemble

    def interrupted(*arguments):
        assemble(*arguments)
        monkeypatch.setattr(Cache, "assemble", assemble)
        raise KeyboardInterrupt

    with sr.Loader(pictures, 8, prefetch=0, cache_bytes=PLENTY) as loader:
        list(itertools.islice(loader, 2 * AREAS))  # So that the slabs have grown.
        monkeypatch.setattr(Cache, "assemble", interrupted)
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
def test_loader_that_is_dropped_keeps_its_slabs_until_they_are_copied(
    gpu, buffer, any_size, prefetch
):
    batch = next(sr.Loader(buffer, 32, prefetch=prefetch, seed=0))
    for thread in threading.enumerate():
        if thread.name == "shmreplay-loader":
            thread.join(60)

    assert contents(batch) == contents(plain_draw(buffer, 32, 0))


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("without", [None, "cuThreadExchangeStreamCaptureMode"])
def test_capture_in_another_thread_survives_only_because_of_the_relaxed_mode(
    monkeypatch, make_buffer, any_size, without, options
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
