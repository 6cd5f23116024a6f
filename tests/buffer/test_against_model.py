"""Random histories of every write and every read, compared with a naive model."""

import tempfile

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from numpy.testing import assert_array_equal
from support.mirrored_writes import ENVS, LAYOUTS, Pair
from support.model_reads import Reads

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
MUTABLE = ("action", "next_action", "reward")
LATEST = st.none() | st.integers(1, 30)


class BufferMachine(Reads, RuleBasedStateMachine):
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
        self.start_readers()

    def start_readers(self):
        self.reader, self.exporter = (pair.buffer.reader(hold=False) for pair in self.pairs)
        self.unread_from = 0
        self.sent, self.copies = min(self.other.model.rows, default=0), {}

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
            self.model.merge(rows, range(end - len(rows), end), {})

    @rule(hold=st.booleans())
    def save_and_load(self, hold):
        with tempfile.TemporaryDirectory() as directory, self.buffer as old:
            assert old.save(f"{directory}/replay.npz", hold=hold) == len(self.model.rows)
            self.pair.open(sr.ReplayBuffer.load(f"{directory}/replay.npz", seed=0))
        self.start_readers()

    @rule(count=st.integers(1, 12))
    def take(self, count):
        unread = [i for i in self.model.rows if i >= self.unread_from]
        assert self.reader.available() == len(unread)
        if count := min(count, len(unread)):
            batch = self.reader.take(count, timeout=0)
            assert batch.ids.tolist() == unread[:count]
            self.check_rows(batch, None)
            self.model.counters["sampled"] += count
            self.unread_from = unread[count - 1] + 1

    @rule(steps=st.integers(1, 3), limit=st.integers(1, 9), twice=st.booleans())
    def ingest(self, steps, limit, twice):
        for _ in range(steps):
            self.other.step(None, None, "each")
        rows = [row for row in self.other.model.rows.values() if row.id >= self.sent][:limit]
        piece = self.exporter.export(limit)
        assert self.buffer.ingest(piece) == len(rows)
        assert not twice or self.buffer.ingest(piece) == 0
        if rows[0].id > self.sent:  # Some were overwritten first.
            self.model.end_copies(self.copies)
        end = int(self.buffer.ids()[-1]) + 1
        self.model.merge(rows, range(end - len(rows), end), self.copies)
        self.other.model.counters["sampled"] += len(rows)
        self.sent = rows[-1].id + 1

    @precondition(lambda self: self.priority and self.model.issued)
    @rule(count=st.integers(1, 12))
    def update_priorities(self, count):
        ids = self.random.choice([-1, *self.model.issued[-self.model.capacity - 3 :]], count)
        values = self.random.integers(0, 40, count) / 4
        held = [(i, value) for i, value in zip(ids, values, strict=True) if i in self.model.rows]
        assert self.buffer.update_priorities(ids, values) == len(held)
        for row_id, value in held:
            self.model.give(self.model.rows[row_id], value)

    @precondition(lambda self: self.layout.mutable and self.model.issued)
    @rule(count=st.integers(1, 12), names=st.sets(st.sampled_from(MUTABLE), min_size=1))
    def update(self, count, names):
        ids = self.random.choice([-1, *self.model.issued[-self.model.capacity - 3 :]], (1, count))
        fields = self.layout.fields()
        new = {
            name: self.random.integers(99, size=(1, count, *fields[name].shape))
            for name in sorted(names)
        }
        assert self.buffer.update(ids, new) == len(self.model.rows.keys() & set(ids[0]))
        for place, row_id in enumerate(ids[0]):
            for name in names if row_id in self.model.rows else ():
                self.model.rows[row_id].values[name,] = new[name][0, place].astype(
                    fields[name].dtype
                )

    @invariant()
    def reads_agree(self):
        self.read_something()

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


@pytest.mark.parametrize("layout", LAYOUTS)
def test_buffer_agrees_with_the_model(layout, monkeypatch):
    monkeypatch.setattr("shmreplay.kernels.layout.SPARE_STACKS", 0)  # Plain frames then overflow.
    run_state_machine_as_test(
        lambda: BufferMachine(LAYOUTS[layout]),
        settings=settings(max_examples=16, stateful_step_count=30),
    )
