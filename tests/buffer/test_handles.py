"""Names, handles, and what lives how long."""

import json
import multiprocessing
import os
import pickle
import random
import signal
import threading
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import multiprocess
import numpy as np
import pytest
from support.processes import PATIENCE, python, run
from support.rows import EXACT, NUMBER, STEP, episode, step
from support.workers import add_number

import shmreplay as sr

FORK = multiprocessing.get_context("fork")


def block_exists(name):
    return any(name in entry for entry in os.listdir("/dev/shm"))


def in_child(target, *arguments, context=FORK):
    child = context.Process(target=target, args=arguments, daemon=True)
    child.start()
    child.join(PATIENCE)
    return child.exitcode


def test_an_attached_handle_sees_the_same_buffer(make_buffer, unique_name):
    fields = {"obs": {"a": sr.Frames((2, 2), stack=2, axis=-1)}, "x": sr.Field()}
    buffer = make_buffer(5, fields, name=unique_name)
    with sr.ReplayBuffer.attach(unique_name) as other:
        assert (other.name, other.capacity, other.fields) == (unique_name, 5, fields)
        assert other.nbytes == buffer.nbytes > 0
        other.add(obs={"a": np.ones((2, 2))}, x=3)
        assert buffer.stats()["handles"] == 2
    assert buffer.stats()["handles"] == 1
    assert buffer.sample(1)["x"].tolist() == [3]


def test_stats_are_json_and_count_from_creation(make_buffer):
    buffer = make_buffer(4, STEP, priority=EXACT, rate_limit=sr.RateLimit(1))
    buffer.extend(episode(0, 5))
    buffer.extend(step(np.array([10, 20])))
    buffer.sample(3)
    buffer.clear()
    buffer.add(step(21))

    stats = json.loads(json.dumps(buffer.stats(), allow_nan=False))

    expected = {"size": 1, "capacity": 4, "added": 8, "sampled": 3, "episodes": 2, "breaks": 1}
    assert stats.items() >= {**expected, "handles": 1, "nbytes": buffer.nbytes}.items()


def test_wait_returns_at_the_size_or_times_out(make_buffer):
    buffer = make_buffer(4, NUMBER)
    buffer.wait(0)
    with pytest.raises(TimeoutError):
        buffer.wait(1, timeout=0.01)
    timer = threading.Timer(0.02, lambda: buffer.extend(x=range(4)))
    timer.start()
    buffer.wait(4, PATIENCE)
    timer.join(PATIENCE)
    assert len(buffer) == 4


def test_attach_waits_for_the_name(make_buffer, unique_name):
    with pytest.raises(FileNotFoundError, match=unique_name):
        sr.ReplayBuffer.attach(unique_name, timeout=0.01)
    timer = threading.Timer(0.05, lambda: make_buffer(3, NUMBER, name=unique_name))
    timer.start()
    with sr.ReplayBuffer.attach(unique_name, timeout=PATIENCE) as buffer:
        timer.join(PATIENCE)
        assert buffer.capacity == 3


def test_the_pickle_of_a_large_buffer_is_small(make_buffer):
    buffer = make_buffer(256, {"x": sr.Field(2**20, "uint8")})
    assert buffer.nbytes > 256 * 2**20 and len(ForkingPickler.dumps(buffer)) < 10_000


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("library", [multiprocessing, multiprocess], ids=lambda m: m.__name__)
def test_the_parent_sees_the_rows_of_a_child(make_buffer, library, method):
    buffer = make_buffer(4, NUMBER)
    assert in_child(add_number, buffer, 7, context=library.get_context(method)) == 0
    assert buffer.latest()["x"].tolist() == [7]
    assert buffer.stats()["handles"] == 1 and block_exists(buffer.name)


def test_a_forked_child_writes_new_streams_and_removes_nothing(make_buffer):
    buffer = make_buffer(8, STEP)
    writer = buffer.writer(1, autoreset=None)
    ids = [buffer.add(step(0, 1)), *writer.add(step(0, 1))]

    def write(reward):
        buffer.add(step(1, reward))
        writer.add(step(1, reward))

    assert in_child(lambda: (write(100), buffer.close())) == 0
    write(2)

    assert buffer.get(ids, n_step=3, gamma=1)["reward"].tolist() == [3, 3]
    assert len(buffer.sample_starts().ids) == 4 and block_exists(buffer.name)


