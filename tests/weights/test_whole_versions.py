"""A puller gets whole versions: at the protocol's boundaries, under reordering, and in a race."""

import os
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.processes import PATIENCE, Child
from support.versions import arrays, version_in

import shmreplay as sr
from shmreplay.weights import layout, slots

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

SIZE = 64


class Halted(Exception):
    pass


class Stage:
    """A publisher and a puller of one block. Every byte of a version is its number."""

    def __init__(self):
        self.body = np.zeros(slots.body_bytes(SIZE), np.uint8)
        self.publisher, self.puller = slots.Slots(self.body), slots.Slots(self.body)
        self.version = 0
        self.publish(1)

    def publish(self, count):
        """`count` whole versions. With a half more, it halts after the end of another one."""

        def fill(slot):
            self.publisher.memory[slot][SIZE // 2 :] = self.version + 1
            if count < 1:
                raise Halted
            self.publisher.memory[slot][: SIZE // 2] = self.version + 1

        while count > 0:
            try:
                assert self.publisher.publish(fill) == self.version + 1
                self.version += 1
            except Halted:
                pass
            count -= 1

    def pull(self, *rounds):
        """Each of `rounds` is called in the middle of one copy. Returns the version and copies."""
        private, waiting, copies = np.zeros(SIZE, np.uint8), list(rounds), []

        class Slow:
            def __setitem__(_, index, slot):
                copies.append(None)
                private[: SIZE // 2] = slot[: SIZE // 2]
                if waiting:
                    waiting.pop(0)()
                private[SIZE // 2 :] = slot[SIZE // 2 :]

        oldest = self.version
        _, version = self.puller.copy_newest(Slow())
        assert set(private) == {version} and version >= oldest
        return version, len(copies)

    def publishing(self, count):
        return lambda: self.publish(count)


@pytest.fixture
def clock(monkeypatch):
    """Stands still, but for a nanosecond each time that it is read."""

    def monotonic_ns():
        clock.now += 1
        return clock.now

    clock = SimpleNamespace(now=0, monotonic_ns=monotonic_ns)
    monkeypatch.setattr(slots, "time", clock)
    return clock


@pytest.mark.parametrize(
    ("published", "expected"),
    [(0.5, (1, 1)), (1, (1, 1)), (1.5, (1, 1)), (2, (3, 2)), (2.5, (3, 2)), (3, (4, 2))],
)
def test_a_copy_is_kept_exactly_until_its_slot_may_be_rewritten(published, expected):
    stage = Stage()

    assert stage.pull(stage.publishing(published)) == expected


class WeakMemory:
    """The kernels of `slots` on a processor that reorders all that no fence forbids.

    A late store is seen by its own side only. An early load is made at the last fence.
    """

    def __init__(self, monkeypatch, stage, *, late_stores=False, early_loads=False):
        self.words, self.publisher = stage.puller._words, stage.publisher._words
        self.late_stores, self.early_loads = late_stores, early_loads
        self.unseen, self.at_fence, self.is_publishing = {}, self.words.copy(), False
        for name in ("load_word", "store_word", "fence"):
            monkeypatch.setattr(slots, name, SimpleNamespace(run=getattr(self, name)))

    def load_word(self, words, index):
        self.is_publishing = words is self.publisher
        if self.is_publishing:
            return self.unseen.get(index, int(words[index]))
        return int((self.at_fence if self.early_loads else words)[index])

    def store_word(self, words, index, value):
        (self.unseen if self.late_stores and words is self.publisher else words)[index] = value

    def fence(self):
        """It belongs to the side that made the last load."""
        if self.is_publishing:
            for index in list(self.unseen):
                self.words[index] = self.unseen.pop(index)
        else:
            self.at_fence = self.words.copy()


@pytest.mark.parametrize("reordering", ["late_stores", "early_loads"])
def test_an_overwritten_copy_is_noticed_on_a_processor_that_reorders(monkeypatch, reordering):
    stage = Stage()
    WeakMemory(monkeypatch, stage, **{reordering: True})

    assert stage.pull(stage.publishing(2.5)) == (3, 2)


def test_a_publisher_that_overtakes_every_copy_does_not_starve_the_puller(clock):
    def slowly():
        for _ in range(5):
            clock.now += 10**6
            stage.publish(1)

    stage = Stage()
    for _ in range(4):
        assert stage.pull(*[slowly] * 20)[1] <= 8


def test_a_copy_that_takes_seconds_gets_the_time_that_it_needs(clock):
    def slowly():
        for _ in range(5):
            clock.now += 10**9
            stage.publish(1)

    stage = Stage()

    assert stage.pull(*[slowly] * 40)[1] < 20


def test_a_puller_that_was_paused_for_an_hour_ties_up_a_slot_only_briefly(clock):
    def pause():
        clock.now += 3600 * 10**9
        stage.publish(3)

    stage = Stage()
    stage.pull(pause)
    stage.publish(1)
    clock.now += 10**8

    assert stage.pull(stage.publishing(1.5))[1] == 1


STEPS = st.tuples(st.sampled_from([0, 0.5, 1, 1.5, 2, 2.5, 3, 4.5]), st.sampled_from([0, 3, 50]))


@given(st.lists(st.lists(st.lists(STEPS, max_size=2), max_size=4), max_size=5))
def test_copies_are_whole_however_versions_are_spared_and_publishers_halted(pulls):
    def perform(steps):
        for count, milliseconds in steps:
            clock.now += milliseconds * 10**6
            stage.publish(count)

    clock = SimpleNamespace(now=0, monotonic_ns=lambda: clock.now)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slots, "time", clock)
        stage = Stage()
        for rounds in pulls:
            stage.pull(*[lambda steps=steps: perform(steps) for steps in rounds])


def test_a_version_that_is_announced_twice_is_pulled_once(monkeypatch):
    def halt(version, values):
        raise Halted

    target = arrays(0)
    with sr.SharedWeights(arrays(1)) as weights:
        words = weights._block._slots._words
        words[slots.WANTED] = 10**12
        for value in (2, 3):
            weights.publish(arrays(value))
        weights.pull(target)
        monkeypatch.setattr(layout.Version, "read_from", halt)
        with pytest.raises(Halted):
            weights.publish(arrays(4))

        assert words[slots.NEWEST] == 6 and not weights.pull(target) and weights.version == 3


def test_pulls_are_whole_while_a_publisher_runs_flat_out():
    def publish():
        source = arrays(1, size)
        while True:
            source["a"] += 1
            source["b"]["c"] += 1
            weights.publish(source)

    size, seen, deadline = 20_000, [0], time.monotonic() + PATIENCE
    target = arrays(1, size)
    with sr.SharedWeights(target) as weights, Child(publish):
        enough = time.monotonic() + 1
        while len(seen) < 50 or time.monotonic() < enough:
            assert time.monotonic() < deadline
            if weights.pull(target):
                assert weights.version == version_in(target) > seen[-1]
                seen.append(weights.version)


def test_a_publisher_paused_or_killed_halfway_blocks_and_spoils_nothing():
    def publish_half():
        def stop_halfway(version, values):
            read_from(version, values[:1])
            os.kill(os.getpid(), signal.SIGSTOP)

        read_from, layout.Version.read_from = layout.Version.read_from, stop_halfway
        weights.publish(arrays(2))

    target = arrays(0)
    with sr.SharedWeights(arrays(1)) as weights, Child(publish_half) as publisher:
        os.waitid(os.P_PID, publisher.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        assert weights.pull(target) and version_in(target) == 1
        with pytest.raises(RuntimeError, match="one process only"):
            weights.publish(arrays(3))

        publisher.kill()
        assert not weights.pull(target)
        weights.publish(arrays(4))
        assert weights.pull(target) and version_in(target) == 4
