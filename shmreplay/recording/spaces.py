"""An env's spaces, Gymnasium's or gym's: the fields that hold them, and copies of their values."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from shmreplay.errors import SchemaError
from shmreplay.recording import wrappers
from shmreplay.recording.wrappers import GYMS, attribute, classes_from, own
from shmreplay.schema.fields import MAX_STACK, Field, Frames
from shmreplay.support import checks, nested
from shmreplay.support.arrays import to_array
from shmreplay.support.nested import Path

WHOLE: list[Path] = [()]  # The paths of a field that is not nested.
_IMAGE_AXES = 3
_ARRAY_SPACES = {"Box", "Discrete", "MultiDiscrete", "MultiBinary"}


class HasSpaces(Protocol):
    """An env or a data set that describes its observations and actions."""

    @property
    def observation_space(self) -> object: ...

    @property
    def action_space(self) -> object: ...


class Images(NamedTuple):
    """How images are stored, in the words of `fields_for`."""

    stack: int | None = None
    axis: int | None = None
    compress: bool = False


_AS_THEY_ARE = Images()


def fields_for(
    env: HasSpaces, *, stack: int | None = None, axis: int | None = None, compress: bool = False
) -> dict[str, Any]:
    """The fields of one transition of one env, read from the env's spaces.

    `Dict` and `Tuple` spaces become nested fields, the latter with the keys "0", "1", ... Empty
    spaces are left out. The reward has the shape of the env's `reward_space`, if there is one.

    Args:
        env: Any env that a `Recorder` takes, single or batched, or a Minari data set.
        stack: How many frames an image holds. With it, observations of three or more axes become
            `Frames`, which store each frame once.
        axis: The axis that the frames are stacked on. By default it is the shorter of each image's
            first and last axis, or the first of four or more if its length is `stack`. An image
            whose chosen axis does not split into `stack` frames then gets `stack=1`.
        compress: Whether those `Frames` are stored compressed, without loss. Without `stack` it
            means `stack=1`.

    Returns:
        A dict of `obs`, `action`, `reward`, `next_obs`, `terminated` and `truncated`, for
        `ReplayBuffer`. For PettingZoo, observations and actions are nested by agent, and the
        others have an agent axis.

    Raises:
        TypeError: `env` has no spaces, or its agents take turns.
        SchemaError: A space does not hold arrays of numbers, or an image does not split into
            `stack` frames along the `axis` given.
        ValueError: `compress` is not a bool.

    Example:
        >>> import gymnasium as gym
        >>> import shmreplay as sr
        >>> fields = sr.fields_for(gym.make_vec("CartPole-v1", 8))
        >>> fields["obs"], fields["action"]
        (Field((4,), 'float32'), Field((), 'int64'))
    """
    observations, actions = spaces_of(env)
    agents = (len(observations),) if has_agents(env) else ()
    rewards = agents + reward_shape(env)
    return transition_fields(observations, actions, Images(stack, axis, compress), rewards, agents)


def transition_fields(
    observations: Any,
    actions: Any,
    images: Images,
    reward_shape: tuple[int, ...] = (),
    flag_shape: tuple[int, ...] = (),
) -> dict[str, Any]:
    """The six fields of a transition between two spaces, less those of an empty space."""
    if checks.flag("compress", images.compress) and images.stack is None:
        images = images._replace(stack=1)
    fields = {
        "obs": field_of(observations, images, label="obs"),
        "action": field_of(actions, label="action"),
        "reward": Field(reward_shape, "float32"),
        "next_obs": field_of(observations, images, label="next_obs"),
        "terminated": Field(flag_shape, "bool"),
        "truncated": Field(flag_shape, "bool"),
    }
    return {name: field for name, field in fields.items() if field}


def field_of(space: Any, images: Images = _AS_THEY_ARE, *, label: str = "a field") -> Any:
    """A `Field`, `Frames` or nested dict for one space, which is `{}` if the space is empty.

    `label` says in errors where the space is.
    """
    fields = []
    for (_, *path), leaf in _leaves(space, (label,)):
        where = ".".join((label, *path))
        if not classes_from(leaf, *GYMS) & _ARRAY_SPACES:
            raise SchemaError(
                f"{where}: the {type(leaf).__name__} space {leaf!r:.200} cannot be stored; only "
                "Box, Discrete, MultiDiscrete and MultiBinary can, alone or in a Dict or Tuple. "
                "Wrap the env to convert or remove it, or write the fields by hand without it."
            )
        if 0 in leaf.shape:
            continue
        try:
            if images.stack is None or len(leaf.shape) < _IMAGE_AXES:
                field = Field(leaf.shape, leaf.dtype)
            else:
                field = _image_field(leaf, images.stack, images.axis, images.compress)
        except ValueError as error:
            raise SchemaError(f"{where}: the space {leaf!r} cannot be stored: {error}") from None
        fields.append((tuple(path), field))
    return nested.nest(fields)


def _image_field(space: Any, stack: int, axis: int | None, compress: bool) -> Frames:
    shape = space.shape
    if axis is None:
        stack = checks.integer("stack", stack, 1, MAX_STACK)
        colour_frames = len(shape) > _IMAGE_AXES and shape[0] == stack  # As (4, 84, 84, 3) holds.
        axis = 0 if colour_frames or shape[0] <= shape[-1] else -1
        if stack == 1 or shape[axis] % stack:
            stack, axis = 1, 0
    return Frames(shape, space.dtype, stack=stack, axis=axis, compress=compress)


def _leaves(space: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """Like `nested.leaves`, for spaces: a `Tuple` is no tuple, and a `Dict` may repeat a name."""
    kinds = classes_from(space, *GYMS)
    if "Tuple" in kinds:
        space = dict(enumerate(space.spaces))
    elif "Dict" in kinds:
        space = space.spaces
    if not isinstance(space, Mapping):
        yield path, space
        return
    if len({str(key) for key in space}) < len(space):
        raise SchemaError(
            f"{'.'.join(path)}: the keys {list(space)} must differ as strings; rename them"
        )
    for key, part in space.items():
        yield from _leaves(part, (*path, str(key)))


def spaces_of(env: Any) -> tuple[Any, Any]:
    """The observation and action space of one env. For PettingZoo, they are dicts by agent."""
    if has_agents(env):
        agents = agents_of(env)
        return (
            {agent: env.observation_space(agent) for agent in agents},
            {agent: env.action_space(agent) for agent in agents},
        )
    return _single_space(env, "observation_space"), _single_space(env, "action_space")


def _single_space(env: Any, name: str) -> Any:
    space, single = getattr(env, name, None), attribute(env, f"single_{name}")
    if single is None and (space is None or callable(space)):
        raise TypeError(
            f"fields_for needs an env with an observation_space and an action_space, got {env!r}"
        )
    if single is None:
        return space
    owners = [each for each in wrappers.layers(env) if own(each, f"single_{name}") is single]
    batch = owners[0] if owners else env
    if space is None or batch is env or space is getattr(batch, name, None):
        return single
    # A wrapper of single envs has changed the space of the whole batch, and not that of one env.
    count = wrappers.batch_count(env)
    return nested.nest((path, _first_of(part, count)) for path, part in _leaves(space, ()))


def _first_of(space: Any, count: int | None) -> Any:
    if "Box" in classes_from(space, *GYMS) and space.shape[:1] == (count,):
        return type(space)(space.low[0, ...], space.high[0, ...], space.shape[1:], space.dtype)
    return space


def action_bounds(env: Any) -> tuple[np.ndarray, np.ndarray]:
    """The middle of one env's bounded action space, and half its width."""
    for layer in wrappers.layers(env):
        space, kinds = spaces_of(layer)[1], classes_from(layer, *GYMS)
        if "Box" in classes_from(space, *GYMS) and np.isfinite([space.low, space.high]).all():
            half = space.high / 2 - space.low / 2
            return space.low + half, np.where(half > 0, half, 1)
        # `ClipAction` hides the bounds within it. Under another wrapper they bound other values.
        if kinds & {"ActionWrapper", "VectorActionWrapper"} and "ClipAction" not in kinds:
            break
    raise SchemaError(
        "this buffer holds actions scaled to [-1, 1], but the env has no bounds for its actions. "
        "Wrap it in one whose action_space is a bounded Box."
    )


