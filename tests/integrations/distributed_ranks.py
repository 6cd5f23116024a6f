"""One rank of test_distributed.py: plays every scenario, and writes what it saw as JSON.

Ranks 0 and 1 share a large shard, and rank 2 has a small one.
"""

import contextlib
import datetime
import json
import os
import sys
from pathlib import Path

import numpy as np
import torch.distributed as dist

import shmreplay as sr
from shmreplay.integrations import distributed

ALPHA = 0.8
LARGE, SMALL = np.arange(40), np.arange(40, 50)
PRIORITIES = 1.0 + np.arange(50) % 7 + 10 * (np.arange(50) >= 40)
DRAWS = 20_000


@contextlib.contextmanager
def shard(priority, small_rows=SMALL):
    rank = dist.get_rank()
    if rank != 1:
        buffer = sr.ReplayBuffer(64, {"row": sr.Field((), "int64")}, priority=priority, seed=rank)
        rows = LARGE if rank == 0 else small_rows
        if len(rows):
            buffer.extend(row=rows, priority=PRIORITIES[rows] if priority else None)
    name = [buffer.name if rank == 0 else None]
    dist.broadcast_object_list(name)
    if rank == 1:
        buffer = sr.ReplayBuffer.attach(name[0], seed=rank)
    with buffer:
        dist.barrier()
        yield buffer


def seen(batch):
    rows = batch["row"] if batch.mask is None else batch["row"][:, 0]
    return {"rows": rows.tolist(), "weights": batch.weights.tolist()}


def error_of(call):
    try:
        call()
    except Exception as error:
        return [type(error).__name__, str(error)]
    return None


def scenarios(rank):
    outer_ranks = dist.new_group([0, 2])
    with shard(None) as buffer:
        yield "uniform", seen(distributed.sample(buffer, DRAWS))
        yield "latest", error_of(lambda: distributed.sample(buffer, 4, latest=5))
        yield "bad size", error_of(lambda: distributed.sample(buffer, -rank or 4))
        yield "mix", error_of(lambda: distributed.sample(sr.Mix([buffer, buffer]), 4))
        beta = 1 if rank else lambda number: 1 / number
        with distributed.Loader(buffer, 4, device="cpu", beta=beta) as loader:
            yield "own error", error_of(lambda: next(loader))
    with shard(sr.Proportional(ALPHA, eps=0)) as buffer:
        yield "proportional", seen(distributed.sample(buffer, DRAWS, beta=1))
        yield "unequal batches", seen(distributed.sample(buffer, DRAWS * (rank + 1), beta=1))
        yield "sequences", seen(distributed.sample(buffer, DRAWS, length=2, beta=1))
        with distributed.Loader(
            buffer, DRAWS, device="cpu", beta=lambda n: min(n / 2, 1)
        ) as loader:
            for name in ("beta 0", "beta 0.5", "loader"):
                yield name, seen(next(loader))
        with distributed.Loader(buffer, DRAWS, device="numpy", prefetch=0, beta=1) as loader:
            loader.update_priorities([0], [-1 if rank == 2 else PRIORITIES[0]])
            yield "bad priority", error_of(lambda: next(loader))
            yield "numpy loader", seen(next(loader))
        if rank == 1:
            yield "group", error_of(lambda: distributed.sample(buffer, 4, group=outer_ranks))
        else:
            yield "group", seen(distributed.sample(buffer, DRAWS, group=outer_ranks, beta=1))
    with shard(sr.Proportional(ALPHA, eps=0, normalize="buffer")) as buffer:
        yield "by buffer", [seen(distributed.sample(buffer, 1, beta=1)) for _ in range(20)]
    with shard(sr.Rank()) as buffer:
        yield "rank", seen(distributed.sample(buffer, DRAWS, beta=1))
    with shard(None, small_rows=[]) as buffer:
        yield "empty", error_of(lambda: distributed.sample(buffer, 4))
        with distributed.Loader(buffer, DRAWS, device="cpu") as loader:
            yield "empty with loader", error_of(lambda: next(loader))
            if rank == 2:
                buffer.extend(row=SMALL)
            yield "filled later", seen(next(loader))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder / 'ranks.store'}",
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=datetime.timedelta(seconds=120),
    )
    results = dict(scenarios(dist.get_rank()))
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()
