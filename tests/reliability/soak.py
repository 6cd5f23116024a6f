"""Kill and pause writers and learners for minutes on end, and check every promise meanwhile."""

import argparse
import contextlib
import ctypes
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from support.insides import Insides
from support.processes import Child, shared_array, wait_until
from support.self_checking import GAMMA, check, fields, notes, period, rows, tape

import shmreplay as sr
from shmreplay import kernels
from shmreplay.kernels.layout import FLOOR
from shmreplay.store import holds

WRITERS, LEARNERS, ENVS = 8, 2, 8
NEVER_KILLED = [0, WRITERS]  # One of each kind lives throughout, so that a leak would show.
CAPACITY = 50_000
STACK = (4, 64)
KILLS_PER_SECOND = 5  # And as many pauses.
PAUSE_SECONDS = 0.001, 2.0  # From a moment to several laps.
ROUNDS_PER_CHORE = 25
SECONDS_PER_SAVE = 3.0  # And for a spell of reading every row.
TAKES_PER_SPELL = 40
MEMORY_LEEWAY = 32 << 20
CALLS_TO_MEND = 200  # Each does at least one piece of a repair.
LEAST_P_VALUE = 1e-6

# What each worker's place on the board holds. Only that worker adds to its counts.
COUNTS = ("rows checked", "rows changed", "saves", "saves overtaken", "rows read in order")
ORDERS = ("sprint", "measure", "quit")
PLACE = np.dtype([("beat", "f8"), ("resources", "i8", 2), *((x, "i8") for x in ORDERS + COUNTS)])

malloc_trim = ctypes.CDLL(None).malloc_trim


def rounds(place):
    """Until the order to quit. Resources are measured between rounds, when no call is at work."""
    while True:
        is_last = bool(place["quit"])
        if place["measure"]:
            place["resources"], place["measure"] = resources(), 0
        if is_last:
            return
        yield


def write(buffer, place, journal, rng, generation):
    steps = tape(1000 * generation + np.arange(ENVS), STACK)
    priorities = rng.lognormal(0, 2, (len(steps), ENVS))
    writer = buffer.writer(ENVS, autoreset=None)
    for _ in rounds(place):
        for step, priority in zip(steps, priorities, strict=True):
            ids = writer.add(step, priority=priority if generation % 3 else None)
            journal[ids % len(journal)] = ids
        place["beat"] = time.monotonic()
        if not place["sprint"]:
            time.sleep(rng.uniform(0, 0.05))


def learn(buffer, place, path, rng):
    draws = (
        lambda: buffer.sample(64, n_step=3, gamma=GAMMA),
        lambda: buffer.sample(32, n_step=5, gamma=GAMMA, latest=5000),
        lambda: buffer.sample(32, replace=False),
        lambda: buffer.sample_sequences(8, 6, burn_in=2),
        lambda: buffer.sample_sequences(4, 6, by="episode"),
        lambda: buffer.sample_sequences(8, 6, burn_in=2, pad=False),
        lambda: buffer.sample(32, future=sr.Future()),
    )
    if place["measure"]:  # A process's first buffer starts its watcher, which keeps a socket.
        sr.ReplayBuffer(1, {"x": sr.Field()}).close()
    next_save = time.monotonic() + rng.uniform(0, SECONDS_PER_SAVE)
    for _ in rounds(place):
        with contextlib.suppress(sr.EmptyError):  # Just after clear().
            batch = draws[rng.integers(len(draws))]()
            place["rows checked"] += check(batch)
            if batch.future:
                check_later(batch)
            priorities = rng.lognormal(0, 2, (2, *batch.ids.shape))
            changes = notes(batch["stream"], batch["step"], rng.integers(1, 100))
            for turn in range(200 if place["sprint"] else 1):
                buffer.update_priorities(batch.ids, priorities[turn % 2])
                if "note" in batch:
                    place["rows changed"] += buffer.update(batch.ids, changes)
        place["beat"] = time.monotonic()
        if time.monotonic() > next_save:
            save(buffer, place, path, hold=bool(rng.integers(2)))
            read_in_order(buffer, place, rng)
            next_save = time.monotonic() + SECONDS_PER_SAVE


