"""`Batch.replace`, `take` and `to_dict`, on arrays and on tensors."""

import io
import pickle
import warnings

import numpy as np
import pytest
import torch
from support.loading import Film, contents, goal_reward
from torch._subclasses import FakeTensorMode
from torch.utils.data import DataLoader

import shmreplay as sr
from shmreplay.batch import ATTRIBUTES, arrays_of, map_arrays
from shmreplay.support import nested

ROWS = 6
DTYPES = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
DTYPES += ["float16", "float32", "float64"]
MASK = [True, False, False, True, True, False]

DEVICES = [
    "numpy",
    pytest.param("cpu", marks=pytest.mark.in_place_of_cuda),
    pytest.param("cuda", marks=pytest.mark.cuda),
]
INDEXES = {
    "list": ([4, 0, 4], [4, 0, 4]),
    "negative": (np.array([-1, -6], np.int8), [5, 0]),
    "unsigned": (np.array([1, 0, 1, 1, 0, 0], np.uint8), [1, 0, 1, 1, 0, 0]),
    "flipped array": (np.arange(3)[::-1], [2, 1, 0]),
    "two axes": (np.array([[0, 1], [5, 2]]), [[0, 1], [5, 2]]),
    "range": (range(1, 3), [1, 2]),
    "nothing": ([], []),
    "mask": (np.array(MASK), [0, 3, 4]),
    "list of bools": (MASK, [0, 3, 4]),
    "tensor": (torch.tensor([3, 1], dtype=torch.int32), [3, 1]),
    "tensor mask": (torch.tensor(MASK), [0, 3, 4]),
    "nonzero": (np.nonzero(MASK), [0, 3, 4]),
    "where": (torch.where(torch.tensor(MASK)), [0, 3, 4]),
    "slice": (slice(1, None, 2), [1, 3, 5]),
    "slice past the end": (slice(4, 99), [4, 5]),
    "backward slice": (slice(None, 2, -1), [5, 4, 3]),
}


@pytest.fixture
def mix(make_buffer):
    parts = {dtype: sr.Field(2, dtype) for dtype in DTYPES[1:]} | {"bool": sr.Frames(2, bool)}
    films = [Film(make_buffer, seed=seed, priority=sr.Proportional(), **parts) for seed in (0, 1)]
    return sr.Mix([film.play(2, 9) for film in films])


@pytest.fixture
def transitions(mix):
    options = {
        "future": sr.Future(["obs"]),
        "hindsight": sr.Hindsight(goal_reward, terminated="stored"),
    }
    return mix.sample(ROWS, n_step=2, gamma=0.5, **options)


@pytest.fixture
def batches(mix, transitions):
    """Between them they have every attribute."""
    both = transitions, mix.sample_sequences(ROWS, 3, burn_in=1)
    assert all(any(getattr(x, name) is not None for x in both) for name in ATTRIBUTES)
    return both


def on(device, batch):
    return batch if device == "numpy" else batch.to(device)


def test_replace_sets_and_adds_fields_and_shares_the_rest(batches):
    for batch in batches:
        before, zeros = contents(batch), np.zeros(ROWS)

        changed = batch.replace(reward=zeros, self={"a": zeros})

        assert list(changed) == [*batch, "self"] and changed["reward"] is zeros
        assert changed["obs"] is batch["obs"]
        assert all(getattr(changed, x) is getattr(batch, x) for x in ("ids", *ATTRIBUTES))
        assert contents(batch) == before


def test_replace_changes_an_attribute_that_is_set_and_else_adds_a_field(transitions):
    zeros = np.zeros(ROWS)

    changed = transitions.replace(discount=zeros, mask=zeros)

    assert changed.discount is changed["mask"] is zeros and changed.mask is None
    assert list(changed) == [*transitions, "mask"]


def test_to_takes_what_replace_takes(transitions):
    batch = transitions.replace(step=3, flipped=np.arange(ROWS)[::-1]).to("cpu")

    assert batch["step"] == 3 and batch["flipped"].tolist() == [5, 4, 3, 2, 1, 0]


