"""Goal envs whose observations tell where they come from, and models that learn on them."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import DummyVecEnv

from shmreplay.integrations.sb3 import SharedHerReplayBuffer

NUMBER = spaces.Box(-np.inf, np.inf, (1,))


class Walk(gym.Env):
    """Step t of episode e reaches `start + 10 * e + t`. Odd episodes time out, even ones end."""

    observation_space = spaces.Dict(observation=NUMBER, achieved_goal=NUMBER, desired_goal=NUMBER)
    action_space = spaces.Discrete(2)

    def __init__(self, start, lengths):
        self._start, self._lengths, self._episode = start, lengths, -1

    def reset(self, *, seed=None, options=None):
        self._episode, self._steps = self._episode + 1, 0
        return self._obs(), {}

    def step(self, action):
        self._steps += 1
        obs, is_odd = self._obs(), self._episode % 2 == 1
        over = self._steps == self._lengths[self._episode % len(self._lengths)]
        reward = self.compute_reward(obs["achieved_goal"], obs["desired_goal"], {})
        return obs, float(reward), over and not is_odd, over and is_odd, {}

    def compute_reward(self, achieved, desired, info):
        """Not symmetric, so that swapped arguments show."""
        return (achieved - 0.5 * desired)[..., 0] / 8

    def _obs(self):
        place = np.float32([self._start + 10 * self._episode + self._steps])
        return {"observation": -place, "achieved_goal": place, "desired_goal": np.float32([-7])}


def walks():
    return DummyVecEnv([lambda: Walk(0, (4, 1, 3)), lambda: Walk(1000, (2, 5))])


def her_model(env, algorithm=DQN, own=None, **options):
    """`own` has arguments for the algorithm, and `options` are for its buffer."""
    usual = {"buffer_size": 100, "learning_starts": 10_000, "batch_size": 8, "train_freq": 1}
    return algorithm(
        "MultiInputPolicy",
        env,
        policy_kwargs={"net_arch": [4]},
        replay_buffer_class=SharedHerReplayBuffer,
        replay_buffer_kwargs=options,
        seed=0,
        device="cpu",
        **usual | (own or {}),
    )
