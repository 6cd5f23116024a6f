"""What a `Recorder` adds to stepping real Pong."""

from contextlib import closing
from time import perf_counter
from typing import Any

from gymnasium.vector import VectorWrapper

import shmreplay as sr
from benchmarks import tapes
from benchmarks.libraries.ours import Ours
from benchmarks.run import Run
from benchmarks.timing import interleave


class Clocked(VectorWrapper):
    """Times the emulator from inside the recorded step. Two separate runs differ by over 2%."""

    seconds = 0.0

    def step(self, actions: Any) -> Any:
        start = perf_counter()
        outcome = self.env.step(actions)
        self.seconds += perf_counter() - start
        return outcome


def measure(run: Run) -> None:
    tape = tapes.pong(run.sizes.pong_steps)
    with (
        closing(Ours(tape, run.sizes.atari_rows, prioritized=True)) as ours,
        # One emulator thread, as with a collector per core: both sides are then one core's time.
        closing(Clocked(tapes.pong_envs(num_threads=1))) as envs,
    ):
        recorder = sr.Recorder(ours.buffer, envs)
        recorder.reset(seed=0)
        envs.action_space.seed(0)

        def percent_added() -> float:
            total = envs.seconds = 0.0
            while total < run.sizes.long_turn_seconds:
                actions = envs.action_space.sample()
                start = perf_counter()
                recorder.step(actions)
                total += perf_counter() - start
            return 100 * (total / envs.seconds - 1)

        rounds = interleave({"pong": percent_added}, run.sizes.rounds)["pong"]
    run.record("Recorder, 16 Pong envs on one thread", "% of stepping", rounds, limit=2)
