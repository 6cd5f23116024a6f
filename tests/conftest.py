import os
import secrets
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

import shmreplay as sr

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    """Fill the cache once, so that no test's timeout pays for compiling.

    Another process does it, so that tests still load each kernel as a user's first call does.
    """
    config = session.config
    if not config.option.collectonly and not hasattr(config, "workerinput"):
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
