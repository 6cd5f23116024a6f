"""Batches, and the arguments that every call refuses."""

import copy
import gc
import pickle
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from support.model import flatten
from support.rows import EXACT, NUMBER, STEP, episode

import shmreplay as sr

ATTRIBUTES = ("ids", "weights", "discount", "steps", "mask", "first")
READS = {
    "sample": lambda b, **keys: b.sample(3, **keys),
    "n-step": lambda b, **keys: b.sample(3, n_step=2, gamma=0.5, **keys),
    "get": lambda b, **keys: b.get(b.ids()[::-1], **keys),
    "latest": lambda b, **keys: b.latest(3, **keys),
    "epoch": lambda b, **keys: next(b.epoch(3, **keys)),
    "starts": lambda b, **keys: b.sample_starts(3, **keys),
    "sequences": lambda b, **keys: b.sample_sequences(3, 4, burn_in=1, **keys),
    "episodes": lambda b, **keys: b.sample_sequences(3, None, by="episode", **keys),
}


@pytest.fixture
def buffer(make_buffer):
    agents = {"a": sr.Frames((2, 3), stack=2), "b": {"c": sr.Field((), "float64")}}
    buffer = make_buffer(8, STEP | {"agents": agents}, priority=EXACT)
    values = {"a": np.arange(30).reshape(5, 2, 3), "b": {"c": np.arange(5)}}
    buffer.extend(episode(0, 5) | {"agents": values})
    return buffer


def arrays(batch):
    present = {name: getattr(batch, name) for name in ATTRIBUTES}
    return flatten(batch) | {name: array for name, array in present.items() if array is not None}


@pytest.mark.parametrize("read", READS)
def test_a_batch_is_a_read_only_mapping_of_writable_arrays(buffer, read):
    batch = READS[read](buffer)

    assert isinstance(batch, sr.Batch) and isinstance(batch, Mapping)
    assert list(batch) == list(buffer.fields)
    with pytest.raises(TypeError):
        batch["obs"] = None
    with pytest.raises(KeyError):
        batch["ids"]
    held = list(arrays(batch).values())
    for index, array in enumerate(held):
        assert type(array) is np.ndarray and array.flags.c_contiguous and array.flags.writeable
        assert not any(np.shares_memory(array, other) for other in held[:index])
    assert (batch.ids.dtype, batch.weights.dtype, batch.weights.ndim) == ("int64", "float32", 1)
    assert [batch.discount is not None, batch.steps is not None] == [read == "n-step"] * 2
    assert [batch.mask is not None, batch.first is not None] == [batch.ids.ndim == 2] * 2


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize(
    "convert",
    [lambda b: pickle.loads(pickle.dumps(b)), copy.deepcopy, lambda b: b.to("cpu").to("cpu")],
    ids=["pickle", "deepcopy", "to"],
)
def test_a_batch_converts_whole(buffer, read, convert):
    batch = READS[read](buffer)
    converted = arrays(convert(batch))
    assert converted.keys() == arrays(batch).keys()
    for name, array in arrays(batch).items():
        assert_array_equal(np.asarray(converted[name]), array, strict=True)


def test_to_moves_everything_but_the_ids(buffer):
    moved = arrays(READS["n-step"](buffer).to(torch.device("meta")))
    assert isinstance(moved.pop("ids"), np.ndarray)
    assert {tensor.device.type for tensor in moved.values()} == {"meta"}


@pytest.mark.parametrize("read", READS)
def test_keys_choose_top_level_fields(buffer, read):
    assert set(flatten(READS[read](buffer, keys=["agents"]))) == {
        ("agents", "a"),
        ("agents", "b", "c"),
    }
    assert set(READS[read](buffer, keys={"obs", "reward"})) == {"obs", "reward"}
    assert list(READS[read](buffer, keys=["obs", "obs"])) == ["obs"]
    assert len(READS[read](buffer, keys=())) == 0
    with pytest.raises(ValueError, match="nothing"):
        READS[read](buffer, keys=["obs", "nothing"])


