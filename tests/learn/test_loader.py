"""What a Loader yields, how it fails and how it stops."""

import gc
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from support.loading import PLENTY, by_number, contents, loader_threads
from support.rows import add_episode, numbered_buffer, values_of

import shmreplay as sr
from shmreplay.support import waiting

PATIENCE = 60


@pytest.fixture
def buffer():
    with numbered_buffer(5, 20, 75) as buffer:
        yield buffer


@pytest.fixture
def starved():
    """A buffer whose draws wait until it has 10 rows."""
    with numbered_buffer(rate_limit=sr.RateLimit(1, min_size=10)) as buffer:
        yield buffer


@pytest.fixture(params=[None, lambda batch: batch], ids=["in next", "on a thread"])
def transform(request):
    """With one, a thread draws even the first batch."""
    return request.param


def then(action):
    """A beta schedule that runs `action` in another thread just after the first draw begins."""
    timers = [threading.Timer(0.05, action)]

    def beta(number):
        if timers:
            timers.pop().start()
        return 0.4

    return beta


def test_held_batches_are_tensors_with_the_rows_of_their_ids(buffer, any_size):
    with sr.Loader(buffer, 16, device="cpu") as loader:
        held = list(itertools.islice(loader, 20))

    assert len({batch.ids.tobytes() for batch in held}) == 20
    for batch in held:
        assert isinstance(batch.ids, np.ndarray)
        assert torch.equal(batch["value"], torch.from_numpy(values_of(batch.ids)))
        assert torch.equal(batch.weights, torch.ones(16))


def test_sampling_arguments_reach_sample(buffer):
    with sr.Loader(buffer, 64, device="cpu", n_step=3, gamma=0.5, keys=["reward"]) as loader:
        batch = next(loader)

    expected = buffer.get(batch.ids, n_step=3, gamma=0.5)
    assert list(batch) == ["reward"]
    np.testing.assert_array_equal(batch["reward"], expected["reward"])
    np.testing.assert_array_equal(batch.discount, expected.discount)


def test_keys_given_as_an_iterator_hold_for_every_batch(buffer):
    with sr.Loader(buffer, 4, keys=iter(["reward"])) as loader:
        assert [list(next(loader)) for _ in range(2)] == [["reward"]] * 2


def test_length_gives_sequences(buffer):
    with sr.Loader(buffer, 64, device="cpu", length=6, burn_in=2) as loader:
        batch = next(loader)

    assert batch["value"].shape == (64, 8, 3)
    np.testing.assert_array_equal(batch["value"], values_of(batch.ids))
    np.testing.assert_array_equal(batch.mask, batch.ids >= 0)
    np.testing.assert_array_equal(batch.first, np.isin(batch.ids, [0, 5, 25]))


def test_other_devices_get_a_plain_copy(buffer):
    with sr.Loader(buffer, 4, device="meta") as loader:
        batch = next(loader)

    assert batch["value"].is_meta and batch.weights.is_meta


def test_beta_may_follow_the_batch_number(any_size):
    with numbered_buffer(2, priority=sr.Proportional(1, eps=0)) as buffer:
        buffer.update_priorities([0, 1], [1, 4])
        with sr.Loader(buffer, 256, beta=lambda number: number / 2) as loader:
            least = [next(loader).weights.min().item() for _ in range(3)]

    assert least == pytest.approx([1, 0.5, 0.25])


def test_draws_begin_at_first_use_and_stay_prefetch_ahead(buffer, threaded):
    with sr.Loader(buffer, 10, prefetch=3) as loader:
        assert not waiting.poll(lambda: buffer.stats()["sampled"] > 0, 0.1)
        next(loader)
        assert waiting.poll(lambda: buffer.stats()["sampled"] == 40, PATIENCE)
        assert not waiting.poll(lambda: buffer.stats()["sampled"] > 40, 0.1)


