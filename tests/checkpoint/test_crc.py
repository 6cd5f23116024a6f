import zlib

from hypothesis import example, given
from hypothesis import strategies as st

from shmreplay.checkpoint import crc


@given(st.binary(), st.binary(), st.integers(0, 5000))
@example(b"a", b"", 0)
@example(b"a", b"b", 5_000_001)
def test_sums_of_parts_give_the_sum_of_the_whole(first, piece, repeats):
    second = piece * repeats
    joined = crc.carried(zlib.crc32(first), len(second)) ^ zlib.crc32(second)
    assert joined == zlib.crc32(first + second)
