import os

import shmreplay as sr


def test_collectors_report_on_a_python_built_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)

    with sr.Collectors(lambda collector: collector.report(x=1), 1, start_method="fork") as running:
        running.join(timeout=60)

        assert running.reports() == [{"x": 1}]
