"""A buffer that does not fit is refused at creation, and leaves nothing behind."""

import errno
import os
import re
import resource
from pathlib import Path

import pytest
from support.processes import Child, python, run, with_small_shm

import shmreplay as sr
from shmreplay.memory import room

MIB = 2**20
MEGABYTE_ROWS = {"x": sr.Field(MIB, "uint8")}


def amounts(message):
    return [int(found.replace(",", "")) for found in re.findall(r"([\d,]+) bytes", message)]


def assert_names_the_mount(message):
    needed, free = amounts(message)
    assert needed > 128 * MIB and free == 64 * MIB
    assert "--shm-size" in message and "directory=" in message


def test_a_small_mount_refuses_a_large_buffer():
    if not (container := with_small_shm("64m")):
        pytest.skip("needs a private mount namespace")
    source = """
        import os, numpy as np, shmreplay as sr
        fields = {"x": sr.Field(2**20, "uint8")}
        try:
            sr.ReplayBuffer(128, fields)
        except MemoryError as error:
            print(error)
        assert not os.listdir("/dev/shm")
        buffer = sr.ReplayBuffer(48, fields)
        with open("/dev/shm/filler", "wb", buffering=0) as filler:
            filler.write(bytes(2**26))  # Takes all that the buffer has not reserved.
        buffer.extend(x=np.ones((48, 2**20), np.uint8))
    """
    result = run(python(source, prefix=container))
    assert result.returncode == 0, result.stderr
    assert_names_the_mount(result.stdout)


