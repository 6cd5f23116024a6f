"""The gather has a loop for each range of sizes, and the writer reads dtypes in place."""

import pickle

import numpy as np
import pytest

import shmreplay as sr
from shmreplay.sampling import gather
from shmreplay.schema import values


def test_fields_of_every_small_size_come_back_whole(make_buffer):
    rng = np.random.default_rng(0)
    rows = {f"x{n}": rng.integers(256, size=(9, n), dtype=np.uint8) for n in range(1, 140)}
    buffer = make_buffer(9, {name: sr.Field(x.shape[1], "uint8") for name, x in rows.items()})
    order = rng.permutation(buffer.extend(rows))

    np.testing.assert_equal(dict(buffer.get(order)), {name: x[order] for name, x in rows.items()})


@pytest.mark.parametrize("cached_bytes", [0, 2**30])
@pytest.mark.parametrize("frame_bytes", [1, 511, 512, 513, 575, 576, 1023, 1089, 7056])
def test_frames_of_any_size_come_back_whole(make_buffer, monkeypatch, frame_bytes, cached_bytes):
    monkeypatch.setattr(gather, "_CACHED_BYTES", cached_bytes)
    frames = np.random.default_rng(0).integers(256, size=(73, frame_bytes), dtype=np.uint8)
    stacks = frames[np.arange(71)[:, None] + np.arange(3)]
    field = sr.Frames((3, frame_bytes), stack=3)
    buffer = make_buffer(70, {"obs": field, "next_obs": field})
    buffer.extend(obs=stacks[:-1], next_obs=stacks[1:])

    batch = buffer.sample(200)

    np.testing.assert_array_equal(batch["obs"], stacks[batch.ids])
    np.testing.assert_array_equal(batch["next_obs"], stacks[batch.ids + 1])


def test_unpickled_arrays_need_no_conversion(make_buffer, monkeypatch):
    buffer = make_buffer(4, {"x": sr.Field(3), "y": sr.Field(3), "z": sr.Field(3, "int16")})
    row = {
        "x": np.arange(3, dtype="float32"),
        "y": np.arange(3.0),
        "z": np.arange(3, dtype="int16"),
    }
    monkeypatch.delattr(values, "convert")

    batch = buffer.get(buffer.add(pickle.loads(pickle.dumps(row))))

    assert [array.tolist() for array in batch.values()] == [[[0, 1, 2]]] * 3


@pytest.mark.parametrize("count", [3, 5000])
def test_int32_is_rounded_into_a_float_field_as_numpy_does(make_buffer, count):
    given = np.resize(np.array([-(2**31), 2**24 + 1, 2**31 - 1], np.int32), count)
    buffer = make_buffer(count, {"x": sr.Field()})

    np.testing.assert_array_equal(buffer.get(buffer.extend(x=given))["x"], given.astype("float32"))


@pytest.mark.parametrize("given", [">f4", ">f8", "<f4", "<f8"])
def test_either_byte_order_stores_the_same_numbers(make_buffer, given):
    buffer = make_buffer(4, {"x": sr.Field(2)})

    assert buffer.get(buffer.add(x=np.array([1.5, -2], given)))["x"].tolist() == [[1.5, -2]]
