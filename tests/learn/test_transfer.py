"""The pinned-slab protocol, against streams that lag and, where there is one, a real GPU."""

import itertools
import threading

import numpy as np
import pytest
import torch
from support.lagging_cuda import LaggingCuda
from support.rows import numbered_buffer, values_of

import shmreplay as sr
from shmreplay.learn.transfer import SLABS

BATCHES = 6 * SLABS


@pytest.fixture
def buffer():
    with numbered_buffer(1000) as buffer:
        yield buffer


@pytest.fixture
def gpu(monkeypatch):
    return LaggingCuda(monkeypatch)


def read(gpu, batch):
    return batch.ids, gpu.read_later(batch["value"])


def holds_many_batches(gpu, loader):
    held = list(itertools.islice(loader, BATCHES))
    return [read(gpu, batch) for batch in held]


def reads_each_batch_at_once(gpu, loader):
    reads = []
    for batch in itertools.islice(loader, BATCHES):
        reads.append(read(gpu, batch))
        gpu.current_stream().run()
    return reads


def drops_batches_before_its_kernels_run(gpu, loader):
    return [read(gpu, batch) for batch in itertools.islice(loader, BATCHES)]


def closes_with_a_copy_in_flight(gpu, loader):
    batch = next(loader)
    loader.close()
    return [read(gpu, batch)]


LEARNERS = [
    pytest.param(learner, wait, id=learner.__name__)
    for learner, wait in [
        (holds_many_batches, "Event.synchronize"),
        (reads_each_batch_at_once, "Stream.wait_event"),
        (drops_batches_before_its_kernels_run, "Tensor.record_stream"),
        (closes_with_a_copy_in_flight, "Stream.synchronize"),
    ]
]


def wrong_batches(gpu, buffer, learner):
    # The learner has a stream of its own, so a wait on any other stream does not help it.
    with sr.Loader(buffer, 32, prefetch=1) as loader, torch.cuda.stream(torch.cuda.Stream()):
        reads = learner(gpu, loader)
        gpu.current_stream().run()
    assert reads
    return sum(not np.array_equal(values, values_of(ids)) for ids, values in reads)


@pytest.mark.parametrize(("learner", "wait"), LEARNERS)
def test_batches_hold_the_rows_of_their_ids_although_copies_lag(gpu, buffer, learner, wait):
    assert wrong_batches(gpu, buffer, learner) == 0


@pytest.mark.parametrize(("learner", "wait"), LEARNERS)
def test_batches_go_wrong_when_one_wait_is_removed(monkeypatch, buffer, learner, wait):
    assert wrong_batches(LaggingCuda(monkeypatch, without=wait), buffer, learner) > 0


def test_each_batch_is_one_copy_on_a_side_stream_and_memory_is_reused(gpu, buffer):
    with sr.Loader(buffer, 32, prefetch=1, gamma=0.9) as loader:
        for _ in range(BATCHES):
            next(loader)
            gpu.current_stream().run()

    assert len(gpu.copies) in (BATCHES, BATCHES + 1)
    assert all(stream is not gpu.default_stream for _, stream in gpu.copies)
    assert len(gpu.pinned) == SLABS
    assert len(gpu.blocks) <= 3


@pytest.mark.parametrize(("device", "index"), [(None, 1), ("cuda", 1), ("cuda:0", 0)])
def test_device_is_the_current_one_of_the_calling_thread_unless_named(gpu, buffer, device, index):
    torch.cuda.set_device(1)

    with sr.Loader(buffer, 4, device=device) as loader:
        next(loader)

    assert {device for device, _ in gpu.copies} == {torch.device("cuda", index)}


def test_device_that_is_not_there_is_refused(gpu, buffer):
    with pytest.raises(ValueError, match="sees 2 CUDA devices"):
        sr.Loader(buffer, 4, device="cuda:2")


