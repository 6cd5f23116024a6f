"""DQN on CartPole under torchrun: each rank has a shard, and weights are right for their union.

The shards differ in size on purpose. Only gradients and a few numbers a batch pass between ranks.
The loader does not draw ahead, so a seeded run repeats exactly.
"""

import argparse
import copy
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import shmreplay as sr
from shmreplay.integrations import distributed

MIN_STEPS = 200
BATCH_SIZE = 64
N_STEP = 5
GAMMA = 0.99
EPSILON = 0.1
SYNC_EVERY = 50
REPORT_EVERY = 500


def td_errors(model, target, batch):
    with torch.no_grad():
        best = model.module(batch["next_obs"]).argmax(1, keepdim=True)
        future = target(batch["next_obs"]).gather(1, best).squeeze(1)
    taken = model(batch["obs"]).gather(1, batch["action"][:, None]).squeeze(1)
    return batch["reward"] + batch.discount * future - taken


def train(model, optimizer, seed, updates):
    rank = dist.get_rank()
    rng = np.random.default_rng(seed)
    target = copy.deepcopy(model.module)

    count = 2 + 4 * rank
    envs = gym.wrappers.vector.RecordEpisodeStatistics(
        gym.make_vec("CartPole-v1", count), buffer_length=20
    )
    with (
        sr.ReplayBuffer(
            50_000, sr.fields_for(envs), priority=sr.Proportional(), seed=seed
        ) as shard,
        distributed.Loader(
            shard, BATCH_SIZE, device="cpu", prefetch=0, n_step=N_STEP, gamma=GAMMA
        ) as loader,
    ):
        recorder = sr.Recorder(shard, envs)
        obs, _ = recorder.reset(seed=seed)
        for _ in range(MIN_STEPS):
            obs, *_ = recorder.step(rng.integers(2, size=count))

        for update in range(1, updates + 1):  # Every rank must take the same number of batches.
            best = model.module(torch.from_numpy(obs)).argmax(1).numpy()
            explores = rng.random(count) < EPSILON
            obs, *_ = recorder.step(np.where(explores, rng.integers(2, size=count), best))

            batch = next(loader)
            errors = td_errors(model, target, batch)
            optimizer.zero_grad()
            (batch.weights * errors**2).mean().backward()
            optimizer.step()
            shard.update_priorities(batch.ids, errors.abs())

            if update % SYNC_EVERY == 0:
                sr.hard_update(target, model)
            if update % REPORT_EVERY == 0 or update == updates:
                line = (
                    f"rank {rank}  update {update:5}  rows {len(shard):6}  mean weight "
                    f"{batch.weights.mean():.3f}  return {np.mean(envs.return_queue):5.1f}"
                )
                print(line + "\n", end="", flush=True)  # One write, so ranks do not mix lines.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=3_000)
    parser.add_argument("--store", type=Path, help="meet through this new file, not through TCP")
    args = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this script with torchrun; docs/examples.md has the command")

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    seed = args.seed * ranks + rank
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    network = nn.Sequential(
        nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    )
    # The first optimizer imports parts of torch that hold on to any group that exists by then.
    # That group's threads would outlive destroy_process_group(), and could abort the exit.
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3, fused=True)

    meeting = args.store.resolve().as_uri() if args.store else "env://"
    dist.init_process_group("gloo", meeting, rank=rank, world_size=ranks)
    train(nn.parallel.DistributedDataParallel(network), optimizer, seed, args.updates)

    own = nn.utils.parameters_to_vector(network.parameters()).detach()
    everyones = [torch.empty_like(own) for _ in range(ranks)]
    dist.all_gather(everyones, own)
    dist.destroy_process_group()
    if not all(torch.equal(own, other) for other in everyones):
        raise SystemExit(f"rank {rank}: the ranks' parameters differ")
    if rank == 0:
        print(f"all {len(own)} parameters are equal on {ranks} ranks")


if __name__ == "__main__":
    main()
