"""A buffer travels to a process as a handle. Nothing else may take that for a copy."""

import copy
import io
import multiprocessing
import pickle

import cloudpickle
import dill
import multiprocess
import numpy as np
import pytest
import torch
from support.processes import PATIENCE, python, run
from support.rows import NUMBER
from support.saved_buffers import CAPACITY, FIELDS, FIELDS_V2, OPTIONS, assert_same, play

import shmreplay as sr

PICKLERS = {
    "pickle": pickle.dumps,
    "dill": dill.dumps,
    "cloudpickle": cloudpickle.dumps,
    "torch": lambda value: torch.save(value, io.BytesIO()),
}


class Subclass(sr.ReplayBuffer):
    pass


@pytest.mark.parametrize("dumps", PICKLERS.values(), ids=PICKLERS)
@pytest.mark.parametrize("wrap", [lambda x: {"buffer": x}, lambda x: sr.Mix([x, x])])
def test_a_pickle_for_a_file_is_refused_at_once(make_buffer, dumps, wrap):
    with pytest.raises(TypeError, match=r"save\(.*attach\("):
        dumps(wrap(make_buffer(4, NUMBER)))


@pytest.mark.parametrize("library", [multiprocessing, multiprocess], ids=lambda m: m.__name__)
def test_a_pipe_carries_a_handle(library):
    receiver, sender = library.Pipe()
    with Subclass(4, NUMBER) as buffer, receiver, sender:
        sender.send([buffer, sr.Mix([buffer, buffer])])
        assert receiver.poll(PATIENCE)
        handle, mix = receiver.recv()

        handle.add(x=7)
        assert type(handle) is Subclass and len(buffer) == 1 and mix.sample(1)["x"] == 7


def test_a_pool_and_a_wrapped_argument_of_a_new_process_get_handles():
    source = """
        import cloudpickle, pickle, shmreplay as sr

        with sr.ReplayBuffer(4, {"x": sr.Field()}) as buffer:
            buffer.add(x=1)
            import multiprocess  # Only now.

            with multiprocess.Pool(1) as pool:
                print(pool.map(len, [buffer]))

            class Wrapped:
                def __reduce__(self):
                    return pickle.loads, (cloudpickle.dumps(buffer),)

            child = multiprocess.get_context("spawn").Process(target=len, args=(Wrapped(),))
            child.start(), child.join()
            print(child.exitcode)
    """
    assert run(python(source)).stdout == "[1]\n0\n"


@pytest.mark.parametrize("fields", [FIELDS, FIELDS_V2], ids=["plain", "compressed"])
def test_a_deep_copy_is_a_new_buffer_with_the_same_rows(make_buffer, fields):
    buffer = play(make_buffer(CAPACITY, fields, **OPTIONS))
    ids = buffer.ids()

    first, again = copy.deepcopy([buffer, buffer])

    with first:
        assert first is again and first.name != buffer.name
        assert_same(first, buffer)
        first.clear()
    assert len(ids) and np.array_equal(buffer.ids(), ids)


def test_a_deep_copy_of_a_mix_has_its_own_rows_and_a_shallow_copy_shares(make_buffer, tmp_path):
    buffer = make_buffer(1, NUMBER, directory=tmp_path)
    buffer.add(x=1)
    mix = copy.deepcopy(sr.Mix([buffer, buffer]))

    copy.copy(buffer).add(x=2)

    assert mix.sample(2)["x"].tolist() == [1, 1] and buffer.latest()["x"] == 2
    assert len(list(tmp_path.iterdir())) == 2
