"""Learners that each go wrong if one of the waits on a batch's way to the GPU is missing."""

import contextlib
import itertools

import torch

import shmreplay as sr
from shmreplay.batch import map_arrays
from shmreplay.learn import cuda
from support.loading import contents

BATCHES = 12


def read(batch):
    """Queue kernels that read the batch."""
    return map_arrays(batch, lambda tensor: tensor.clone())


def holds_many_batches(loader, stall):
    held = list(itertools.islice(loader, BATCHES))
    return [read(batch) for batch in held]


def reads_each_batch_at_once(loader, stall):
    return [
        map_arrays(batch, lambda tensor: tensor.cpu())
        for batch in itertools.islice(loader, BATCHES)
    ]


def drops_batches_before_its_kernels_run(loader, stall):
    stall()
    results = []
    for _ in range(BATCHES):
        results.append(read(next(loader)))
        for stream in cuda._streams.values():  # Here it is the copies that are quick.
            stream.synchronize()
    return results


def closes_with_a_copy_in_flight(loader, stall):
    batch = next(loader)
    loader.close()
    return [read(batch)]


LEARNERS = {
    holds_many_batches: "Event.synchronize",
    reads_each_batch_at_once: "Stream.wait_event",
    drops_batches_before_its_kernels_run: "Tensor.record_stream",
    closes_with_a_copy_in_flight: "Stream.synchronize",
}


def wrong_batches(buffer, learner, device, stall=lambda: None, **options):
    """`stall` holds up the current stream."""
    # The learner has a stream of its own, so a wait on any other stream does not help it.
    stream = contextlib.nullcontext() if device == "cpu" else torch.cuda.stream(torch.cuda.Stream())
    with sr.Loader(buffer, 32, device=device, **options) as loader, stream:
        batches = learner(loader, stall)
        assert batches
        return sum(contents(batch) != contents(buffer.get(batch.ids)) for batch in batches)