def test_seeded_buffer_gives_the_same_batches_again():
    def run():
        with numbered_buffer(100) as buffer, sr.Loader(buffer, 8) as loader:
            return [next(loader).ids.tolist() for _ in range(5)]

    assert run() == run()


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"batch_size": 2**40}, ValueError, "batch_size"),
        ({"prefetch": -1}, ValueError, "prefetch"),
        ({"prefetch": 10**6}, ValueError, "prefetch"),
        ({"threads": 0}, ValueError, "threads"),
        ({"threads": 10**6}, ValueError, "threads"),
        ({"cache_bytes": -1}, ValueError, "cache_bytes"),
        ({"cache_bytes": 10**400}, ValueError, "cache_bytes"),
        ({"cache_bytes": "1GB"}, ValueError, "cache_bytes"),
        ({"cache_bytes": 1, "device": "numpy"}, ValueError, "cache_bytes.*numpy"),
        ({"cache_bytes": 1, "transform": print}, ValueError, "cache_bytes.*transform"),
        ({"transform": "flip"}, ValueError, "transform"),
        ({"seed": -1}, ValueError, "seed"),
        ({"device": "gpu"}, ValueError, "device"),
        ({"device": "xla"}, ValueError, "device"),
        ({"cache_bytes": 1, "keys": ["reward", "done"]}, ValueError, "would keep nothing"),
        ({"device": "cuda:99"}, ValueError, "CUDA devices"),
        ({"nstep": 3}, TypeError, "nstep"),
        ({"length": 4, "n_step": 3}, TypeError, "sample_sequences.*n_step"),
    ],
)
def test_bad_arguments_fail_at_construction(buffer, arguments, error, words):
    with pytest.raises(error, match=words):
        sr.Loader(buffer, **{"batch_size": 4, **arguments})


@pytest.mark.parametrize(
    ("sampling", "error", "words"),
    [
        ({"n_step": 3}, ValueError, "gamma"),
        ({"keys": ["nothing"]}, sr.SchemaError, "nothing"),
        ({"n_step": True, "gamma": 0.9}, ValueError, "n_step"),
        ({"n_step": lambda number: True, "gamma": 0.9, "seed": 1}, ValueError, "n_step"),
        ({"replace": "False"}, ValueError, "replace"),
        ({"seed": lambda number: True}, ValueError, "seed"),
        ({"beta": lambda number: -1}, ValueError, "beta"),
        ({"beta": lambda number: 1 / number}, ZeroDivisionError, "division"),
        ({"beta": lambda number: next(iter([]))}, RuntimeError, "StopIteration"),
        ({"transform": lambda batch: next(iter([]))}, RuntimeError, "StopIteration"),
        ({"transform": lambda batch: sys.exit("enough")}, SystemExit, "enough"),
        ({"transform": lambda batch: None}, TypeError, "transform must return a Batch"),
        ({"transform": lambda batch: batch.replace(x="text")}, TypeError, "'text'.*numpy"),
    ],
)
@pytest.mark.parametrize("prefetch", [0, 2])
def test_errors_of_a_draw_surface_in_the_caller_each_time(buffer, sampling, error, words, prefetch):
    with sr.Loader(buffer, 4, prefetch=prefetch, **sampling) as loader:
        for _ in range(2):
            with pytest.raises(error, match=words):
                next(loader)


def test_loader_draws_again_after_an_error():
    with numbered_buffer() as buffer, sr.Loader(buffer, 4) as loader:
        with pytest.raises(sr.EmptyError):
            next(loader)
        add_episode(buffer, 1)

        assert next(loader).ids.tolist() == [0] * 4


@pytest.mark.parametrize("prefetch", [0, 2])
def test_error_comes_in_its_batchs_place_and_that_number_is_drawn_again(
    buffer, cpu_or_lagging, any_size, prefetch
):
    failures = [ArithmeticError]

    def seed(number):
        if number == 2 and failures:
            raise failures.pop()
        return number

    with sr.Loader(buffer, 8, device=cpu_or_lagging, prefetch=prefetch, seed=seed) as loader:
        batches = [next(loader), next(loader)]
        with pytest.raises(ArithmeticError):
            next(loader)
        batches += itertools.islice(loader, 3)

    assert [contents(x) for x in batches] == [contents(buffer.sample(8, seed=n)) for n in range(5)]


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("options", [{}, {"cache_bytes": PLENTY}, {"transform": lambda x: x}])
def test_no_cleared_row_comes_after_clear(buffer, cpu_or_lagging, any_size, options, mixed):
    source = sr.Mix([buffer, buffer]) if mixed else buffer
    with sr.Loader(source, 8, device=cpu_or_lagging, seed=by_number, **options) as loader:
        for number in range(0, 6, 2):
            for each in (number, number + 1):
                assert contents(next(loader)) == contents(source.sample(8, seed=each))
            with sr.ReplayBuffer.attach(buffer.name) as other:
                other.clear()
            add_episode(buffer, 50)
        buffer.clear()

        with pytest.raises(sr.EmptyError):
            next(loader)


