"""First use of a copy of the package, whose kernels are not in Numba's cache."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from support.llvm_ir import operations

import shmreplay as sr
from shmreplay.kernels import gather, write

FIRST_USE = Path(__file__).with_name("first_use.py")

pytestmark = pytest.mark.timeout(600)


def install(folder):
    skipped = shutil.ignore_patterns("__pycache__")
    return Path(shutil.copytree(Path(sr.__file__).parent, folder / "shmreplay", ignore=skipped))


def first_use(package, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    run = subprocess.run(
        [sys.executable, FIRST_USE, *arguments],
        env={**environment, "PYTHONPATH": str(package.parent), **variables},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert (run.returncode, run.stderr, run.stdout.strip()) == (0, "", str(package))


@pytest.fixture(scope="module")
def read_only_run(tmp_path_factory):
    """The install, its files before the run, and the IR of the kernels that the run compiled."""
    folder = tmp_path_factory.mktemp("read_only")
    package = install(folder)
    folders = [path.parent for path in package.rglob("__init__.py")]
    # Modes do not bind root, but nobody can make a directory in the place of a file, or below one.
    for blocked in (folder / "home", *(path / "__pycache__" for path in folders)):
        blocked.touch()
    files = set(package.rglob("*"))
    for path in folders:
        path.chmod(0o555)
    try:
        first_use(package, "--processes=0", f"--ir={folder / 'ir'}", HOME=str(folder / "home"))
    finally:
        for path in folders:
            path.chmod(0o755)
    return package, files, json.loads((folder / "ir").read_text())


def test_a_read_only_install_with_no_writable_home_adds_and_samples(read_only_run):
    package, files, _ = read_only_run

    assert set(package.rglob("*")) == files


@pytest.mark.parametrize(
    ("kernel", "function", "needed"),
    [
        ("write_rows", "write_rows", {"atomicrmw seq_cst": 2, "fence release": 1}),
        ("write_rows", "_write", {"cmpxchg seq_cst": 3, "fence release": 1, "store release": 1}),
        ("plain.put", "put", {"fence release": 1, "store release": 2}),
        ("plain.put", "put", {"cmpxchg seq_cst": 2, "load acquire": 2}),
        ("plain.compare", "compare", {"fence acquire": 1, "load seq_cst": 1}),
        ("plain.read", "read", {"fence acquire": 1}),
        ("packed.put", "_take", {"cmpxchg seq_cst": 2, "fence release": 1, "store release": 2}),
        ("packed.put", "reserve", {"cmpxchg seq_cst": 1, "load seq_cst": 1}),
        ("packed.put", "_append", {"store release": 2}),
        ("sumtree.refresh_trees", "refresh_trees", {"fence seq_cst": 4, "load acquire": 4}),
        ("gather", "gather", {"load acquire": 2, "fence acquire": 2}),
        ("gather.walk_windows", "walk_windows", {"load acquire": 2, "fence acquire": 1}),
        ("update_rows", "update_rows", {"load acquire": 3, "cmpxchg seq_cst": 1}),
        ("update_rows", "update_rows", {"fence release": 2, "store release": 1}),
    ],
)
def test_the_compiled_kernels_keep_their_orderings(read_only_run, kernel, function, needed):
    """The optimiser may copy an operation, so these are the least that must be there."""
    _, _, ir = read_only_run

    assert Counter(operations(ir[kernel], function)) >= Counter(needed)


def test_eight_processes_compile_into_one_cache_at_once(tmp_path):
    """All kernels are cached by the same code, so the two slow ones are spared the race."""
    package = install(tmp_path)
    cache = package / "kernels" / "__pycache__"
    cache.mkdir()
    for kernel in (write.write_rows, gather.gather):
        assert kernel.run
        for file in Path(kernel.dispatcher.stats.cache_path).glob(
            f"*.{kernel.function.__qualname__}-*"
        ):
            shutil.copy(file, cache)
    given = set(cache.glob("*.nbi"))

    first_use(package, "--processes=8")

    assert len(set(cache.glob("*.nbi")) - given) >= 2
    assert not list(cache.glob("*.tmp*"))
