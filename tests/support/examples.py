"""Running the examples and the docs' code, with warnings as errors."""

import contextlib
import functools
import importlib
import os
from pathlib import Path

import pytest

import shmreplay as sr

EXAMPLES = Path(__file__).parents[2] / "examples"

# Every warning of shmreplay's is one of these. Other libraries' deprecations fail nothing.
_FILTERS = ["error::UserWarning", "error::RuntimeWarning"]
_FILTERS += ["ignore::UserWarning:minari.utils"]  # It asks for an author, an address and more.
warnings_are_errors = pytest.mark.filterwarnings(*_FILTERS)


def strict_environment():
    """For a new interpreter, whose collectors inherit it."""
    return os.environ | {"PYTHONWARNINGS": ",".join(_FILTERS)}


def assert_untroubled(output):
    """What is raised in a thread, a finalizer or a stopping collector shows only here."""
    assert "Traceback" not in output, output


@contextlib.contextmanager
def importer(monkeypatch, folder):
    """Imports an example by name, to run in `folder`, and undoes what that does to torch."""
    import torch

    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PYTHONWARNINGS", strict_environment()["PYTHONWARNINGS"])
    threads = torch.get_num_threads()
    with torch.random.fork_rng(devices=[]):
        yield importlib.import_module
    torch.set_num_threads(threads)


def fork_collectors(monkeypatch):
    """Spares each collector the seconds that importing torch takes."""
    monkeypatch.setattr(sr, "Collectors", functools.partial(sr.Collectors, start_method="fork"))
