"""flashbax on the CPU, with every call under `jit` and its state donated."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flashbax
import jax
import numpy as np

from benchmarks import tapes
from benchmarks.libraries.contender import ALPHA, BETA, WINDOW, WINDOWS, Contender, touch
from benchmarks.tapes import ENVS, Tape
from benchmarks.timing import Call


class Items(Contender):
    """The batch size is part of a flashbax buffer's functions, and not of its state."""

    def __init__(self, tape: Tape, capacity: int, prioritized: bool) -> None:
        super().__init__(tape)
        make = flashbax.make_item_buffer
        if prioritized:
            make = partial(flashbax.make_prioritised_item_buffer, priority_exponent=ALPHA)
        self.make = partial(make, capacity, 1, add_batches=True)
        self.key = jax.random.key(0)
        functions = self.make(1)
        self.add = jax.jit(functions.add, donate_argnums=0)
        self.state = functions.init(jax.tree.map(jax.numpy.asarray, tape.example))
        lap = {name: np.concatenate([step[name] for step in tape.steps]) for name in tape.example}
        part = min(len(tape.steps) * ENVS, capacity)
        for _ in range(-(-capacity // part)):
            self.state = self.add(self.state, {name: rows[:part] for name, rows in lap.items()})
        if prioritized:
            update = jax.jit(functions.set_priorities, donate_argnums=0)
            self.state = update(self.state, np.arange(capacity), tapes.priorities(capacity))

    def sampler(self, batch_size: int) -> Call:
        return self.drawing(self.make(batch_size).sample)

    def drawing(self, sample: Callable[[Any, Any], Any]) -> Call:
        @jax.jit
        def draw(state: Any, key: Any) -> Any:
            key, own = jax.random.split(key)
            return key, touch(sample(state, own).experience)

        def call() -> Any:
            self.key, batch = draw(self.state, self.key)
            batch[0].block_until_ready()
            return batch

        return call

    def learner(self, priorities: np.ndarray) -> Call:
        """Draw and update in one compiled function, as inside a training step."""
        functions, given = self.make(len(priorities)), jax.numpy.asarray(priorities)

        @partial(jax.jit, donate_argnums=0)
        def learn(state: Any, key: Any, priorities: Any) -> Any:
            key, own = jax.random.split(key)
            batch = functions.sample(state, own)
            weights = batch.probabilities**-BETA
            fields = *touch(batch.experience), weights / weights.max()
            return functions.set_priorities(state, batch.indices, priorities), key, fields

        def call() -> Any:
            self.state, self.key, batch = learn(self.state, self.key, given)
            batch[0].block_until_ready()
            return batch

        return call


class Trajectories(Items):
    """Each env's steps lie side by side. Its windows may run from one episode into the next."""

    def __init__(self, tape: Tape, capacity: int, prioritized: bool) -> None:
        Contender.__init__(self, tape)
        steps = capacity // ENVS
        self.functions = flashbax.make_trajectory_buffer(
            ENVS, WINDOWS, WINDOW, 1, WINDOW, max_length_time_axis=steps
        )
        self.key = jax.random.key(0)
        self.state = self.functions.init(jax.tree.map(jax.numpy.asarray, tape.example))
        lap = {
            name: np.stack([step[name] for step in tape.steps[:steps]], 1) for name in tape.example
        }
        add = jax.jit(self.functions.add, donate_argnums=0)
        for _ in range(tape.laps(capacity)):
            self.state = add(self.state, lap)

    def sampler(self, batch_size: int) -> Call:
        return self.drawing(self.functions.sample)
