"""IMPALA on CartPole: V-trace on unrolls from collector processes, with each step used once."""

import argparse
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import shmreplay as sr

ENVS = 16  # In each collector.
SCALE = np.array([2.0, 2.0, 10.0, 2.0], np.float32)  # Brings the pole's angle up to the rest.
UNROLL = 32
BATCH_SIZE = 16  # Unrolls.
CAPACITY = 3 * BATCH_SIZE * UNROLL  # The collectors get at most three batches ahead.
GAMMA = 0.99
ENTROPY_COST = 0.01
PRINT_EVERY = 25
TARGET_RETURN = 475


def make_envs(count):
    envs = gym.make_vec("CartPole-v1", count)
    return gym.wrappers.vector.TransformObservation(envs, lambda obs: obs * SCALE)


def mlp(outputs):
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


@torch.no_grad()
def collect(collector, buffer, weights):
    torch.set_num_threads(1)
    rng = np.random.default_rng(collector.seed)
    policy, returns = mlp(2), np.zeros(ENVS)
    recorder = sr.Recorder(buffer, make_envs(ENVS))
    obs, _ = recorder.reset(seed=collector.seed)
    while True:
        weights.pull(policy)
        log_probs = policy(torch.from_numpy(obs)).log_softmax(1).numpy()
        action = (log_probs + rng.gumbel(size=log_probs.shape)).argmax(1)
        # Waits here rather than overwrite a step that the learner has not taken.
        obs, reward, terminated, truncated, _ = recorder.step(
            action, log_prob=log_probs[np.arange(ENVS), action]
        )
        returns += reward
        for env in np.flatnonzero(terminated | truncated):
            collector.report(score=returns[env])
            returns[env] = 0


@torch.no_grad()
def vtrace(batch, values, next_values, log_probs):
    """The value targets and the policy's advantages. Everything is shaped (unrolls, steps).

    An unroll runs on into the env's next episode. So each step bootstraps from its own `next_obs`,
    which at a truncation is the final observation, and no trace reaches back past a `first` step.
    """
    ratios = (log_probs - batch["log_prob"]).exp().clamp(max=1)
    errors = batch["reward"] + GAMMA * next_values * ~batch["terminated"] - values
    advantages, trace = torch.empty_like(values), 0
    for step in reversed(range(values.shape[1])):
        advantages[:, step] = ratios[:, step] * (errors[:, step] + GAMMA * trace)
        trace = advantages[:, step] * ~batch.first[:, step]
    # With both ratios clipped at 1, a step's correction of its value is also its advantage.
    return values + advantages, advantages


def loss_of(batch, policy, critic):
    def value(obs):
        return 10 * critic(obs).squeeze(2)

    actions = torch.distributions.Categorical(logits=policy(batch["obs"]))
    log_probs, values = actions.log_prob(batch["action"]), value(batch["obs"])
    targets, advantages = vtrace(batch, values, value(batch["next_obs"]), log_probs)
    gain = advantages * log_probs + ENTROPY_COST * actions.entropy()
    return (0.5 * (targets - values) ** 2 - gain).mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=4_000, help="the most to make")
    parser.add_argument("--collectors", type=int, default=2)
    args = parser.parse_args(argv)

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    policy, critic = mlp(2), mlp(1)
    groups = [{"params": policy.parameters()}, {"params": critic.parameters(), "lr": 3e-3}]
    optimizer = torch.optim.Adam(groups, lr=1e-3, fused=True)
    fields = sr.fields_for(make_envs(ENVS)) | {"log_prob": sr.Field()}
    scores = deque(maxlen=100)

    with (
        sr.ReplayBuffer(CAPACITY, fields) as buffer,
        buffer.reader(UNROLL) as reader,  # Before the collectors, so that it misses nothing.
        sr.SharedWeights(policy) as weights,
        sr.Collectors(collect, args.collectors, args=(buffer, weights), seed=args.seed) as running,
    ):
        for update in range(1, args.updates + 1):
            batch = reader.take(BATCH_SIZE).to("cpu")
            optimizer.zero_grad()
            loss_of(batch, policy, critic).backward()
            optimizer.step()
            weights.publish(policy)

            if update % PRINT_EVERY == 0:
                scores.extend(report["score"] for report in running.reports())
                score, steps = np.mean(scores), update * BATCH_SIZE * UNROLL
                print(f"update {update:5}  steps {steps:8}  return {score:5.1f}", flush=True)
                if score >= TARGET_RETURN:
                    print(f"reached {TARGET_RETURN}")
                    break


if __name__ == "__main__":
    main()
