"""Prioritized n-step DQN on CartPole: collector processes, a rate limit, and checkpoints."""

import argparse
import copy
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import shmreplay as sr

ENVS = 4  # In each collector.
EPSILON = np.geomspace(0.4, 0.02, ENVS)  # Each env explores at a rate of its own.
SCALE = np.array([2.0, 2.0, 10.0, 2.0], np.float32)  # Brings the pole's angle up to the rest.
CAPACITY = 50_000
BATCH_SIZE = 128
N_STEP = 5
GAMMA = 0.99
SYNC_EVERY = 50
EVALUATE_EVERY = 250
TARGET_RETURN = 475


def make_envs(count):
    envs = gym.make_vec("CartPole-v1", count)
    return gym.wrappers.vector.TransformObservation(envs, lambda obs: obs * SCALE)


class Network(nn.Module):
    """A dueling Q-network."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 3)
        )

    def forward(self, obs):
        value, advantages = self.layers(obs).split([1, 2], 1)
        return 10 * value + advantages - advantages.mean(1, keepdim=True)


@torch.no_grad()
def greedy(network, obs):
    return network(torch.from_numpy(obs)).argmax(1).numpy()


def collect(collector, buffer, weights):
    torch.set_num_threads(1)
    rng = np.random.default_rng(collector.seed)
    network = Network()
    recorder = sr.Recorder(buffer, make_envs(ENVS))
    obs, _ = recorder.reset(seed=collector.seed)
    while True:
        weights.pull(network)
        explores = rng.random(ENVS) < EPSILON
        action = np.where(explores, rng.integers(2, size=ENVS), greedy(network, obs))
        obs, *_ = recorder.step(action)  # Waits here whenever the learner falls behind.


def td_errors(network, target, batch):
    with torch.no_grad():
        best = network(batch["next_obs"]).argmax(1, keepdim=True)
        future = target(batch["next_obs"]).gather(1, best).squeeze(1)
    taken = network(batch["obs"]).gather(1, batch["action"][:, None]).squeeze(1)
    return batch["reward"] + batch.discount * future - taken


def evaluate(network, seed, episodes=100):
    envs = make_envs(episodes)
    obs, _ = envs.reset(seed=seed)
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    while playing.any():
        obs, reward, terminated, truncated, _ = envs.step(greedy(network, obs))
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return returns.mean()


def save(folder, buffer, state):
    folder.mkdir(parents=True, exist_ok=True)
    buffer.save(folder / "buffer.npz", hold=True)  # Collectors go on, but overwrite no unsaved row.
    torch.save(state, folder / "learner.tmp")
    (folder / "learner.tmp").replace(folder / "learner.pt")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=50_000, help="the most to make, in all")
    parser.add_argument("--collectors", type=int, default=2)
    parser.add_argument("--checkpoint", type=Path, help="a folder to save to and resume from")
    args = parser.parse_args(argv)

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    network = Network()
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3, fused=True)
    parts = {"network": network, "target": target, "optimizer": optimizer}

    updates = 0
    if args.checkpoint and (args.checkpoint / "learner.pt").exists():
        state = torch.load(args.checkpoint / "learner.pt")
        for name, part in parts.items():
            part.load_state_dict(state[name])
        updates = state["updates"]
        # Priorities and the rate limit come back with the rows.
        buffer = sr.ReplayBuffer.load(args.checkpoint / "buffer.npz", seed=args.seed + updates)
        print(f"resumed at update {updates} with {len(buffer)} rows")
    else:
        buffer = sr.ReplayBuffer(
            CAPACITY,
            sr.fields_for(make_envs(ENVS)),
            priority=sr.Proportional(),
            rate_limit=sr.RateLimit(samples_per_insert=16, min_size=1_000, slack=4_000),
            seed=args.seed,
        )

    with (
        buffer,
        sr.SharedWeights(network) as weights,
        sr.Collectors(collect, args.collectors, args=(buffer, weights), seed=args.seed + updates),
    ):
        while updates < args.updates:
            batch = buffer.sample(BATCH_SIZE, n_step=N_STEP, gamma=GAMMA).to("cpu")
            errors = td_errors(network, target, batch)
            optimizer.zero_grad()
            (batch.weights * errors**2).mean().backward()
            optimizer.step()
            buffer.update_priorities(batch.ids, errors.abs())
            updates += 1

            if updates % SYNC_EVERY == 0:
                sr.hard_update(target, network)
                weights.publish(network)
            if updates % EVALUATE_EVERY == 0 or updates == args.updates:
                score = evaluate(network, seed=args.seed + updates)
                steps = buffer.stats()["added"]
                print(f"update {updates:6}  steps {steps:7}  return {score:5.1f}", flush=True)
                if args.checkpoint:
                    state = {name: part.state_dict() for name, part in parts.items()}
                    save(args.checkpoint, buffer, state | {"updates": updates})
                if score >= TARGET_RETURN:
                    print(f"reached {TARGET_RETURN}")
                    break


if __name__ == "__main__":
    main()