def test_small_batches_need_no_thread_and_large_ones_get_one(make_buffer):
    buffer, before = make_buffer(4, {"x": sr.Field(1000)}), set(loader_threads())
    buffer.add(x=np.ones(1000))

    with sr.Loader(buffer, 32, device="cpu") as small, sr.Loader(buffer, 512) as large:
        list(itertools.islice(small, 3))
        assert set(loader_threads()) <= before and buffer.stats()["sampled"] == 3 * 32
        next(large)
        assert waiting.poll(lambda: buffer.stats()["sampled"] == 3 * 32 + 3 * 512, PATIENCE)


def test_small_batch_is_sent_one_ahead_unless_that_would_wait(gpu):
    limit, before = sr.RateLimit(1, min_size=10, slack=9), set(loader_threads())
    with numbered_buffer(10, rate_limit=limit) as buffer, sr.Loader(buffer, 8) as loader:
        batches = [next(loader)]
        assert len(gpu.copies) == 2
        batches.append(next(loader))  # The limit allows no third.
        assert len(gpu.copies) == 2 and buffer.stats()["sampled"] == 16
        add_episode(buffer, 20)
        batches.append(next(loader))
        assert len(gpu.copies) == 4 and set(loader_threads()) <= before

        assert [contents(x) for x in batches] == [contents(buffer.get(x.ids)) for x in batches]


def test_loader_keeps_no_closed_buffer_in_memory():
    buffer = numbered_buffer(10)
    store = weakref.ref(buffer._handle.store())
    gc.disable()
    try:
        with sr.Loader(buffer, 4, device="cpu", threads=2, cache_bytes=PLENTY) as loader:
            batch = next(loader)
            buffer.close()
            assert store() is None and len(batch.ids) == 4
    finally:
        gc.enable()


def test_closing_the_buffer_ends_the_loop_with_an_error(buffer, any_size):
    with sr.Loader(buffer, 4) as loader:
        next(loader)
        buffer.close()

        with pytest.raises(sr.ClosedError):
            list(itertools.islice(loader, 10))


def test_closed_loader_has_no_thread_and_refuses_use(buffer, threaded):
    before = set(loader_threads())
    with sr.Loader(buffer, 4) as loader:
        next(loader)
        (thread,) = set(loader_threads()) - before
    loader.close()

    assert not thread.is_alive()
    with pytest.raises(sr.ClosedError):
        next(loader)


def test_loader_dropped_without_close_stops_its_thread(buffer, threaded):
    before = set(loader_threads())
    for _ in sr.Loader(buffer, 4):
        (thread,) = set(loader_threads()) - before
        break

    thread.join(PATIENCE)
    assert not thread.is_alive()


def test_dropped_loader_stops_its_thread_although_an_error_waits_for_next(buffer, threaded):
    before, loader = set(loader_threads()), sr.Loader(buffer, 4, beta=lambda n: 0.4 / (1 - n))
    next(loader)
    (thread,) = set(loader_threads()) - before
    loader._prefetcher._ahead[-1].wait()
    gc.disable()
    try:
        del loader
        thread.join(PATIENCE)
    finally:
        gc.enable()

    assert not thread.is_alive()


@pytest.mark.parametrize("prefetch", [0, 2])
def test_close_ends_a_rate_limit_wait(starved, prefetch, transform):
    loader = sr.Loader(
        starved, 4, prefetch=prefetch, transform=transform, beta=then(lambda: loader.close())
    )

    with pytest.raises(sr.ClosedError):
        next(loader)