def reward_shape(env: Any) -> tuple[int, ...]:
    """The shape of one reward of one agent, which is `()` unless there are several objectives."""
    for layer in wrappers.layers(env):
        if _sums_objectives(layer):
            break
        if (space := own(layer, "reward_space")) is not None:
            if has_agents(env) and callable(space):
                space = space(agents_of(env)[0])
            shape = getattr(space, "shape", None) or ()
            return () if shape == (1,) else tuple(shape)
    return ()


def _sums_objectives(layer: Any) -> bool:
    """Whether a wrapper gives one number as its reward, and leaves `reward_space` as it was."""
    if ours := classes_from(layer, "mo_gymnasium"):
        return "LinearReward" in ours
    return "RewardWrapper" in classes_from(layer, *GYMS) and own(layer, "reward_space") is None


def has_agents(env: Any) -> bool:
    return bool(classes_from(env, "pettingzoo") & {"ParallelEnv", "AECEnv"})


def agents_of(env: Any) -> list[Any]:
    """The possible agents of a PettingZoo env, which must be a parallel one."""
    if "ParallelEnv" not in classes_from(env, "pettingzoo"):
        remedy = (
            "Use the env's parallel_env(), or pettingzoo.utils.aec_to_parallel(env)."
            if getattr(env, "metadata", {}).get("is_parallelizable")
            else "Declare the fields of one move, and add the moves with buffer.writer(agents, "
            "autoreset=None), passing the number of the agent that moved as env_ids."
        )
        raise TypeError(
            f"the agents of {env} take turns, but a recorded row holds one step of all. {remedy}"
        )
    agents = getattr(env, "possible_agents", None)
    if not agents:
        raise SchemaError(f"{env} must list its possible_agents, since each needs its fields")
    return list(agents)


