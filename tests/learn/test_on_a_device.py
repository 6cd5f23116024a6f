"""The `Loader` on a real GPU whose copy stream is held up, on the stand-ins, and on the CPU."""

import itertools

import numpy as np
import pytest
import torch
from support.learners import LEARNERS, wrong_batches
from support.loading import PLENTY, SCREEN, Film, by_number, contents, goal_reward, plain_draw
from support.processes import wait_until
from support.rows import numbered_buffer

import shmreplay as sr
from shmreplay.learn.cache import Cache

CYCLES_PER_SECOND = 2e9
COPY_DELAY = 0.005  # Far longer than the host takes to hand over a batch and draw the next.

REAL = pytest.param("real", marks=pytest.mark.cuda)
CPU = pytest.param("cpu", marks=pytest.mark.in_place_of_cuda)


def stall(seconds=0.5):
    """Keep the current stream busy, if it is a real one."""
    if torch.cuda.is_initialized():
        torch.cuda._sleep(int(seconds * CYCLES_PER_SECOND))


@pytest.fixture(params=[REAL, "lagging", CPU])
def device(request, monkeypatch):
    if request.param == "real":
        assemble, to = Cache.assemble, torch.Tensor.to

        def late_copy(tensor, *args, non_blocking=False, **options):
            if non_blocking and not tensor.is_cuda:
                stall(COPY_DELAY)
            return to(tensor, *args, non_blocking=non_blocking, **options)

        def late_stacks(*args):
            stall(COPY_DELAY)
            return assemble(*args)

        monkeypatch.setattr(torch.Tensor, "to", late_copy)
        monkeypatch.setattr(Cache, "assemble", late_stacks)
    elif request.param == "lagging":
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
        request.getfixturevalue("gpu")
    return "cpu" if request.param == "cpu" else "cuda"


def wait_for(device):
    if device == "cuda":
        torch.cuda.synchronize()


@pytest.mark.parametrize("device", [REAL, CPU], indirect=True)
@pytest.mark.parametrize("options", [{}, {"prefetch": 0}, {"cache_bytes": 3000}], ids=str)
@pytest.mark.parametrize("learner", LEARNERS)
def test_batches_hold_the_rows_of_their_ids(make_buffer, device, any_size, learner, options):
    buffer = Film(make_buffer, screen=SCREEN, state=sr.Field(5)).play(100, 100)

    assert wrong_batches(buffer, learner, device, stall, **options) == 0


@pytest.mark.parametrize("cache_bytes", [0, 5000, PLENTY])
@pytest.mark.parametrize(
    "sampling",
    [
        {
            "n_step": 2,
            "gamma": 0.5,
            "future": sr.Future(),
            "hindsight": sr.Hindsight(goal_reward, terminated="stored"),
        },
        {"length": None, "by": "episode", "burn_in": 1},
    ],
    ids=["transitions", "episodes"],
)
def test_every_dtype_and_attribute_arrives_bit_for_bit(make_buffer, device, sampling, cache_bytes):
    dtypes = ["bool", "uint8", "int16", "uint32", "int64", "float16", "float32", "float64"]
    parts = {f"{x} frames": sr.Frames((9, 2), x, stack=2, axis=-1) for x in dtypes}
    parts |= {x: sr.Field(9, x) for x in dtypes[1:]} | {"screen": sr.Frames((4, 8), stack=4)}
    films = [Film(make_buffer, seed=seed, priority=sr.Proportional(), **parts) for seed in (0, 1)]
    mix = sr.Mix([film.play(3, 20, 9) for film in films])

    options = {"device": device, "cache_bytes": cache_bytes, "seed": by_number}
    with sr.Loader(mix, 7, **options, **sampling) as loader:
        held = list(itertools.islice(loader, 3))

    for number, batch in enumerate(held):
        assert batch.source.is_cuda == batch["obs"]["screen"].is_cuda == (device == "cuda")
        assert contents(batch) == contents(plain_draw(mix, 7, number, **sampling))


