"""What a Loader draws from, with which seeds and threads, and what it does to each batch."""

import itertools
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.loading import (
    PLENTY,
    SCREEN,
    Film,
    by_number,
    contents,
    loader_threads,
    on_host,
    plain_draw,
)
from support.processes import wait_until
from support.rows import NUMBERED, add_episode, numbered_buffer, values_of

import shmreplay as sr
from shmreplay.memory import room
from shmreplay.sampling.gather import Gather


@pytest.fixture
def buffer():
    with numbered_buffer(5, 20, 75) as buffer:
        yield buffer


def first_ids(source, count=4, **options):
    with sr.Loader(source, 16, **{"device": "numpy", **options}) as loader:
        return [batch.ids.tolist() for batch in itertools.islice(loader, count)]


def test_numpy_batches_are_arrays_that_stay_valid(buffer):
    with sr.Loader(buffer, 16, device="numpy") as loader:
        held = list(itertools.islice(loader, 20))

    for batch in held:
        assert type(batch.weights) is type(batch["value"]) is np.ndarray
        np.testing.assert_array_equal(batch["value"], values_of(batch.ids))


def test_without_torch_the_error_names_the_extra_and_numpy_batches(buffer, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)

    with pytest.raises(ImportError, match=r"shmreplay\[torch\].*device='numpy'"):
        sr.Loader(buffer, 4)


def test_without_prefetch_next_itself_draws_and_sees_the_last_update():
    drawers, before = [], loader_threads()

    def transform(batch):
        drawers.append(threading.current_thread())
        return batch

    with (
        numbered_buffer(9, priority=sr.Proportional(1, eps=0)) as buffer,
        sr.Loader(buffer, 4, prefetch=0, transform=transform) as loader,
    ):
        for row in range(9):
            loader.update_priorities(np.arange(9), np.arange(9) == row)
            assert next(loader).ids.tolist() == [row] * 4
            assert buffer.stats()["sampled"] == 4 * (row + 1)
        assert set(loader_threads()) <= set(before)

    assert set(drawers) == {threading.current_thread()}


@pytest.mark.parametrize("prefetch", [0, 2])
def test_several_threads_may_take_from_one_loader(make_buffer, any_size, prefetch):
    buffer = Film(make_buffer).play(100)
    options = {"device": "cpu", "prefetch": prefetch, "cache_bytes": 4000, "seed": by_number}

    with sr.Loader(buffer, 8, **options) as loader, ThreadPoolExecutor(3) as pool:
        taken = list(pool.map(lambda _: contents(next(loader)), range(30), timeout=60))

    assert all(contents(plain_draw(buffer, 8, number)) in taken for number in range(30))


def test_n_step_gamma_and_seed_may_follow_the_batch_number(buffer, any_size):
    schedules = {
        "n_step": lambda n: 3 - n,
        "gamma": lambda n: 0.9 - n / 10,
        "seed": lambda n: 7 * n,
    }

    with sr.Loader(buffer, 32, device="numpy", **schedules) as loader:
        for number in range(3):
            expected = buffer.sample(32, **{name: f(number) for name, f in schedules.items()})
            assert contents(next(loader)) == contents(expected)


def test_number_as_seed_fixes_a_series_of_different_batches(buffer):
    one, other = first_ids(buffer, seed=1), first_ids(buffer, seed=2)

    assert one == first_ids(buffer, seed=1, prefetch=0)
    assert one[0] == buffer.sample(16, seed=1).ids.tolist()
    assert len({tuple(ids) for ids in one + other}) == 8


OTHER_CALLS = {
    "ids": lambda buffer, folder: buffer.ids(),
    "save": lambda buffer, folder: buffer.save(folder / "replay.npz"),
    "sample": lambda buffer, folder: buffer.sample(3),
    "another thread": lambda buffer, folder: ThreadPoolExecutor().submit(buffer.sample, 3).result(),
    "unused loader": lambda buffer, folder: sr.Loader(buffer, 3).close(),
    "loader with a seed": lambda buffer, folder: first_ids(buffer, seed=5),
}


@pytest.mark.parametrize("options", [{}, {"prefetch": 0}, {"threads": 2}], ids=str)
@pytest.mark.parametrize("call", OTHER_CALLS.values(), ids=OTHER_CALLS)
def test_batches_of_a_seeded_buffer_depend_on_no_other_call(buffer, tmp_path, call, options):
    with numbered_buffer(5, 20, 75) as twin:
        call(twin, tmp_path)

        assert first_ids(twin, **options) == first_ids(buffer)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("wrapped", [False, True])
