"""`shmreplay warm`."""

from numba.core import caching
from support import processes
from support.processes import python

from shmreplay import kernels
from shmreplay.cli import main
from shmreplay.kernels.jit import Kernel

# One small kernel stands for all, which would take half a minute.
WARM_ONE = """
    import sys
    from shmreplay import cli, kernels
    from shmreplay.kernels.atomics import fence
    kernels.everything = lambda: [fence]
    status = cli.main(["warm"])
    print(len(fence.dispatcher.stats.cache_hits))
    sys.exit(status)
"""

ANOTHER_PROCESSOR = """
    from llvmlite import binding
    binding.get_host_cpu_name = lambda: "another"
    binding.get_host_cpu_features = binding.FeatureMap
"""


def test_warm_fills_the_cache_that_it_names_also_for_another_processor(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")

    first, second = (processes.run(python(start + WARM_ONE)) for start in ("", ANOTHER_PROCESSOR))

    assert first.stdout.startswith(f"1 kernels are ready in {tmp_path}/"), first.stderr
    assert (first.stdout.split()[-1], second.stdout.split()[-1]) == ("0", "1")


def test_warm_fails_where_nothing_can_be_kept(monkeypatch, capsys):
    def nothing():
        pass

    def refuse(locator):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    kernel = Kernel(nothing, (), nogil=True)
    monkeypatch.setattr(kernels, "everything", lambda: [kernel])

    assert main(["warm"]) == 1
    assert "NUMBA_CACHE_DIR" in capsys.readouterr().err
