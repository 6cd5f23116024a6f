"""`make gpu` needs few libraries, says where it ran, and hides no failure."""

import os
import subprocess
import time

import numpy as np
import pytest
import torch
from support.processes import python

from benchmarks import gpu
from benchmarks.sections.loader import N_STEP, Simulator
from benchmarks.sections.transfer import _RowsOnTheDevice

MISSING = "hypothesis scipy rich matplotlib tqdm gymnasium ale_py pettingzoo stable_baselines3"
MISSING += " torchrl tensordict minari h5py pytest_timeout xdist"

# None in sys.modules makes an import fail, whether or not the library is installed.
COLLECT = f"""
    import importlib, sys, pytest
    sys.modules.update(dict.fromkeys({MISSING.split()}))
    from benchmarks import gpu
    for name in gpu.SECTIONS:
        importlib.import_module(f"benchmarks.sections.{{name}}")
    sys.exit(pytest.main(["-q", "--collect-only", "-W", "error", "-m", gpu.MARKERS]))
"""


def test_gpu_tests_and_benchmarks_load_without_the_other_libraries():
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    done = subprocess.run(
        python(COLLECT), cwd=gpu.ROOT, env=environment, capture_output=True, text=True, timeout=150
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert "test_on_a_device.py" in done.stdout and "test_weights_on_devices.py" in done.stdout


def test_report_without_a_gpu_says_so_and_has_every_way_of_feeding(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(gpu, "SECTIONS", ("transfer",))
    monkeypatch.setattr(gpu, "run_tests", lambda: (True, "7 passed"))

    gpu.main(["--quick", "--output", str(tmp_path / "gpu.md")])

    text = (tmp_path / "gpu.md").read_text(encoding="utf-8")
    assert "finds no GPU" in text and "7 passed" in text and "FAILED" not in text
    ways = {"(Loader)": 4, "cache_bytes": 2, "as_tensor": 3, "pinned copy": 3, "index_select": 1}
    assert "under a CUDA graph" in text
    for way, count in ways.items():
        assert text.count(way) == count


def test_rows_on_the_device_give_the_transitions_that_the_buffer_gives():
    simulator = Simulator(32)
    simulator.steps[1]["terminated"][::2] = True
    buffer, _ = simulator.full_buffer()
    with buffer:
        stored = buffer.get(np.arange(4 * 32), **N_STEP).to("cpu")

    _, batch, _ = _RowsOnTheDevice(simulator).fetch()

    rows = torch.cdist(batch["action"], stored["action"]).argmin(1)  # The steps come in a cycle.
    for name, values in stored.items():
        torch.testing.assert_close(batch[name], values[rows])


def test_tests_and_sections_that_fail_or_outlast_their_time_are_reported(monkeypatch, tmp_path):
    def measure(name, **options):
        time.sleep(60) if name == "writers" else 1 / 0

    monkeypatch.setattr(gpu, "measure", measure)
    monkeypatch.setattr(gpu, "TEST_SECONDS", 0.001)
    monkeypatch.setattr(gpu, "TOTAL_SECONDS", 1)

    with pytest.raises(
        SystemExit, match="tests, section transfer, section loader, section writers"
    ):
        gpu.main(["--output", str(tmp_path / "gpu.md")])

    text = (tmp_path / "gpu.md").read_text(encoding="utf-8")
    assert "FAILED" in text and "Stopped after" in text and "s were over" in text
