"""Envs whose every transition is known in advance."""

import itertools

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Shows 0, 1, 2, ... and begins each later episode at the next hundred.

    Episodes of even length terminate and the others are truncated.
    """

    observation_space = spaces.Box(0, np.inf, (1,), np.float64)
    action_space = spaces.Discrete(1000)

    def __init__(self, *lengths):
        self._episodes = enumerate(itertools.cycle(lengths))
        self._obs = np.zeros(1)

    def reset(self, *, seed=None, options=None):
        episode, self._length = next(self._episodes)
        self._obs[0] = 100 * episode
        return self._obs.copy(), {}

    def step(self, action):
        self._obs += 1
        over = bool(self._obs[0] % 100 == self._length)
        even = self._length % 2 == 0
        return self._obs.copy(), float(action), over and even, over and not even, {}


class Costly(Counter):
    """Its info has a cost: a half more than the step's observation, and -1 after a reset."""

    def reset(self, *, seed=None, options=None):
        return super().reset()[0], {"cost": -1.0}

    def step(self, action):
        obs, *rest, _ = super().step(action)
        return obs, *rest, {"cost": float(obs[0]) + 0.5}


class Logged(gym.Wrapper):
    """Keeps the transitions that the env itself saw, beneath any vector env."""

    def __init__(self, env):
        super().__init__(env)
        self.log = []

    def reset(self, **kwargs):
        obs, info = super().reset(**kwargs)
        self._obs, self._first = np.copy(obs), True
        return obs, info

    def step(self, action):
        obs, reward, terminated, truncated, info = result = super().step(action)
        row = {"obs": self._obs, "action": np.copy(action), "next_obs": np.copy(obs)}
        row |= {"reward": reward, "terminated": terminated, "truncated": truncated}
        self.log.append(info | row | {"first": self._first})
        self._obs, self._first = row["next_obs"], False
        return result


class Mixed(gym.Env):
    """Every kind of space that can be stored. Each observation follows from its `count`."""

    observation_space = spaces.Dict(
        count=spaces.Discrete(2**60, start=-5),
        image=spaces.Box(0, 255, (2, 3, 3), np.uint8),
        pair=spaces.Tuple((spaces.MultiBinary((2, 2)), spaces.MultiDiscrete([7, 3]))),
    )
    action_space = spaces.Tuple(
        (spaces.MultiDiscrete([3, 4]), spaces.Dict(push=spaces.Box(-1, 1, (2,), np.float32)))
    )

    def __init__(self, length):
        self._length = length
        self._count = 2**53

    @staticmethod
    def show(count):
        count = int(count)
        bits = np.array([[count % 2, 1], [0, count // 2 % 2]], np.int8)
        return {
            "count": count,
            "image": np.full((2, 3, 3), count % 251, np.uint8),
            "pair": (bits, np.array([count % 7, count % 3])),
        }

    def reset(self, *, seed=None, options=None):
        self._count += 100
        self._last = self._count + self._length
        return self.show(self._count), {}

    def step(self, action):
        self._count += 1
        reward = action[0][1] + action[1]["push"][0]
        return self.show(self._count), reward, self._count == self._last, False, {}