HOLDERS = {
    "batch": (lambda batch: batch, lambda held: held["x"]),
    "array": (lambda batch: batch["x"], np.asarray),
    "slice": (lambda batch: batch["x"][1:, ::2].T, np.asarray),
    "ids": (lambda batch: batch.ids, np.asarray),
    "memoryview": (lambda batch: memoryview(batch["x"]), np.asarray),
    "from_numpy": (lambda batch: torch.from_numpy(batch["x"])[1:], np.asarray),
    "dlpack": (lambda batch: torch.from_dlpack(batch["x"]), np.asarray),
    "to": (lambda batch: batch.to("cpu")["x"].view(-1), np.asarray),
}


@pytest.mark.parametrize("width", [4, 300_000])
@pytest.mark.parametrize("holder", HOLDERS)
def test_later_batches_never_change_an_earlier_one(make_buffer, holder, width):
    hold, look = HOLDERS[holder]
    buffer = make_buffer(16, {"x": sr.Field(width, "uint8")})
    buffer.extend(x=np.arange(16, dtype=np.uint8)[:, None].repeat(width, 1))
    buffer.sample(8)
    held = hold(buffer.sample(8))
    expected = look(held).copy()

    for _ in range(8):
        buffer.sample(8)
    buffer.close()
    gc.collect(0)

    assert np.array_equal(look(held), expected)


def test_a_reused_slab_shows_nothing_of_an_earlier_batch(make_buffer):
    buffer = make_buffer(2, {"x": sr.Field(300_000, "uint8")})
    buffer.add(x=np.ones(300_000, np.uint8))
    for _ in range(4):
        batch = buffer.sample_sequences(2, 3, burn_in=1)
        assert batch["x"].max(axis=2).tolist() == [[0, 1, 0, 0]] * 2
        assert batch["x"].min(axis=2).tolist() == [[0, 1, 0, 0]] * 2
        assert batch.weights.tolist() == [1, 1]
        for array in arrays(batch).values():
            array[...] = 7
        batch["x"].shape = (-1,)
        del batch, array


def test_calls_that_return_everything_may_return_nothing(buffer):
    buffer.clear()
    for batch in (buffer.latest(), buffer.latest(3), buffer.sample_starts(), buffer.get([])):
        assert batch["agents"]["a"].shape == (0, 2, 3)
    assert list(buffer.epoch(4)) == []
    for read in ("sample", "starts", "sequences", "episodes"):
        with pytest.raises(sr.EmptyError):
            READS[read](buffer)


def test_an_epoch_leaves_out_rows_that_go_or_come_meanwhile(make_buffer):
    buffer = make_buffer(6, NUMBER)
    buffer.extend(x=range(6))
    epoch = buffer.epoch(2, shuffle=False)
    seen = next(epoch)["x"].tolist()
    buffer.extend(x=[6, 7, 8])
    assert seen + [x for batch in epoch for x in batch["x"]] == [0, 1, 3, 4, 5]


def test_get_names_the_row_that_is_gone(make_buffer):
    buffer = make_buffer(4, NUMBER)
    ids = buffer.extend(x=range(50))
    with pytest.raises(KeyError, match=str(ids[37])):
        buffer.get([ids[-1], ids[37]])
    for never_issued in (50, -2, 2**62):
        with pytest.raises(ValueError, match="id"):
            buffer.get([never_issued])


def test_only_samples_and_sequences_count_as_sampled(buffer):
    for read in READS.values():
        read(buffer)
    assert buffer.stats()["sampled"] == 4 * 3