def test_transformed_batches_arrive(device):
    def transform(batch):
        return batch.replace(flipped=batch["value"][::-1], reward=batch["reward"] * 2)

    with (
        numbered_buffer(100) as buffer,
        sr.Loader(buffer, 8, device=device, transform=transform, seed=by_number) as loader,
    ):
        for number, batch in enumerate(list(itertools.islice(loader, 6))):
            assert contents(batch) == contents(transform(buffer.sample(8, seed=number)))


def test_editing_one_field_does_not_break_backward_through_another(device):
    with numbered_buffer(10) as buffer, sr.Loader(buffer, 8, device=device) as loader:
        batch = next(loader)
    wait_for(device)
    scale = torch.ones(8, device=batch["reward"].device, requires_grad=True)
    loss = (scale * batch["reward"]).sum()

    batch["value"].add_(1)
    batch.weights.mul_(2)
    loss.backward()

    assert scale.grad.tolist() == [1.0] * 8


@pytest.mark.parametrize("device", [REAL, CPU], indirect=True)
def test_priorities_are_those_at_the_call_and_are_applied_in_order(make_buffer, device):
    buffer = Film(make_buffer, priority=sr.Proportional()).play(8)
    errors = torch.zeros(8, 2, device=device, dtype=torch.bfloat16)

    with sr.Loader(buffer, 4, device=device) as loader:
        for first in range(8):
            stall(0.02)
            errors += 1
            loader.update_priorities(np.arange(first, 8), errors[first:, 0])
        loader.update_priorities([7], [0.5])
        errors.zero_()

    assert buffer.priorities(np.arange(8)).tolist() == [1, 2, 3, 4, 5, 6, 7, 0.5]


@pytest.mark.cuda
def test_learner_waits_for_its_own_stream_only_when_it_is_far_ahead(make_buffer):
    buffer = Film(make_buffer, priority=sr.Proportional()).play(100)

    def steps(count):
        for batch in itertools.islice(loader, count):
            loader.update_priorities(batch.ids, batch["reward"].abs())

    with sr.Loader(buffer, 32, cache_bytes=PLENTY) as loader:
        stall(0.5)
        steps(5)  # The first use of a kernel or of new memory may wait for the whole device.
        torch.cuda.synchronize()
        stall(3)
        (stalled := torch.cuda.Event()).record()
        steps(2)
        assert not stalled.query()
        steps(2)
        assert stalled.query()


@pytest.mark.cuda
@pytest.mark.parametrize("cache_bytes", [0, PLENTY])
def test_graph_is_captured_while_the_loader_pins_allocates_and_waits(
    make_buffer, threaded, cache_bytes
):
    buffer, capturing = Film(make_buffer).play(100), []

    def seed(number):
        wait_until(lambda: number == 0 or capturing, "the capture")
        return number

    graph, static = torch.cuda.CUDAGraph(), torch.ones(8, device="cuda")
    static.add_(0)
    with sr.Loader(buffer, 32, prefetch=8, cache_bytes=cache_bytes, seed=seed) as loader:
        try:
            held = [next(loader)]
            with torch.cuda.graph(graph):
                capturing.append(True)
                static.add_(1)
                wait_until(lambda: buffer.stats()["sampled"] == 9 * 32, "the prefetched batches")
        finally:
            capturing.append(True)
        held += itertools.islice(loader, 8)
    graph.replay()

    assert static.tolist() == [2] * 8
    assert [contents(x) for x in held] == [contents(plain_draw(buffer, 32, n)) for n in range(9)]


@pytest.mark.cuda
def test_compiled_function_edits_a_cloned_field_in_place():
    @torch.compile(backend="aot_eager")
    def step(reward, value, done):
        return reward.clone().mul_(2) + value[:, 0] + done

    with numbered_buffer(10) as buffer, sr.Loader(buffer, 8) as loader:
        batch = next(loader)

    result = step(batch["reward"], batch["value"], batch["done"])
    assert result.tolist() == (batch.ids + 3 + (batch.ids == 9)).tolist()
