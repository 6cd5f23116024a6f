"""A `Reader` in one thread: what it gives, beside a naive model, and what it refuses."""

import collections
import gc
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.processes import Child
from support.self_checking import check, fields, rows

import shmreplay as sr
from shmreplay.store import holds, pacing

STEP = {"env": sr.Field((), int), "step": sr.Field((), int), "done": sr.Field((), bool)}
X = {"x": sr.Field((), int)}


class NaiveReader:
    """Gets each row as it is added, and keeps what it has yet to give."""

    def __init__(self, length, burn_in):
        self.length, self.burn_in = length or 1, burn_in
        self.full, self.missed = [], 0
        self.stopped = self.maybe_missed = 0  # The last steps of stopped envs may be forgotten.
        self.open = collections.defaultdict(lambda: [-1] * burn_in)

    def add(self, env, row_id):
        (window := self.open[env]).append(row_id)
        if len(window) == self.burn_in + self.length:
            self.full.append(window)
            self.open[env] = window[self.length :]

    def stop_all(self):
        self.stopped += sum(len(window) - self.burn_in for window in self.open.values())
        self.open.clear()

    def clear(self):
        self.maybe_missed, self.stopped = self.maybe_missed + self.stopped, 0
        windows = [*self.full, *self.open.values()]
        self.missed += sum(len(window) - self.burn_in for window in windows)
        self.full.clear(), self.open.clear()

    def oldest(self):
        return min((window[self.burn_in] for window in self.full), default=None)


