"""As much of Ray as the example and the docs use, in this process and with no network.

A call runs at once. Its arguments go through cloudpickle, and its error waits for `get`.
"""

import sys
from concurrent.futures import Future
from types import SimpleNamespace

import cloudpickle


def copied(value):
    return cloudpickle.loads(cloudpickle.dumps(value))


class Actor:
    def __init__(self, cls, args):
        self._make = lambda: cls(*copied(args))
        self.instance = self._make()

    def restart(self):
        self.instance.close()
        self.instance = self._make()

    def __getattr__(self, name):
        def call(*args):
            reference = Future()
            try:
                reference.set_result(copied(getattr(self.instance, name)(*copied(args))))
            except Exception as error:
                reference.set_exception(error)
            return reference

        return SimpleNamespace(remote=call)


def remote(cls=None, **options):
    if cls is None:
        return remote
    actor_class = SimpleNamespace(remote=lambda *args: Actor(cls, args))
    actor_class.options = lambda **options: actor_class
    return actor_class


RAY = SimpleNamespace(
    init=lambda: None,
    remote=remote,
    get=Future.result,
    wait=lambda references, num_returns=1, timeout=None: (
        references[:num_returns],
        references[num_returns:],
    ),
    get_runtime_context=lambda: SimpleNamespace(get_node_id=lambda: "here"),
    NodeAffinitySchedulingStrategy=lambda node_id, soft: None,
)


def install(monkeypatch):
    for name in ("ray", "ray.util", "ray.util.scheduling_strategies"):
        monkeypatch.setitem(sys.modules, name, RAY)
    return RAY
