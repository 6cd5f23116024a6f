import os
import secrets
import signal
import subprocess
import sys
from importlib.util import find_spec

import pytest

import shmreplay as sr
from shmreplay.kernels.jit import Kernel
from shmreplay.support.lazy import lazy

# These tests need only the package's own dependencies, torch and pytest.
GPU_MARKERS = {"cuda", "in_place_of_cuda"}


def gpu_markers_chosen(config):
    """Those that `-m` asks for, if it asks for no other tests."""
    chosen = set(config.option.markexpr.split(" or "))
    return chosen if chosen <= GPU_MARKERS else set()


def pytest_addoption(parser):
    if not find_spec("pytest_timeout"):
        parser.addini("timeout", "has no effect without pytest-timeout")


def check_kernel_calls():
    """Have Numba's dispatcher refuse an argument of the wrong type, which `run` would misread."""
    load = vars(Kernel)["run"]._make

    def run(kernel):
        load(kernel)
        kernel.dispatcher.disable_compile()
        return kernel.dispatcher

    Kernel.run = lazy(run)


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C.
    check_kernel_calls()
    if not gpu_markers_chosen(config):
        from hypothesis import HealthCheck, settings

        settings.register_profile(
            "seeded",
            derandomize=True,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """A file without such a test is not even imported."""
    markers = gpu_markers_chosen(config)
    if markers and collection_path.match("test_*.py"):
        source = collection_path.read_text(encoding="utf-8")
        return not any(f"mark.{marker}" in source for marker in markers) or None
    return None


def pytest_sessionstart(session):
    """Fill the cache once, so that no test's timeout pays for compiling.

    Another process does it, so that tests still load each kernel as a user's first call does.
    """
    config = session.config
    if not (
        config.option.collectonly or hasattr(config, "workerinput") or gpu_markers_chosen(config)
    ):
        subprocess.run([sys.executable, "-m", "shmreplay", "warm"], check=True, timeout=600)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def make_buffer():
    """`ReplayBuffer`, seeded by default, and removed when the test ends."""
    made = []

    def make(capacity, fields, **options):
        made.append(sr.ReplayBuffer(capacity, fields, **{"seed": 0, **options}))
        return made[-1]

    yield make
    for buffer in made:
        buffer.unlink()
        buffer.close()


@pytest.fixture
def unique_name():
    """A name that nobody else uses. A block left under it is removed when the test ends."""
    name = f"test-{os.getpid()}-{secrets.token_hex(6)}"
    yield name
    if os.path.lexists(path := f"/dev/shm/shmreplay.{name}"):
        os.unlink(path)
