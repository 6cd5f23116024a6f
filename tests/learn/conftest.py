import pytest
from support.loading import loader_threads
from support.processes import wait_until


@pytest.fixture(autouse=True)
def no_loader_thread_is_left():
    before = set(loader_threads())
    yield
    wait_until(lambda: set(loader_threads()) <= before, "the loaders' threads to end")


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
