"""Soft actor-critic on MountainCar, with half of each batch drawn from a few demonstrations.

The car earns 100 at the flag and pays for every push. Random pushes hardly ever get it there, so
without demonstrations the agent learns to stand still.
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import shmreplay as sr

ENV = "MountainCarContinuous-v0"
CENTER = torch.tensor([-0.5, 0.0])  # Of the position and the speed.
SCALE = torch.tensor([2.0, 30.0])
REWARD_SCALE = 0.1
RANDOM_STEPS = 500
BATCH_SIZE = 128
N_STEP = 10
GAMMA = 0.99
TAU = 0.02
LEARNING_RATE = 2e-3
TEMPERATURE = 0.01
EVALUATE_EVERY = 1_000
TARGET_RETURN = 90


def demonstrate(recorder, episodes, seed):
    """Rock the car by pushing the way that it rolls, with an unsteady hand."""
    rng = np.random.default_rng(seed)
    total = 0.0
    for episode in range(episodes):
        obs, _ = recorder.reset(seed=seed + episode)
        terminated = truncated = False
        while not (terminated or truncated):
            action = rng.normal(np.sign(obs[1:]), 0.5).clip(-1, 1).astype(np.float32)
            obs, reward, terminated, truncated, _ = recorder.step(action)
            total += reward
    return total / episodes


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


def scaled(obs):
    return (torch.as_tensor(obs) - CENTER) * SCALE


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(2, 2)

    def forward(self, obs):
        """Draw actions, and give the log density of each."""
        mean, log_std = self.layers(scaled(obs)).chunk(2, -1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp(), validate_args=False)
        draw = normal.rsample()
        action = draw.tanh()
        return action, (normal.log_prob(draw) - torch.log(1 - action**2 + 1e-6)).sum(-1)

    def best(self, obs):
        return self.layers(scaled(obs))[..., :1].tanh()


class Critics(nn.Module):
    def __init__(self):
        super().__init__()
        self.twins = nn.ModuleList([mlp(3, 1), mlp(3, 1)])

    def forward(self, obs, action):
        inputs = torch.cat([scaled(obs), action], 1)
        return torch.cat([twin(inputs) for twin in self.twins], 1)


@torch.no_grad()
def evaluate(actor, seed, episodes=20):
    envs = gym.make_vec(ENV, episodes)
    obs, _ = envs.reset(seed=seed)
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    while playing.any():
        obs, reward, terminated, truncated, _ = envs.step(actor.best(obs).numpy())
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return returns.mean()


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=10_000, help="the most to take")
    parser.add_argument("--demonstrations", type=int, default=5, help="episodes, or 0 for none")
    args = parser.parse_args(argv)

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    actor, critics = Actor(), Critics()
    targets = copy.deepcopy(critics)
    actor_optimizer = torch.optim.Adam(actor.parameters(), LEARNING_RATE, fused=True)
    critic_optimizer = torch.optim.Adam(critics.parameters(), LEARNING_RATE, fused=True)

    def learn(batch):
        with torch.no_grad():
            action, log_density = actor(batch["next_obs"])
            future = targets(batch["next_obs"], action).amin(1) - TEMPERATURE * log_density
            wanted = REWARD_SCALE * batch["reward"] + batch.discount * future
        errors = critics(batch["obs"], batch["action"]) - wanted[:, None]
        descend(critic_optimizer, (errors**2).mean())

        action, log_density = actor(batch["obs"])
        actor_loss = TEMPERATURE * log_density - critics(batch["obs"], action).amin(1)
        descend(actor_optimizer, actor_loss.mean())
        sr.soft_update(targets, critics, TAU)

    env = gym.make(ENV)
    env.action_space.seed(args.seed)
    fields = sr.fields_for(env)
    with (
        sr.ReplayBuffer(100_000, fields, seed=args.seed) as online,
        sr.ReplayBuffer(100_000, fields, seed=args.seed) as demos,
    ):
        # In a buffer of their own, the demonstrations are never outnumbered or overwritten.
        source = online
        if args.demonstrations:
            score = demonstrate(sr.Recorder(demos, env), args.demonstrations, args.seed)
            print(f"demonstrations of {len(demos)} steps  return {score:5.1f}", flush=True)
            source = sr.Mix([online, demos], shares=[0.5, 0.5])

        recorder = sr.Recorder(online, env)
        obs, _ = recorder.reset(seed=args.seed)
        for step in range(1, args.steps + 1):
            if step <= RANDOM_STEPS:
                action = env.action_space.sample()
            else:
                action = actor(obs)[0].detach().numpy()
            obs, _, terminated, truncated, _ = recorder.step(action)
            if terminated or truncated:
                obs, _ = recorder.reset()

            if step > RANDOM_STEPS:
                learn(source.sample(BATCH_SIZE, n_step=N_STEP, gamma=GAMMA).to("cpu"))
            if step % EVALUATE_EVERY == 0 or step == args.steps:
                score = evaluate(actor, seed=args.seed + step)
                print(f"steps {step:6}  return {score:5.1f}", flush=True)
                if score >= TARGET_RETURN:
                    print(f"reached {TARGET_RETURN}")
                    break


if __name__ == "__main__":
    main()
