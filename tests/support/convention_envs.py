"""Small envs that keep the conventions of libraries which the tests do not install.

Each steps `Logged` envs, whose logs say what really happened.
"""

import collections

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import batch_space

from support.scripted_envs import Costly, Counter, Logged


def logged(*lengths):
    return [Logged(Costly(*np.atleast_1d(each))) for each in lengths]


class Batched:
    """Steps its envs and resets them in one of the three modes. It declares nothing."""

    single_observation_space = Counter.observation_space
    single_action_space = Counter.action_space

    def __init__(self, *lengths, mode="same_step"):
        self.envs, self.num_envs, self.mode = logged(*lengths), len(lengths), mode
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._obs = np.zeros((self.num_envs, 1))
        self._ended = np.zeros(self.num_envs, bool)

    def reset(self, *, seed=None, options=None):
        return self._reset(range(self.num_envs)), {}

    def step(self, actions):
        reward, flags = np.zeros(self.num_envs), np.zeros((2, self.num_envs), bool)
        actions, cost = np.asarray(actions), np.full(self.num_envs, -1.0)
        for index, env in enumerate(self.envs):
            if self.mode == "next_step" and self._ended[index]:
                self._reset([index])
            else:
                self._obs[index], reward[index], *flags[:, index], info = env.step(actions[index])
                cost[index] = info["cost"]
        self._ended, final = flags.any(axis=0), self._obs.copy()
        info = {"cost": cost}
        if self.mode == "same_step" and (ended := self._ended.copy()).any():
            self._reset(np.flatnonzero(ended))
            info = self.info_after_reset(final, cost, ended)
        return self._obs, reward, *flags, info

    def info_after_reset(self, final, cost, ended):
        return {"cost": cost}

    def _reset(self, indices):
        for index in indices:
            self._obs[index], self._ended[index] = self.envs[index].reset()[0], False
        return self._obs


class OldVector(Batched):
    """As Gymnasium 0.29 and gym 0.26: object arrays of each ended env's observation and info."""

    def info_after_reset(self, final, cost, ended):
        observations, infos = np.full((2, self.num_envs), None)
        for index in np.flatnonzero(ended):
            observations[index], infos[index] = final[index], {"cost": cost[index]}
        info = {"cost": np.where(ended, -1, cost), "_cost": np.ones_like(ended)}
        info |= {"final_observation": observations, "_final_observation": ended}
        return info | {"final_info": infos, "_final_info": ended}


class Simulator(Batched, gym.Env):
    """As Isaac Lab: tensors that it overwrites, a dict observation, and one `info` for good."""

    single_observation_space = gym.spaces.Dict(policy=Counter.observation_space)

    def __init__(self, *lengths, mode="same_step", keeps_final=True):
        super().__init__(*lengths, mode=mode)
        self._keeps_final, self._extras = keeps_final, {}

    def reset(self, *, seed=None, options=None, env_ids=None):
        self._reset(range(self.num_envs) if env_ids is None else env_ids.tolist())
        return {"policy": torch.from_numpy(self._obs)}, self._extras

    def step(self, actions):
        *arrays, info = super().step(actions)
        obs, *rest = map(torch.from_numpy, arrays)
        self._extras |= info | {"cost": torch.from_numpy(info["cost"])}
        return {"policy": obs}, *rest, self._extras

    def info_after_reset(self, final, cost, ended):
        final = {"final_obs": {"policy": torch.from_numpy(final)}} if self._keeps_final else {}
        return {"cost": cost} | final


class MaskingSimulator(Batched, gym.Env):
    """As ManiSkill: the whole batch of the step moves under `final_`, and masks say who ended."""

    def reset(self, *, seed=None, options=None):
        chosen = options["env_idx"].tolist() if options else range(self.num_envs)
        return torch.tensor(self._reset(chosen)), {}

    def step(self, actions):
        *arrays, info = super().step(actions)
        return *map(torch.tensor, arrays), info

    def info_after_reset(self, final, cost, ended):
        info = {
            "final_observation": torch.tensor(final),
            "final_info": {"cost": torch.tensor(cost)},
        }
        return info | dict.fromkeys(["_final_observation", "_final_info"], torch.tensor(ended))


class Pool(gym.Env):
    """As EnvPool 0.8: no `num_envs`, one env's spaces, and answers that name their envs.

    Each env answers its calls in order. Which envs answer next is random.
    """

    observation_space = Counter.observation_space
    action_space = Counter.action_space

    def __init__(self, *lengths, batch_size=None):
        self.envs = logged(*lengths)
        self.config = {"num_envs": len(lengths), "batch_size": batch_size or len(lengths)}
        self._is_async = self.config["batch_size"] < len(lengths)
        self._answers = [collections.deque() for _ in lengths]
        self._calls = collections.deque()
        self._elapsed = [None] * len(lengths)
        self._rng = np.random.default_rng(0)

    def reset(self, env_id=None, *, seed=None, options=None):
        env_id = range(len(self.envs)) if env_id is None else env_id
        for index in env_id:
            self._elapsed[index] = None
        self.send(np.zeros(len(env_id)), env_id)
        obs, *_, info = self.recv()
        return obs, info

    def send(self, action, env_id=None):
        if isinstance(action, dict):
            action, env_id = action["action"], action["env_id"]
        env_id = range(len(self.envs)) if env_id is None else env_id
        if np.max(action) >= self.action_space.n:
            raise ValueError("no such action")
        self._calls.append(list(env_id))
        for index, each in zip(env_id, action, strict=True):
            if self._elapsed[index] is None:
                obs, info = self.envs[index].reset()
                result, elapsed = (obs, 0.5, False, False), 0  # Some tasks reward a reset.
            else:
                *result, info = self.envs[index].step(each)
                elapsed = self._elapsed[index] + 1
            self._elapsed[index] = None if any(result[2:]) else elapsed
            self._answers[index].append((*result, info["cost"], elapsed))

    def recv(self):
        ready = [index for index, answers in enumerate(self._answers) if answers]
        if self._is_async:
            env_id = self._rng.choice(ready, self.config["batch_size"], replace=False)
        else:
            env_id = np.array(self._calls.popleft())
        answers = [self._answers[index].popleft() for index in env_id]
        *result, cost, elapsed = map(np.array, zip(*answers, strict=True))
        return *result, {"env_id": env_id.astype(np.int32), "elapsed_step": elapsed, "cost": cost}

    def step(self, action, env_id=None):
        self.send(action, env_id)
        return self.recv()
