"""Every way of reading a buffer, each compared with what its naive model says."""

import inspect

import numpy as np
import pytest
from hypothesis import note
from numpy.testing import assert_allclose, assert_array_equal

import shmreplay as sr
from support.model import flatten

ACHIEVED = ("next_obs", "achieved_goal")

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
    "pad": [True, True, False],
    "seed": [None, None, 0, 2**70],
    "future": [sr.Future(), sr.Future(["obs"], steps=2), sr.Future(["reward"], discount=0.6)],
    "strategy": ["future", "final", "episode"],
    "share": [0.0, 0.5, 0.8, 1.0],
    "shares": [(1, 1), (1, 3), (1, 0)],
    "shuffle": [True, False],
    "drop_last": [False, True],
}


class Reads:
    """For a class with `buffer`, `model`, `layout`, `priority`, `random` and an `other` pair."""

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

    def is_whole(self, anchor, length, burn_in, cross_episodes, keys):
        return all(self.model.window(anchor, burn_in, length, cross_episodes))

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
        batch = call()
        self.model.counters["sampled"] += size
        return batch

    def check_draws(self, ids, weights, size, beta, replace, latest):
        masses = self.masses(latest)
        assert len(ids) == size and set(ids) <= set(masses)
        assert replace or len(set(ids)) == size
        if weights is None:
            return
        if isinstance(self.priority, sr.Rank) and not latest:
            assert np.all((weights > 0) & (weights <= 1 + 1e-6))
            return
        drawn = np.array([masses[row_id] for row_id in ids])
        over_buffer = self.priority and self.priority.normalize == "buffer"
        smallest = min(masses.values()) if over_buffer else drawn.min()
        assert_allclose(weights, (drawn / smallest) ** -beta, rtol=1e-4)

    def read_something(self):
        """Only some after each step, so that the readers' private indexes also fall behind."""
        reads = [self.sample, self.sample_sequences_by_step, self.sample_sequences_by_episode] * 2
        reads += [self.later_rows, self.hindsight, self.mix]
        for _ in range(3):
            read = self.pick([*reads, self.get, self.latest, self.epoch, self.sample_starts])
            names = inspect.signature(read).parameters
            arguments = {name: self.pick(READ_ARGUMENTS[name]) for name in names}
            note(f"{read.__name__}({arguments})")
            read(**arguments)

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def sample(self, size, n_step, keys, beta, replace, latest, seed):
        options = {"beta": beta, "replace": replace, "latest": latest}
        batch = self.draw(
            lambda: self.buffer.sample(size, keys=keys, seed=seed, **options, **n_step),
            size,
            len(self.masses(latest)),
            replace,
        )
        if batch is not None:
            self.check_draws(batch.ids, batch.weights, size, **options)
            self.check_rows(batch, keys, **n_step)

    def sample_sequences_by_step(
        self, size, beta, replace, latest, length, burn_in, cross_episodes, keys, pad
    ):
        shape = {
            "length": length,
            "burn_in": burn_in,
            "cross_episodes": cross_episodes,
            "keys": keys,
        }
        options = {"beta": beta, "replace": replace, "latest": latest}
        batch = self.draw(
            lambda: self.buffer.sample_sequences(size, **shape, **options, pad=pad),
            size,
            sum(pad or self.is_whole(self.model.rows[i], **shape) for i in self.masses(latest)),
            replace,
        )
        if batch is not None:
            assert pad or batch.mask.all()
            self.check_draws(batch.ids[:, burn_in], batch.weights, size, **options)
            self.check_windows(batch, **shape)

    def sample_sequences_by_episode(
        self, size, whole, length, burn_in, cross_episodes, replace, keys, pad
    ):
        length, cross_episodes, pad = (
            (None, False, True) if whole else (length, cross_episodes, pad)
        )
        shape = {"burn_in": burn_in, "cross_episodes": cross_episodes, "keys": keys}
        episodes = self.model.finished_episodes()
        if not whole:  # What is still stored of an episode counts too.
            episodes = [self.model.episode_around(x) for x in self.model.rows.values() if x.ends]
        by_anchor = {
            row.id: episode
            for episode in episodes
            for row in episode[: max(1, len(episode) - (length or len(episode)) + 1)]
            if pad or self.is_whole(row, length, **shape)
        }
        try:
            batch = self.draw(
                lambda: self.buffer.sample_sequences(
                    size, length, by="episode", replace=replace, pad=pad, **shape
                ),
                size,
                len({episode[0] for episode in by_anchor.values()}),
                replace,
            )
        except ValueError as error:
            runs = map(self.model.episode_around, self.model.rows.values())
            assert whole and "fairly" in str(error)
            assert any(2 * (run[-1].id - run[0].id) > self.buffer.capacity for run in runs)
            return
        if batch is None:
            return
        drawn = [by_anchor[anchor] for anchor in batch.ids[:, burn_in]]
        assert replace or len({episode[0] for episode in drawn}) == size
        assert batch.weights.tolist() == [1] * size
        self.check_windows(batch, length=length or max(map(len, drawn)), **shape)

    def later_rows(self, size, n_step, keys, future):
        options = {"keys": keys, "future": future, **n_step}
        batch = self.draw(
            lambda: self.buffer.sample(size, **options), size, len(self.masses(None)), True
        )
        if batch is None:
            return
        self.check_rows(batch, keys, **n_step)
        runs = [self.model.forward(self.model.rows[row_id]) for row_id in batch.ids]
        assert batch.offset.min() >= 0
        if future.steps:
            assert batch.offset.tolist() == [min(future.steps, len(run) - 1) for run in runs]
        later = [run[offset].values for run, offset in zip(runs, batch.offset, strict=True)]
        self.compare(sr.Batch(batch.future, batch.ids, None, None), later, future.keys)

    def hindsight(self, n_step, strategy, share):
        if not self.layout.nested or not self.model.rows:
            return

        def reward(achieved, desired, info):
            return np.multiply.outer(
                np.floor(achieved - 2 * desired)[:, 0], np.ones(self.layout.reward)
            )

        ids = self.random.permutation(list(self.model.rows))
        her = sr.Hindsight(reward, share=share, strategy=strategy, terminated="stored")
        batch, stored = (
            self.buffer.get(ids, hindsight=her, **n_step),
            self.buffer.get(ids, **n_step),
        )
        assert batch.relabelled.sum() == pytest.approx(share * len(ids), abs=0.99)
        for place in np.flatnonzero(batch.relabelled):
            row, goal = self.model.rows[ids[place]], batch["obs"]["desired_goal"][place]
            ahead = self.model.forward(row)
            allowed = {
                "future": ahead,
                "final": ahead[-1:],
                "episode": self.model.episode_around(row),
            }
            assert any(np.array_equal(goal, x.values[ACHIEVED]) for x in allowed[strategy])
            steps = [
                x.values[ACHIEVED] for x in self.model.transition(row, n_step.get("n_step", 1))
            ]
            powers = n_step.get("gamma", 1.0) ** np.arange(len(steps))
            stored["reward"][place] = powers @ reward(np.array(steps), goal, None)
            stored["obs"]["desired_goal"][place] = stored["next_obs"]["desired_goal"][place] = goal
        np.testing.assert_equal(dict(batch), dict(stored))

    def mix(self, size, shares, n_step, keys):
        if not self.masses(None) or not any(row.priority for row in self.other.model.rows.values()):
            return
        batch = sr.Mix([self.buffer, self.other.buffer], shares).sample(size, keys=keys, **n_step)
        assert abs((batch.source == 0).sum() - size * shares[0] / sum(shares)) < 1
        self.check_mixed_weights(batch)
        own = batch.take(batch.source == 0)
        own.ids -= 2**60
        self.model.counters["sampled"] += len(own.ids)
        if len(own.ids):
            self.check_draws(own.ids, None, len(own.ids), 0.4, True, None)
            self.check_rows(own, keys, **n_step)
        others = batch.take(batch.source == 1)
        expected = self.other.buffer.get(others.ids - 2**61, keys=keys, **n_step)
        np.testing.assert_equal(dict(others), dict(expected))

    def check_mixed_weights(self, batch):
        if isinstance(self.priority, sr.Rank) or self.other.buffer.stats()["priority"]:
            assert batch.weights.max() == pytest.approx(1) and batch.weights.min() > 0
            return
        masses = self.masses(None)
        mean = sum(masses.values()) / len(self.buffer)
        relative = np.array([masses[x - 2**60] / mean if x < 2**61 else 1 for x in batch.ids])
        assert_allclose(batch.weights, (relative / relative.min()) ** -0.4, rtol=1e-4)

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
