"""Looking through an env's wrappers, without importing the library that they come from."""

import sys
from typing import Any

GYMS = ("gymnasium", "gym")


def own(layer: Any, name: str) -> Any:
    """A layer's own attribute, or `None`. Old wrappers would forward the look-up, and warn."""
    try:
        return object.__getattribute__(layer, name)
    except AttributeError:
        return None


def layers(env: Any) -> list[Any]:
    """The env's wrappers from the outside in, and then the env that they wrap."""
    found = [env]
    # An env that is its own `unwrapped` is no wrapper, even if it holds another env.
    while getattr(env, "unwrapped", env) is not env:
        inner = [each for name in ("env", "venv") if (each := own(env, name)) is not None]
        if not inner:
            break
        found.append(env := inner[0])
    return found


def attribute(env: Any, name: str) -> Any:
    """The attribute of the outermost layer that has it, or `None`."""
    *wrappers, base = layers(env)
    for layer in wrappers:
        if (value := own(layer, name)) is not None:
            return value
    return getattr(base, name, None)


def library_of(definition: Any) -> str:
    """The package that defines a class or function."""
    return (getattr(definition, "__module__", None) or "").partition(".")[0]


def classes_from(value: Any, *libraries: str) -> set[str]:
    """The names of the value's class and base classes, as far as these libraries define them."""
    return {kind.__name__ for kind in type(value).__mro__ if library_of(kind) in libraries}


def gym_version(layer: Any) -> tuple[int, ...] | None:
    """The major and minor version of the gym or Gymnasium that a layer derives from, if any."""
    for library in GYMS:
        if classes_from(layer, library):
            return tuple(map(int, sys.modules[library].__version__.split(".")[:2]))
    return None


def name_of(env: Any) -> str:
    return type(layers(env)[-1]).__name__


def batch_count(env: Any) -> int | None:
    """How many envs one step moves, or `None` if its results have no axis for them."""
    outer: list[Any] = []
    for layer in (stack := layers(env)):
        count = getattr(layer, "num_envs", None) if layer is stack[-1] else own(layer, "num_envs")
        # Some old wrappers give a single env `num_envs = 1`, and say that it is no vector env.
        if count is not None and own(layer, "is_vector_env") is not False:
            return None if count == 1 and _look_single(outer, layer) else count
        outer.append(layer)
    return None


def _look_single(wrappers: list[Any], batch: Any) -> bool:
    """Whether these wrappers present a batch of one as a single env, as ManiSkill's can."""
    single = getattr(batch, "single_observation_space", None)
    return any(
        single is None or layer.observation_space == single != batch.observation_space
        for layer in wrappers
    )


def has_subprocesses(env: Any) -> bool:
    """Whether actions go down pipes, as in `AsyncVectorEnv` and `SubprocVecEnv`."""
    base = layers(env)[-1]
    return bool(own(base, "parent_pipes") or own(base, "remotes"))
