"""Offline TD3+BC on Pendulum: record a dataset, then learn from the file alone."""

import argparse
import copy
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import shmreplay as sr

MAX_TORQUE = 2.0
EPISODE_STEPS = 200
EPISODES = 100  # In the dataset, and in each evaluation.
RECORDING_NOISE = 1.0
BATCH_SIZE = 256
N_STEP = 3
GAMMA = 0.98
TAU = 0.02
LEARNING_RATE = 2e-3
VALUE_WEIGHT = 2.5  # Against cloning the recorded actions; alpha in the TD3+BC paper.
ACTOR_EVERY = 2
EVALUATE_EVERY = 1_000


def controller(obs):
    """Pump energy into the swing, and balance near the top."""
    cos, sin, speed = obs.T
    missing_energy = 15 * (1 - cos) - speed**2 / 2
    torque = np.where(cos > 0.85, -10 * sin - 2 * speed, missing_energy * speed)
    return torque[:, None].clip(-MAX_TORQUE, MAX_TORQUE)


def with_noise(policy, seed):
    rng = np.random.default_rng(seed)

    def noisy(obs):
        action = rng.normal(policy(obs), RECORDING_NOISE)
        return action.clip(-MAX_TORQUE, MAX_TORQUE).astype(np.float32)

    return noisy


def play(envs, policy, seed):
    """The mean return of one episode in each env. A `Recorder` can stand in for the envs."""
    obs, _ = envs.reset(seed=seed)
    total = 0.0
    for _ in range(EPISODE_STEPS):
        obs, reward, *_ = envs.step(policy(obs))
        total += reward.mean()
    return total


def record(path, envs, seed):
    with sr.ReplayBuffer(EPISODES * EPISODE_STEPS, sr.fields_for(envs)) as buffer:
        play(sr.Recorder(buffer, envs), with_noise(controller, seed), seed)
        path.parent.mkdir(parents=True, exist_ok=True)
        buffer.save(path)
        print(f"recorded {len(buffer)} rows to {path}")


def mlp(inputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = mlp(3)
        self.critics = nn.ModuleList([mlp(4), mlp(4)])

    def act(self, obs):
        return MAX_TORQUE * self.actor(obs).tanh()

    def values(self, obs, action):
        inputs = torch.cat([obs, action], 1)
        return torch.cat([critic(inputs) for critic in self.critics], 1)


def critic_loss(agent, target, batch):
    with torch.no_grad():
        noise = MAX_TORQUE * (0.2 * torch.randn_like(batch["action"])).clamp(-0.5, 0.5)
        action = (target.act(batch["next_obs"]) + noise).clamp(-MAX_TORQUE, MAX_TORQUE)
        future = target.values(batch["next_obs"], action).amin(1)
    wanted = batch["reward"] + batch.discount * future
    return ((agent.values(batch["obs"], batch["action"]) - wanted[:, None]) ** 2).mean()


def actor_loss(agent, batch):
    action = agent.act(batch["obs"])
    value = agent.values(batch["obs"], action)[:, 0]
    cloning = (((action - batch["action"]) / MAX_TORQUE) ** 2).mean()
    return cloning - VALUE_WEIGHT * value.mean() / value.detach().abs().mean()


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=5_000)
    parser.add_argument(
        "--data", type=Path, default="runs/pendulum.npz", help="recorded first if it is missing"
    )
    args = parser.parse_args(argv)

    envs = gym.make_vec("Pendulum-v1", EPISODES)
    if not args.data.exists():
        record(args.data, envs, args.seed)
    # Every policy is scored on the same starts, none of them recorded.
    unseen = args.seed + 1_000_000
    print(f"recorded policy  return {play(envs, with_noise(controller, unseen), unseen):7.1f}")
    print(f"without its noise  return {play(envs, controller, unseen):7.1f}", flush=True)

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    agent = Agent()
    target = copy.deepcopy(agent)
    actor_optimizer = torch.optim.Adam(agent.actor.parameters(), LEARNING_RATE, fused=True)
    critic_optimizer = torch.optim.Adam(agent.critics.parameters(), LEARNING_RATE, fused=True)

    with sr.ReplayBuffer.load(args.data, seed=args.seed) as buffer:
        scaler = sr.Scaler.fit(buffer)
        starts = scaler(buffer.sample_starts()).to("cpu")["obs"]

        @torch.no_grad()
        def policy(obs):
            return agent.act(torch.from_numpy(scaler.transform(obs))).numpy()

        for update in range(1, args.updates + 1):
            batch = scaler(buffer.sample(BATCH_SIZE, n_step=N_STEP, gamma=GAMMA)).to("cpu")
            descend(critic_optimizer, critic_loss(agent, target, batch))
            if update % ACTOR_EVERY == 0:
                descend(actor_optimizer, actor_loss(agent, batch))
                sr.soft_update(target, agent, TAU)

            if update % EVALUATE_EVERY == 0 or update == args.updates:
                # The discounted value of the recorded starts is an estimate that needs no env.
                value = agent.values(starts, agent.act(starts)).mean().item()
                print(
                    f"update {update:6}  value of {len(starts)} starts {value:7.1f}  "
                    f"return {play(envs, policy, unseen):7.1f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
