"""Random rows of several layouts, written to a buffer and to its model alike."""

from dataclasses import dataclass

import numpy as np

import shmreplay as sr
from support.model import Model, continues, flagged, flatten

ENVS = 3
FRAME = (2, 3)
GOALS = ("achieved_goal", "desired_goal")


@dataclass
class Layout:
    stack: int = 0  # Of shared frames; 0 is a plain field.
    axis: int = 0
    nested: bool = False
    agents: tuple = ()
    reward: tuple = ()
    reward_dtype: str = "float32"
    frame: tuple = FRAME
    compress: bool = False
    mutable: bool = False  # The reward and both actions.

    def fields(self):
        shape = self.join([np.zeros(self.frame)] * max(self.stack, 1)).shape
        obs = sr.Field(shape, "uint8")
        if self.stack:
            obs = sr.Frames(
                shape, stack=self.stack, axis=self.axis, spare=0, compress=self.compress
            )
        if self.nested:
            obs = {"scout": {"camera": obs}} | dict.fromkeys(GOALS, sr.Field(2, "float64"))
        return {
            "obs": obs,
            "action": sr.Field((), "int64", mutable=self.mutable),
            "reward": sr.Field(self.reward, self.reward_dtype, mutable=self.mutable),
            "next_obs": obs,
            "next_action": sr.Field((), "int16", mutable=self.mutable),
            "terminated": sr.Field(self.agents, "bool"),
            "truncated": sr.Field(self.agents, "float32"),
        }

    def join(self, frames):
        return np.concatenate(frames, self.axis).astype(np.uint8)


LAYOUTS = {
    "plain": Layout(reward_dtype="int32"),
    "single frames": Layout(stack=1),
    "channels first": Layout(stack=4),
    "channels last": Layout(stack=3, axis=-1),
    "agents": Layout(stack=2, nested=True, agents=(2,), reward=(2,)),
    "team reward": Layout(nested=True, agents=(2,)),
    "compressed": Layout(stack=3, axis=-1, nested=True, compress=True, frame=(40, 50)),
    "mutable": Layout(stack=2, nested=True, reward=(2,), compress=True, mutable=True),
}


class Env:
    """Makes rows whose stacks slide, stand still, restart under three paddings, or jump."""

    def __init__(self, layout, random):
        self.layout, self.random, self.frames = layout, random, []
        self.reset()

    def frame(self):
        """Noise, or a flat colour or the last frame with a few dots: each packs its own way."""
        shape, kind = self.layout.frame, self.random.integers(4)
        if shape == FRAME or not kind:
            return self.random.integers(0, 256, shape)
        frame = self.frames[-1].copy() if kind > 1 and self.frames else np.full(shape, 9)
        frame.flat[self.random.integers(frame.size, size=6)] = self.random.integers(0, 256, 6)
        return frame

    def reset(self):
        frame = self.frame()
        padding = [lambda: 0 * frame, lambda: frame, self.frame][self.random.integers(3)]
        self.frames = [*(padding() for _ in range(self.layout.stack - 1)), frame]
        self.vector = self.random.normal(size=2)

    def observe(self):
        image = self.layout.join(self.frames)
        goals = dict(zip(GOALS, (self.vector + self.frames[-1][0, 0], self.vector), strict=True))
        return {"scout": {"camera": image}, **goals} if self.layout.nested else image

    def step(self):
        random, layout = self.random, self.layout
        if random.random() < 0.06:
            self.reset()
        elif random.random() < 0.03:
            self.vector = self.vector + 1
        obs = self.observe()
        self.frames = [*self.frames[1:], self.frames[-1] if random.random() < 0.2 else self.frame()]
        if random.random() < 0.03:
            self.reset()
        chance = 0.25 if layout.agents else 0.1
        row = {
            "obs": obs,
            "action": random.integers(2**62),
            "reward": np.asarray(random.integers(-8, 9, layout.reward), layout.reward_dtype),
            "next_obs": self.observe(),
            "next_action": np.int16(random.integers(1000)),
            "terminated": np.asarray(random.random(layout.agents) < chance),
            "truncated": np.asarray(-2 * (random.random(layout.agents) < chance), np.float32),
        }
        if flagged(flatten(row)) and random.random() < 0.8:
            self.reset()
        return row


def stacked(rows):
    if not isinstance(rows[0], dict):
        return np.stack(rows)
    return {name: stacked([row[name] for row in rows]) for name in rows[0]}


class Pair:
    """A buffer and its model, written to together."""

    def __init__(self, buffer, layout, priority, random):
        self.layout, self.priority, self.random = layout, priority, random
        self.model = Model(buffer.capacity, getattr(priority, "initial", "max_seen"))
        self.envs = {}
        self.open(buffer)

    def open(self, buffer):
        self.buffer = buffer
        self.writers = {mode: buffer.writer(ENVS, autoreset=mode) for mode in (None, "next_step")}
        self.resetting = set()
        self.model.newest.clear()

    def write(self, call, streams, given):
        for stream in streams:
            if stream not in self.envs:
                self.envs[stream] = Env(self.layout, self.random)
        rows = [self.envs[stream].step() for stream in streams]
        self.end_after_old_frames(streams, rows)
        priority = None
        if self.priority and given != "none":
            priority = self.random.integers(0, 12, len(rows) if given == "each" else ()) / 4
        expected = self.model.default_priority() if priority is None else priority
        ids = np.atleast_1d(call(rows, priority))
        assert ids.dtype == np.int64
        for stream, row_id, row, value in zip(
            streams, ids, rows, np.broadcast_to(expected, len(rows)), strict=True
        ):
            if stream in self.resetting:
                assert row_id == -1
                self.resetting.remove(stream)
                continue
            self.model.add(stream, int(row_id), flatten(row), float(value))
            if stream[0] == "next_step" and flagged(flatten(row)):
                self.resetting.add(stream)

    def end_after_old_frames(self, streams, rows):
        """A reset without a flag needs `end_episode` once the env's last plain frames are gone."""
        model, is_plain = self.model, self.layout.stack and not self.layout.compress
        for stream in dict.fromkeys(streams) if is_plain else ():
            before, row = model.newest.get(stream), flatten(rows[streams.index(stream)])
            is_old = before and before.id <= model.issued[-1] + len(rows) - model.capacity
            if is_old and not before.ends and not continues(before.values, row):
                model.end_episode(stream)
                if stream == "own":
                    self.buffer.end_episode()
                else:
                    self.writers[stream[0]].end_episode([stream[1]])

    def add(self, given):
        self.write(lambda rows, p: self.buffer.add(**rows[0], priority=p), ["own"], given)

    def extend(self, count, given):
        self.write(
            lambda rows, p: self.buffer.extend(stacked(rows), priority=p), ["own"] * count, given
        )

    def step(self, mode, env_ids, given):
        def call(rows, priority):
            return self.writers[mode].add(stacked(rows), priority=priority, env_ids=env_ids)

        self.write(call, [(mode, env) for env in env_ids or range(ENVS)], given)
