"""Bytes per row of a prioritized Atari buffer that has been filled with real Pong."""

import os
import tempfile

import numpy as np

import shmreplay as sr
from benchmarks import tapes
from benchmarks.libraries.ours import fields_of
from benchmarks.run import Run
from benchmarks.tapes import ENVS

CHECKED_ROWS = 2048


def measure(run: Run) -> None:
    fill_and_check(run, run.sizes.memory_rows)


def fill_and_check(run: Run, capacity: int, compress: bool = False) -> None:
    """Replay recorded games until the ring has wrapped, then compare draws with the recording."""
    tape = tapes.pong(run.sizes.long_pong_steps)
    steps = tape.steps * (tape.laps(capacity) + 1)
    fields = fields_of(tape, compress=compress)
    with sr.ReplayBuffer(capacity, fields, priority=sr.Proportional(), seed=0) as buffer:
        writer = buffer.writer(ENVS, autoreset=None)
        ids = np.concatenate([writer.add(step) for step in steps])
        stored, nbytes = len(buffer), buffer.nbytes
        batch = buffer.sample(CHECKED_ROWS)
        if compress:
            with tempfile.TemporaryDirectory() as folder:
                buffer.save(f"{folder}/saved.npz")
                file_bytes = os.path.getsize(f"{folder}/saved.npz")

    positions = {row_id: position for position, row_id in enumerate(ids.tolist())}
    wrong = 0
    for index, row_id in enumerate(batch.ids.tolist()):
        step, env = divmod(positions[row_id], ENVS)
        wrong += not all(np.array_equal(batch[key][index], steps[step][key][env]) for key in batch)

    work = f"Atari, {capacity:,} prioritized rows" + ", compressed" * compress
    run.record(work, "bytes per row", [nbytes / stored], limit=750 if compress else 8000)
    if compress:
        run.record(work, "bytes per row in a checkpoint", [file_bytes / stored], limit=1000)
    run.record(work, "rows short of capacity", [capacity - stored], limit=0)
    run.record(work, f"wrong rows among {CHECKED_ROWS:,} drawn", [wrong], limit=0)