def test_batches_of_a_seeded_buffer_depend_on_no_earlier_error(buffer, prefetch, wrapped):
    with numbered_buffer() as twin:
        own = types.SimpleNamespace(sample=lambda size, seed: twin.sample(size, seed=seed))
        source, seed = (own, 7) if wrapped else (twin, None)
        with sr.Loader(source, 16, device="numpy", prefetch=prefetch, seed=seed) as loader:
            for _ in range(3):
                with pytest.raises(sr.EmptyError):
                    next(loader)
            add_episode(twin, 100)

            assert [next(loader).ids.tolist() for _ in range(4)] == first_ids(buffer, seed=seed)


@pytest.mark.parametrize("seed", [None, 7])
def test_a_batch_that_a_transform_rejects_does_not_come_again(buffer, seed):
    seen = []

    def reject(batch):
        seen.append(tuple(batch.ids))
        raise ArithmeticError

    with sr.Loader(buffer, 16, device="numpy", transform=reject, seed=seed) as loader:
        for _ in range(5):
            with pytest.raises(ArithmeticError):
                next(loader)

    assert len(set(seen)) == len(seen) >= 5


def test_loaders_of_one_buffer_differ_and_leave_its_own_draws_alone(buffer):
    series = first_ids(buffer) + first_ids(buffer, prefetch=0)
    own = buffer.sample(16).ids.tolist()

    assert len({tuple(ids) for ids in [*series, own]}) == 9
    with numbered_buffer(100) as twin:
        assert own == twin.sample(16).ids.tolist()


@pytest.mark.parametrize("threads", [2, 5, 40])
@pytest.mark.parametrize(
    "sampling", [{"n_step": 3, "gamma": 0.9, "future": sr.Future()}, {"length": 4, "burn_in": 1}]
)
def test_threads_give_the_same_batches(
    make_buffer, any_batch_is_shared, threaded, threads, sampling
):
    packed = sr.Frames(SCREEN.shape, stack=4, compress=True)
    mix = sr.Mix([Film(make_buffer).play(9, 50), Film(make_buffer, screen=packed).play(60, 3)])
    before = set(loader_threads())

    with sr.Loader(mix, 14, device="numpy", threads=threads, seed=by_number, **sampling) as loader:
        for number in range(3):
            assert contents(next(loader)) == contents(plain_draw(mix, 14, number, **sampling))
        assert min(threads, 7) <= len(set(loader_threads()) - before) <= threads

    assert set(loader_threads()) <= before


@pytest.mark.parametrize("prefetch", [0, 2])
def test_error_in_a_copying_thread_reaches_the_caller(
    buffer, any_batch_is_shared, monkeypatch, prefetch
):
    prepare, failures = Gather.__init__, [MemoryError("no plan")]

    def fails_once_in_a_helper(gather, *arguments):
        prepare(gather, *arguments)
        copy = gather.copy

        def failing(*arguments):
            if threading.current_thread().name.endswith("copy") and failures:
                raise failures.pop()
            return copy(*arguments)

        gather.copy = failing

    monkeypatch.setattr(Gather, "__init__", fails_once_in_a_helper)
    with sr.Loader(buffer, 8, device="numpy", threads=2, prefetch=prefetch) as loader:
        with pytest.raises(MemoryError, match="no plan"):
            next(loader)
        batch = next(loader)

    np.testing.assert_array_equal(batch["value"], values_of(batch.ids))


def test_transform_gets_arrays_on_the_loaders_thread(buffer):
    seen = set()

    def transform(batch):
        seen.add((threading.current_thread().name, type(batch["value"])))
        return batch.replace(total=batch["value"].sum(axis=1))

    with sr.Loader(buffer, 8, device="cpu", transform=transform) as loader:
        batch = next(loader)

    assert seen == {("shmreplay-loader", np.ndarray)}
    assert torch.equal(batch["total"], batch["value"].sum(dim=1))