def read_in_order(buffer, place, rng):
    """Rows, windows or pieces. A stream has no gap or repeat unless rows were cleared or missed."""
    length, by_pieces = ((None, False), (8, False), (None, True))[rng.integers(3)]
    control, hold, next_steps = Insides(buffer).control, bool(rng.integers(3)), {}
    first_floor = control[FLOOR]
    with (
        sr.ReplayBuffer(2048, buffer.fields) as copy,
        buffer.reader(length, hold=hold) as reader,
    ):
        losses = first_floor, 0
        for _ in range(TAKES_PER_SPELL):
            place["beat"] = time.monotonic()
            if by_pieces:
                piece = reader.export(2048, timeout=0.05)
                batch = piece and copy.latest(copy.ingest(piece))
            else:
                batch = None
                with contextlib.suppress(TimeoutError):
                    batch = reader.take(2048 // (length or 1), timeout=0.05)
            if batch is None:
                continue
            flat = {name: x.reshape(-1, *x.shape[batch.ids.ndim :]) for name, x in batch.items()}
            place["rows read in order"] += check(sr.Batch(flat, batch.ids.ravel(), None, None))
            before, losses = losses, (control[FLOOR], reader.missed)
            if losses != before:
                next_steps.clear()
                continue
            for stream, step in zip(flat["stream"].tolist(), flat["step"].tolist(), strict=True):
                assert next_steps.get(stream, step) == step, f"stream {stream} skips to {step}"
                next_steps[stream] = (step + 1) % period(stream)
        assert not (hold and reader.missed and control[FLOOR] == first_floor), "held rows were lost"


def check_later(batch):
    later = batch.future
    check(sr.Batch(later, batch.ids, None, None))
    assert np.array_equal(later["stream"], batch["stream"]), "a later row is from another stream"
    assert np.array_equal(later["step"], batch["step"] + batch.offset), "a later row is misplaced"


def save(buffer, place, path, hold=False):
    try:
        buffer.save(path, hold=hold)
        place["saves"] += 1
    except sr.ReplayError as error:
        if "before they could be saved" not in str(error):
            raise
        place["saves overtaken"] += 1


def resources():
    """This process's private memory in bytes, and its number of descriptors."""
    malloc_trim(0)  # What has been freed does not count.
    kilobytes = Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]
    return 1024 * int(kilobytes), len(os.listdir("/proc/self/fd"))


