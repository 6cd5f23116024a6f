"""Weights for the union of shards, from one launch of three ranks under torchrun."""

import contextlib
import json
import os
import subprocess
import sys

import distributed_ranks
import numpy as np
import pytest
import torch
from distributed_ranks import ALPHA, LARGE, PRIORITIES, SMALL
from support.rows import numbered_buffer

from shmreplay.integrations import distributed
from shmreplay.learn import loader as loader_module
from shmreplay.learn.transfer import TensorTransfer

LOOPBACK = "127.0.0.1"
RANKS = 3
ROWS = np.concatenate([LARGE, SMALL])
MASSES = PRIORITIES**ALPHA


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For each scenario, what each rank saw."""
    folder = tmp_path_factory.mktemp("ranks")
    # Torch's TCP store listens on every address, so launcher and ranks meet through files.
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
    command += [f"--rdzv-endpoint={folder / 'launcher.store'}"]
    command += [f"--local-addr={LOOPBACK}", distributed_ranks.__file__, str(folder)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    with subprocess.Popen(command, env=environment) as launcher:
        try:
            assert launcher.wait(timeout=160) == 0
        finally:
            launcher.terminate()  # Unlike a kill, this lets it end its ranks.
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


def weighted_mean(batches):
    """As DistributedDataParallel has it: each rank's mean counts the same."""
    total = sum(np.mean(np.multiply(batch["weights"], batch["rows"])) for batch in batches)
    return total / sum(np.mean(batch["weights"]) for batch in batches)


def chances_over_all_ranks():
    large, small = MASSES[LARGE], MASSES[SMALL]
    return np.concatenate([large / large.sum() * 2 / RANKS, small / small.sum() / RANKS])


def assert_weights(batches, expected):
    for batch in batches:
        np.testing.assert_allclose(
            batch["weights"], expected[batch["rows"]] / expected.max(), rtol=1e-5
        )


@pytest.mark.parametrize(
    "scenario",
    ["uniform", "proportional", "rank", "unequal batches", "sequences", "loader", "filled later"],
)
def test_weighted_mean_over_unequal_and_shared_shards_is_the_plain_mean(results, scenario):
    batches = results[scenario]

    assert weighted_mean(batches) == pytest.approx(ROWS.mean(), abs=0.4)
    assert np.mean([np.mean(batch["rows"]) for batch in batches]) > ROWS.mean() + 2
    assert max(max(batch["weights"]) for batch in batches) == pytest.approx(1)


def test_uniform_shard_weighs_by_its_rows_per_rank(results):
    assert [set(batch["weights"]) for batch in results["uniform"]] == [{1}, {1}, {0.5}]


@pytest.mark.parametrize(
    ("scenario", "beta"), [("beta 0", 0), ("beta 0.5", 0.5), ("loader", 1), ("numpy loader", 1)]
)
def test_rows_count_as_they_would_in_one_buffer_holding_the_union(results, scenario, beta):
    in_union = MASSES / MASSES.sum()

    assert_weights(results[scenario], in_union * in_union**-beta / chances_over_all_ranks())


def test_weights_normalized_by_buffer_do_not_depend_on_what_else_was_drawn(results):
    batches = [batch for rank in results["by buffer"] for batch in rank]

    assert_weights(batches, 1 / chances_over_all_ranks())


def test_group_leaves_other_ranks_out(results):
    first, outsider, last = results["group"]

    assert weighted_mean([first, last]) == pytest.approx(ROWS.mean(), abs=0.4)
    assert outsider == ["ValueError", "this process is not a member of the given group"]


@pytest.mark.parametrize(
    ("scenario", "kind", "words"),
    [
        ("empty", "EmptyError", "ranks [2] of 3"),
        ("empty with loader", "EmptyError", "ranks [2] of 3"),
        ("bad size", "ValueError", "ranks [1, 2] of 3. Rank 1 raised ValueError: batch_size"),
        ("latest", "ValueError", "latest="),
        ("mix", "ValueError", "a Mix"),
        ("bad priority", "ValueError", "Rank 2 raised ValueError: a priority"),
        ("own error", "ReplayError", "Rank 0 raised ZeroDivisionError"),
    ],
)
def test_failed_draw_gives_every_rank_the_same_error(results, scenario, kind, words):
    first, *others = results[scenario]

    assert first[0] == kind and words in first[1]
    assert others == [first, first]


@pytest.mark.parametrize(
    ("backends", "device", "expected"),
    [
        ("cuda:nccl", "cuda:1", "cuda:1"),
        ("cuda:nccl", "cpu", "cuda"),
        ("cpu:gloo,cuda:nccl", "cuda:1", "cpu"),
    ],
)
def test_all_reduce_that_needs_a_gpu_runs_on_the_loaders(monkeypatch, backends, device, expected):
    """One pretend rank, whose tensors stay on the host and remember where they were sent."""
    current, reduced = [torch.device("cpu")], []

    def to(tensor, where):
        tensor.sent_to = where
        return tensor

    @contextlib.contextmanager
    def make_current(where):
        current.append(where)
        yield
        current.pop()

    for name, stand_in in {
        "get_rank": lambda group: 0,
        "get_world_size": lambda group: 1,
        "get_backend_config": lambda group: backends,
        "all_reduce": lambda tensor, group: reduced.append((tensor.sent_to, current[-1])),
    }.items():
        monkeypatch.setattr(torch.distributed, name, stand_in)
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.cuda, "device", make_current)
    monkeypatch.setattr(
        loader_module, "_transfer_to", lambda name, _: TensorTransfer([], torch.device(name))
    )

    with numbered_buffer(5) as buffer, distributed.Loader(buffer, 4, device=device) as loader:
        assert next(loader).weights.tolist() == [1] * 4

    assert reduced == [(torch.device(expected),) * 2]