def edit_in_place(tensor):
    tensor.unsqueeze_(0).requires_grad_()
    tensor.data, tensor.note = tensor.data.view(-1, 1), "mine"


# What a user may keep of a tensor, and how to read its values from that.
KEEPSAKES = {
    "tensor": (lambda x: x, lambda x: x),
    "view": (lambda x: x[1:], lambda x: x),
    "detached": (lambda x: x.detach(), lambda x: x),
    "array": (lambda x: x.numpy(), lambda x: x),
    "capsule": (lambda x: np.from_dlpack(x), lambda x: x),
    "storage": (lambda x: x.untyped_storage(), lambda x: x),
    "moved to shared memory": (lambda x: x.share_memory_(), lambda x: x),
    "graph": (lambda x: x * torch.ones(8, requires_grad=True), lambda x: x.grad_fn._saved_self),
    "nothing, after edits": (edit_in_place, lambda x: np.zeros(0)),
}


@pytest.mark.parametrize("by_a_loader", [False, True])
@pytest.mark.parametrize(("keep", "read"), KEEPSAKES.values(), ids=KEEPSAKES)
def test_tensors_of_later_batches_share_nothing_with_what_was_kept(
    make_buffer, keep, read, by_a_loader
):
    buffer = make_buffer(1000, {"x": sr.Field(), "y": sr.Field()})
    buffer.extend(x=np.arange(1000), y=-np.arange(1000))
    kept, addresses = [], set()

    with sr.Loader(buffer, 8, device="cpu") as loader:
        for number in range(80):
            with torch.inference_mode(number < 4):
                batch = next(loader) if by_a_loader else buffer.sample(8).to("cpu")
            tensor = batch["x"]
            addresses.add(tensor.data_ptr())
            assert tensor.tolist() == batch.ids.tolist() == (-batch["y"]).tolist()
            assert not (tensor.requires_grad or vars(tensor))
            if number % 6 == 5:  # In between, memory is reused.
                kept.append((keepsake := keep(tensor), read(keepsake).tolist()))
            del batch, tensor

    assert len(addresses) <= 2 + len(kept)
    assert [read(keepsake).tolist() for keepsake, _ in kept] == [values for _, values in kept]