def snapshot(value: Any) -> Any:
    """A copy that neither the env nor the caller can change, with the keys that fields have."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, int | float | np.generic):
        return value
    if isinstance(value, Mapping):
        return nested.map_leaves(snapshot, value)
    if isinstance(value, tuple | list):  # An array or a Tuple space: only its field can tell.
        return [snapshot(part) for part in value]
    return to_array(value).copy() if hasattr(value, "__array__") else value


def paths_of(*fields: Any) -> list[Path]:
    """The paths of the arrays that any of these fields declares. `None` declares nothing."""
    declared = [field for field in fields if field is not None]
    return list(dict.fromkeys(path for field in declared for path, _ in nested.leaves(field)))


def part_at(value: Any, path: Path) -> Any:
    """What a field's path leads to, or `None`. It names a tuple's items and all keys as text."""
    for name in path:
        if isinstance(value, tuple | list):
            value = {str(index): item for index, item in enumerate(value)}
        elif not hasattr(value, "keys"):
            return None
        elif name not in value.keys():  # noqa: SIM118
            value = {str(key): value[key] for key in value.keys()}  # noqa: SIM118
        value = value.get(name)
    return value


def declared_parts(value: Any, paths: list[Path], label: str) -> Any:
    """A snapshot of the parts that a buffer declares. The others may be anything, such as text."""
    if paths == WHOLE:
        return snapshot(value)
    parts = [(path, part_at(value, path)) for path in paths]
    for path, found in parts:
        if found is None:
            given = [".".join((label, *each)) for each, _ in nested.leaves(value, tuples=True)]
            raise SchemaError(
                f"the buffer declares {'.'.join((label, *path))!r}, but the value given has only "
                f"{given!r:.200}. Correct the name, or leave the field out."
            )
    return nested.nest((path, snapshot(found)) for path, found in parts)
