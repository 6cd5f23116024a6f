import pytest
from support.loading import loader_threads
from support.processes import wait_until

from shmreplay.learn import prefetch, transfer


@pytest.fixture(autouse=True)
def no_loader_thread_is_left():
    before = set(loader_threads())
    yield
    wait_until(lambda: set(loader_threads()) <= before, "the loaders' threads to end")


@pytest.fixture
def threaded(monkeypatch):
    """Every batch counts as large, so a thread draws ahead."""
    monkeypatch.setattr(prefetch, "SLOW_BYTES", 0)


@pytest.fixture(params=["small", "large"])
def any_size(request):
    if request.param == "large":
        request.getfixturevalue("threaded")


@pytest.fixture
def any_batch_is_shared(monkeypatch):
    monkeypatch.setattr(transfer, "_SHARED_BYTES", 1)


@pytest.fixture
def gpu(monkeypatch):
    from support.lagging_cuda import LaggingCuda

    gpu = LaggingCuda(monkeypatch)
    yield gpu
    assert gpu.faults == []


@pytest.fixture(params=["cpu", "cuda"])
def cpu_or_lagging(request):
    """The name of a device. CUDA is played by the stand-ins."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param
