"""Random histories of every write and every read, compared with a naive model."""

import inspect
import tempfile

import numpy as np
import pytest
from hypothesis import note, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from numpy.testing import assert_allclose, assert_array_equal
from support.mirrored_writes import ENVS, LAYOUTS, Pair
from support.model import flatten

import shmreplay as sr

PRIORITIES = [
    sr.Proportional(alpha=1, eps=0),
    None,
    sr.Proportional(alpha=0.5, eps=0, normalize="buffer", initial="max_stored"),
    sr.Proportional(alpha=0.6, eps=0.1, normalize="buffer"),
    sr.Rank(refresh_every=1),
    sr.Rank(normalize="buffer", refresh_every=3),
]
GIVEN = st.sampled_from(["each", "none", "one"])
MODES = st.sampled_from([None, "next_step"])
ENV_IDS = st.none() | st.lists(st.integers(0, ENVS - 1), min_size=1, unique=True)
LATEST = st.none() | st.integers(1, 30)

# Each way of reading gets the arguments that it names from here.
READ_ARGUMENTS = {
    "size": [1, 2, 3, 8, 20],
    "beta": [0.4, 1.0, 0.0],
    "replace": [True, False],
    "latest": [None, None, None, 1, 4, 30],
    "keys": [None, None, ["obs"], ["truncated", "next_obs"], ["reward", "action"]],
    "n_step": [{}, {"gamma": 0.0}, {"n_step": 2, "gamma": 1.0}, {"n_step": 5, "gamma": 0.5}],
    "length": [1, 2, 6],
    "burn_in": [0, 1, 3],
    "cross_episodes": [False, True],
    "whole": [False, True],
    "shuffle": [True, False],
    "drop_last": [False, True],
}


