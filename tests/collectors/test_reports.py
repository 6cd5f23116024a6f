"""Reports arrive once, whole and in order, in bounded memory."""

import contextlib
import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import collector_jobs as jobs
from support.collector_jobs import forked, next_reports
from support.interrupts import at_every_line, interrupted_at_every_line
from support.processes import PATIENCE, shared_array, wait_until

import shmreplay as sr
from shmreplay.collectors import mailbox

pytestmark = pytest.mark.filterwarnings(*jobs.EXPECTED_WARNINGS)


def test_reports_come_once_and_in_order_however_many_wait():
    def chatter(collector):
        for number in range(2000):  # Far more than a pipe holds.
            collector.report(index=collector.index, number=number, padding=bytes(1000))

    with forked(chatter, 2) as collectors:
        collectors.join(PATIENCE)
        reports = collectors.reports()
        assert collectors.reports() == []

    for index in range(2):
        assert [each["number"] for each in reports if each["index"] == index] == [*range(2000)]


def test_reports_read_while_they_are_written_are_whole():
    def chatter(collector):
        for number in range(3000):
            collector.report(values=np.full(number % 700, number))

    with forked(chatter, 1) as collectors:
        reports = next_reports(collectors, 3000)

    for number, report in enumerate(reports):
        assert report["values"].tolist() == [number] * (number % 700)


def test_reports_that_nobody_reads_take_bounded_memory(monkeypatch):
    def flood(collector):
        with pytest.warns(RuntimeWarning, match="unread reports"):
            for _ in range(100):
                collector.report(padding=bytes(2**16))

    monkeypatch.setattr(mailbox, "MAX_BACKLOG", 2**20)
    with forked(flood, 1) as collectors:
        collectors.join(PATIENCE)

    assert 8 <= len(collectors.reports()) <= 17


def bytes_in_mailboxes():
    total = 0
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if "shmreplay-mail" in os.readlink(f"/proc/self/fd/{descriptor}"):
                total += os.fstat(int(descriptor)).st_size
    return total


@pytest.fixture
def short_turns(monkeypatch):
    monkeypatch.setattr(mailbox, "_TURN_BYTES", 100)
    monkeypatch.setattr(mailbox, "_TURN_SECONDS", 0)


def test_reports_that_were_read_give_their_memory_back(monkeypatch, short_turns):
    def chatter(collector):
        for number in range(400):
            wait_until(lambda: number < read[0] + 10)  # noqa: B023
            collector.report(number=number, padding=bytes(2**14))

    monkeypatch.setattr(mailbox, "MAX_BACKLOG", 2**18)  # What was read must not count.
    gc.collect()
    read, numbers, before = shared_array(1), [], bytes_in_mailboxes()
    with forked(chatter, 1) as collectors:
        while len(numbers) < 400:
            numbers += [report["number"] for report in next_reports(collectors, 1)]
            read[0] = len(numbers)
            assert 0 < bytes_in_mailboxes() - before < 2**20

    assert numbers == [*range(400)]


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


def report_one_bad(collector):
    for value in (1, Unreadable(), 3):
        collector.report(value=value)


def test_a_report_that_cannot_be_unpickled_is_named_and_loses_no_other():
    with forked(report_one_bad, 1) as collectors:
        collectors.join(PATIENCE)

    with pytest.warns(RuntimeWarning, match=r"report of collector 0 was dropped.*not a number"):
        assert collectors.reports() == [{"value": 1}, {"value": 3}]


@pytest.mark.filterwarnings("error:a report")
def test_a_bad_report_loses_no_other_where_warnings_are_errors():
    with forked(report_one_bad, 1) as collectors:
        collectors.join(PATIENCE)

    with pytest.raises(RuntimeWarning):
        collectors.reports()
    assert collectors.reports() == [{"value": 1}, {"value": 3}]


@pytest.fixture
def senders(short_turns):
    """An inbox, and two collectors in this process that report to it."""
    inbox, board = mailbox.Inbox(), mailbox.board.Board(2)
    return inbox, [sr.Collector(i, 0, 0, inbox.new_mailbox(board, i)) for i in range(2)]


def test_ctrl_c_at_any_line_of_reports_repeats_none_and_leaves_no_lock(senders):
    def send():
        for report in sent:
            collectors[report["number"] % 2].report(**report)

    inbox, collectors = senders
    sent, losses = [{"number": number} for number in range(8)], []
    send()
    with ThreadPoolExecutor(1) as other_thread:
        for _ in interrupted_at_every_line(inbox.reports):
            received = other_thread.submit(inbox.reports).result(PATIENCE)
            assert received in (sent, []) and inbox.reports() == []
            losses.append(received == [])
            send()

    # On its way out the result is lost, as it would be on the caller's next line.
    assert len(losses) > 50 and not any(losses[:-8])


def test_reports_in_a_signal_handler_that_interrupts_reports_come_once(senders):
    inbox, collectors = senders
    in_handler = []
    collectors[0].report(number=0)
    for received in at_every_line(inbox.reports, lambda: in_handler.extend(inbox.reports())):
        assert in_handler + received == [{"number": 0}]
        in_handler.clear()
        collectors[0].report(number=0)