class Soak:
    def __init__(self, buffer, checkpoint, seed):
        self.buffer, self.insides, self.checkpoint = buffer, Insides(buffer), checkpoint
        self.rng = np.random.default_rng(seed)
        self.board = shared_array(WRITERS + LEARNERS, PLACE)
        self.journal = shared_array(2 * CAPACITY)  # The ids that add() returned.
        self.journal[:] = -1
        self.cleared_below = 0
        self.figures = Counter()
        self.workers = {}
        self.paused_until = {}
        self.resources = []

    def run(self, seconds):
        try:
            for number in range(WRITERS + LEARNERS):
                self.start(number)
            wait_until(lambda: not self.board["measure"].any(), "the first measurements")
            self.disturb_for(seconds)
            self.finish()
        finally:
            for worker in self.workers.values():
                worker.kill()
        self.check_what_is_left()
        self.check_resources()
        return {**self.figures, **{name: int(self.board[name].sum()) for name in COUNTS}}

    def start(self, number):
        self.figures["processes"] += 1
        place, rng = self.board[number], np.random.default_rng(self.rng.integers(2**63))
        place["beat"], place["sprint"], place["measure"] = 0, 0, number in NEVER_KILLED
        if number < WRITERS:
            job = write, self.buffer, place, self.journal, rng, self.figures["processes"]
        else:
            job = learn, self.buffer, place, self.checkpoint, rng
        self.workers[number] = Child(*job)

    def disturb_for(self, seconds):
        """A slow machine takes longer, and never does less."""
        started = time.monotonic()
        for turn in range(round(KILLS_PER_SECOND * seconds)):
            for harm in (self.kill_one, self.pause_one):
                harm()
                self.audit()
            if turn % ROUNDS_PER_CHORE == ROUNDS_PER_CHORE // 4:
                self.clear()
                self.check_checkpoint()
            self.note_resources()
            while self.resume_those_due() < started + (turn + 1) / KILLS_PER_SECOND:
                self.audit()
                time.sleep(0.01)

    def note_resources(self):
        """Those of the workers are from the end of a round, which may be long ago."""
        self.resources.append([resources(), *self.board["resources"][NEVER_KILLED]])
        self.board["measure"][NEVER_KILLED] = 1

    def kill_one(self):
        number = self.stop_one("kills", spared=NEVER_KILLED)
        self.workers[number].kill()
        self.start(number)

    def pause_one(self):
        seconds = np.exp(self.rng.uniform(*np.log(PAUSE_SECONDS)))
        self.paused_until[self.stop_one("pauses")] = time.monotonic() + seconds

    def stop_one(self, harm, spared=()):
        """Stop a worker at a random moment, once it has shown that the paused do not hold it up."""
        number = int(self.rng.choice([x for x in self.workers if x not in spared]))
        worker, place = self.workers[number], self.board[number]
        if self.paused_until.pop(number, None):
            worker.resume()
        # Sprinters stay inside the buffer's kernels. Other learners may be in the middle of a save.
        place["sprint"] = number < WRITERS or self.rng.random() < 0.5
        since = time.monotonic() - (0 if place["sprint"] else 1)

        def has_gone_on():
            if holds.blocking(self.insides.store) is not None:  # A hold outlasts any pause.
                self.resume_those_due()
            return place["beat"] > since or not worker.is_running()

        wait_until(has_gone_on, f"worker {number}")
        time.sleep(self.rng.uniform(0, 0.002))
        worker.pause()
        place["sprint"] = 0
        self.figures[harm] += 1
        self.figures[f"{harm} of learners"] += number >= WRITERS
        self.figures[f"{harm} inside a kernel"] += self.insides.is_inside_call(worker.pid)
        return number

    def resume_those_due(self):
        now = time.monotonic()
        for number in [x for x, until in self.paused_until.items() if until < now]:
            del self.paused_until[number]
            self.workers[number].resume()
        return now

    def clear(self):
        before = self.insides.head
        self.buffer.clear()
        self.cleared_below = self.insides.head
        assert (self.buffer.ids() >= before).all(), "a row outlived clear()"
        self.figures["clears"] += 1

    def audit(self):
        """Every acknowledged row is stored, until its time is up."""
        ids = self.journal.copy()
        ids = ids[ids >= max(self.cleared_below, self.insides.head - CAPACITY)]
        gone = ids[np.isnan(self.buffer.priorities(ids))]
        early = gone[gone >= self.insides.head - CAPACITY]
        assert not len(early), f"{len(early):,} acknowledged rows went before their time: {early}"
        self.figures["look-ups of acknowledged rows"] += len(ids)

    def check_checkpoint(self):
        if self.checkpoint.exists():
            with sr.ReplayBuffer.load(self.checkpoint) as loaded:
                if len(loaded):
                    check(loaded.sample(512, n_step=3, gamma=GAMMA))
            self.figures["checkpoints loaded"] += 1

    def finish(self):
        for worker in self.workers.values():
            worker.resume()
        # Rows must be there for the last checks, however recent the last clear().
        wait_until(lambda: len(self.buffer) > CAPACITY // 10, "rows")
        self.note_resources()
        self.board["quit"] = 1
        for number, worker in self.workers.items():
            assert worker.join() == 0, f"worker {number} failed"

    def check_what_is_left(self):
        buffer, insides = self.buffer, self.insides
        self.figures["rows added"] = buffer.stats()["added"]
        self.audit()
        time.sleep(1)
        for _ in range(CALLS_TO_MEND):
            buffer.sample(1)
        assert insides.is_mended(), "a second after the last death, something is not mended"
        assert buffer.stats()["handles"] == 1
        assert sum(map(check, buffer.epoch(1024))) == len(buffer.ids())
        p_value = self.figures["p-value of 200,000 draws"] = insides.distribution_p_value(200_000)
        assert p_value > LEAST_P_VALUE, f"the draws do not follow the priorities: p = {p_value}"
        save(buffer, self.board[0], self.checkpoint)
        read_in_order(buffer, self.board[0], self.rng)
        self.check_checkpoint()

        episodes = rows(0, np.arange(900), STACK)
        ids = np.concatenate([buffer.extend(episodes) for _ in range(CAPACITY // 900 + 1)])
        self.figures["rows that still fit"] = len(buffer.ids())
        assert np.array_equal(buffer.ids(), ids[-CAPACITY:]), "capacity was lost"

    def check_resources(self):
        """Compare the least of the second quarter with what is left after the last round."""
        early = np.array_split(np.array(self.resources), 4)[1].min(axis=0)
        late = [self.resources[-1][0], *self.board["resources"][NEVER_KILLED]]
        memory, descriptors = (late - early).max(axis=0).tolist()
        self.figures["most bytes gained by a process"] = memory
        self.figures["most descriptors gained"] = descriptors
        assert memory < MEMORY_LEEWAY, f"a process grew by {memory:,} bytes"
        assert descriptors <= 0, f"{descriptors} descriptors leaked"


def soak(seconds, seed, plain=False):
    """Return the figures of a run, or raise `AssertionError` at the first broken promise."""
    kernels.warm_up()
    # Without spare room, plain frames overflow.
    declared = fields(*STACK, spare=0, compress=not plain, mutable=not plain)
    with (
        tempfile.TemporaryDirectory() as folder,
        sr.ReplayBuffer(CAPACITY, declared, priority=sr.Proportional(), seed=seed) as buffer,
    ):
        return Soak(buffer, Path(folder, "soak.npz"), seed).run(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="at least 1 (default: 600)")
    parser.add_argument("--seed", type=int, default=0, help="fixes the victims and the pauses")
    parser.add_argument("--plain", action="store_true", help="no compression or mutable fields")
    options = parser.parse_args()
    if options.seconds < 1 or options.seed < 0:
        parser.error("--seconds must be at least 1, and --seed at least 0")
    print(f"{WRITERS} writers and {LEARNERS} learners, {options.seconds:g} s, seed {options.seed}")
    sys.stdout.flush()
    started = time.monotonic()
    figures = soak(options.seconds, options.seed, options.plain)
    for name, value in sorted(figures.items()):
        print(f"{name:32}{round(value, 4):>16,}")
    print(f"No bad row, no hang and no row lost early in {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
