"""What may be declared, what may be added, and that it comes back bit for bit."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from support.rows import EXACT, NUMBER, STEP, episode, step

import shmreplay as sr

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGERS, "float16", "float32", "float64"]


def write(buffer, how, value):
    """Store `value`, a one-element array, through one of the three calls."""
    if how == "add":
        return buffer.add(x=value[0])
    if how == "extend":
        return buffer.extend(x=value)
    return buffer.writer(1, autoreset=None).add(x=value)


@pytest.mark.parametrize("kind", [sr.Field, sr.Frames])
@pytest.mark.parametrize("dtype", [*DTYPES, "longdouble"])
def test_any_bit_pattern_comes_back(make_buffer, kind, dtype):
    buffer = make_buffer(8, {"pad": sr.Field(3, "uint8"), "x": kind((2, 3), dtype)})
    raw = np.random.default_rng(0).integers(0, 256, (8, 2, 3 * np.dtype(dtype).itemsize), np.uint8)
    values = (raw % 2 if dtype == "bool" else raw).view(dtype)
    if dtype == "longdouble":  # Its padding bytes mean nothing.
        values = np.arange(48, dtype=dtype).reshape(8, 2, 3) / 3

    buffer.extend(x=values, pad=np.zeros((8, 3), np.uint8))

    stored = buffer.latest()["x"]
    assert_array_equal(stored, values, strict=True)
    assert dtype == "longdouble" or stored.tobytes() == values.tobytes()
    assert stored.flags.aligned


def test_nested_fields_keep_their_own_dtypes(make_buffer):
    inner = {"image": sr.Field((2, 2), "uint8"), "more": {"vector": sr.Field(2)}}
    buffer = make_buffer(4, {"obs": {**inner, "count": sr.Field((), "int64")}})
    image, vector = np.uint8([[0, 255], [1, 2]]), np.float32([0.1, -0.0])

    buffer.add(obs={"image": image, "more": {"vector": vector}, "count": 2**53 + 1})

    obs = buffer.sample(1)["obs"]
    assert_array_equal(obs["image"][0], image, strict=True)
    assert obs["more"]["vector"].tobytes() == vector.tobytes()
    assert obs["count"].tolist() == [2**53 + 1]


def test_defaults_are_a_float32_scalar_and_uint8_frames(make_buffer):
    buffer = make_buffer(1, {"a": sr.Field(), "b": sr.Field(3), "c": sr.Frames((2, 2))})
    batch = buffer.latest()
    assert [(array.shape, array.dtype) for array in batch.values()] == [
        ((0,), "float32"),
        ((0, 3), "float32"),
        ((0, 2, 2), "uint8"),
    ]


def extremes(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        return np.array([limits.min, limits.max // 2 + 1, limits.max, 0, 1, 2], dtype)
    edges = [0, -0.0, 1, -1, 0.5, 2, np.nan, np.inf, -np.inf, np.finfo(dtype).max]
    powers = [sign * 2.0**bits for bits in (7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1)]
    with np.errstate(over="ignore"):
        return np.array(edges + powers).astype(dtype)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("how", ["add", "extend", "writer"])
@pytest.mark.parametrize("target", ["bool", *INTEGERS])
def test_a_value_enters_an_integer_field_only_if_exact(make_buffer, how, target):
    buffer = make_buffer(4, {"x": sr.Field((), target)})
    low, high = (0, 1) if target == "bool" else (np.iinfo(target).min, np.iinfo(target).max)
    for value in (value for dtype in DTYPES for value in extremes(dtype)):
        number = value.item()
        exact = np.isfinite(value) and number == int(number) and low <= number <= high
        for given in (np.array([value]), [number]):
            if exact:
                write(buffer, how, given)
                assert buffer.latest(1)["x"].item() == number, repr(given)
            else:
                before = buffer.stats()["added"]
                with pytest.raises(sr.SchemaError, match="x"):
                    write(buffer, how, given)
                assert buffer.stats()["added"] == before


@pytest.mark.parametrize("how", ["add", "extend", "writer"])
@pytest.mark.parametrize("target", ["float16", "float32", "float64"])
def test_floats_are_rounded_as_numpy_rounds_them(make_buffer, how, target):
    buffer = make_buffer(1, {"x": sr.Field((), target)})
    for value in (0.1, 1 / 3, -0.0, 1e-50, 2049, True, np.inf, np.nan):
        write(buffer, how, np.array([value]))
        assert buffer.latest()["x"].tobytes() == np.array(value).astype(target).tobytes()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("int64", [2**53 + 1, 1.0]), ("uint64", [2**64 - 1, 1]), ("uint64", [2**63 + 1, 0])],
)
def test_large_integers_in_a_list_are_never_rounded(make_buffer, dtype, value):
    buffer = make_buffer(1, {"x": sr.Field(2, dtype)})
    buffer.add(x=value)
    assert buffer.latest()["x"][0].tolist() == value


class ArrayLike:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


DISGUISES = {
    "float64": lambda a: a.astype(np.float64),
    "float16": lambda a: a.astype(np.float16),
    "int32": lambda a: a.astype(np.int32),
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder()),
    "list": lambda a: a.tolist(),
    "tuple of arrays": tuple,
    "transposed": lambda a: np.ascontiguousarray(a.T).T,
    "reversed": lambda a: a[::-1].copy()[::-1],
    "strided": lambda a: np.repeat(a, 2, -1)[..., ::2],
    "read-only": read_only,
    "misaligned": misaligned,
    "extra last axis": lambda a: a[..., None],
    "extra first axis": lambda a: a[None],
    "__array__": ArrayLike,
    "tensor": torch.tensor,
    "transposed tensor": lambda a: torch.tensor(a).transpose(0, -1).contiguous().transpose(0, -1),
    "tensor with grad": lambda a: torch.tensor(a, dtype=torch.float32, requires_grad=True) * 1,
    "list of tensors with grad": lambda a: list(torch.tensor(a).float().requires_grad_()),
    "bfloat16 tensor": lambda a: torch.tensor(a).bfloat16(),
}


@pytest.mark.parametrize(
    "field", [sr.Field((2, 3)), sr.Frames((2, 3), stack=2)], ids=["field", "frames"]
)
@pytest.mark.parametrize("disguise", DISGUISES)
def test_any_array_like_stores_what_the_clean_array_would(make_buffer, disguise, field):
    buffer, disguise = make_buffer(16, {"x": field}), DISGUISES[disguise]
    clean = np.arange(24, dtype=field.dtype).reshape(4, 2, 3)

    buffer.add(x=disguise(clean[0]))
    buffer.extend(x=disguise(clean))
    buffer.writer(4, autoreset=None).add(x=disguise(clean))

    assert_array_equal(buffer.latest()["x"], np.concatenate([clean[:1], clean, clean]), strict=True)


@pytest.mark.parametrize(
    "value",
    [True, 1, 1.0, np.int32(1), np.array(1.0), [1], [[1.0]], torch.tensor(1.0, requires_grad=True)],
    ids=repr,
)
def test_any_kind_of_scalar_fills_a_scalar_field(make_buffer, value):
    buffer = make_buffer(1, {"f": sr.Field(), "i": sr.Field(1, "int8"), "b": sr.Field((), "bool")})
    buffer.add(f=value, i=value, b=value)
    assert [array.tolist() for array in buffer.latest().values()] == [[1.0], [[1]], [True]]


@pytest.mark.cuda
def test_tensors_on_a_gpu_are_stored(make_buffer):
    buffer = make_buffer(4, NUMBER, priority=EXACT)
    ids = buffer.extend(x=torch.arange(2, device="cuda"))
    buffer.update_priorities(ids, torch.full((2,), 3.0, device="cuda", requires_grad=True))
    assert buffer.latest().to("cuda")["x"].tolist() == [0, 1]
    assert buffer.priorities(ids).tolist() == [3, 3]


def test_axes_of_length_one_may_be_missing_or_extra(make_buffer):
    buffer = make_buffer(8, {"reward": sr.Field(), "x": sr.Field((1, 3))})
    buffer.extend(reward=[[1], [2]], x=np.ones((2, 3)))
    buffer.extend(reward=[3], x=np.ones((1, 3)))
    buffer.writer(1, autoreset=None).add(reward=4, x=np.ones(3))
    assert buffer.latest()["reward"].tolist() == [1, 2, 3, 4]


GOOD = {
    "image": np.zeros((4, 3, 5, 5), np.uint8),
    "vector": np.zeros((4, 4)),
    "reward": np.zeros(4),
}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("reward", np.zeros(1)),
        ("reward", 0.0),
        ("reward", np.zeros(5)),
        ("reward", np.zeros((2, 2))),
        ("vector", np.zeros(4)),
        ("vector", np.zeros((4, 1))),
        ("vector", np.zeros(16)),
        ("image", np.zeros((3, 5, 5), np.uint8)),
        ("image", np.zeros((4, 5, 5, 3), np.uint8)),
        ("image", np.full((4, 3, 5, 5), 300)),
        ("image", np.full((4, 3, 5, 5), 0.5)),
        ("reward", None),
        ("reward", [0, 1, None, 3]),
        ("reward", ["1", "2", "3", "4"]),
        ("reward", np.full(4, 1j)),
        ("reward", np.zeros(4, "datetime64[s]")),
        ("reward", {"a": np.zeros(4)}),
        ("vector", [[0] * 4] * 3 + [[0]]),
    ],
)
def test_a_bad_value_names_its_field_and_stores_nothing(make_buffer, name, value):
    fields = {"image": sr.Frames((3, 5, 5), stack=3), "vector": sr.Field(4), "reward": sr.Field()}
    buffer = make_buffer(16, fields)
    writer = buffer.writer(4, autoreset=None)
    writer.add(GOOD)

    for call in (writer.add, buffer.extend):
        with pytest.raises(sr.SchemaError, match=name):
            call({**GOOD, name: value})

    assert len(buffer) == buffer.stats()["added"] == 4
    assert len(writer.add(GOOD)) == 4


@pytest.mark.parametrize("value", ["1", b"1", None, 1j, object(), [], [1, 2], 10**400], ids=type)
@pytest.mark.parametrize("dtype", ["float32", "int64", "bool"])
def test_a_scalar_field_refuses_what_is_not_one_number(make_buffer, dtype, value):
    buffer = make_buffer(4, {"x": sr.Field((), dtype)})
    buffer.add(x=0)
    with pytest.raises(sr.SchemaError, match="x"):
        buffer.add(x=value)
    assert len(buffer) == 1


def test_a_shape_error_says_what_was_expected_and_what_came(make_buffer):
    buffer = make_buffer(4, {"obs": {"image": sr.Field((3, 5, 5))}})
    with pytest.raises(sr.SchemaError) as error:
        buffer.add(obs={"image": np.zeros((5, 5, 3))})
    assert all(part in str(error.value) for part in ("obs", "image", "(3, 5, 5)", "(5, 5, 3)"))


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"alpha": 1}, "beta"),
        ({"alpha": 1, "beta": {"inner": 1}, "gamma": 1}, "gamma"),
        ({"alpha": 1, "bravo": {"inner": 1}}, "beta"),
        ({"alpha": 1, "beta": {}}, "inner"),
        ({"alpha": 1, "beta": {"inner": 1, "stray": 1}}, "stray"),
        ({"alpha": 1, "beta": 1}, "beta"),
        ({}, "alpha"),
    ],
)
def test_a_missing_or_unknown_key_is_named(make_buffer, row, named):
    buffer = make_buffer(4, {"alpha": sr.Field(), "beta": {"inner": sr.Field()}})
    for call in (buffer.add, buffer.extend, buffer.writer(1, autoreset=None).add):
        with pytest.raises(sr.SchemaError, match=named):
            call(row)
        with pytest.raises(sr.SchemaError, match=named):
            call(**row)
    assert len(buffer) == 0


@pytest.mark.parametrize("row", [[1], (1,), 1, "x", np.ones(1)], ids=type)
def test_a_row_must_be_a_mapping(make_buffer, row):
    with pytest.raises((sr.SchemaError, TypeError), match="mapping"):
        make_buffer(4, NUMBER).add(row)


def test_a_refused_row_leaves_its_episode_whole(make_buffer):
    buffer = make_buffer(8, STEP)
    first = buffer.add(step(0, 1))
    with pytest.raises(sr.SchemaError):
        buffer.add(step(50, terminated=True, truncated="yes"))
    buffer.add(step(1, 2))
    assert buffer.get([first], n_step=3, gamma=1)["reward"].tolist() == [3]


def test_fields_may_be_named_like_the_first_argument(make_buffer):
    buffer = make_buffer(4, dict.fromkeys(["row", "rows", "self", "a/b", "é ."], sr.Field()))
    values = dict(zip(buffer.fields, range(5), strict=True))
    buffer.add(**values)
    buffer.writer(1, autoreset=None).add(**values)
    assert {name: array[1] for name, array in buffer.latest().items()} == values


def test_a_batch_can_be_added_as_it_is(make_buffer):
    source, target = make_buffer(8, STEP), make_buffer(8, STEP)
    source.extend(episode(0, 3))
    target.extend(source.latest())
    target.extend(source.latest().to("cpu"))
    assert target.latest()["obs"].tolist() == [0, 1, 2] * 2


def test_extending_by_no_rows_changes_nothing(make_buffer):
    buffer = make_buffer(8, STEP)
    assert buffer.extend(buffer.latest()).tolist() == []
    assert buffer.writer(2, autoreset=None).add(buffer.latest(), env_ids=[]).tolist() == []
    assert buffer.stats()["added"] == 0


@pytest.mark.parametrize("kind", [sr.Field, sr.Frames])
def test_changing_an_input_or_a_batch_never_changes_the_buffer(make_buffer, kind):
    buffer = make_buffer(4, {"x": kind(3, "uint8")})
    value = np.ones(3, np.uint8)
    ids = buffer.extend(x=value[None])

    value[:] = 7
    buffer.sample(1)["x"][:] = 8
    buffer.get(ids)["x"][:] = 9
    buffer.ids()[:] = 5

    assert buffer.latest()["x"].tolist() == [[1, 1, 1]]


@pytest.mark.parametrize(
    ("kind", "arguments", "named"),
    [
        (sr.Field, {"shape": -1}, "shape"),
        (sr.Field, {"shape": (2, 1.5)}, "shape"),
        (sr.Field, {"shape": "float32"}, "shape"),
        (sr.Field, {"dtype": object}, "dtype"),
        (sr.Field, {"dtype": "U4"}, "dtype"),
        (sr.Field, {"dtype": "complex64"}, "dtype"),
        (sr.Field, {"dtype": "nonsense"}, "dtype"),
        (sr.Frames, {"shape": (4, 8), "stack": 3}, "stack"),
        (sr.Frames, {"shape": (4, 8), "stack": 0}, "stack"),
        (sr.Frames, {"shape": (4, 8), "axis": 2}, "axis"),
        (sr.Frames, {"shape": (4, 8), "axis": -3}, "axis"),
        (sr.Frames, {"shape": (4, 8), "spare": -0.1}, "spare"),
        (sr.Frames, {"shape": (4, 8), "spare": np.nan}, "spare"),
        (sr.Frames, {"shape": ()}, "shape|axis"),
    ],
)
def test_a_bad_declaration_names_the_argument(kind, arguments, named):
    with pytest.raises((ValueError, TypeError), match=named):
        kind(**arguments)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({}, "field"),
        ({"obs": {}}, "obs"),
        ({"obs": (3,)}, "obs"),
        ({3: sr.Field()}, "3"),
        ({"priority": sr.Field()}, "priority"),
        ({"env_ids": sr.Field()}, "env_ids"),
        ({"done": sr.Field(), "terminated": sr.Field()}, "done"),
        ({"reward": {"a": sr.Field()}}, "reward"),
        ({"done": {"a": sr.Field()}}, "done"),
        ({"truncated": {"a": sr.Field()}}, "truncated"),
    ],
)
def test_a_bad_schema_names_the_field(fields, named):
    with pytest.raises(sr.SchemaError, match=named):
        sr.ReplayBuffer(4, fields)


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: [x], list], ids=["array", "in_a_list", "items"]
)
def test_a_masked_array_is_refused_only_if_it_hides_a_value(make_buffer, wrap):
    buffer = make_buffer(4, {"x": sr.Field(2)})
    buffer.add(x=wrap(np.ma.array([1, 2], mask=[0, 0])))

    with pytest.raises(sr.SchemaError, match=r"'x'.*masked.*filled"):
        buffer.add(x=wrap(np.ma.array([1, 2], mask=[0, 1])))

    assert buffer.latest()["x"].tolist() == [[1, 2]]


def test_a_vector_step_given_to_add_points_to_writer(make_buffer):
    with pytest.raises(sr.SchemaError, match=r"writer\(8, .*extend"):
        make_buffer(4, {"x": sr.Field(3)}).add(x=np.zeros((8, 3)))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("flag", ["terminated", "truncated", "done"])
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf])
def test_a_float_flag_that_is_not_finite_is_refused(make_buffer, dtype, flag, bad):
    buffer = make_buffer(8, {flag: sr.Field((), dtype)})
    writer = buffer.writer(3, autoreset=None)
    for given in ([0, 0, bad], np.array([0, bad, 0], dtype), torch.tensor([bad, 0, 0])):
        for call in (buffer.extend, writer.add):
            with pytest.raises(sr.SchemaError, match=f"'{flag}'.*NaN"):
                call({flag: given})
    with pytest.raises(sr.SchemaError, match="NaN"):
        buffer.add({flag: bad})

    assert len(buffer) == 0
    buffer.extend({flag: np.array([0, 1, np.finfo(dtype).max, -1], dtype)})
    assert len(buffer) == 4


def test_nan_is_refused_in_any_agents_flag_and_kept_in_other_fields(make_buffer):
    buffer = make_buffer(8, {"terminated": sr.Field(3), "reward": sr.Field()})
    with pytest.raises(sr.SchemaError, match="NaN"):
        buffer.extend(terminated=[[0, 0, 0], [0, 0, np.nan]], reward=[0, 0])

    buffer.add(terminated=[0, 0, 0], reward=np.nan)

    assert np.isnan(buffer.latest()["reward"]).tolist() == [True]