# What a user may do to an array, and keep of it.
ARRAY_KEEPSAKES = {
    "itself": lambda x: x,
    "view": lambda x: x[1:].T,
    "base": lambda x: x.base,
    "memoryview": memoryview,
    "shape": lambda x: setattr(x, "shape", (2, 8)),
    "dtype": lambda x: setattr(x, "dtype", np.int32),
    "read-only": lambda x: x.setflags(write=False),
    "state": lambda x: x.__setstate__(np.zeros((8, 2), np.float32).__reduce__()[2]),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("keep", ARRAY_KEEPSAKES.values(), ids=ARRAY_KEEPSAKES)
def test_nothing_that_is_done_to_an_array_reaches_a_later_batch(make_buffer, keep):
    buffer = make_buffer(1000, {"x": sr.Field(2)})
    buffer.extend(x=np.arange(1000).repeat(2).reshape(-1, 2))
    kept, addresses = [], set()

    for number in range(80):
        batch = buffer.sample(8)
        addresses.add(batch["x"].ctypes.data)
        assert batch["x"].T.tolist() == [batch.ids.tolist()] * 2
        assert batch["x"].dtype == np.float32 and batch["x"].flags.writeable
        if number % 4 == 3:  # In between, memory is reused.
            kept.append((keepsake := keep(batch["x"]), np.array(keepsake).tolist()))
        del batch

    assert len(addresses) <= 3 + len(kept)
    assert [np.array(keepsake).tolist() for keepsake, _ in kept] == [values for _, values in kept]


def test_to_gives_a_drawn_batch_as_the_user_has_changed_it(make_buffer):
    buffer = make_buffer(4, {"x": sr.Field(2)})
    buffer.add(x=[1, 2])
    for _ in range(3):
        plain, weighed, discounted, reshaped = (buffer.sample(3) for _ in range(4))
        tensors = plain.to("cpu")
        plain["x"][:] = 7
        weighed.weights, discounted.discount = np.zeros(3), np.ones(3)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            reshaped["x"].shape = (6,)

        assert tensors["x"].tolist() == [[7, 7]] * 3 and tensors.discount is None
        assert weighed.to("cpu").weights.tolist() == [0] * 3
        assert discounted.to("cpu").discount.tolist() == [1] * 3
        assert reshaped.to("cpu")["x"].shape == (6,)


def test_to_shares_the_batchs_memory_after_an_earlier_tensor_was_moved(make_buffer):
    buffer = make_buffer(1, {"x": sr.Field()})
    buffer.add(x=1)
    for _ in range(6):
        buffer.sample(2).to("cpu")
    batch = buffer.sample(2)

    batch.to("cpu")["x"].share_memory_()  # As a multiprocessing queue does.
    batch["x"][:] = 7

    assert batch.to("cpu")["x"].tolist() == [7, 7]


def in_a_fake_mode(function):
    def call(scale):
        with FakeTensorMode(allow_non_fake_inputs=True):
            return function(scale)

    return call


@pytest.mark.parametrize("wrap", [torch.func.grad, torch.func.functionalize, in_a_fake_mode])
def test_draws_inside_a_transform_of_torchs_leave_later_batches_plain(make_buffer, wrap):
    buffer = make_buffer(100, {"x": sr.Field()})
    buffer.extend(x=np.arange(100))
    loss = wrap(lambda scale: (scale * buffer.sample(3).to("cpu")["x"]).sum())

    for _ in range(6):
        loss(torch.ones(()))

    for batch in (buffer.sample(3).to("cpu") for _ in range(6)):
        assert batch["x"].numpy().tolist() == batch.ids.tolist()


def test_a_compiled_function_may_call_to(make_buffer):
    buffer = make_buffer(100, {"x": sr.Field()})
    buffer.extend(x=np.arange(100))
    doubled = torch.compile(lambda batch: 2 * batch.to("cpu")["x"], backend="eager")

    for batch in (buffer.sample(3) for _ in range(6)):
        assert doubled(batch).tolist() == (2 * batch.ids).tolist()


def test_a_compiled_function_may_replace_fields_and_make_a_dict(transitions):
    @torch.compile(backend="eager", dynamic=True)
    def doubled(batch):
        return batch.replace(reward=2 * batch["reward"]).to_dict()["reward"]

    assert doubled(transitions.to("cpu")).tolist() == (2 * transitions["reward"]).tolist()


@pytest.mark.cuda
def test_take_with_positions_on_the_host_does_not_wait_for_the_gpu(transitions):
    batch = transitions.to("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        taken = batch.take(np.array([4, 0]))
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert taken["reward"].tolist() == transitions["reward"][[4, 0]].tolist()


@pytest.mark.parametrize("device", DEVICES)
def test_take_gives_those_rows_of_every_field_and_attribute(batches, device):
    for batch in batches:
        for name, (index, positions) in INDEXES.items():
            rows = np.array(positions, int)

            taken = on(device, batch).take(index)

            expected = map_arrays(batch, lambda array, rows=rows: array[rows], batch.ids[rows])
            assert contents(taken) == contents(expected), name
            assert all(torch.as_tensor(x).is_cuda == (device == "cuda") for x in arrays_of(taken))
            assert type(taken.ids) is np.ndarray
            assert isinstance(taken.weights, np.ndarray) == (device == "numpy")


@pytest.mark.parametrize("device", DEVICES[1:])
def test_data_set_on_a_device_is_drawn_from_with_positions_there(mix, device):
    buffer = mix.buffers[0]
    data = buffer.latest().to(device)

    batch = data.take(torch.randint(len(data.ids), (20,), device=device))

    assert contents(batch) == contents(buffer.get(batch.ids))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("index", "error"),
    [
        ([ROWS], IndexError),
        ([-ROWS - 1], IndexError),
        (np.array([2**64 - 1], np.uint64), IndexError),
        (MASK[1:], IndexError),
        (2, ValueError),
        ([0.5], ValueError),
        ([MASK], ValueError),
        ("obs", ValueError),
        (None, ValueError),
    ],
    ids=str,
)
def test_take_refuses_what_names_no_rows(transitions, device, index, error):
    with pytest.raises(error):
        on(device, transitions).take(index)


def test_only_a_forward_slice_shares_memory(transitions):
    assert np.shares_memory(transitions.take(slice(2))["reward"], transitions["reward"])
    assert not np.shares_memory(transitions.take([0, 1])["reward"], transitions["reward"])


def test_take_follows_the_device_of_each_array(transitions):
    batch = transitions.to("meta").replace(host=np.arange(ROWS)).take([3, 1])

    assert batch["reward"].is_meta and batch["reward"].shape == (2,)
    assert batch["host"].tolist() == [3, 1]


def test_to_dict_is_plain_and_has_each_attribute_that_is_set(batches):
    transitions, windows = (batch.to_dict() for batch in batches)
    common = {"obs", "next_obs", "reward", "done", "ids", "weights", "source"}

    assert set(transitions) == common | {"discount", "steps", "future", "offset", "relabelled"}
    assert set(windows) == common | {"mask", "first"}
    assert (
        type(transitions) is type(transitions["obs"]) is type(transitions["future"]["obs"]) is dict
    )
    assert transitions["obs"]["int8"] is batches[0]["obs"]["int8"]
    transitions["obs"].clear()
    assert batches[0]["obs"]


def test_to_dict_refuses_a_field_named_like_an_attribute_that_is_set(make_buffer):
    buffer = make_buffer(1, dict.fromkeys(["mask", "ids", "weights"], sr.Field()))
    buffer.add(mask=1, ids=2, weights=3)

    assert buffer.latest(keys=["mask"]).to_dict()["mask"] == 1
    assert buffer.latest().replace(weights=4)["weights"] == 4
    for name in ("ids", "weights"):
        with pytest.raises(sr.SchemaError, match=name):
            buffer.latest(keys=[name]).to_dict()


def assert_survives_torch_save(batch):
    file = io.BytesIO()
    torch.save(batch.to_dict(), file)
    file.seek(0)

    loaded = dict(nested.leaves(torch.load(file)))

    assert len(loaded) == 1 + len(arrays_of(batch))
    assert loaded.pop(("ids",)).tolist() == batch.ids.tolist()
    for tensor, original in zip(loaded.values(), arrays_of(batch), strict=True):
        assert (tensor.dtype, tensor.tolist()) == (original.dtype, original.tolist())
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


@pytest.mark.parametrize("device", DEVICES[1:])
def test_to_dict_of_a_loaders_batch_survives_torch_save(mix, device):
    with sr.Loader(mix, ROWS, device=device, gamma=0.5, future=sr.Future()) as loader:
        assert_survives_torch_save(next(loader))


def test_to_dict_of_views_of_one_storage_survives_torch_save(mix):
    memory = torch.arange(64, dtype=torch.uint8)
    views = {"a": memory[:24].view(torch.float32), "b": memory[32:44].view(torch.int16)}

    assert_survives_torch_save(mix.sample(ROWS).to("cpu").replace(**views))


@pytest.mark.parametrize("device", DEVICES[:2])
def test_data_loader_collates_the_dicts(transitions, device):
    halves = [on(device, transitions).take(slice(x, x + 3)).to_dict() for x in (0, 3)]

    (collated,) = DataLoader(halves, batch_size=2)

    for path, array in nested.leaves(transitions.to_dict()):
        tensor = nested.at(collated, path)
        np.testing.assert_array_equal(tensor.numpy().reshape(array.shape), array, strict=True)


@pytest.mark.parametrize("name", ["ids", *ATTRIBUTES])
def test_attribute_asked_for_as_a_field_is_pointed_to(transitions, name):
    with pytest.raises(KeyError, match=rf"batch\.{name}"):
        transitions[name]
    assert name not in transitions and transitions.get(name) is None


def test_unknown_field_is_a_plain_key_error(transitions):
    with pytest.raises(KeyError, match=r"^'nothing'$"):
        transitions["nothing"]


def test_pickle_keeps_every_attribute(batches):
    for batch in batches:
        assert contents(pickle.loads(pickle.dumps(batch))) == contents(batch)
