"""A collector that plays real Atari and reports each stack that the env returned."""

import zlib

import numpy as np
from ale_py.vector_env import AtariVectorEnv

import shmreplay as sr

ENVS = 2


def play(collector, buffer, steps):
    game, mode = [("pong", "NextStep"), ("breakout", "SameStep")][collector.index]
    env = AtariVectorEnv(
        game, ENVS, num_threads=1, autoreset_mode=mode, max_num_frames_per_episode=400
    )
    rng = np.random.default_rng(collector.seed)
    recorder = sr.Recorder(buffer, env)
    obs, _ = recorder.reset(seed=collector.seed)
    for _ in range(steps):
        before = obs
        obs, _, terminated, truncated, info = recorder.step(rng.integers(4, size=ENVS))
        for index, row in enumerate(recorder.ids):
            ended = terminated[index] or truncated[index]
            after = info["final_obs"] if ended and mode == "SameStep" else obs
            stacks = zlib.compress(before[index].tobytes() + after[index].tobytes(), 1)
            collector.report(row=row, stream=(collector.index, index), stacks=stacks)