class BufferMachine(RuleBasedStateMachine):
    def __init__(self, layout):
        super().__init__()
        self.layout, self.pairs = layout, []

    def teardown(self):
        for pair in self.pairs:
            pair.buffer.close()

    @property
    def buffer(self):
        return self.pair.buffer

    @initialize(
        capacity=st.sampled_from([17, 40, 5, 2, 1]),
        priority=st.sampled_from(PRIORITIES),
        seed=st.integers(0, 1000),
    )
    def create(self, capacity, priority, seed):
        self.priority, self.random = priority, np.random.default_rng(seed)
        for size in (capacity, 11):
            buffer = sr.ReplayBuffer(size, self.layout.fields(), priority=priority, seed=seed)
            self.pairs.append(Pair(buffer, self.layout, priority, self.random))
        self.pair, self.other = self.pairs
        self.model = self.pair.model

    @rule(given=GIVEN)
    def add(self, given):
        self.pair.add(given)

    @rule(count=st.integers(1, 20), given=GIVEN)
    def extend(self, count, given):
        self.pair.extend(count, given)

    @rule(mode=MODES, env_ids=ENV_IDS, given=GIVEN, steps=st.integers(1, 5))
    def step_envs(self, mode, env_ids, given, steps):
        for _ in range(steps):
            self.pair.step(mode, env_ids, given)

    @rule()
    def end_episode(self):
        self.buffer.end_episode()
        self.model.end_episode("own")

    @rule(mode=MODES, env_ids=ENV_IDS)
    def end_episodes_of_envs(self, mode, env_ids):
        self.pair.writers[mode].end_episode(env_ids)
        for env in env_ids or range(ENVS):
            self.model.end_episode((mode, env))
            self.pair.resetting.discard((mode, env))

    @precondition(lambda self: len(self.model.rows) > self.model.capacity // 2)
    @rule()
    def clear(self):
        self.buffer.clear()
        self.model.rows.clear()

    @rule(steps=st.integers(0, 4), latest=LATEST, end=st.booleans())
    def extend_from(self, steps, latest, end):
        for _ in range(steps):
            self.other.step(None, None, "each")
        if end:
            self.other.writers[None].end_episode([0])
            self.other.model.end_episode((None, 0))
        rows = self.other.model.newest_rows(latest)
        self.buffer.extend_from(self.other.buffer, latest)
        if rows:
            end = int(self.buffer.ids()[-1]) + 1
            self.model.merge(rows, range(end - len(rows), end))

    @rule()
    def save_and_load(self):
        with tempfile.TemporaryDirectory() as directory, self.buffer as old:
            old.save(f"{directory}/replay.npz")
            self.pair.open(sr.ReplayBuffer.load(f"{directory}/replay.npz", seed=0))

    @precondition(lambda self: self.priority and self.model.issued)
    @rule(count=st.integers(1, 12))
    def update_priorities(self, count):
        ids = self.random.choice([-1, *self.model.issued[-self.model.capacity - 3 :]], count)
        values = self.random.integers(0, 40, count) / 4
        held = [(i, value) for i, value in zip(ids, values, strict=True) if i in self.model.rows]
        assert self.buffer.update_priorities(ids, values) == len(held)
        for row_id, value in held:
            self.model.give(self.model.rows[row_id], value)

    @invariant()
    def holds_the_same_rows(self):
        assert self.buffer.ids().tolist() == list(self.model.rows)
        assert len(self.buffer) == len(self.model.rows)
        stats = self.buffer.stats()
        assert {name: stats[name] for name in self.model.counters} == self.model.counters
        if self.priority:
            stored = {i: row.priority for i, row in self.model.rows.items()}
            expected = [stored.get(i, np.nan) for i in self.model.issued]
            assert_array_equal(self.buffer.priorities(self.model.issued), expected)

    def compare(self, batch, rows, keys):
        """`rows` holds each row's values, or None for padding, in the batch's order."""
        leaves = flatten(batch)
        fields = flatten(self.layout.fields())
        assert set(leaves) == {path for path in fields if keys is None or path[0] in keys}
        for path, array in leaves.items():
            field = fields[path]
            assert array.shape == batch.ids.shape + field.shape
            blank = np.zeros(field.shape, field.dtype)
            expected = [values[path] if values else blank for values in rows]
            assert np.array_equal(array.ravel(), np.ravel(expected)), path
            summed = path == ("reward",) and batch.discount is not None
            assert array.dtype == ("float32" if summed else field.dtype)

    def check_rows(self, batch, keys, n_step=1, gamma=None):
        rows = [self.model.rows[row_id] for row_id in batch.ids]
        assert batch.mask is None and batch.first is None
        if gamma is None:
            assert batch.steps is None and batch.discount is None
            self.compare(batch, [row.values for row in rows], keys)
            return
        values, steps, discounts = zip(
            *(self.model.n_step(row, n_step, gamma) for row in rows), strict=True
        )
        self.compare(batch, values, keys)
        assert batch.steps.tolist() == list(steps)
        assert_array_equal(batch.discount, np.array(discounts), strict=True)

    def check_windows(self, batch, keys, burn_in, length, cross_episodes):
        windows = [
            self.model.window(self.model.rows[anchor], burn_in, length, cross_episodes)
            for anchor in batch.ids[:, burn_in]
        ]
        assert batch.ids.tolist() == [[row.id if row else -1 for row in run] for run in windows]
        assert batch.mask.tolist() == [[bool(row) for row in run] for run in windows]
        assert batch.first.tolist() == [[bool(row and row.first) for row in run] for run in windows]
        self.compare(batch, [row and row.values for run in windows for row in run], keys)

    def masses(self, latest):
        """By id, of the rows that may be drawn; ranks are left to their own tests."""
        rows, priority = self.model.newest_rows(latest), self.priority
        if latest or not isinstance(priority, sr.Proportional):
            return {row.id: 1.0 for row in rows}
        masses = {row.id: (row.priority + priority.eps) ** priority.alpha for row in rows}
        return {row_id: mass for row_id, mass in masses.items() if mass}

    def draw(self, call, size, available, replace):
        if available < (1 if replace else size):
            with pytest.raises(sr.EmptyError):
                call()
            return None
        self.model.counters["sampled"] += size
        return call()

    def check_draws(self, ids, weights, size, beta, replace, latest):
        masses = self.masses(latest)
        assert len(ids) == size and set(ids) <= set(masses)
        assert replace or len(set(ids)) == size
        if isinstance(self.priority, sr.Rank) and not latest:
            assert np.all((weights > 0) & (weights <= 1 + 1e-6))
            return
        drawn = np.array([masses[row_id] for row_id in ids])
        over_buffer = self.priority and self.priority.normalize == "buffer"
        smallest = min(masses.values()) if over_buffer else drawn.min()
        assert_allclose(weights, (drawn / smallest) ** -beta, rtol=1e-4)

    @invariant()
    def reads_agree(self):
        """Only some after each step, so that the readers' private indexes also fall behind."""
        reads = [self.sample, self.sample_sequences_by_step, self.sample_sequences_by_episode] * 2
        for _ in range(2):
            read = self.pick([*reads, self.get, self.latest, self.epoch, self.sample_starts])
            names = inspect.signature(read).parameters
            arguments = {name: self.pick(READ_ARGUMENTS[name]) for name in names}
            note(f"{read.__name__}({arguments})")
            read(**arguments)

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def sample(self, size, n_step, keys, beta, replace, latest):
        options = {"beta": beta, "replace": replace, "latest": latest}
        batch = self.draw(
            lambda: self.buffer.sample(size, keys=keys, **options, **n_step),
            size,
            len(self.masses(latest)),
            replace,
        )
        if batch is not None:
            self.check_draws(batch.ids, batch.weights, size, **options)
            self.check_rows(batch, keys, **n_step)

    def sample_sequences_by_step(
        self, size, beta, replace, latest, length, burn_in, cross_episodes, keys
    ):
        shape = {
            "length": length,
            "burn_in": burn_in,
            "cross_episodes": cross_episodes,
            "keys": keys,
        }
        options = {"beta": beta, "replace": replace, "latest": latest}
        batch = self.draw(
            lambda: self.buffer.sample_sequences(size, **shape, **options),
            size,
            len(self.masses(latest)),
            replace,
        )
        if batch is not None:
            self.check_draws(batch.ids[:, burn_in], batch.weights, size, **options)
            self.check_windows(batch, **shape)

    def sample_sequences_by_episode(
        self, size, whole, length, burn_in, cross_episodes, replace, keys
    ):
        episodes = self.model.finished_episodes()
        length, cross_episodes = (None, False) if whole else (length, cross_episodes)
        shape = {"burn_in": burn_in, "cross_episodes": cross_episodes, "keys": keys}
        batch = self.draw(
            lambda: self.buffer.sample_sequences(
                size, length, by="episode", replace=replace, **shape
            ),
            size,
            len(episodes),
            replace,
        )
        if batch is None:
            return
        by_anchor = {
            row.id: episode
            for episode in episodes
            for row in episode[: max(1, len(episode) - (length or len(episode)) + 1)]
        }
        drawn = [by_anchor[anchor] for anchor in batch.ids[:, burn_in]]
        assert replace or len({episode[0] for episode in drawn}) == size
        assert batch.weights.tolist() == [1] * size
        self.check_windows(batch, length=length or max(map(len, drawn)), **shape)

    def get(self, n_step, keys):
        if not self.model.rows:
            return
        ids = self.random.permutation([*self.model.rows, max(self.model.rows)])
        batch = self.buffer.get(ids, keys=keys, **n_step)
        assert_array_equal(batch.ids, ids)
        self.check_rows(batch, keys, **n_step)
        for gone in [i for i in self.model.issued if i not in self.model.rows][-1:]:
            with pytest.raises(KeyError):
                self.buffer.get([*ids, gone])

    def latest(self, latest, keys):
        batch = self.buffer.latest(latest, keys=keys)
        assert batch.ids.tolist() == [row.id for row in self.model.newest_rows(latest)]
        self.check_rows(batch, keys)

    def epoch(self, size, shuffle, drop_last, keys):
        batches = list(self.buffer.epoch(size, shuffle=shuffle, drop_last=drop_last, keys=keys))
        whole, rest = divmod(len(self.model.rows), size)
        sizes = [size] * whole + [rest] * (rest > 0 and not drop_last)
        assert [len(batch.ids) for batch in batches] == sizes
        ids = [row_id for batch in batches for row_id in batch.ids]
        assert len(set(ids)) == len(ids)
        assert shuffle or ids == list(self.model.rows)[: len(ids)]
        for batch in batches:
            self.check_rows(batch, keys)

    def sample_starts(self, size, keys):
        starts = [row.id for row in self.model.rows.values() if row.first]
        assert sorted(self.buffer.sample_starts().ids) == starts
        if not starts:
            with pytest.raises(sr.EmptyError):
                self.buffer.sample_starts(size)
            return
        batch = self.buffer.sample_starts(size, keys=keys)
        assert len(batch.ids) == size and set(batch.ids) <= set(starts)
        self.check_rows(batch, keys)


@pytest.mark.filterwarnings("ignore:.*break")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_buffer_agrees_with_the_model(layout):
    run_state_machine_as_test(
        lambda: BufferMachine(LAYOUTS[layout]),
        settings=settings(max_examples=16, stateful_step_count=30),
    )