@pytest.mark.parametrize(
    "priority", [None, EXACT, sr.Rank()], ids=["uniform", "proportional", "rank"]
)
def test_a_seed_fixes_the_draws_of_its_own_handle_only(make_buffer, priority):
    buffer = make_buffer(1000, STEP, priority=priority, seed=5)
    buffer.extend(step(np.arange(1000), terminated=np.arange(1000) % 5 == 4))
    global_states = random.getstate(), np.random.get_state()[1].tolist()

    def draws(handle):
        batches = [handle.sample(8), handle.sample(8, replace=False), handle.sample_starts(8)]
        batches += [next(handle.epoch(8)), handle.sample_sequences(8, 1, by="episode")]
        return [tuple(batch.ids.ravel()) for batch in batches]

    own = draws(buffer)
    assert draws(sr.ReplayBuffer.attach(buffer.name, seed=5)) == own

    others = [draws(sr.ReplayBuffer.attach(buffer.name, seed=6))]
    others += [draws(pickle.loads(ForkingPickler.dumps(buffer))) for _ in range(2)]
    receiver, sender = FORK.Pipe()
    for _ in range(2):
        assert in_child(lambda: sender.send(draws(buffer))) == 0
        others.append(receiver.recv())
    assert {len(set(same_call)) for same_call in zip(own, draws(buffer), *others, strict=True)} == {
        7
    }
    assert global_states == (random.getstate(), np.random.get_state()[1].tolist())


def test_another_interpreter_attaches_adds_and_leaves_in_silence(make_buffer):
    buffer = make_buffer(4, NUMBER)
    source = """
        import sys, shmreplay as sr
        buffer = sr.ReplayBuffer.attach(sys.argv[1])
        buffer.add(x=len(buffer))
        buffer.sample(1)
        assert not {"torch", "gymnasium"} & set(sys.modules)
    """
    for _ in range(2):
        result = run(python(source, buffer.name))
        assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert buffer.latest()["x"].tolist() == [0, 1]


def test_a_failed_attach_leaves_the_block_alone(make_buffer, tmp_path):
    buffer = make_buffer(4, NUMBER, directory=tmp_path, persist=True)
    buffer.add(x=1)
    buffer.close()
    (block,) = tmp_path.iterdir()
    whole = block.read_bytes()

    block.write_bytes(whole[:-1])
    with pytest.raises(sr.FormatError):
        sr.ReplayBuffer.attach(buffer.name, directory=tmp_path)

    assert block.read_bytes() == whole[:-1]


CREATOR = """
    import os, signal, sys, time, shmreplay as sr
    buffer = sr.ReplayBuffer(4, {"x": sr.Field()}, name=sys.argv[1])
    print("created", flush=True)
    if sys.argv[2] == "raise":
        raise RuntimeError
    if sys.argv[2] != "return":
        os.kill(os.getpid(), getattr(signal, sys.argv[2]))
        time.sleep(60)
"""


@pytest.mark.parametrize(("ending", "code"), [("raise", 1), ("SIGINT", -signal.SIGINT)])
def test_a_creator_that_fails_leaves_no_block(unique_name, ending, code):
    result = run(python(CREATOR, unique_name, ending))
    assert (result.stdout, result.returncode) == ("created\n", code)
    assert not block_exists(unique_name)


def test_a_killed_creator_starts_again_under_the_same_name(unique_name):
    assert run(python(CREATOR, unique_name, "SIGKILL")).returncode == -signal.SIGKILL
    result = run(python(CREATOR, unique_name, "return"))
    assert (result.stdout, result.stderr, result.returncode) == ("created\n", "", 0)
    assert not block_exists(unique_name)


def create_and_die(**where):
    buffer = sr.ReplayBuffer(4, NUMBER, **where)
    buffer.add(x=1)
    os.kill(os.getpid(), signal.SIGKILL)


def test_the_name_of_a_killed_creator_is_dead_and_the_next_creation_removes_it(
    make_buffer, unique_name
):
    assert in_child(lambda: create_and_die(name=unique_name)) == -signal.SIGKILL
    with pytest.raises(FileNotFoundError):
        sr.ReplayBuffer.attach(unique_name)
    make_buffer(1, NUMBER)
    assert not block_exists(unique_name)


def test_a_persistent_buffer_lives_until_unlink(make_buffer, unique_name):
    assert in_child(lambda: create_and_die(name=unique_name, persist=True)) == -signal.SIGKILL
    make_buffer(1, NUMBER)
    with pytest.raises(FileExistsError, match=unique_name):
        make_buffer(4, NUMBER, name=unique_name)
    sr.ReplayBuffer.attach(unique_name).close()

    with sr.ReplayBuffer.attach(unique_name) as buffer:
        buffer.unlink()
        assert not block_exists(unique_name)
        assert buffer.sample(1)["x"].tolist() == [1]


