"""Targets for collectors, in a module that is quick to import."""

import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

from support.processes import PATIENCE, wait_until


def idle(collector):
    collector.report(pid=os.getpid(), restarts=collector.restarts)
    time.sleep(PATIENCE)


def fail(collector, delay):
    if collector.index == 0:
        time.sleep(delay)
        raise ValueError("the env fell over")
    time.sleep(PATIENCE)


def die(collector):
    collector.report(restarts=collector.restarts)
    os.kill(os.getpid(), signal.SIGKILL)


def start_family():
    """A child process, a daemon, and one that ignores SIGTERM."""
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(PATIENCE,))
    child.start()
    daemon = subprocess.check_output(
        ["sh", "-c", f"sleep {PATIENCE} >/dev/null & echo $!"], start_new_session=True
    )
    deaf = subprocess.Popen(
        ["sh", "-c", f"trap '' TERM; echo; exec sleep {PATIENCE}"], stdout=subprocess.PIPE
    )
    deaf.stdout.readline()
    return [child.pid, int(daemon), deaf.pid]


def raise_family(collector, folder):
    try:
        collector.report(pids=[os.getpid(), *start_family()])
        time.sleep(PATIENCE)
    finally:
        Path(folder, f"finally-{collector.index}").touch()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def next_reports(collectors, count):
    reports = []
    wait_until(lambda: reports.extend(collectors.reports()) or len(reports) >= count)
    return reports
