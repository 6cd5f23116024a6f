"""A replay buffer as linked Python objects: slow, and plainly what the manual says."""

import itertools
from dataclasses import dataclass

import numpy as np

from shmreplay.support import nested


def flatten(values):
    return dict(nested.leaves(values))


@dataclass(eq=False)
class Row:
    id: int
    values: dict
    priority: float
    first: bool
    ends: bool
    before: "Row | None" = None
    after: "Row | None" = None

    def follow(self, before):
        self.before = before
        if before:
            before.after = self


class Model:
    def __init__(self, capacity, initial="max_seen"):
        self.capacity, self.initial = capacity, initial
        self.rows = {}
        self.newest = {}  # By stream.
        self.issued = []
        self.largest_given = 1.0
        self.counters = {"added": 0, "sampled": 0, "episodes": 0, "breaks": 0}

    def default_priority(self):
        if self.initial == "max_seen":
            return self.largest_given
        return max((row.priority for row in self.rows.values()), default=0) or 1.0

    def give(self, row, priority):
        row.priority = priority
        self.largest_given = max(self.largest_given, priority)

    def add(self, stream, row_id, values, priority):
        before = self.newest.get(stream)
        if before and not before.ends and not continues(before.values, values):
            self.counters["breaks"] += 1
            self.end_episode(stream)
        row = Row(row_id, values, priority, first=not before or before.ends, ends=flagged(values))
        row.follow(before)
        self.newest[stream] = row
        self.store(row)

    def store(self, row):
        assert not self.issued or row.id > self.issued[-1]
        self.issued.append(row.id)
        self.give(row, row.priority)
        self.counters["added"] += 1
        self.counters["episodes"] += row.ends
        self.rows[row.id] = row
        self.rows = {i: kept for i, kept in self.rows.items() if i > row.id - self.capacity}

    def end_episode(self, stream):
        self.end_with(self.newest.get(stream))

    def end_with(self, row):
        if row and not row.ends:
            row.ends = True
            self.counters["episodes"] += 1

    def merge(self, rows, ids, copies):
        """`copies` has the copy of each stream's last row so far, by its original."""
        for row, row_id in zip(rows, ids, strict=True):
            before = copies.pop(row.before, None)
            if before and row.first:
                self.end_with(before)
            copies[row] = Row(row_id, dict(row.values), row.priority, row.first, row.ends)
            copies[row].follow(before)
            self.store(copies[row])

    def end_copies(self, copies):
        while copies:
            self.end_with(copies.popitem()[1])

    def holds(self, row):
        return row is not None and row.id in self.rows

    def newest_rows(self, count=None):
        return list(self.rows.values())[-count if count else 0 :]

    def forward(self, row, length=None, cross_episodes=False):
        run = [row]
        while len(run) != length and self.holds(row.after) and (cross_episodes or not row.ends):
            run.append(row := row.after)
        return run

    def window(self, anchor, burn_in, length, cross_episodes):
        """The rows of a sequence, with None for missing steps."""
        earlier, row = [], anchor
        while len(earlier) < burn_in and self.holds(row.before):
            if row.first and not cross_episodes:
                break
            earlier.insert(0, row := row.before)
        later = self.forward(anchor, length, cross_episodes)
        return [None] * (burn_in - len(earlier)) + earlier + later + [None] * (length - len(later))

    def episode_around(self, row):
        """The stored rows of a row's episode."""
        while not row.first and self.holds(row.before):
            row = row.before
        return self.forward(row)

    def finished_episodes(self):
        runs = [self.forward(row) for row in self.rows.values() if row.first]
        return sorted((run for run in runs if run[-1].ends), key=lambda run: run[-1].id)

    def transition(self, row, n_step):
        """The rows of an n-step window, which ends before an agent comes back."""
        run = self.forward(row, n_step)
        for length, (before, after) in enumerate(itertools.pairwise(run), 1):
            if (agents_out(before.values) & (fates(before.values) != fates(after.values))).any():
                return run[:length]
        return run

    def n_step(self, row, n_step, gamma):
        """A row's values, steps and discount."""
        run = self.transition(row, n_step)
        values = {
            path: (run[-1] if comes_from_last_step(path[0]) else row).values[path]
            for path in row.values
        }
        rewards = [step.values["reward",].astype(np.float64) for step in run]
        total = sum(gamma**delay * reward for delay, reward in enumerate(rewards))
        values["reward",] = np.asarray(total, np.float32)
        terminated = values["terminated",] != 0
        if terminated.shape != np.shape(total):
            terminated = np.full(np.shape(total), terminated.all())
        return values, len(run), np.where(terminated, 0, gamma ** len(run)).astype(np.float32)


def comes_from_last_step(name):
    return name.startswith("next_") or name in ("terminated", "truncated")


def agents_out(values):
    return (values["terminated",] != 0) | (values["truncated",] != 0)


def fates(values):
    return np.where(values["terminated",] != 0, "terminated", agents_out(values))


def flagged(values):
    return bool(np.all(agents_out(values)))


def continues(before, values):
    return all(
        value.tobytes() == before[("next_obs", *path[1:])].tobytes()
        for path, value in values.items()
        if path[0] == "obs"
    )
