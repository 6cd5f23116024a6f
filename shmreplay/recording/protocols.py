"""What `Recorder` and `fields_for` ask of an env, for type checkers and editors."""

from collections.abc import Callable
from typing import Any, Literal, Protocol

Mode = Literal["next_step", "same_step", "disabled"]


class Env(Protocol):
    """An env of any library that a `Recorder` knows. Their signatures differ."""

    @property
    def reset(self) -> Callable[..., Any]: ...

    @property
    def step(self) -> Callable[..., Any]: ...


class HasSpaces(Protocol):
    """An env or a data set that describes its observations and actions."""

    @property
    def observation_space(self) -> object: ...

    @property
    def action_space(self) -> object: ...