def test_slabs_grow_for_longer_episodes_while_copies_are_in_flight(gpu):
    with (
        numbered_buffer(2, 3, 40, 900) as buffer,
        sr.Loader(buffer, 1, length=None, by="episode") as loader,
    ):
        held = list(itertools.islice(loader, 60))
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


def test_callers_own_draws_do_not_land_in_the_slabs(gpu, buffer):
    with sr.Loader(buffer, 32) as loader:
        next(loader)
        own = buffer.sample(32)

        assert not any(np.shares_memory(own["value"], slab) for slab in gpu.pinned)


def assert_every_dtype_arrives(device, wait):
    dtypes = ["bool", "uint8", "int16", "uint32", "int64", "float16", "float32", "float64"]
    fields = {"obs": {dtype: sr.Field(3, dtype) for dtype in dtypes}}
    fields |= {"reward": sr.Field(), "done": sr.Field((), bool)}
    numbers = np.arange(30).reshape(10, 3)
    with sr.ReplayBuffer(10, fields, seed=0) as buffer:
        obs = {dtype: numbers.astype(dtype) for dtype in dtypes}
        buffer.extend(obs=obs, reward=np.arange(10), done=np.zeros(10))
        with sr.Loader(buffer, 7, device=device, n_step=2, gamma=0.5) as loader:
            batch = next(loader)
        expected = buffer.get(batch.ids, n_step=2, gamma=0.5)
    wait()

    pairs = [(batch["obs"][dtype], expected["obs"][dtype]) for dtype in dtypes]
    pairs += [(batch["reward"], expected["reward"]), (batch.weights, expected.weights)]
    pairs += [(batch.discount, expected.discount), (batch.steps, expected.steps)]
    for tensor, array in pairs:
        np.testing.assert_array_equal(tensor.cpu().numpy(), array, strict=True)


def assert_fields_have_their_own_version_counters(buffer, device, wait):
    with sr.Loader(buffer, 8, device=device) as loader:
        batch = next(loader)
    wait()
    scale = torch.ones(8, device=batch["reward"].device, requires_grad=True)
    loss = (scale * batch["reward"]).sum()

    batch["value"].add_(1)
    batch.weights.mul_(2)
    loss.backward()

    assert scale.grad.tolist() == [1.0] * 8


def test_every_dtype_arrives_bit_for_bit(gpu):
    assert_every_dtype_arrives("cuda", gpu.default_stream.run)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_editing_one_field_does_not_break_backward_through_another(gpu, buffer, device):
    assert_fields_have_their_own_version_counters(buffer, device, gpu.default_stream.run)


@pytest.mark.cuda
class TestOnARealGpu:
    def test_every_dtype_arrives_bit_for_bit(self):
        assert_every_dtype_arrives("cuda", torch.cuda.synchronize)

    def test_editing_one_field_does_not_break_backward_through_another(self, buffer):
        assert_fields_have_their_own_version_counters(buffer, "cuda", torch.cuda.synchronize)

    @pytest.mark.parametrize("sampling", [{}, {"length": None, "by": "episode"}])
    def test_held_batches_keep_their_rows(self, sampling):
        with numbered_buffer(2, 40, 900) as buffer, sr.Loader(buffer, 2, **sampling) as loader:
            held = list(itertools.islice(loader, 50))

        for batch in held:
            assert batch["value"].is_cuda
            np.testing.assert_array_equal(batch["value"].cpu(), values_of(batch.ids))

    def test_busy_learner_on_its_own_stream_reads_batches_it_has_dropped(self, buffer):
        reads = []
        with sr.Loader(buffer, 4096) as loader, torch.cuda.stream(torch.cuda.Stream()):
            busywork = torch.eye(4096, device="cuda")
            for batch in itertools.islice(loader, 50):
                busywork = busywork @ busywork
                reads.append((batch.ids, batch["value"].clone()))
        torch.cuda.synchronize()

        for ids, values in reads:
            np.testing.assert_array_equal(values.cpu(), values_of(ids))
