"""Reports arrive once, whole and in order."""

import contextlib
import os
import resource
import tempfile

import numpy as np
import pytest
from support import collector_jobs as jobs
from support.collector_jobs import forked, next_reports
from support.processes import PATIENCE, shared_array, wait_until

import shmreplay as sr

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


def test_no_report_is_dropped_however_much_is_unread():
    def flood(collector):
        for number in range(40):
            collector.report(number=number, padding=bytes(2**20))

    with forked(flood, 1) as collectors:
        collectors.join(PATIENCE)

    assert [report["number"] for report in collectors.reports()] == [*range(40)]


def test_a_report_without_room_raises_and_spoils_no_other():
    def flood(collector):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
        collector.report(number=0)
        with pytest.raises(OSError, match=r"reports\(\) more often.*TMPDIR"):
            collector.report(padding=bytes(2**17))
        collector.report(number=1)

    with forked(flood, 1) as collectors:
        collectors.join(PATIENCE)

    assert collectors.reports() == [{"number": 0}, {"number": 1}]


def test_a_report_may_hold_a_buffer(make_buffer):
    buffer = make_buffer(4, {"x": sr.Field()})
    with forked(lambda me: me.report(rows=buffer), 1) as collectors:
        collectors.join(PATIENCE)

    assert collectors.reports()[0]["rows"].name == buffer.name


def bytes_in_files(folder):
    total = 0
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith(str(folder)):
                total += os.fstat(int(descriptor)).st_size
    return total


@pytest.fixture
def short_turns(monkeypatch):
    monkeypatch.setattr("shmreplay.collectors.reports._TURN_BYTES", 100)
    monkeypatch.setattr("shmreplay.collectors.reports._TURN_SECONDS", 0)


def test_reports_that_were_read_give_their_room_back(monkeypatch, tmp_path, short_turns):
    def chatter(collector):
        for number in range(400):
            wait_until(lambda: number < read[0] + 10)  # noqa: B023
            collector.report(number=number, padding=bytes(2**14))

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    read, numbers = shared_array(1), []
    with forked(chatter, 1) as collectors:
        while len(numbers) < 400:
            numbers += [report["number"] for report in next_reports(collectors, 1)]
            read[0] = len(numbers)
            assert 0 < bytes_in_files(tmp_path) < 2**20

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
