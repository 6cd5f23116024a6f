"""DQN with hindsight experience replay (HER): flip 20 bits, one at a time, into a given pattern.

Only the exact pattern is rewarded, and it is one in a million. So an agent learns nothing from the
goals that it was given, and must learn from those that it happened to reach.
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import shmreplay as sr

ENVS = 8
EPSILON = 0.1
MIN_SIZE = 1_000
BATCH_SIZE = 128
GAMMA = 0.9
TAU = 0.02
LEARNING_RATE = 2e-3
EVALUATE_EVERY = 500
TARGET_SUCCESS = 0.99


def compute_terminated(achieved, desired, info):
    """Whether the goal is reached, for one step or for many."""
    return (achieved == desired).all(-1)


def compute_reward(achieved, desired, info):
    """0 at the goal and -1 elsewhere."""
    return compute_terminated(achieved, desired, info) - 1.0


class BitFlipping(gym.Env):
    """Each action flips one bit. An episode has as many steps as there are bits."""

    def __init__(self, bits):
        pattern = gym.spaces.MultiBinary(bits)
        self.observation_space = gym.spaces.Dict(achieved_goal=pattern, desired_goal=pattern)
        self.action_space = gym.spaces.Discrete(bits)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.action_space.n), dtype="i1")
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.bits[action] ^= 1
        self.steps += 1
        reward = compute_reward(self.bits, self.goal, None)
        return self.observe(), reward, reward == 0, self.steps == len(self.bits), {}

    def observe(self):
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal.copy()}


def make_envs(bits, count):
    return gym.vector.SyncVectorEnv([lambda: BitFlipping(bits)] * count)


class Network(nn.Module):
    """A dueling Q-network that sees the bits and the goal."""

    def __init__(self, bits):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2 * bits, 256), nn.ReLU(), nn.Linear(256, 1 + bits))

    def forward(self, obs):
        both = [torch.as_tensor(obs[key]) for key in ("achieved_goal", "desired_goal")]
        outputs = self.layers(2.0 * torch.cat(both, 1) - 1)
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return value + advantages - advantages.mean(1, keepdim=True)


@torch.no_grad()
def greedy(network, obs):
    return network(obs).argmax(1).numpy()


def td_errors(network, target, batch):
    with torch.no_grad():
        best = network(batch["next_obs"]).argmax(1, keepdim=True)
        future = target(batch["next_obs"]).gather(1, best).squeeze(1)
    wanted = batch["reward"] + batch.discount * future  # The discount is 0 at a new goal too.
    return wanted - network(batch["obs"]).gather(1, batch["action"][:, None]).squeeze(1)


def evaluate(network, bits, seed, episodes=200):
    """The share of new goals that the greedy policy reaches."""
    envs = make_envs(bits, episodes)
    obs, _ = envs.reset(seed=seed)
    reached = np.zeros(episodes, bool)
    for _ in range(bits):
        obs, _, terminated, _, _ = envs.step(greedy(network, obs))
        reached |= terminated
    return reached.mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=10_000, help="the most to make")
    parser.add_argument("--bits", type=int, default=20)
    parser.add_argument("--no-hindsight", action="store_true", help="keep every goal as it was")
    args = parser.parse_args(argv)

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    rng = np.random.default_rng(args.seed)
    network = Network(args.bits)
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
    # In 80% of each batch, the goal becomes a pattern that the row's episode went on to reach.
    hindsight = sr.Hindsight(compute_reward, share=0.8, terminated=compute_terminated)
    if args.no_hindsight:
        hindsight = None

    envs = make_envs(args.bits, ENVS)
    with sr.ReplayBuffer(100_000, sr.fields_for(envs), seed=args.seed) as buffer:
        recorder = sr.Recorder(buffer, envs)
        obs, _ = recorder.reset(seed=args.seed)
        updates = 0
        while updates < args.updates:
            explores = rng.random(ENVS) < EPSILON
            action = np.where(explores, rng.integers(args.bits, size=ENVS), greedy(network, obs))
            obs, *_ = recorder.step(action)
            if len(buffer) < MIN_SIZE:
                continue

            batch = buffer.sample(BATCH_SIZE, gamma=GAMMA, hindsight=hindsight).to("cpu")
            optimizer.zero_grad()
            (td_errors(network, target, batch) ** 2).mean().backward()
            optimizer.step()
            sr.soft_update(target, network, TAU)
            updates += 1

            if updates % EVALUATE_EVERY == 0 or updates == args.updates:
                success = evaluate(network, args.bits, seed=args.seed + updates)
                steps = buffer.stats()["added"]
                print(f"update {updates:6}  steps {steps:7}  success {success:6.1%}", flush=True)
                if success >= TARGET_SUCCESS:
                    print(f"reached {TARGET_SUCCESS:.0%}")
                    break


if __name__ == "__main__":
    main()