def test_closing_the_creator_frees_the_name_but_not_other_handles(make_buffer, unique_name):
    creator = make_buffer(4, NUMBER, name=unique_name)
    with pytest.raises(FileExistsError, match=unique_name):
        make_buffer(4, NUMBER, name=unique_name)
    with sr.ReplayBuffer.attach(unique_name) as other:
        creator.close()
        assert not block_exists(unique_name)
        other.add(x=1)
        successor = make_buffer(4, NUMBER, name=unique_name)
        assert (other.sample(1)["x"].tolist(), len(successor)) == ([1], 0)
        other.unlink()
    creator.close()
    assert block_exists(unique_name)


def test_a_dropped_handle_gives_back_its_name_mapping_and_descriptors(tmp_path):
    descriptors = len(os.listdir("/proc/self/fd"))
    buffer = sr.ReplayBuffer(8, STEP, priority=sr.Rank(), directory=tmp_path)
    buffer.extend(episode(0, 3))
    batch = buffer.sample_sequences(1, None, by="episode")
    assert str(tmp_path) in Path("/proc/self/maps").read_text()

    del buffer

    assert not list(tmp_path.iterdir()) and len(os.listdir("/proc/self/fd")) <= descriptors
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert batch["obs"].tolist() == [[0, 1, 2]]


def test_a_closed_handle_refuses_every_call(make_buffer, tmp_path):
    buffer, other = make_buffer(4, NUMBER, priority=EXACT), make_buffer(4, NUMBER)
    ids, writer, epoch = buffer.extend(x=[1]), buffer.writer(1, autoreset=None), buffer.epoch(1)
    buffer.close()
    for call in (
        buffer.__len__,
        buffer.ids,
        buffer.stats,
        buffer.clear,
        buffer.end_episode,
        buffer.latest,
        buffer.sample_starts,
        writer.end_episode,
        lambda: buffer.add(x=1),
        lambda: buffer.extend(x=[1]),
        lambda: writer.add(x=[1]),
        lambda: buffer.writer(1, autoreset=None),
        lambda: buffer.extend_from(other),
        lambda: other.extend_from(buffer),
        lambda: buffer.wait(1),
        lambda: buffer.sample(1),
        lambda: buffer.sample_sequences(1, 1),
        lambda: buffer.get(ids),
        lambda: next(epoch),
        lambda: buffer.priorities(ids),
        lambda: buffer.update_priorities(ids, [1]),
        lambda: buffer.save(tmp_path / "replay.npz"),
        lambda: pickle.dumps(buffer),
    ):
        with pytest.raises(sr.ClosedError):
            call()


def test_a_block_in_a_directory_is_found_only_there(make_buffer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    buffer = make_buffer(4, NUMBER, directory=tmp_path.name)
    monkeypatch.chdir("/")

    pickle.loads(ForkingPickler.dumps(buffer)).add(x=1)
    sr.ReplayBuffer.attach(buffer.name, directory=tmp_path).add(x=2)

    assert buffer.latest()["x"].tolist() == [1, 2]
    assert [block.stat().st_mode & 0o777 for block in tmp_path.iterdir()] == [0o600]
    with pytest.raises(FileNotFoundError):
        sr.ReplayBuffer.attach(buffer.name)
    buffer.close()
    assert not list(tmp_path.iterdir())


def test_a_file_in_place_of_the_directory_is_not_a_taken_name(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="file"):
        sr.ReplayBuffer(4, NUMBER, directory=tmp_path / "file")


def test_errors_share_one_base():
    errors = sr.SchemaError, sr.EmptyError, sr.ClosedError, sr.FormatError, sr.CollectorError
    assert all(issubclass(error, sr.ReplayError) for error in errors)
    assert issubclass(sr.SchemaError, ValueError)


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_off_linux_the_package_imports_and_only_a_block_is_refused(platform):
    """So that a model which was trained with the Stable-Baselines3 buffer loads anywhere."""
    program = """
        import ctypes, os, resource, select, signal, sys, numba, numba.extending, numpy.random
        import multiprocessing  # The real Windows has the parts that it looks for there.
        del os.register_at_fork, os.O_TMPFILE, select.epoll, signal.SIGURG
        ctypes.CDLL = None  # Windows has no C library to look up.
        sys.platform, sys.modules["resource"] = sys.argv[1], None
        if sys.platform == "win32":
            sys.modules["fcntl"] = None
        import shmreplay as sr
        print(sr.Field(3))
        sr.ReplayBuffer(1, {"x": sr.Field()})
    """
    result = run(python(program, platform))
    error = result.stderr.splitlines()[-1]
    assert result.stdout == "Field((3,), 'float32')\n", result.stderr
    assert "ReplayError" in error and "Linux" in error and platform in error
