"""Names, version numbers, and handles that outlive the weights' creator."""

import copy
import os
import pickle
import subprocess
import sys
import threading
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
from support.processes import PATIENCE, Child, shared_array, wait_until
from support.versions import arrays, version_in

import shmreplay as sr

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def test_version_is_what_this_handle_last_published_or_pulled():
    with sr.SharedWeights(arrays(1)) as weights, sr.SharedWeights.attach(weights.name) as other:
        assert (weights.version, other.version) == (1, 0)
        weights.publish(arrays(2))
        assert (weights.version, other.version) == (2, 0)
        other.pull(arrays(0))
        assert other.version == 2
        other.publish(arrays(3))
        assert (weights.version, other.version) == (2, 3)

    assert weights.version == 2 and weights.name == other.name


def test_weights_in_a_directory_are_found_by_attach_and_by_their_pickle(tmp_path, unique_name):
    with sr.SharedWeights(arrays(1), name=unique_name, directory=tmp_path) as weights:
        with pytest.raises(FileNotFoundError, match=unique_name):
            sr.SharedWeights.attach(unique_name)
        attached = sr.SharedWeights.attach(unique_name, directory=tmp_path)
        for other in (attached, pickle.loads(ForkingPickler.dumps(weights))):
            with other:
                target = arrays(0)
                assert other.pull(target) and version_in(target) == 1
        assert len(list(tmp_path.iterdir())) == 1

    assert not list(tmp_path.iterdir())


def test_attach_waits_for_the_name(unique_name):
    made = []
    threading.Timer(0.05, lambda: made.append(sr.SharedWeights({}, name=unique_name))).start()

    assert sr.SharedWeights.attach(unique_name, timeout=PATIENCE).name == unique_name
    wait_until(lambda: made)[0].close()


def test_a_name_in_use_a_buffers_name_and_bad_arguments_are_refused(make_buffer):
    buffer = make_buffer(8, {"x": sr.Field()})

    with pytest.raises(FileExistsError):
        sr.SharedWeights(arrays(1), name=buffer.name)
    with pytest.raises(sr.FormatError, match="buffer"):
        sr.SharedWeights.attach(buffer.name)
    with pytest.raises(ValueError, match="name"):
        sr.SharedWeights(arrays(1), name="a/b")
    with pytest.raises(ValueError, match="timeout"):
        sr.SharedWeights.attach("any", timeout=-1)


def test_a_name_stays_text_in_repr(tmp_path):
    with sr.SharedWeights({}, name="a b; 'c'", directory=tmp_path) as weights:
        assert repr(weights.name) in repr(weights)


@pytest.mark.parametrize("open_handle", [lambda old: sr.SharedWeights.attach(old.name), copy.copy])
def test_a_handle_follows_its_name_to_new_weights(unique_name, open_handle):
    target = arrays(0)
    with sr.SharedWeights(arrays(1), name=unique_name) as old:
        handle = open_handle(old)
        old.publish(arrays(2))
    assert handle.pull(target) and version_in(target) == 2 and not handle.pull(target)

    with sr.SharedWeights(arrays(3), name=unique_name) as new:
        new.publish(arrays(4))  # Also its version 2.
        assert handle.pull(target) and version_in(target) == 4 and not handle.pull(target)

    with sr.SharedWeights(arrays(5), name=unique_name) as newest:
        handle.publish(arrays(6))
        handle.close()
        assert newest.pull(target) and version_in(target) == 6 and handle.version == 2
        sr.SharedWeights.attach(unique_name).close()  # The follower's close removed nothing.


def test_a_forked_child_follows_the_name_too(unique_name):
    def wait_for_new_weights():
        target = arrays(0)
        started[0] = 1
        wait_until(lambda: old.pull(target) and version_in(target) == 2)

    started = shared_array(1)
    with sr.SharedWeights(arrays(1), name=unique_name) as old, Child(wait_for_new_weights) as child:
        wait_until(lambda: started[0])
        old.close()
        with sr.SharedWeights(arrays(2), name=unique_name):
            assert child.join() == 0


def test_new_weights_of_another_shape_are_refused_by_name(unique_name):
    target = arrays(0)
    with sr.SharedWeights(arrays(1), name=unique_name):
        handle = sr.SharedWeights.attach(unique_name)
        handle.pull(target)

    with (
        sr.SharedWeights(arrays(2, 5), name=unique_name),
        pytest.raises(sr.SchemaError, match="5,"),
    ):
        handle.pull(target)


MODULE_LEVEL = """
import multiprocessing, numpy as np, shmreplay as sr

weights = sr.SharedWeights({"w": np.ones(1)})

def use():
    for call in (weights.pull, weights.publish):
        try:
            call({"w": np.zeros(1)})
        except sr.ReplayError as error:
            print(error)

if __name__ == "__main__":
    (child := multiprocessing.get_context("spawn").Process(target=use)).start()
    child.join()
    use()
"""


def test_weights_that_a_child_made_by_importing_the_script_are_refused_there(tmp_path):
    (script := tmp_path / "train.py").write_text(MODULE_LEVEL)
    root = str(Path(sr.__file__).parent.parent)

    output = subprocess.check_output(
        [sys.executable, script], env=os.environ | {"PYTHONPATH": root}, text=True, timeout=PATIENCE
    )

    assert output.count("made its own weights") == len(output.splitlines()) == 2
