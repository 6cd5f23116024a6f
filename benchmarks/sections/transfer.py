"""Atari batches onto a GPU: the `Loader`, `torch.as_tensor(...).to("cuda")`, one pinned copy."""

import itertools
from contextlib import closing
from typing import Any

import torch

import shmreplay as sr
from benchmarks import tapes
from benchmarks.libraries.contender import touch
from benchmarks.libraries.ours import Ours
from benchmarks.libraries.settings import OURS
from benchmarks.run import Run
from benchmarks.timing import Call, microseconds_per_call

BATCH_SIZE = 512
PREFETCH = 2


def measure(run: Run) -> None:
    if not torch.cuda.is_available():
        run.results.not_run["transfer to a GPU"] = "there is no CUDA device, so there is no figure"
        return
    tape = tapes.pong(run.sizes.pong_steps)
    pinned = torch.ones(BATCH_SIZE * tape.row_bytes, dtype=torch.uint8, pin_memory=True)
    with (
        closing(Ours(tape, run.sizes.atari_rows, prioritized=True)) as ours,
        sr.Loader(ours.buffer, BATCH_SIZE, device="cuda", prefetch=PREFETCH) as loader,
    ):

        def from_loader() -> Any:
            batch = next(loader)
            return (*touch(batch), batch.weights)

        def by_hand() -> Any:
            batch = ours.buffer.sample(BATCH_SIZE)
            return [torch.as_tensor(array).to("cuda") for array in (*touch(batch), batch.weights)]

        def turn(fetch: Call) -> Call:
            def arrive() -> Any:
                tensors = fetch()
                torch.cuda.current_stream().synchronize()
                return tensors

            def take_turn() -> float:
                for _ in range(PREFETCH + 1):  # What was prefetched between turns is not timed.
                    arrive()
                return microseconds_per_call(itertools.repeat(arrive), run.sizes.long_turn_seconds)

            return take_turn

        turns = {
            (OURS, "Loader"): turn(from_loader),
            (OURS, 'sample, then as_tensor(...).to("cuda")'): turn(by_hand),
            ("one pinned copy", ""): turn(lambda: pinned.to("cuda", non_blocking=True)),
        }
        run.measure(f"Atari batch of {BATCH_SIZE} onto {torch.cuda.get_device_name()}", turns)
