"""Compression beyond grey games under random play: a trained agent, colour, noise and 3D.

The trained agent's frames come from a checkpoint of examples/atari_apex.py, whose path is in the
variable PONG_CHECKPOINT. The scene needs MuJoCo, and a way to render such as MUJOCO_GL=osmesa.
"""

import os
from functools import cache, partial

import numpy as np

import shmreplay as sr
from benchmarks import tapes
from benchmarks.run import Run
from benchmarks.sections.compression import compare
from benchmarks.tapes import ENVS, Tape

STILL_CAMERA, FOLLOWING_CAMERA = -1, 0
SENSOR_NOISE = 2  # Levels of 255, either way.


def trained_pong(steps: int) -> Tape:
    with sr.ReplayBuffer.load(os.environ["PONG_CHECKPOINT"]) as played:
        newest = sr.ReplayBuffer(min(len(played), 4 * ENVS * steps), played.fields)
        newest.extend_from(played, newest.capacity)
    with newest:
        options = {"cross_episodes": True, "pad": False, "keys": ["obs"], "seed": 0}
        return tapes.of_film(newest.sample_sequences(ENVS, steps, **options)["obs"][:, :, -1])


@cache
def colour_pacman(steps: int) -> Tape:
    return tapes.atari("ms_pacman", steps, grayscale=False)


def noisy_pacman(steps: int) -> Tape:
    """As a good camera would film the game: every value is off by a little, anew in each frame."""
    film = np.stack([step["obs"][:, -1] for step in colour_pacman(steps).steps], 1)
    noise = np.random.default_rng(0).integers(-SENSOR_NOISE, SENSOR_NOISE + 1, film.shape, np.int16)
    return tapes.of_film((film + noise).clip(0, 255).astype(np.uint8))


def cheetah(camera: int, steps: int) -> Tape:
    """Random actions on a chequered floor."""
    import gymnasium as gym

    env = gym.make("HalfCheetah-v5", render_mode="rgb_array", width=84, height=84, camera_id=camera)
    env.action_space.seed(0)
    film = np.empty((ENVS, steps, 84, 84, 3), np.uint8)
    for seed, frames in enumerate(film):
        env.reset(seed=seed)
        for frame in frames:
            env.step(env.action_space.sample())
            frame[:] = env.render()
    env.close()
    return tapes.of_film(film)


def measure(run: Run) -> None:
    long, short = run.sizes.long_pong_steps, run.sizes.pong_steps
    for name, record, steps in (
        ("Pong of a trained agent", trained_pong, long),
        ("Ms. Pac-Man in RGB", colour_pacman, short),
        ("Ms. Pac-Man in RGB with sensor noise", noisy_pacman, short),
        ("HalfCheetah in RGB, still camera", partial(cheetah, STILL_CAMERA), short),
        ("HalfCheetah in RGB, moving camera", partial(cheetah, FOLLOWING_CAMERA), short),
    ):
        try:
            tape = record(steps)
        except Exception as error:
            run.results.not_run[name] = f"{type(error).__name__}: {error}"
        else:
            compare(run, name, tape)