@settings(max_examples=60)
@given(
    capacity=st.integers(4, 20),
    shapes=st.lists(
        st.sampled_from([(None, 0), (1, 0), (3, 0), (2, 1), (2, 5)]), min_size=1, max_size=2
    ),
    moves=st.lists(st.integers(0, 41), min_size=30, max_size=150),
)
def test_readers_give_what_a_naive_one_does(capacity, shapes, moves):
    with sr.ReplayBuffer(capacity, STEP) as buffer, pytest.MonkeyPatch.context() as patch:
        patch.setattr(holds, "HANDOVER_SECONDS", 0)
        writer, stored, steps = buffer.writer(4, autoreset=None), {}, [0] * 4
        pairs = [(buffer.reader(n, burn_in=b), NaiveReader(n, b)) for n, b in shapes]
        for move in moves:
            reader, naive = pairs[move % len(pairs)]
            if move < 28:
                env = (0, 0, 0, 0, 1, 1, 2)[move % 7] if move else 3
                try:
                    done = [steps[env] % 5 == 4]
                    (row_id,) = writer.add(env=[env], step=[steps[env]], done=done, env_ids=[env])
                except sr.ReplayError:  # Only for a row that could be taken.
                    assert any(x.full and x.oldest() <= len(stored) - capacity for _, x in pairs)
                    continue
                stored[row_id], steps[env] = (env, steps[env]), steps[env] + 1
                for _, each in pairs:
                    each.add(env, row_id)
            elif move > 39:
                del writer
                writer, steps = buffer.writer(4, autoreset=None), [0] * 4
                for _, each in pairs:
                    each.stop_all()
            elif move == 39:
                buffer.clear()
                for _, each in pairs:
                    each.clear()
            elif (count := min(1 + move % 3, capacity // naive.length)) > len(naive.full):
                with pytest.raises(TimeoutError):
                    reader.take(count, timeout=0)
            else:
                batch = reader.take(count, timeout=0)
                ids, naive.full = np.array(naive.full[:count]), naive.full[count:]
                env, step = np.array([stored.get(x, (0, 0)) for x in ids.ravel()]).T
                assert batch.ids.ravel().tolist() == ids.ravel().tolist()
                assert np.array_equal([batch["env"].ravel(), batch["step"].ravel()], [env, step])
                if batch.mask is not None:
                    assert np.array_equal(batch.mask, ids >= 0)
                    assert np.array_equal(batch.first, batch.mask & (batch["step"] % 5 == 0))
            if move % 4 == 0:
                assert reader.available() == len(naive.full)
                assert 0 <= reader.missed - naive.missed <= naive.maybe_missed


def test_it_starts_at_the_oldest_row_and_leaves_the_rows_for_others(make_buffer):
    buffer = make_buffer(4, X | {"y": sr.Field()}, priority=sr.Proportional())
    buffer.extend(x=range(6), y=range(6), priority=range(1, 7))

    with buffer.reader(keys=["x"]) as first, buffer.reader() as second:
        batch = first.take(3)

        assert batch.to_dict()["x"].tolist() == batch.ids.tolist() == [2, 3, 4]
        assert list(batch) == ["x"] and batch.weights.tolist() == [1, 1, 1] and batch.mask is None
        assert (first.available(), second.available(), len(buffer)) == (1, 4, 4)
        assert second.take(4)["y"].tolist() == [2, 3, 4, 5] and buffer.stats()["sampled"] == 7
        assert batch["x"].tolist() == [2, 3, 4]


@pytest.mark.parametrize("options", [{}, {"compress": True, "mutable": True}])
def test_windows_are_those_of_sample_sequences_however_many_envs_share_the_room(
    make_buffer, options
):
    small, large = make_buffer(24, fields(**options)), make_buffer(1000, fields(**options))
    writers = [buffer.writer(8, autoreset=None) for buffer in (small, large)]
    taken = []
    with small.reader(6, burn_in=2) as reader:
        for step in range(30):
            for writer in writers:
                writer.add(rows(np.arange(8), step))
            taken += [reader.take(4) for _ in range(reader.available() // 4)]

    drawn = large.sample_sequences(240, 6, burn_in=2, cross_episodes=True, replace=False)
    drawn = drawn.take(np.argsort(drawn.ids[:, 2]))
    assert len(taken) == 10
    for batch in taken:
        expected = drawn.take(batch.ids[:, 2])
        np.testing.assert_equal(batch.to_dict(), expected.to_dict())


@pytest.mark.parametrize("keys", [None, []])
def test_the_window_of_a_slow_env_comes_after_its_first_row_is_overwritten(make_buffer, keys):
    buffer = make_buffer(8, {"x": sr.Field()})
    slow = buffer.writer(1, autoreset=None)
    with buffer.reader(2, keys=keys) as reader:
        first = slow.add(x=[1])
        for _ in range(10):
            ids = buffer.extend(x=[0, 0])
            assert reader.take(1, timeout=0).ids.tolist() == [ids.tolist()]
        second = slow.add(x=[2])

        assert reader.take(1, timeout=0).ids.tolist() == [[*first, *second]]


def test_without_a_hold_writers_go_on_and_the_reader_counts_what_it_missed(make_buffer):
    buffer = make_buffer(6, X)
    with buffer.reader(hold=False) as by_row, buffer.reader(3, burn_in=1, hold=False) as by_window:
        buffer.extend(x=range(4))
        assert by_row.take(2)["x"].tolist() == [0, 1]
        assert by_window.take(1).ids.tolist() == [[-1, 0, 1, 2]]

        buffer.extend(x=range(4, 11))

        assert by_row.missed == 3 and by_row.take(6)["x"].tolist() == [5, 6, 7, 8, 9, 10]
        assert by_window.take(2).ids.tolist() == [[-1, 5, 6, 7], [7, 8, 9, 10]]
    assert (by_row.missed, by_window.missed) == (3, 2)


def test_without_a_hold_one_env_s_missed_row_costs_a_slow_env_nothing(make_buffer):
    buffer = make_buffer(20, X)
    slow, unlucky = (buffer.writer(1, autoreset=None) for _ in range(2))
    with buffer.reader(2, hold=False) as reader:
        slow.add(x=[1])
        buffer.extend(x=[0] * 12)
        unlucky.add(x=[-1])
        reader.take(6)
        buffer.extend(x=[0] * 20)
        reader.take(10)
        slow.add(x=[2])

        assert reader.take(1, timeout=0)["x"].tolist() == [[1, 2]] and reader.missed == 1


@settings(max_examples=60)
@given(
    capacity=st.integers(4, 20),
    burn_in=st.integers(0, 4),
    moves=st.lists(st.tuples(st.integers(0, 3), st.integers(1, 12), st.booleans()), min_size=20),
)
def test_without_a_hold_windows_have_no_gap_and_each_step_is_given_missed_or_awaited(
    capacity, burn_in, moves
):
    with (
        sr.ReplayBuffer(capacity, STEP) as buffer,
        buffer.reader(3, burn_in=burn_in, hold=False) as reader,
    ):
        writer, steps, given = buffer.writer(4, autoreset=None), [0] * 4, []
        for env, count, drains in moves:
            for _ in range(min(count, 1 + 4 * env)):
                writer.add(env=[env], step=[steps[env]], done=[False], env_ids=[env])
                steps[env] += 1
            while drains and reader.available():
                batch = reader.take(1, timeout=0)
                mask, envs, taken = batch.mask[0], batch["env"][0], batch["step"][0]
                assert mask[burn_in:].all() and mask.tolist() == sorted(mask)
                assert (envs[mask] == envs[-1]).all() and (np.diff(taken[mask]) == 1).all()
                given += batch.ids[0, burn_in:].tolist()

        awaited = sum(steps) - len(given) - 3 * reader.available() - reader.missed
        assert len(set(given)) == len(given) and 0 <= awaited <= 2 * len(steps)


def test_a_write_that_would_wait_for_its_own_thread_raises_and_loses_nothing(
    make_buffer, monkeypatch
):
    monkeypatch.setattr(holds, "HANDOVER_SECONDS", 0.01)
    buffer = make_buffer(4, X)
    with buffer.reader() as reader:
        buffer.extend(x=range(4))

        with pytest.raises(sr.ReplayError, match="same thread"):
            buffer.add(x=4)

        assert len(buffer) == 4 and reader.take(1)["x"] == 0 and buffer.add(x=4) == 4
    buffer.extend(x=range(9))


@pytest.mark.parametrize("paced", [False, True], ids=["another_reader", "paced_draw"])
def test_a_wait_for_rows_that_its_own_thread_holds_back_raises(make_buffer, monkeypatch, paced):
    monkeypatch.setattr(holds, "HANDOVER_SECONDS", 0.01)
    monkeypatch.setattr(pacing, "_ABANDONED_SECONDS", 0.05)
    buffer = make_buffer(4, X, rate_limit=sr.RateLimit(1, slack=0, timeout=60) if paced else None)
    with (
        buffer.reader() as idle,
        buffer.reader() as busy,
        Child(lambda: [buffer.add(x=x) for x in range(9)]),
    ):
        with pytest.raises(sr.ReplayError, match="same thread"):
            for _ in range(9):
                buffer.sample(1) if paced else busy.take(1, timeout=60)

        busy.close()
        assert [idle.take(1, timeout=60)["x"][0] for _ in range(9)] == list(range(9))


def test_a_reader_that_is_handed_to_another_thread_makes_its_maker_wait(make_buffer):
    buffer, taken = make_buffer(4, X), []
    with buffer.reader() as reader:
        thread = threading.Timer(
            0.1, lambda: taken.extend(reader.take(2, timeout=60)["x"] for _ in range(10))
        )
        thread.start()
        buffer.extend(x=range(20))
        thread.join(60)

    assert np.concatenate(taken).tolist() == list(range(20))


def test_a_reader_that_is_dropped_holds_nobody(make_buffer):
    buffer = make_buffer(2, X)
    buffer.reader()

    assert len(buffer.extend(x=range(5))) == 5


def test_the_gaps_of_a_loaded_buffer_are_passed(make_buffer, tmp_path):
    buffer = make_buffer(8, X)
    buffer.extend(x=range(3))
    buffer._handle.store().control[0] += 2  # Ids that a killed writer took.
    buffer.extend(x=range(3, 6))
    buffer.save(tmp_path / "saved.npz")

    with sr.ReplayBuffer.load(tmp_path / "saved.npz") as loaded, loaded.reader() as reader:
        assert reader.take(6)["x"].tolist() == list(range(6))
        loaded.extend(x=range(6, 14))
        assert reader.take(8)["x"].tolist() == list(range(6, 14)) and reader.missed == 0


def test_a_rate_limit_stops_neither_the_reader_nor_the_rows_that_it_waits_for(make_buffer):
    buffer = make_buffer(100, X, rate_limit=sr.RateLimit(8, min_size=10, slack=8, timeout=60))
    buffer.add(x=0)
    with buffer.reader() as reader, Child(lambda: [buffer.add(x=x) for x in range(1, 1000)]):
        assert reader.take(1)["x"] == 0
        assert reader.take(90, timeout=60)["x"].tolist() == list(range(1, 91))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda buffer: buffer.reader(0), "length"),
        (lambda buffer: buffer.reader(9), "length"),
        (lambda buffer: buffer.reader(burn_in=1), "needs a length"),
        (lambda buffer: buffer.reader(keys=["y"]), "y"),
        (lambda buffer: buffer.reader(hold="False"), "hold"),
        (lambda buffer: buffer.reader().take(0), "count"),
        (lambda buffer: buffer.reader().take(True), "count"),
        (lambda buffer: buffer.reader(3).take(3), "capacity is 8"),
        (lambda buffer: buffer.reader().take(1, timeout=-1), "timeout"),
        (lambda buffer: buffer.reader(2).export(), "without length"),
        (lambda buffer: buffer.reader(keys=["env"]).export(), "without length and keys"),
        (lambda buffer: buffer.reader().export(0), "limit"),
    ],
)
def test_a_bad_argument_is_named(make_buffer, call, cause):
    with pytest.raises(ValueError, match=cause):
        call(make_buffer(8, STEP))


def test_a_reader_stays_in_its_process(make_buffer):
    buffer = make_buffer(2, fields())
    buffer.add(rows(0, 0))

    def use():
        with pytest.raises(sr.ClosedError, match="parent"):
            reader.take(1)
        reader.close()

    with buffer.reader() as reader:
        with pytest.raises(TypeError, match=r"reader\(\) there"):
            pickle.dumps(reader)
        with Child(use) as child:
            assert child.join() == 0
        assert holds.first_held(buffer._handle.store()) == 0 and check(reader.take(1)) == 1


@pytest.mark.parametrize("closed", ["reader", "buffer"])
def test_closing_ends_a_wait_and_the_hold(make_buffer, closed):
    other = make_buffer(2, X)
    buffer = sr.ReplayBuffer.attach(other.name)
    reader = buffer.reader()
    threading.Timer(0.05, (reader if closed == "reader" else buffer).close).start()

    with pytest.raises(sr.ClosedError):
        reader.take(1, timeout=60)

    assert len(other.extend(x=range(5))) == 5


def test_a_closed_reader_keeps_no_memory(tmp_path):
    with sr.ReplayBuffer(2, X, directory=tmp_path) as buffer, buffer.reader() as reader:
        buffer.add(x=1)
        buffer.ingest(reader.export())
        reader.take(1)
    gc.collect()

    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
