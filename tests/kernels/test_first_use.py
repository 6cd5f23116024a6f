"""A kernel's first use in a process: beside a fork, from a damaged cache, and on a terminal."""

import os
import pty
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.processes import PATIENCE, python, run

import shmreplay as sr
from shmreplay.kernels import inputs, jit
from shmreplay.sampling import slab
from shmreplay.schema import values
from shmreplay.store import append

ONE_SMALL_KERNEL = "from shmreplay.kernels import atomics; atomics.fence.run()"


def run_with(folder, source, **variables):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder)} | variables
    subprocess.run(python(source), env=environment, check=True, timeout=PATIENCE)


def test_each_call_works_as_the_first_of_a_process_and_loads_only_what_it_needs(tmp_path):
    """One process makes the buffers, and a fork of a process that has loaded nothing uses each."""
    rich = {
        "obs": sr.Frames((2, 3, 2), stack=2, axis=-1, compress=True),
        "note": sr.Field(mutable=True),
    }
    small = {"reward": sr.Field(), "done": sr.Field((), bool)}
    source = """
        import os, sys, numpy as np, shmreplay as sr
        from shmreplay import kernels
        from shmreplay.kernels import atomics
        atomics.fence.run()  # Numba's own start-up, once.
        for line in sys.argv[3:]:
            if not os.fork():
                small, rich = map(sr.ReplayBuffer.attach, sys.argv[1:3])
                eval(line)
                loaded = [x for x in kernels.everything() if {"run", "address"} & set(vars(x))]
                print(*(x.function.__name__ for x in loaded), flush=True)
                os._exit(0)
            assert os.wait()[1] == 0, line
    """
    calls = [
        "small.add(reward=1, done=False), small.sample(2)",
        "rich.add(reward=1, done=True, obs=np.ones((2, 3, 2)))",
        "rich.sample(2, n_step=2, gamma=0.5, future=sr.Future())",
        "rich.sample_sequences(1, 1, by='episode', pad=False)",
        "rich.update([0], note=[1]), rich.update_priorities([0], [2])",
        f"rich.save({str(tmp_path / 'saved.npz')!r}, hold=True)",
        f"sr.ReplayBuffer.load({str(tmp_path / 'saved.npz')!r}).close()",
        "rich.clear()",
    ]
    with (
        sr.ReplayBuffer(4, small) as one,
        sr.ReplayBuffer(4, small | rich, priority=sr.Proportional()) as two,
    ):
        result = run(python(source, one.name, two.name, *calls))

    assert result.returncode == 0, result.stderr
    loaded = set(result.stdout.splitlines()[0].split())
    assert "write_rows" in loaded
    assert not loaded & {"put", "read", "refresh_trees", "walk_windows", "copy_mutable", "tidy"}


def test_a_fork_while_another_thread_loads_a_kernel_leaves_the_child_able_to_add():
    source = """
        import os, signal, threading, time, shmreplay as sr
        from numba.core import caching
        load, loading = caching.Cache.load_overload, threading.Event()
        caching.Cache.load_overload = lambda *x: (loading.set(), time.sleep(0.2), load(*x))[2]
        buffer = sr.ReplayBuffer(4, {"x": sr.Field()})
        threading.Thread(target=lambda: buffer.add(x=1)).start()
        loading.wait()
        if not os.fork():
            signal.alarm(60)
            buffer.add(x=2)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    result = run(python(source))

    assert result.returncode == 0, result.stderr


def test_damaged_cache_files_are_made_anew_and_other_processors_get_their_own(tmp_path):
    run_with(tmp_path, ONE_SMALL_KERNEL)
    (index,), (data,) = tmp_path.rglob("*.nbi"), tmp_path.rglob("*.nbc")
    for file, kept in ((index, 0), (data, 100)):
        os.truncate(file, kept)
        run_with(tmp_path, ONE_SMALL_KERNEL)
        assert file.stat().st_size > kept

    run_with(tmp_path, ONE_SMALL_KERNEL, NUMBA_CPU_NAME="generic")

    assert len(list(tmp_path.rglob("*.nbi"))) == 2


def test_every_source_of_the_kernels_is_in_the_caches_key(monkeypatch):
    read = Path.read_bytes
    for edited in ("layout.py", "planes.py", "heap.py"):
        monkeypatch.setattr(
            Path, "read_bytes", lambda path, name=edited: read(path) + b"#" * (path.name == name)
        )
        assert jit._digest() != jit.DIGEST


def test_a_long_compilation_says_so_once_on_a_terminal(tmp_path):
    source = """
        from shmreplay.kernels import atomics, jit
        jit._UNREMARKABLE_SECONDS = 0
        atomics.fence.run, atomics.load_word.run
    """
    terminal, device = pty.openpty()
    for _ in range(2):  # The second finds the cache filled.
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        subprocess.run(python(source), env=environment, stderr=device, check=True, timeout=PATIENCE)
    os.write(device, b".")

    shown = os.read(terminal, 4096).decode()
    os.close(terminal), os.close(device)
    assert shown.count("\n") == 1 and "shmreplay warm" in shown


def test_where_references_are_not_counted_no_memory_is_reused(make_buffer, monkeypatch):
    assert slab.CAN_REUSE
    monkeypatch.setattr(slab, "CAN_REUSE", False)
    monkeypatch.setattr(slab, "ReusedSlab", lambda *_: pytest.fail("a slab was pooled"))
    buffer = make_buffer(4, {"x": sr.Field()})
    buffer.add(x=1)

    assert [buffer.sample(2)["x"].tolist() for _ in range(4)] == [[1, 1]] * 4


def test_unknown_layouts_of_arrays_are_refused_before_a_kernel_reads_one(make_buffer, monkeypatch):
    monkeypatch.setattr(inputs, "_FLAGS", inputs._FLAGS - 8)
    monkeypatch.setattr(append, "check_layouts", append.check_layouts.__wrapped__)

    with pytest.raises(sr.ReplayError, match="NumPy"):
        make_buffer(4, {"x": sr.Field()}).add(x=1)


def test_an_array_that_the_kernel_never_takes_is_an_error_and_no_endless_loop(
    make_buffer, monkeypatch
):
    monkeypatch.setattr(values, "convert", lambda leaf, value, rows: value)

    with pytest.raises(sr.ReplayError, match="NumPy"):
        make_buffer(4, {"x": sr.Field(2)}).add(x=np.ones(4)[::2])