def test_a_mount_that_reports_little_room_refuses_a_large_buffer(monkeypatch, unique_name):
    small = os.statvfs_result((4096, 4096, 16384, 16384, 16384, 9, 9, 9, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda _: small)
    with pytest.raises(MemoryError) as error:
        sr.ReplayBuffer(128, MEGABYTE_ROWS, name=unique_name)
    assert_names_the_mount(str(error.value))
    assert not any(unique_name in entry for entry in os.listdir("/dev/shm"))


def test_room_that_goes_during_creation_is_a_memory_error_too(monkeypatch, tmp_path):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(MemoryError, match="directory="):
        sr.ReplayBuffer(1, MEGABYTE_ROWS, directory=tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_absurd_size_is_refused_with_the_bytes_needed():
    with pytest.raises(MemoryError) as error:
        sr.ReplayBuffer(2**30, MEGABYTE_ROWS)
    assert amounts(str(error.value))[0] > 2**50


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Stand-ins for /proc and the cgroup tree; `machine(files)` fills them."""

    def write(files):
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(str(text))

    device = os.stat("/dev/shm").st_dev
    mount = f"9 1 {os.major(device)}:{os.minor(device)} / /dev/shm rw - tmpfs shm rw"
    write({"proc/self/mountinfo": mount, "proc/meminfo": "MemAvailable: 999999 kB\nSwapFree: 0 kB"})
    monkeypatch.setattr(room, "PROC", tmp_path / "proc")
    monkeypatch.setattr(room, "CGROUPS", tmp_path / "cgroup")
    return write


def group(version, path, limit):
    """A group that uses 30 MiB, of which 10 are cache."""
    if version == 2:
        base, prefix, names = f"cgroup/{path}", "", ("max", "current")
    else:
        base, prefix, names = (
            f"cgroup/memory/{path}",
            "total_",
            ("limit_in_bytes", "usage_in_bytes"),
        )
    return {
        f"{base}/memory.{names[0]}": limit,
        f"{base}/memory.{names[1]}": 30 * MIB,
        f"{base}/memory.stat": f"{prefix}inactive_file {6 * MIB}\n{prefix}active_file {4 * MIB}",
    }


V1, V2 = {"proc/self/cgroup": "5:cpu:/\n4:memory:/job/step"}, {"proc/self/cgroup": "0::/job/step"}
LIMITS = {
    "own group": V2 | group(2, "job/step", 36 * MIB),
    "ancestor": V2 | group(2, "job/step", "max") | group(2, "job", 36 * MIB),
    "container root": V2 | group(2, "", 36 * MIB),
    "memory.high": V2 | group(2, "job", "max") | {"cgroup/job/memory.high": 36 * MIB},
    "slab": V2
    | group(2, "job", 36 * MIB)
    | {"cgroup/job/memory.stat": f"inactive_file 0\nactive_file 0\nslab_reclaimable {10 * MIB}"},
    "slab in version 1": V1
    | group(1, "job", 32 * MIB)
    | {
        "cgroup/memory/job/memory.kmem.usage_in_bytes": 7 * MIB,
        "proc/meminfo": "MemAvailable: 999999 kB\nSwapFree: 0 kB\nSUnreclaim: 1024 kB\n"
        "PageTables: 1024 kB\nKernelStack: 1024 kB",
    },
    "version 1": V1 | group(1, "job/step", 2**63 - 4096) | group(1, "job", 36 * MIB),
    "no cgroup": {"proc/meminfo": "MemAvailable: 12288 kB\nSwapFree: 4096 kB"},
}


@pytest.mark.parametrize("limit", LIMITS)
def test_the_tightest_memory_limit_refuses_a_buffer(machine, make_buffer, limit):
    machine(LIMITS[limit])
    with pytest.raises(MemoryError, match="directory=") as error:
        make_buffer(20, MEGABYTE_ROWS)
    assert amounts(str(error.value))[1] == 16 * MIB
    assert make_buffer(10, MEGABYTE_ROWS).capacity == 10


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (V2 | group(2, "job", 320 * MIB), 320 - 20 - 128),
        (V2 | group(2, "job", 2000 * MIB) | {"proc/meminfo": ""}, 2000 - 20 - 200),
        ({"proc/meminfo": "MemTotal: 10240000 kB\nMemAvailable: 3072000 kB\nSwapFree: 0 kB"}, 2000),
    ],
)
def test_growth_leaves_a_tenth_of_each_limit_and_at_least_128_mib(machine, files, expected):
    machine(files)

    assert room.free_to_grow() == pytest.approx(expected * MIB)


def test_a_directorys_name_stays_text_in_the_errors(tmp_path):
    (directory := tmp_path / "a\x1b[2J").mkdir()
    with pytest.raises(MemoryError) as error:
        sr.ReplayBuffer(2**30, MEGABYTE_ROWS, directory=directory)

    assert str(error.value).isprintable() and room.why_full(str(directory), 1).isprintable()


def test_a_block_on_a_disk_may_exceed_the_memory_limit(machine, make_buffer, tmp_path):
    if tmp_path.stat().st_dev == os.stat("/dev/shm").st_dev:
        pytest.skip("the temporary directory is in shared memory")
    machine(LIMITS["own group"])
    assert make_buffer(20, MEGABYTE_ROWS, directory=tmp_path).nbytes > 20 * MIB


def test_a_size_beyond_64_bits_is_a_memory_error_too():
    with pytest.raises(MemoryError, match="lower the capacity"):
        sr.ReplayBuffer(2**36, {"x": sr.Field(2**28, "uint8")})


def test_advice_to_compress_is_given_only_where_it_would_help():
    for field, helps in ((sr.Field(), False), (sr.Field((84, 84), "uint8"), True)):
        with pytest.raises(MemoryError) as error:
            sr.ReplayBuffer(2**36, {"x": field})
        assert ("compress=True" in str(error.value)) == helps


def test_a_limit_on_addresses_is_named_and_not_taken_for_a_full_mount(tmp_path):
    def create():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 32 * MIB, resource.RLIM_INFINITY))
        with pytest.raises(MemoryError, match="ulimit -v"):
            sr.ReplayBuffer(40, MEGABYTE_ROWS, directory=tmp_path)

    with Child(create) as child:
        assert child.join() == 0
    assert not list(tmp_path.iterdir())
