"""Soft actor-critic on Pendulum in one process, where a hand-written buffer would be."""

import argparse
import copy

import gymnasium as gym
import torch
from torch import nn

import shmreplay as sr

MAX_TORQUE = 2.0
RANDOM_STEPS = 500
BATCH_SIZE = 128
N_STEP = 3
GAMMA = 0.98
TAU = 0.02
LEARNING_RATE = 2e-3
TARGET_ENTROPY = -1.0
EVALUATE_EVERY = 1_000
TARGET_RETURN = -200


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(3, 2)

    def forward(self, obs):
        """Draw actions, and give the log density of each."""
        mean, log_std = self.layers(obs).chunk(2, -1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp(), validate_args=False)
        draw = normal.rsample()
        squashed = draw.tanh()
        log_density = normal.log_prob(draw) - torch.log(1 - squashed**2 + 1e-6)
        return MAX_TORQUE * squashed, log_density.sum(-1)

    def best(self, obs):
        return MAX_TORQUE * self.layers(obs)[..., :1].tanh()


class Critics(nn.Module):
    def __init__(self):
        super().__init__()
        self.twins = nn.ModuleList([mlp(4, 1), mlp(4, 1)])

    def forward(self, obs, action):
        inputs = torch.cat([obs, action], 1)
        return torch.cat([twin(inputs) for twin in self.twins], 1)


@torch.no_grad()
def evaluate(actor, seed, episodes=50):
    envs = gym.make_vec("Pendulum-v1", episodes)
    obs, _ = envs.reset(seed=seed)
    total = 0.0
    for _ in range(envs.spec.max_episode_steps):
        obs, reward, *_ = envs.step(actor.best(torch.from_numpy(obs)).numpy())
        total += reward.mean()
    return total


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=30_000, help="the most to take")
    args = parser.parse_args(argv)

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    actor, critics = Actor(), Critics()
    targets = copy.deepcopy(critics)
    log_temperature = nn.Parameter(torch.tensor(-1.0))
    actor_optimizer = torch.optim.Adam(
        [*actor.parameters(), log_temperature], LEARNING_RATE, fused=True
    )
    critic_optimizer = torch.optim.Adam(critics.parameters(), LEARNING_RATE, fused=True)

    def learn(batch):
        temperature = log_temperature.detach().exp()
        with torch.no_grad():
            action, log_density = actor(batch["next_obs"])
            future = targets(batch["next_obs"], action).amin(1) - temperature * log_density
            wanted = batch["reward"] + batch.discount * future  # A time-out still bootstraps.
        errors = critics(batch["obs"], batch["action"]) - wanted[:, None]
        descend(critic_optimizer, (errors**2).mean())

        action, log_density = actor(batch["obs"])
        actor_loss = temperature * log_density - critics(batch["obs"], action).amin(1)
        temperature_loss = -log_temperature * (log_density.detach() + TARGET_ENTROPY)
        descend(actor_optimizer, (actor_loss + temperature_loss).mean())
        sr.soft_update(targets, critics, TAU)

    env = gym.make("Pendulum-v1")
    env.action_space.seed(args.seed)
    obs, _ = env.reset(seed=args.seed)
    with sr.ReplayBuffer(100_000, sr.fields_for(env), seed=args.seed) as buffer:
        for step in range(1, args.steps + 1):
            if step <= RANDOM_STEPS:
                action = env.action_space.sample()
            else:
                action = actor(torch.from_numpy(obs))[0].detach().numpy()
            next_obs, reward, terminated, truncated, _ = env.step(action)
            buffer.add(
                obs=obs,
                action=action,
                reward=reward,
                next_obs=next_obs,
                terminated=terminated,
                truncated=truncated,
            )
            obs = env.reset()[0] if terminated or truncated else next_obs

            if step > RANDOM_STEPS:
                learn(buffer.sample(BATCH_SIZE, n_step=N_STEP, gamma=GAMMA).to("cpu"))
            if step % EVALUATE_EVERY == 0 or step == args.steps:
                score = evaluate(actor, seed=args.seed + step)
                print(f"steps {step:6}  return {score:7.1f}", flush=True)
                if score >= TARGET_RETURN:
                    print(f"reached {TARGET_RETURN}")
                    break


if __name__ == "__main__":
    main()
