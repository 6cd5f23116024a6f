"""Small Stable-Baselines3 models, and a comparison of two buffers' contents."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env

from shmreplay.integrations.sb3 import SharedReplayBuffer

BOX = spaces.Box(-1, 1, (3,))
NESTED = spaces.Dict(
    image=spaces.Box(0, 9, (2, 4, 4), np.uint8), cell=spaces.Discrete(5), vector=BOX
)
PARTS = ("observations", "actions", "next_observations", "dones", "rewards", "discounts")


class Random(gym.Env):
    """Draws from its spaces. Episodes end at random, or after five steps, or both at once."""

    def __init__(self, observation_space=BOX, action_space=BOX):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = copy.deepcopy(action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self._steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self._steps += 1
        reward, terminated = self.np_random.normal(0, 9), self.np_random.random() < 0.2
        return self.observation_space.sample(), reward, terminated, self._steps == 5, {}


def envs(count=3, observation_space=BOX, action_space=BOX):
    return make_vec_env(lambda: Random(observation_space, action_space), count, seed=0)


def model_on(env, algorithm=SAC, buffer_size=50, learning_starts=10_000, own=None, **options):
    """`own` has arguments for the algorithm, and `options` are for its buffer."""
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    return algorithm(
        policy,
        env,
        buffer_size=buffer_size,
        learning_starts=learning_starts,
        batch_size=8,
        policy_kwargs={"net_arch": [4]},
        replay_buffer_class=SharedReplayBuffer,
        replay_buffer_kwargs=options,
        seed=0,
        device="cpu",
        **own or {},
    )


def mirror(model, kind, **options):
    """One of Stable-Baselines3's own buffers, which is fed every step that the model stores."""
    where = (model.observation_space, model.action_space, "cpu", model.n_envs)
    theirs, add = kind(model.buffer_size, *where, **options), model.replay_buffer.add

    def add_to_both(*step):
        add(*step)
        theirs.add(*step)
        ours = model.replay_buffer
        assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)

    model.replay_buffer.add = add_to_both
    return theirs


def transitions(buffer, env=None):
    """Every distinct transition, in the order of their bytes, from draws that miss none."""
    np.random.seed(0)
    samples, columns = buffer.sample(2000, env), {}
    for name in PARTS:
        part = getattr(samples, name)
        for key, tensor in sorted(part.items()) if isinstance(part, dict) else [("", part)]:
            if tensor is not None:
                columns[name, key] = tensor.numpy()
    rows = np.hstack([column.reshape(2000, -1) for column in columns.values()])
    _, firsts = np.unique(rows, axis=0, return_index=True)
    return {key: column[firsts] for key, column in columns.items()}


def assert_same_transitions(ours, theirs, env=None, tolerance=0):
    ours, theirs = transitions(ours, env), transitions(theirs, env)
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        assert (ours[key].shape, ours[key].dtype) == (expected.shape, expected.dtype), key
        np.testing.assert_allclose(ours[key], expected, tolerance, tolerance, err_msg=str(key))
