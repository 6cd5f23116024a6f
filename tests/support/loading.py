"""What the tests of the `Loader` share: buffers of pictures, and comparing whole batches."""

import threading

import numpy as np

import shmreplay as sr
from shmreplay.batch import ATTRIBUTES, map_arrays
from shmreplay.support import nested

SCREEN = sr.Frames((4, 6, 8), stack=4)
FRAME_BYTES = 48
PLENTY = 2**24


def loader_threads():
    return [x for x in threading.enumerate() if x.name.startswith("shmreplay-loader")]


def on_host(batch):
    return map_arrays(batch, lambda x: x if isinstance(x, np.ndarray) else x.cpu().numpy())


def contents(batch):
    """The type and bytes of every array of a batch, by name."""
    batch = on_host(batch)
    whole = {"fields": dict(batch), **{name: getattr(batch, name) for name in ("ids", *ATTRIBUTES)}}
    return {
        path: None if array is None else (array.dtype, array.shape, array.tobytes())
        for path, array in nested.leaves(whole)
    }


def by_number(number):
    """As a loader's `seed`, it makes batch n the one that `seed=n` draws."""
    return number


def plain_draw(source, batch_size, number, **sampling):
    method = source.sample_sequences if "length" in sampling else source.sample
    return method(batch_size, seed=number, **sampling)


def goal_reward(achieved, desired, info):
    return (achieved == desired).reshape(len(achieved), -1).all(axis=1)


class Film:
    """Plays episodes into a buffer whose `obs` are stacks of random frames, beside two goals."""

    def __init__(self, make_buffer, capacity=200, seed=0, priority=None, **parts):
        goals = dict.fromkeys(["achieved_goal", "desired_goal"], sr.Field((), "int64"))
        self.parts = goals | (parts or {"screen": SCREEN})
        fields = {"obs": self.parts, "next_obs": self.parts}
        fields |= {"reward": sr.Field(), "done": sr.Field((), bool)}
        self.buffer = make_buffer(capacity, fields, priority=priority)
        self._rng = np.random.default_rng(seed)

    def play(self, *lengths):
        for length in lengths:
            seen = {name: self._stacks(field, length + 1) for name, field in self.parts.items()}
            self.buffer.extend(
                obs={name: stacks[:-1] for name, stacks in seen.items()},
                next_obs={name: stacks[1:] for name, stacks in seen.items()},
                reward=self._rng.integers(9, size=length),
                done=np.arange(length) == length - 1,
            )
        return self.buffer

    def _stacks(self, field, count):
        if not isinstance(field, sr.Frames):
            return self._rng.integers(1, 4, (count, *field.shape))
        shape, axis = list(field.shape), field.axis % len(field.shape)
        shape[axis] //= field.stack
        frames = self._rng.integers(1, 127, (count + field.stack - 1, *shape)).astype(field.dtype)
        return np.concatenate([frames[k : k + count] for k in range(field.stack)], axis + 1)
