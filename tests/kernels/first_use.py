"""Processes that add and sample for the first time at one moment, each in a buffer of its own.

Run it with an empty NUMBA_CACHE_DIR to have them all compile at once.
"""

import argparse
import json
import multiprocessing
from pathlib import Path

import numpy as np

import shmreplay as sr
from shmreplay.kernels import gather, mutable, sumtree, write
from shmreplay.kernels.frames import packed, plain


def add_and_sample(barrier=None):
    if barrier:
        barrier.wait(60)
    with sr.ReplayBuffer(8, {"step": sr.Field((), "int64")}) as buffer:
        for step in range(20):
            buffer.add(step=step)
        batch = buffer.sample(256)
    assert np.array_equal(batch["step"], batch.ids)
    assert set(batch.ids) == set(range(12, 20))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=8, help="besides this one, which is last")
    parser.add_argument("--ir", type=Path, help="a file for the LLVM IR of the main kernels")
    options = parser.parse_args()
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(options.processes or 1)
    processes = [
        context.Process(target=add_and_sample, args=(barrier,), daemon=True)
        for _ in range(options.processes)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(1200)
        assert process.exitcode == 0
    add_and_sample()
    if options.ir:
        kernels = write.write_rows, gather.gather, mutable.update_rows
        texts = {
            x.function.__name__: x.run and x.dispatcher.inspect_llvm(x.arguments) for x in kernels
        }
        for hook in (
            plain.put,
            plain.compare,
            plain.read,
            packed.put,
            sumtree.refresh_trees,
            gather.walk_windows,
        ):
            name = f"{hook.function.__module__.rpartition('.')[2]}.{hook.function.__name__}"
            texts[name] = hook.address and hook.compiled[0].inspect_llvm()
        options.ir.write_text(json.dumps(texts))
    print(Path(sr.__file__).parent)


if __name__ == "__main__":
    main()
