"""Targets for collectors, in a module that is quick to import."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import shmreplay as sr
from support.processes import PATIENCE, wait_until

EXPECTED_WARNINGS = ("ignore:.*use of fork:DeprecationWarning", "ignore:.* is restarted")

forked = partial(sr.Collectors, start_method="fork")


def idle(collector):
    collector.report(pid=os.getpid(), restarts=collector.restarts)
    for _ in range(10 * PATIENCE):  # Python sleeps through a signal that came just before.
        time.sleep(0.1)


def add_rows(collector, buffer, count):
    for x in range(count):
        buffer.add(x=x)


def fail(collector, delay):
    if collector.index == 0:
        time.sleep(delay)
        raise ValueError("the env fell over")
    time.sleep(PATIENCE)


def die(collector):
    collector.report(restarts=collector.restarts)
    os.kill(os.getpid(), signal.SIGKILL)


def start_family(with_deaf):
    """A child process, an orphan, and one that ignores SIGTERM, whose end takes a second."""
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(PATIENCE,))
    child.start()
    orphan = subprocess.check_output(["sh", "-c", f"sleep {PATIENCE} >/dev/null & echo $!"])
    if not with_deaf:
        return [child.pid, int(orphan)]
    deaf = subprocess.Popen(
        ["sh", "-c", f"trap '' TERM; echo; exec sleep {PATIENCE}"],
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    deaf.stdout.readline()
    return [child.pid, int(orphan), deaf.pid]


def raise_family(collector, folder, with_deaf=True):
    try:
        collector.report(pids=[os.getpid(), *start_family(with_deaf)])
        time.sleep(PATIENCE)
    finally:
        Path(folder, f"finally-{collector.index}").touch()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def descendants(pids):
    """Found through each process's parent, since gVisor does not list children."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
    found = list(pids)
    for parent in found:
        found += [pid for pid in parents if parents[pid] == parent]
    return set(found) - set(pids)


def next_reports(collectors, count):
    reports = []
    wait_until(lambda: reports.extend(collectors.reports()) or len(reports) >= count)
    return reports
