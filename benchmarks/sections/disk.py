"""A save beside a plain write of as many bytes, and what a cold draw reads from a disk."""

import os
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

import shmreplay as sr
from benchmarks import tapes
from benchmarks.libraries.ours import Ours, fields_of
from benchmarks.libraries.settings import OURS
from benchmarks.run import Run
from benchmarks.timing import Call

PIECE = np.random.default_rng(0).bytes(4 << 20)


def measure(run: Run) -> None:
    sizes, pong = run.sizes, tapes.pong(run.sizes.long_pong_steps)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        for name, tape, capacity, options in (
            ("small", tapes.small(sizes.small_steps), sizes.small_rows, {}),
            ("Atari", pong, sizes.atari_rows, {}),
            ("compressed Atari", pong, sizes.million_rows, {"compress": True}),
        ):
            with closing(Ours(tape, capacity, True, **options)) as ours:
                ours.buffer.save(path)
                ways = {
                    "save": partial(ours.buffer.save, path),
                    "write and sync": partial(_write_and_sync, path, path.stat().st_size),
                }
                turns = {(OURS, way): partial(_seconds, call, path) for way, call in ways.items()}
                run.hold_cost(
                    *run.measure(f"{name}, saving {capacity:,} rows", turns, "s"), limit=1.3
                )
        _cold_draws(run, folder, pong)


def _seconds(write: Call, path: Path) -> float:
    path.unlink(missing_ok=True)
    os.sync()
    started = perf_counter()
    write()
    return perf_counter() - started


def _write_and_sync(path: Path, nbytes: int) -> None:
    with open(path, "wb", buffering=0) as file:
        for start in range(0, nbytes, len(PIECE)):
            file.write(memoryview(PIECE)[: nbytes - start])
        os.fsync(file.fileno())


def _cold_draws(run: Run, folder: str, tape: tapes.Tape) -> None:
    capacity, where = run.sizes.compressed_rows, {"directory": folder}
    with sr.ReplayBuffer(capacity, fields_of(tape), name="cold", persist=True, **where) as buffer:
        writer = buffer.writer(tapes.ENVS, autoreset=None)
        for step in tape.steps * tape.laps(capacity):
            writer.add(step)
        buffer.sample(32)
    del writer, buffer
    megabytes, seconds = [], []
    for _ in range(run.sizes.rounds):
        with open(Path(folder, "shmreplay.cold")) as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with sr.ReplayBuffer.attach("cold", **where) as buffer:
            before, started = _bytes_read(), perf_counter()
            buffer.sample(32)
            seconds.append(1e3 * (perf_counter() - started))
            megabytes.append((_bytes_read() - before) / 1e6)
    work = "Atari on a disk, a cold sample of 32, whose frames take 1.1 MB"
    run.record(work, "MB read", megabytes, limit=3)
    run.record(work, "ms", seconds)


def _bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().partition("read_bytes:")[2].split()[0])
