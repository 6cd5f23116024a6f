"""Recurrent DQN on CartPole without velocities: refreshed states, burn-in, sequence priorities."""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import shmreplay as sr

ENVS = 16
EPSILON = np.geomspace(0.4, 0.02, ENVS)  # Each env explores at a rate of its own.
POSITIONS = [0, 2]  # Of the cart and the pole; the velocities are at 1 and 3.
SCALE = np.array([2.0, 20.0], np.float32)
STATE_SIZE = 64
BURN_IN = 4
LENGTH = 8
BATCH_SIZE = 32
GAMMA = 0.98
LAMBDA = 0.8
MAX_SHARE = 0.9  # A window's priority mixes its largest and its mean error, as in R2D2.
MIN_SIZE = 1_000
TAU = 0.04
EVALUATE_EVERY = 500
TARGET_RETURN = 475


def make_envs(count):
    return gym.wrappers.vector.TransformObservation(
        gym.make_vec("CartPole-v1", count),
        lambda obs: obs[:, POSITIONS] * SCALE,
        single_observation_space=gym.spaces.Box(-np.inf, np.inf, (len(POSITIONS),)),
    )


class Network(nn.Module):
    def __init__(self, remembers):
        super().__init__()
        self.remembers = remembers
        self.cell = nn.GRUCell(len(POSITIONS), STATE_SIZE)
        self.values = nn.Sequential(nn.Linear(STATE_SIZE, 64), nn.ReLU(), nn.Linear(64, 2))

    def forward(self, obs, state):
        """The state after seeing `obs`."""
        return self.cell(obs, state if self.remembers else None)

    @torch.no_grad()
    def act(self, obs, state):
        state = self(torch.from_numpy(obs), state)
        return self.values(state).argmax(1).numpy(), state

    def unroll(self, batch):
        """The state after each step past the burn-in, shaped (batch, LENGTH, STATE_SIZE)."""
        # Before an episode's first row a window holds zeros, which is also the initial state.
        state = batch["state"][:, 0]
        with torch.no_grad():
            for step in range(BURN_IN):
                state = self(batch["obs"][:, step], state) * batch.mask[:, step, None]
        states = []
        for obs in batch["obs"][:, BURN_IN:].unbind(1):
            state = self(obs, state)
            states.append(state)
        return torch.stack(states, 1)

    def next_values(self, batch, states):
        after = self(batch["next_obs"][:, BURN_IN:].flatten(0, 1), states.flatten(0, 1))
        return self.values(after.view_as(states))


def td_errors(network, target, batch, states):
    """Errors against lambda-returns, shaped (batch, LENGTH), with zeros for missing steps."""
    action, reward, terminated = (
        batch[name][:, BURN_IN:] for name in ("action", "reward", "terminated")
    )
    mask = batch.mask[:, BURN_IN:]
    taken = network.values(states).gather(2, action[..., None]).squeeze(2)
    with torch.no_grad():
        best = network.next_values(batch, states).argmax(2, keepdim=True)
        future = target.next_values(batch, target.unroll(batch)).gather(2, best).squeeze(2)
        discount = GAMMA * ~terminated
        wanted = reward + discount * future
        carried = LAMBDA * discount[:, :-1] * mask[:, 1:]
        for step in reversed(range(LENGTH - 1)):
            wanted[:, step] += carried[:, step] * (wanted[:, step + 1] - future[:, step])
    return (wanted - taken) * mask


def refresh_states(buffer, batch, states):
    """Replace states that an older network left. The one after a step is the next row's."""
    buffer.update(batch.ids[:, BURN_IN + 1 :], state=states[:, :-1])


def evaluate(network, seed, episodes=100):
    envs = make_envs(episodes)
    obs, _ = envs.reset(seed=seed)
    state = torch.zeros(episodes, STATE_SIZE)
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    while playing.any():
        action, state = network.act(obs, state)
        obs, reward, terminated, truncated, _ = envs.step(action)
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return returns.mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=5_000, help="the most to make")
    parser.add_argument("--memoryless", action="store_true", help="forget the state at each step")
    args = parser.parse_args(argv)

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    rng = np.random.default_rng(args.seed)
    network = Network(remembers=not args.memoryless)
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), lr=2e-3, fused=True)

    envs = make_envs(ENVS)
    fields = sr.fields_for(envs) | {"state": sr.Field(STATE_SIZE, mutable=True)}
    with sr.ReplayBuffer(50_000, fields, priority=sr.Proportional(), seed=args.seed) as buffer:
        recorder = sr.Recorder(buffer, envs)
        obs, _ = recorder.reset(seed=args.seed)
        state = torch.zeros(ENVS, STATE_SIZE)
        updates = 0
        while updates < args.updates:
            action, next_state = network.act(obs, state)
            action = np.where(rng.random(ENVS) < EPSILON, rng.integers(2, size=ENVS), action)
            obs, *_ = recorder.step(action, state=state)
            state = next_state
            state[recorder.ids < 0] = 0  # These envs stored no row: the step only reset them.
            if len(buffer) < MIN_SIZE:
                continue

            batch = buffer.sample_sequences(BATCH_SIZE, LENGTH, burn_in=BURN_IN).to("cpu")
            states = network.unroll(batch)
            errors = td_errors(network, target, batch, states)
            optimizer.zero_grad()
            (batch.weights[:, None] * errors**2).mean().backward()
            optimizer.step()
            sizes = errors.detach().abs()
            mean = sizes.sum(1) / batch.mask[:, BURN_IN:].sum(1)
            priorities = MAX_SHARE * sizes.amax(1) + (1 - MAX_SHARE) * mean
            buffer.update_priorities(batch.ids[:, BURN_IN], priorities)
            refresh_states(buffer, batch, states)
            sr.soft_update(target, network, TAU)
            updates += 1

            if updates % EVALUATE_EVERY == 0 or updates == args.updates:
                # The target averages the recent networks, so it plays more steadily than they do.
                score = evaluate(target, seed=args.seed + updates)
                steps = buffer.stats()["added"]
                print(f"update {updates:6}  steps {steps:7}  return {score:5.1f}", flush=True)
                if score >= TARGET_RETURN:
                    print(f"reached {TARGET_RETURN}")
                    break


if __name__ == "__main__":
    main()