def test_transform_may_return_arrays_as_numpy_leaves_them(buffer, cpu_or_lagging):
    grid = np.arange(6).reshape(2, 3)
    odd = {
        "flipped": grid[:, ::-1],
        "transposed": grid.T,
        "broadcast": np.broadcast_to(grid, (2, 2, 3)),
        "swapped": grid.astype(">i4"),
        "tensor": torch.ones(2, requires_grad=True),
        "list": [1.5, 2],
        "number": 3,
    }

    with sr.Loader(
        buffer, 2, device=cpu_or_lagging, transform=lambda batch: batch.replace(odd=odd)
    ) as loader:
        arrived = next(loader)["odd"]

    for name, value in odd.items():
        assert arrived[name].cpu().tolist() == getattr(value, "tolist", lambda value=value: value)()


class Doubling(sr.ReplayBuffer):
    def sample(self, batch_size, *, factor=2, **options):
        batch = super().sample(batch_size, **options)
        return batch.replace(value=factor * batch["value"])


def test_subclass_has_its_own_sample_called(cpu_or_lagging, any_batch_is_shared):
    with Doubling(100, NUMBERED) as buffer:
        add_episode(buffer, 50)
        with sr.Loader(buffer, 8, device=cpu_or_lagging, threads=2, factor=3) as loader:
            held = list(itertools.islice(loader, 6))

        with pytest.raises(ValueError, match=r"cache_bytes.*sampling method of your own"):
            sr.Loader(buffer, 8, device="cpu", cache_bytes=PLENTY)
        sr.Loader(buffer, 8, device="cpu", cache_bytes=PLENTY, length=2).close()

    for batch in held:
        np.testing.assert_array_equal(batch["value"].cpu(), 3 * values_of(batch.ids))


def test_any_object_that_samples_may_draw_as_often_as_it_likes(buffer, cpu_or_lagging):
    class Pairs:
        def sample(self, batch_size):
            one, other = buffer.sample(batch_size), buffer.sample(batch_size)
            return one.replace(other=dict(other), other_ids=other.ids)

    with sr.Loader(Pairs(), 8, device=cpu_or_lagging) as loader:
        held = [on_host(batch) for batch in list(itertools.islice(loader, 6))]
        with pytest.raises(TypeError, match="has no update_priorities"):
            loader.update_priorities([0], [1])

    for batch in held:
        assert batch.ids.tolist() != batch["other_ids"].tolist()
        np.testing.assert_array_equal(batch["value"], values_of(batch.ids))
        np.testing.assert_array_equal(batch["other"]["value"], values_of(batch["other_ids"]))


def test_shares_of_a_mix_may_change_under_a_loader(make_buffer):
    mix = sr.Mix([Film(make_buffer, seed=seed).play(30) for seed in (0, 1)])

    with sr.Loader(mix, 4, device="cpu", prefetch=0, cache_bytes=PLENTY, seed=by_number) as loader:
        for number, shares in enumerate([(1, 0), (1, 1), (0, 1)]):
            mix.shares = shares
            assert contents(next(loader)) == contents(plain_draw(mix, 4, number))


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_stats_count_what_was_yielded(buffer, threaded, device):
    def slowly(number):
        time.sleep(0.02 * (number == 0))
        return 0.4

    with sr.Loader(buffer, 10, device=device, beta=slowly) as loader:
        assert loader.stats() == {"batches": 0, "bytes_sent": 0, "seconds_waited": 0}
        list(itertools.islice(loader, 3))
        wait_until(lambda: buffer.stats()["sampled"] == 50)

    stats = loader.stats()
    assert stats.pop("seconds_waited") >= 0.02
    assert stats == {"batches": 3, "bytes_sent": 3 * 10 * (3 * 8 + 4 + 1 + 4)}


def test_prefetch_or_cache_that_would_fill_the_memory_is_refused(
    make_buffer, monkeypatch, threaded
):
    buffer = Film(make_buffer, 10**5, screen=sr.Frames((4, 64, 64), stack=4, compress=True)).play(5)
    monkeypatch.setattr(room, "free_memory", lambda: 2**29)

    with pytest.raises(MemoryError, match="cache_bytes=1,000,000,000 would take 954 MiB"):
        sr.Loader(buffer, 8, device="cpu", cache_bytes=1e9)
    with (
        sr.Loader(buffer, 8, device="cpu", prefetch=4000) as loader,
        pytest.raises(MemoryError, match="prefetch=4,000"),
    ):
        next(loader)
    assert buffer.stats()["sampled"] == 8
