"""The optimised LLVM IR asks for the orderings that ARM needs and x86 gives unasked.

Numba cannot show the IR of cached code, so small probes are compiled around the real routines.
test_cold_start.py looks at whole kernels, which it has to compile anyway.
"""

import numba
import pytest
from support.llvm_ir import operations

from shmreplay.kernels import atomics, links, ring
from shmreplay.kernels.raw import int64s
from shmreplay.kernels.tables import context_at


def writer(slot, row_id):
    if ring.claim(slot, row_id, -1):
        int64s(slot)[1] = row_id
        ring.commit(slot, row_id)


def reader(slot, row_id):
    if not ring.holds(slot, row_id):
        return -1
    value = int64s(slot)[1]
    return value if ring.still_holds(slot, row_id) else -1


def compiled(probe):
    dispatcher = numba.njit("(int64, int64)", error_model="numpy")(probe)
    return operations(dispatcher.inspect_llvm(dispatcher.signatures[0]), "\\w*")


def test_a_writers_bytes_come_after_its_claim_and_before_its_commit():
    found = [operation for operation in compiled(writer) if operation != "load monotonic"]

    assert found == ["cmpxchg seq_cst", "fence release", "store plain", "store release"]


def test_a_readers_copy_lies_between_its_two_checks():
    assert compiled(reader) == ["load acquire", "load plain", "fence acquire", "load monotonic"]


@pytest.mark.parametrize(
    ("probe", "expected"),
    [
        (lambda a, b: links.follow_link(a, b)[0], ["load acquire"]),
        (lambda a, b: ring.live_range(context_at(a, b))[0], ["load acquire", "load monotonic"]),
        (lambda a, b: ring.enter(context_at(a, b)), ["atomicrmw seq_cst", "fence release"]),
        (lambda a, b: ring.leave(context_at(a, b)), ["atomicrmw seq_cst"]),
        (lambda a, b: atomics.load_ordered(a), ["load seq_cst"]),
        (lambda a, b: atomics.fence_full(), ["fence seq_cst"]),
    ],
    ids=["link", "live_range", "enter", "leave", "ordered_load", "full_fence"],
)
def test_a_routine_has_its_orderings(probe, expected):
    assert [operation for operation in compiled(probe) if "plain" not in operation] == expected


def test_the_maximum_is_one_ordered_operation_or_a_loop_of_them():
    found = compiled(lambda address, value: atomics.fetch_max(address, value))

    assert found[-1] in ("atomicrmw seq_cst", "cmpxchg seq_cst")