def test_close_returns_while_a_prefetch_waits_for_writers(threaded):
    with numbered_buffer(10, rate_limit=sr.RateLimit(1, min_size=10, slack=1)) as buffer:
        second_draw = threading.Event()

        def beta(number):
            if number == 1:
                second_draw.set()
            return 0.4

        before, loader = set(loader_threads()), sr.Loader(buffer, 8, beta=beta)
        next(loader)
        assert second_draw.wait(PATIENCE)

        loader.close()

        assert set(loader_threads()) <= before
        assert buffer.stats()["sampled"] == 8


def test_rate_limit_timeout_surfaces_in_the_caller():
    with (
        numbered_buffer(rate_limit=sr.RateLimit(1, timeout=0.01)) as buffer,
        sr.Loader(buffer, 4) as loader,
        pytest.raises(TimeoutError, match="writers"),
    ):
        next(loader)


def test_ctrl_c_ends_a_rate_limit_wait_and_the_loader_goes_on(starved, transform):
    with sr.Loader(
        starved, 4, transform=transform, beta=then(lambda: os.kill(os.getpid(), signal.SIGINT))
    ) as loader:
        with pytest.raises(KeyboardInterrupt):
            next(loader)
        add_episode(starved, 10)

        assert len(next(loader).ids) == 4


def test_alarm_of_the_calling_thread_ends_its_wait(starved, transform):
    failed = threading.Event()

    def check():
        if failed.is_set():
            raise sr.CollectorError("a collector failed")

    with (
        sr.Loader(starved, 4, transform=transform, beta=then(failed.set)) as loader,
        waiting.alarm(check),
        pytest.raises(sr.CollectorError),
    ):
        next(loader)


def test_alarm_is_heard_although_batches_are_ready(buffer, threaded):
    def check():
        raise sr.CollectorError("a collector failed")

    with sr.Loader(buffer, 4) as loader:
        next(loader)
        assert waiting.poll(lambda: buffer.stats()["sampled"] == 12, PATIENCE)

        with waiting.alarm(check), pytest.raises(sr.CollectorError):
            next(loader)


def test_loader_refuses_to_pickle(buffer):
    with sr.Loader(buffer, 4) as loader, pytest.raises(TypeError, match="Send the buffer"):
        pickle.dumps(loader)


FORK_AND_EXIT = """
import os, sys, time, warnings
import shmreplay as sr

warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
fields = {"x": sr.Field(100_000)}
buffer = sr.ReplayBuffer(4, fields)
buffer.add(x=[1.0] * 100_000)
assert sr.Scaler.fit(buffer, "x")(buffer.sample(1))["x"].max() == 0
with sr.Loader(buffer, 32, device="numpy", threads=2, transform=lambda batch: batch) as loader:
    assert next(loader)["x"].min() == 1
assert "torch" not in sys.modules

loader = sr.Loader(buffer, 32, device="cpu")
next(loader)
if os.fork() == 0:
    try:
        next(loader)
    except RuntimeError as error:
        print(error)
    loader.close()
    print(len(next(sr.Loader(buffer, 3, device="cpu")).ids))
    sys.exit()
assert os.wait()[1] == 0

paced = sr.ReplayBuffer(4, fields, rate_limit=sr.RateLimit(1, slack=1))
paced.add(x=[1.0] * 100_000)
waiting_loader = sr.Loader(paced, 8, device="cpu")
print(len(next(waiting_loader).ids), len(next(loader).ids))

class Slow:
    sample = copy_to_host_async = lambda *arguments: None
    copy = lambda self: self
    update_priorities = lambda *arguments: time.sleep(0.3) or print("applied")

sr.Loader(Slow(), 1, device="numpy").update_priorities([0], Slow())
"""


def test_forked_child_gets_a_clear_error_and_open_loaders_let_the_interpreter_exit():
    result = subprocess.run(
        [sys.executable, "-c", FORK_AND_EXIT], capture_output=True, text=True, timeout=150
    )

    assert (result.returncode, result.stderr) == (0, "")
    refusal, *sizes = result.stdout.splitlines()
    assert "Make a new Loader" in refusal
    assert sizes == ["3", "8 32", "applied"]


def test_anything_but_a_buffer_in_first_place_is_refused(buffer):
    for arguments in [(4, buffer), (buffer.name, 4)]:
        with pytest.raises(TypeError, match="a buffer and then a batch size"):
            sr.Loader(*arguments)
