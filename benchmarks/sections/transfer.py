"""A whole training step, fed by the `Loader` and by what a user would write by hand.

Each step adds its share of new rows, takes a batch, learns and updates any priorities. Without a
GPU the same code runs on the CPU, with smaller batches.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch

import shmreplay as sr
from benchmarks import tapes
from benchmarks.learners import ACTIONS, GAMMA, Learner, Tensors
from benchmarks.libraries.ours import Ours
from benchmarks.libraries.settings import OURS
from benchmarks.run import Run
from benchmarks.sections import loader as workloads
from benchmarks.sections.loader import WHOLE_BUFFER, batches_to_fill_the_cache, with_new_rows
from benchmarks.tapes import Tape

PREFETCH = 2
FEWEST_STEPS = 2
CPU_ROUNDS = 2
CPU_SHRINK = 16  # A full step would take most of a second there.
WARM_STEPS = 3  # Before a capture.
ALIGNMENT = 64
NO_REPLAY = "no replay at all", "one batch on the device"

# Gives the ids, the fields and the weights of a batch.
Fetch = Callable[[], tuple[np.ndarray, Tensors, torch.Tensor]]
Way = tuple[Iterator[object], Fetch, Callable[..., Any]]  # Adds rows, fetches, updates priorities.


def measure(run: Run) -> None:
    sizes, device = run.sizes, torch.device("cuda" if torch.cuda.is_available() else "cpu")
    shrink = CPU_SHRINK if device.type == "cpu" else 1
    small, atari = tapes.small(sizes.small_steps), tapes.noise(sizes.pong_steps)
    _measure(run, "small", small, sizes.small_rows, 256, device)
    _measure(run, "Atari", atari, sizes.atari_rows, max(sizes.learner_batch // shrink, 4), device)
    envs = min(workloads.ENVS // shrink, sizes.small_rows // workloads.STEPS_KEPT)
    _measure_simulator(run, workloads.Simulator(envs, device), device)
    if device.type == "cpu":
        run.results.notes.append(
            "There is no CUDA device, so the training steps ran on the CPU, where nothing is "
            "pinned, sent or captured. Their figures say nothing about a GPU."
        )


def _measure(
    run: Run, name: str, tape: Tape, capacity: int, batch_size: int, device: torch.device
) -> None:
    shape = tape.example["obs"].shape
    with ExitStack() as stack:

        def full_buffer() -> tuple[sr.ReplayBuffer, Any]:
            ours = stack.enter_context(closing(Ours(tape, capacity, prioritized=True)))
            return ours.buffer, with_new_rows(ours, batch_size)

        def loading(buffer: sr.ReplayBuffer, **options: Any) -> tuple[Fetch, Any]:
            loader = sr.Loader(buffer, batch_size, device=device, prefetch=PREFETCH, **options)
            return partial(_from_loader, stack.enter_context(loader)), loader.update_priorities

        buffer, rows = full_buffer()
        ways = {(OURS, "Loader"): (rows, *loading(buffer))}
        if tape.stack_axis is not None:
            ways[OURS, "Loader, threads=2"] = rows, *loading(buffer, threads=2)
            own, own_rows = full_buffer()  # Or it would have to catch up with the others' rows.
            fetch, update = loading(own, cache_bytes=WHOLE_BUFFER)
            for _ in range(batches_to_fill_the_cache(capacity, batch_size)):
                fetch()
            ways[OURS, "Loader, cache_bytes"] = own_rows, fetch, update
        by_hand = partial(_array_by_array, buffer, batch_size, device)
        packed, fixed = _OnePinnedCopy(buffer, batch_size, device), by_hand()
        ways[f'as_tensor(...).to("{device}")', ""] = rows, by_hand, buffer.update_priorities
        ways["one pinned copy", ""] = rows, packed.fetch, buffer.update_priorities
        ways[NO_REPLAY] = rows, lambda: fixed, _ignore
        work = f"{name} batch of {batch_size}"
        _compare(run, f"training step, {work}", Learner(shape, device), ways, device)
        if tape.stack_axis is None:  # Then the host's time is all that is left of a step.
            graph = _GraphLearner(shape, device, *fixed[1:])
            _compare(run, f"training step under a CUDA graph, {work}", graph, ways, device)


def _measure_simulator(run: Run, simulator: workloads.Simulator, device: torch.device) -> None:
    # The critic's inputs are the observation and the action, whose own width it assumes.
    learner = Learner((workloads.ACTOR + workloads.ACTION - ACTIONS,), device)
    options = {"device": device, "prefetch": PREFETCH, **workloads.N_STEP}
    (buffer, rows), size = simulator.full_buffer(), simulator.batch_size
    on_device = _RowsOnTheDevice(simulator)
    with (
        buffer,
        sr.Loader(buffer, size, cache_bytes=WHOLE_BUFFER, **options) as cached,
        sr.Loader(buffer, size, **options) as plain,
    ):
        for _ in range(batches_to_fill_the_cache(5 * simulator.capacity, size)):
            next(cached)
        fixed = on_device.fetch()
        ways: dict[tuple[str, str], Way] = {
            (OURS, "Loader, cache_bytes"): (rows, partial(_from_loader, cached), _ignore),
            # Its new rows reach the other loader's cache in that one's first, untimed steps.
            (OURS, "Loader"): (rows, partial(_from_loader, plain), _ignore),
            ("all rows on the device", "index_select"): (on_device.rows, on_device.fetch, _ignore),
            NO_REPLAY: (itertools.repeat(None), lambda: fixed, _ignore),
        }
        _compare(run, f"training step, {simulator.title}", learner, ways, device)


def _compare(
    run: Run, work: str, learner: Learner, ways: Mapping[tuple[str, str], Way], device: torch.device
) -> None:
    def train(rows: Iterator[object], fetch: Fetch, update: Callable[..., Any]) -> None:
        next(rows)
        ids, batch, weights = fetch()
        update(ids, learner.step(batch, weights))

    on_gpu = device.type == "cuda"
    place = torch.cuda.get_device_name() if on_gpu else "the CPU"
    turns = {
        key: partial(_microseconds_per_step, partial(train, *way), run, on_gpu)
        for key, way in ways.items()
    }
    run.measure(f"{work}, on {place}", turns, rounds=None if on_gpu else CPU_ROUNDS)


def _microseconds_per_step(step: Callable[[], None], run: Run, on_gpu: bool) -> float:
    """The host runs ahead of the device, as in training, and waits for it only at the end."""
    synchronize = torch.cuda.synchronize if on_gpu else lambda: None
    for _ in range(2 * PREFETCH + 2):  # What was prefetched or added between turns is not timed.
        step()
    synchronize()
    start, count = perf_counter(), 0
    while count < FEWEST_STEPS or perf_counter() < start + run.sizes.long_turn_seconds:
        step()
        count += 1
    synchronize()
    return (perf_counter() - start) / count * 1e6


def _ignore(*_: object) -> None:
    pass


def _from_loader(loader: sr.Loader) -> tuple[np.ndarray, Tensors, torch.Tensor]:
    batch = next(loader)
    return batch.ids, batch, batch.weights


def _array_by_array(
    buffer: sr.ReplayBuffer, batch_size: int, device: torch.device
) -> tuple[np.ndarray, Tensors, torch.Tensor]:
    batch = buffer.sample(batch_size)
    tensors = {name: torch.as_tensor(array).to(device) for name, array in batch.items()}
    return batch.ids, tensors, torch.as_tensor(batch.weights).to(device)


class _GraphLearner(Learner):
    """Copies each batch into the inputs of a captured step. On the CPU it only copies."""

    def __init__(
        self, shape: tuple[int, ...], device: torch.device, batch: Tensors, weights: torch.Tensor
    ) -> None:
        super().__init__(shape, device)
        self._batch = {name: tensor.clone() for name, tensor in batch.items()}
        self._weights, self._graph = weights.clone(), None
        if device.type == "cuda":
            self._optimizer.param_groups[0]["capturable"] = True
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                for _ in range(WARM_STEPS):
                    super().step(self._batch, self._weights)
            torch.cuda.synchronize()
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._errors = super().step(self._batch, self._weights)

    def step(self, batch: Tensors, weights: torch.Tensor) -> torch.Tensor:
        for name, tensor in self._batch.items():
            tensor.copy_(batch[name])
        self._weights.copy_(weights)
        if self._graph is None:
            return super().step(self._batch, self._weights)
        self._graph.replay()
        return self._errors


class _RowsOnTheDevice:
    """A ring of tensors, step after step, that is drawn from with `randint` and `index_select`."""

    def __init__(self, simulator: workloads.Simulator) -> None:
        self._envs, self._capacity, self._oldest = simulator.envs, simulator.capacity, 0
        example = simulator.steps[0]
        self._ring = {x: y.new_empty((self._capacity, *y.shape[1:])) for x, y in example.items()}
        self._weights = example["reward"].new_ones(simulator.batch_size)
        adds = map(self._add, itertools.cycle(simulator.steps))
        list(itertools.islice(adds, workloads.STEPS_KEPT))
        self.rows = (None for _ in adds for _ in range(workloads.BATCHES_PER_STEP))

    def fetch(self) -> tuple[np.ndarray, Tensors, torch.Tensor]:
        ring, hops, like = self._ring, workloads.N_STEP["n_step"] - 1, self._weights
        first = torch.randint(self._capacity - hops * self._envs, like.shape, device=like.device)
        last = first = (first + self._oldest) % self._capacity
        reward = ring["reward"].index_select(0, first)
        for hop in range(1, hops + 1):
            ended = ring["terminated"].index_select(0, last) | ring["truncated"].index_select(
                0, last
            )
            last = torch.where(ended, last, (last + self._envs) % self._capacity)
            reward += GAMMA**hop * ~ended * ring["reward"].index_select(0, last)
        batch = {
            name: values.index_select(0, first if name in ("obs", "critic_obs", "action") else last)
            for name, values in ring.items()
            if name != "reward"
        }
        return np.empty(0), batch | {"reward": reward}, self._weights

    def _add(self, step: Tensors) -> None:
        for name, values in step.items():
            self._ring[name][self._oldest : self._oldest + self._envs] = values
        self._oldest = (self._oldest + self._envs) % self._capacity


class _OnePinnedCopy:
    """What a careful user writes: pack the arrays into pinned memory, and send that at once.

    Reading the last step's priorities has waited for the last copy, so one slab is enough.
    """

    def __init__(self, buffer: sr.ReplayBuffer, batch_size: int, device: torch.device) -> None:
        self._sample, self._device = partial(buffer.sample, batch_size), device
        batch = self._sample()
        self._like = {x: torch.from_numpy(array) for x, array in self._arrays(batch).items()}
        sizes = [like.nbytes + -like.nbytes % ALIGNMENT for like in self._like.values()]
        *self._starts, total = itertools.accumulate(sizes, initial=0)
        self._slab = torch.empty(total, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._targets = {name: view.numpy() for name, view in self._views(self._slab).items()}

    def fetch(self) -> tuple[np.ndarray, Tensors, torch.Tensor]:
        batch = self._sample()
        for name, array in self._arrays(batch).items():
            self._targets[name][...] = array
        tensors = self._views(self._slab.to(self._device, non_blocking=True))
        return batch.ids, tensors, tensors["weights"]

    def _arrays(self, batch: sr.Batch) -> dict[str, np.ndarray]:
        return {**batch, "weights": batch.weights}

    def _views(self, memory: torch.Tensor) -> dict[str, torch.Tensor]:
        return {
            name: memory[start : start + like.nbytes].view(like.dtype).view(like.shape)
            for start, (name, like) in zip(self._starts, self._like.items(), strict=True)
        }
