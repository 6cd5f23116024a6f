"""A whole training step, fed by the `Loader`, by `as_tensor(...).to(...)` and by one pinned copy.

Each step adds its share of new rows, takes a prioritized batch, learns and updates the priorities.
Without a GPU the same code runs on the CPU.
"""

import itertools
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch

import shmreplay as sr
from benchmarks import tapes
from benchmarks.learners import Learner, Tensors
from benchmarks.libraries.ours import Ours
from benchmarks.libraries.settings import OURS
from benchmarks.run import Run
from benchmarks.sections.loader import WHOLE_BUFFER, batches_to_fill_the_cache, with_new_rows
from benchmarks.tapes import Tape

PREFETCH = 2
FEWEST_STEPS = 2
CPU_ROUNDS = 2  # One Atari step takes most of a second there.
ALIGNMENT = 64

# Gives the ids, the fields and the weights of a batch.
Fetch = Callable[[], tuple[np.ndarray, Tensors, torch.Tensor]]


def measure(run: Run) -> None:
    sizes, device = run.sizes, torch.device("cuda" if torch.cuda.is_available() else "cpu")
    _measure(run, "small", tapes.small(sizes.small_steps), sizes.small_rows, 256, device)
    atari = tapes.noise(sizes.pong_steps)
    _measure(run, "Atari", atari, sizes.atari_rows, sizes.learner_batch, device)
    if device.type == "cpu":
        run.results.notes.append(
            "There is no CUDA device, so the training steps ran on the CPU, where nothing is "
            "pinned or sent. Their figures say nothing about a GPU."
        )


def _measure(
    run: Run, name: str, tape: Tape, capacity: int, batch_size: int, device: torch.device
) -> None:
    learner, on_gpu = Learner(tape.example["obs"].shape, device), device.type == "cuda"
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
        ways["no replay at all", "one batch on the device"] = rows, lambda: fixed, lambda *_: None

        def train(rows: Any, fetch: Fetch, update: Any) -> None:
            next(rows)
            ids, batch, weights = fetch()
            update(ids, learner.step(batch, weights))

        place = torch.cuda.get_device_name() if on_gpu else "the CPU"
        turns = {
            key: partial(_microseconds_per_step, partial(train, *way), run, on_gpu)
            for key, way in ways.items()
        }
        work = f"training step, {name} batch of {batch_size}, on {place}"
        run.measure(work, turns, rounds=None if on_gpu else CPU_ROUNDS)


def _microseconds_per_step(step: Callable[[], None], run: Run, on_gpu: bool) -> float:
    """The host runs ahead of the device, as in training, and waits for it only at the end."""
    synchronize = torch.cuda.synchronize if on_gpu else lambda: None
    for _ in range(PREFETCH):  # What was prefetched between turns is not timed.
        step()
    synchronize()
    start, count = perf_counter(), 0
    while count < FEWEST_STEPS or perf_counter() < start + run.sizes.long_turn_seconds:
        step()
        count += 1
    synchronize()
    return (perf_counter() - start) / count * 1e6


def _from_loader(loader: sr.Loader) -> tuple[np.ndarray, Tensors, torch.Tensor]:
    batch = next(loader)
    return batch.ids, batch, batch.weights


def _array_by_array(
    buffer: sr.ReplayBuffer, batch_size: int, device: torch.device
) -> tuple[np.ndarray, Tensors, torch.Tensor]:
    batch = buffer.sample(batch_size)
    tensors = {name: torch.as_tensor(array).to(device) for name, array in batch.items()}
    return batch.ids, tensors, torch.as_tensor(batch.weights).to(device)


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