@pytest.mark.parametrize(
    ("call", "arguments", "named"),
    [
        *(
            (call, {"batch_size": size}, "batch_size")
            for call in ("sample", "epoch", "sample_starts", "sample_sequences")
            for size in (0, -1, 2.5, "2", True)
        ),
        *(
            (call, {name: value}, name)
            for call in ("sample", "sample_sequences")
            for name, values in {"beta": (-0.1, 1.1, np.nan, None), "latest": (0, -1, 1.5)}.items()
            for value in values
        ),
        *(
            (call, arguments, named)
            for call in ("sample", "get")
            for arguments, named in [
                ({"n_step": 2}, "gamma"),
                *(({"n_step": n, "gamma": 0.9}, "n_step") for n in (0, -1, 1.5, None)),
                *(({"gamma": gamma}, "gamma") for gamma in (-0.1, 1.1, np.nan, "0.9")),
            ]
        ),
        ("sample", {"batch_size": 2**70}, "batch.*limit"),
        ("sample_sequences", {"length": 2**70}, "batch.*limit"),
        ("get", {"ids": [0.5]}, "ids"),
        ("get", {"ids": None}, "ids"),
        ("latest", {"n": -1}, "n"),
        ("sample_sequences", {"length": None}, "length.*by|by.*length"),
        ("sample_sequences", {"length": 0}, "length"),
        ("sample_sequences", {"burn_in": -1}, "burn_in"),
        ("sample_sequences", {"by": "row"}, "by"),
        ("writer", {"num_envs": 0, "autoreset": None}, "num_envs"),
        ("writer", {"num_envs": 2, "autoreset": "same_step"}, "autoreset"),
        ("wait", {"size": 9}, "size|capacity"),
        ("wait", {"size": 1, "timeout": -1}, "timeout"),
        ("extend_from", {"other": {}}, "other|ReplayBuffer"),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(buffer, call, arguments, named):
    required = {
        "sample": {"batch_size": 2},
        "sample_sequences": {"batch_size": 2, "length": 2},
        "get": {"ids": [0]},
    }
    with pytest.raises((ValueError, TypeError), match=named):
        getattr(buffer, call)(**required.get(call, {}) | arguments)
    assert buffer.stats()["sampled"] == 0


@pytest.mark.parametrize("fields", [{"reward": sr.Field()}, {"done": sr.Field()}], ids=str)
def test_gamma_needs_a_reward_and_a_flag(make_buffer, fields):
    buffer = make_buffer(4, fields)
    buffer.add(dict.fromkeys(fields, 0))
    with pytest.raises(ValueError, match="gamma"):
        buffer.sample(1, gamma=0.9)


def test_numpy_scalars_are_good_arguments(buffer):
    two, half = np.int32(2), np.float32(0.5)
    assert buffer.sample(two, beta=half, n_step=two, gamma=half, latest=two).ids.shape == (2,)
    assert buffer.sample_sequences(two, two, burn_in=two).ids.shape == (2, 4)


@pytest.mark.parametrize(
    ("make", "name", "values"),
    [
        (
            lambda **o: sr.ReplayBuffer(fields=NUMBER, **o),
            "capacity",
            [0, -1, 2.5, "4", None, True],
        ),
        (
            lambda **o: sr.ReplayBuffer(4, NUMBER, **o),
            "name",
            ["a/b", "../a", "", "a\0", "a" * 300, 3],
        ),
        (lambda **o: sr.ReplayBuffer(4, NUMBER, **o), "priority", [0.6, True, sr.Proportional]),
        (lambda **o: sr.ReplayBuffer(4, NUMBER, **o), "rate_limit", [4]),
        (lambda **o: sr.ReplayBuffer(4, NUMBER, **o), "seed", [-1, 0.5, "0"]),
        (sr.ReplayBuffer.attach, "name", ["a/b", None]),
        (sr.Proportional, "alpha", [-0.1, np.nan, np.inf, "1"]),
        (sr.Proportional, "eps", [-1e-9, np.nan, np.inf]),
        (sr.Proportional, "normalize", ["max"]),
        (sr.Proportional, "initial", ["max", 1]),
        (sr.Rank, "alpha", [-0.1, np.nan]),
        (sr.Rank, "normalize", [None]),
        (sr.Rank, "refresh_every", [0, 1.5]),
        (sr.RateLimit, "samples_per_insert", [0, -1, np.nan, np.inf]),
        (lambda **o: sr.RateLimit(1, **o), "min_size", [-1, 1.5]),
        (lambda **o: sr.RateLimit(1, **o), "slack", [-1, np.nan]),
        (lambda **o: sr.RateLimit(1, **o), "timeout", [-1, np.nan]),
        (lambda **o: sr.ReplayBuffer(4, NUMBER, rate_limit=sr.RateLimit(1, **o)), "min_size", [5]),
    ],
)
def test_a_bad_setting_is_named(make, name, values):
    for value in values:
        with pytest.raises((ValueError, TypeError), match=name):
            make(**{name: value})


@pytest.mark.parametrize("name", ["beta", "gamma"])
def test_a_number_beyond_any_float_is_out_of_range(buffer, name):
    with pytest.raises(ValueError, match=name):
        buffer.sample(1, **{name: 10**400})


def test_a_batch_that_no_memory_could_hold_is_refused_at_once(make_buffer):
    buffer = make_buffer(1, {"x": sr.Field(2**20)})

    with pytest.raises(MemoryError, match="fewer rows"):
        buffer.sample(2**30)
