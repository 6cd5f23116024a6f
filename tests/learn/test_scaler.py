"""Scaler against NumPy's own mean and standard deviation."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch

import shmreplay as sr
from shmreplay.learn import scaler as scaler_module


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(scaler_module, "VALUES_PER_CHUNK", 64)


def fitted(values):
    with sr.ReplayBuffer(len(values), {"obs": sr.Field(values.shape[1:], values.dtype)}) as buffer:
        buffer.extend(obs=values)
        return sr.Scaler.fit(buffer)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "uint8", "int64", "bool"])
@pytest.mark.parametrize("shape", [(), (3,), (2, 5)])
def test_fit_gives_population_statistics_in_float64(small_chunks, rng, dtype, shape):
    values = np.maximum(0, rng.uniform(-50, 250, (301, *shape))).astype(dtype)

    scaler = fitted(values)

    assert (scaler.mean.dtype, scaler.std.dtype, scaler.mean.shape) == ("f8", "f8", shape)
    np.testing.assert_allclose(scaler.mean, values.astype(float).mean(axis=0), rtol=1e-12)
    np.testing.assert_allclose(scaler.std, values.astype(float).std(axis=0), rtol=1e-12)


@pytest.mark.parametrize(("dtype", "offset"), [("float64", 1e12), ("float32", 1e6)])
@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_small_spread_around_a_large_mean_survives(small_chunks, rng, dtype, offset, kind):
    values = (offset + rng.normal(size=(2000, 2))).astype(dtype)

    scaler = fitted(values)

    np.testing.assert_allclose(scaler.std, (values.astype(float) - offset).std(axis=0), rtol=1e-9)
    assert abs(scaler.transform(kind(values)).mean(0)).max() < 1e-4


def test_constant_feature_divides_by_one(small_chunks):
    scaler = fitted(np.full((1001, 1), 0.1))

    assert (scaler.mean.tolist(), scaler.std.tolist()) == ([0.1], [0])
    np.testing.assert_allclose(scaler.transform([[0.1], [2.1]]), [[0], [2]])


def test_nested_frames_are_fitted_on_the_rows_a_wrapped_ring_still_holds(small_chunks, rng):
    obs = {"pixels": sr.Frames((2, 3, 3), stack=2), "arm": {"angle": sr.Field()}}
    frames = rng.integers(0, 256, (152, 3, 3), dtype=np.uint8)
    stacks, angles = np.stack([frames[:-1], frames[1:]], axis=1), np.arange(151.0)
    with sr.ReplayBuffer(100, {"obs": obs, "next_obs": obs}, seed=0) as buffer:
        for step in range(150):
            now, then = ({"pixels": stacks[i], "arm": {"angle": i}} for i in (step, step + 1))
            buffer.add(obs=now, next_obs=then)
        scaler = sr.Scaler.fit(buffer)
        scaled = scaler(buffer.latest())

    np.testing.assert_allclose(scaler.mean["pixels"], stacks[50:150].mean(axis=0))
    np.testing.assert_allclose(scaler.std["arm"]["angle"], angles[50:150].std())
    np.testing.assert_allclose(scaled["obs"]["pixels"].std(axis=0), 1, rtol=1e-5)
    np.testing.assert_array_equal(scaled["next_obs"]["pixels"][:-1], scaled["obs"]["pixels"][1:])


def test_fit_needs_far_less_memory_than_the_field_takes():
    rows = np.ones((1024, 8192), np.uint8)
    with sr.ReplayBuffer(16 * 1024, {"obs": sr.Field(8192, "uint8")}) as buffer:
        for number in range(16):
            buffer.extend(obs=rows * number)
        next(buffer.epoch(1, shuffle=False))  # Compiling is not part of the measurement.
        tracemalloc.start()
        try:
            scaler = sr.Scaler.fit(buffer)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()

    np.testing.assert_allclose(scaler.mean, 7.5)
    assert peak < 16 * rows.nbytes / 4


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize(
    ("dtype", "result"), [("f2", "f2"), ("f4", "f4"), ("f8", "f8"), ("u1", "f4"), ("u4", "f4")]
)
def test_transform_and_its_inverse_keep_the_kind_of_array(kind, dtype, result):
    scaler = sr.Scaler([10, 20], [2, 4])
    x = kind(np.array([[[8, 28]]], dtype))

    scaled = scaler.transform(x)

    assert type(scaled) is type(x)
    np.testing.assert_array_equal(np.asarray(scaled), np.array([[[-1, 2]]], result), strict=True)
    assert scaler.inverse_transform(scaled).tolist() == x.tolist() == [[[8, 28]]]


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_tensor_stays_on_its_device(device):
    x = torch.ones(3, 2, dtype=torch.bfloat16, device=device)

    scaled = sr.Scaler(torch.zeros(2), 2).transform(x)

    assert (scaled.device, scaled.dtype, scaled.shape) == (x.device, x.dtype, x.shape)


def test_gradients_flow_also_after_a_use_in_inference_mode():
    scaler = sr.Scaler([0, 0], [2, 4])
    with torch.inference_mode():
        scaler.transform(torch.ones(2))
    x = torch.ones(2, requires_grad=True)

    scaler.transform(x).sum().backward()

    assert x.grad.tolist() == [0.5, 0.25]


@pytest.mark.parametrize("tensors", [False, True])
def test_batch_has_field_and_twin_scaled_and_padding_left_at_zero(tensors):
    fields = {"state": sr.Field(2), "next_state": sr.Field(2), "reward": sr.Field()}
    with sr.ReplayBuffer(4, fields, seed=0) as buffer:
        buffer.add(state=[3, 5], next_state=[5, 9], reward=7)
        batch = buffer.sample_sequences(1, 2, burn_in=1)
    batch = batch.to("cpu") if tensors else batch

    scaled = sr.Scaler([1, 1], [2, 4], "state")(batch)

    assert scaled["state"].tolist() == [[[0, 0], [1, 1], [0, 0]]]
    assert scaled["next_state"].tolist() == [[[0, 0], [2, 2], [0, 0]]]
    assert scaled["reward"].tolist() == [[0, 7, 0]]
    assert (scaled.ids.tolist(), scaled.mask.tolist()) == ([[-1, 0, -1]], [[False, True, False]])
    assert batch["state"][0, 1].tolist() == [3, 5]


def test_entries_without_statistics_pass_through():
    image = np.ones((2, 2), np.uint8)

    scaled = sr.Scaler({"speed": 1}, {"speed": 2}).transform({"image": image, "speed": 5})

    assert scaled["image"] is image
    assert scaled["speed"] == 2


def test_pickle_holds_the_statistics_and_no_tensor():
    scaler = sr.Scaler({"a": [1.0]}, {"a": [2.0]}, "state")
    scaler.transform({"a": torch.ones(1)})

    data = pickle.dumps(scaler)

    assert b"torch" not in data
    assert pickle.loads(data).transform({"a": [5.0]})["a"].tolist() == [2]


@pytest.mark.parametrize(
    ("mean", "std", "words"),
    [
        (np.nan, 1, "mean of 'obs' must be finite"),
        (0, -1, "must not be negative"),
        ([0, 0], [1, 1, 1], "shape"),
        ({"a": 0}, {"b": 1}, "same entries"),
    ],
)
def test_bad_statistics_are_refused(mean, std, words):
    with pytest.raises(ValueError, match=words):
        sr.Scaler(mean, std)


@pytest.mark.parametrize("x", [np.ones((4, 1)), np.ones((2, 4)), 1.0, {"a": np.ones(2)}])
def test_value_of_another_shape_is_refused(x):
    with pytest.raises(sr.SchemaError, match="'obs'"):
        sr.Scaler([0, 0], [1, 1]).transform(x)


def test_calling_it_with_an_array_points_to_transform():
    with pytest.raises(TypeError, match=r"transform\(\)"):
        sr.Scaler(0, 1)(np.ones(3))


def test_empty_buffer_unknown_field_and_infinite_data_are_refused():
    with sr.ReplayBuffer(4, {"state": sr.Field()}) as buffer:
        with pytest.raises(sr.EmptyError):
            sr.Scaler.fit(buffer, "state")
        buffer.extend(state=[1, np.inf])
        with pytest.raises(sr.SchemaError, match=r"'obs'.*'state'"):
            sr.Scaler.fit(buffer)
        with pytest.raises(sr.SchemaError, match=r"'obs'.*'state'"):
            sr.Scaler(0, 1)(buffer.latest())
        with pytest.raises(ValueError, match="finite"):
            sr.Scaler.fit(buffer, "state")


def test_mixing_up_buffers_batches_and_arrays_names_the_right_call(make_buffer):
    buffer = make_buffer(4, {"obs": sr.Field()})
    buffer.add(obs=1)
    with pytest.raises(TypeError, match=r"Scaler\.fit"):
        sr.Scaler(buffer, "obs")
    with pytest.raises(TypeError, match=r"Scaler\(x\.mean"):
        sr.Scaler.fit(np.ones(3))
    with pytest.raises(TypeError, match=r"scaler\(batch\)"):
        sr.Scaler(0, 1).transform(buffer.latest())
    with pytest.raises(sr.SchemaError, match=r"no field 'state'.*as field"):
        sr.Scaler.fit(buffer, "state")


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("keys", [None, ["x"]])
def test_the_later_rows_of_a_batch_are_scaled_too(make_buffer, device, keys):
    buffer = make_buffer(8, {name: sr.Field() for name in ("obs", "next_obs", "x")})
    ids = buffer.extend(obs=[10, 12, 14], next_obs=[12, 14, 16], x=[1, 2, 3])
    batch = buffer.get(ids, keys=keys, future=sr.Future(steps=1))
    batch = batch.to(device) if device else batch

    scaled = sr.Scaler(10, 2)(batch)

    later = {name: value.tolist() for name, value in scaled.future.items()}
    assert later == {"obs": [1, 2, 2], "next_obs": [2, 3, 3], "x": [2, 3, 3]}
    assert keys or scaled["obs"].tolist() == [0, 1, 2]
    assert batch.future["obs"].tolist() == [12, 14, 14] and scaled.offset is batch.offset
