"""The top-level names that mean something to the buffer, and those that look as if they did."""

from collections.abc import Collection
from typing import NamedTuple

RESERVED_NAMES = ("priority", "env_ids")
FLAGS = ("terminated", "done", "truncated")
NUMERIC_ROLES = ("reward", *FLAGS)
NEXT_PREFIX = "next_"

_OBSERVATIONS = ("obs", "observation", "observations", "state", "states")

# These get no role, since the layout of stored blocks follows the roles.
_LOOKALIKES = {
    "terminated": "terminated done terminal terminals terminateds termination terminations dones "
    "is_done is_terminal is_terminated not_done not_dones notdone nonterminal nonterminals "
    "not_terminated term dones_float next_done next_dones",
    "truncated": "truncated truncateds truncation truncations is_truncated is_last timeout "
    "timeouts time_out time_outs timed_out episode_end episode_ends trunc",
    "reward": "reward rewards rew rews",
}
_ANY_END = ("dones", "dones_float", "next_done", "next_dones")  # Also beside `terminated`.
_STARTS = ("is_first", "episode_start", "episode_starts")
_SURE_NEXT_FORMS = ("{}_next", "{}_tp1", "{}_prime", "{}_", "next{}")  # Of any field.
_NEXT_FORMS = (*_SURE_NEXT_FORMS, "{}_t1", "{}2", "new_{}", "next_{}")  # Of the observation.


class Lookalike(NamedTuple):
    """A field whose name nearly has a role that no other field has."""

    name: str
    role: str

    @property
    def advice(self) -> str:
        if self.name.lower() in _STARTS:
            return "Store 'terminated' and 'truncated' in the row that ends an episode."
        if self.role == "terminated" and self.name.lower().startswith("no"):
            return f"Store the opposite of {self.name!r} as {self.role!r}."
        return f"Rename {self.name!r} to {self.role!r}."


def observation_name(names: Collection[str]) -> str:
    """The field that must equal the previous row's `next_` twin within an episode."""
    found = [name for name in _OBSERVATIONS if name in names]
    with_twin = [name for name in found if name == "obs" or NEXT_PREFIX + name in names]
    return next(iter(with_twin + found), "obs")


def spellings(role: str) -> list[str]:
    """What people call a flag, the reward or a `next_` observation, in lower case."""
    if role in _LOOKALIKES:
        return _LOOKALIKES[role].split()
    return [form.format(role.removeprefix(NEXT_PREFIX)) for form in _NEXT_FORMS]


def lookalikes(names: Collection[str]) -> list[Lookalike]:
    others = {
        NEXT_PREFIX + name: [form.format(name.lower()) for form in _SURE_NEXT_FORMS]
        for name in names
    }
    others |= {x: spellings(x) for x in (*_LOOKALIKES, NEXT_PREFIX + observation_name(names))}
    if "obs0" in names:
        others["next_obs0"].append("obs1")
    if "terminated" in names:
        others["truncated"] += _ANY_END
    elif not {*names} & {*FLAGS}:
        others["terminated"] += _STARTS
    taken = {*names, "terminated"} if "done" in names else names
    found = {name.lower(): name for name in names}
    return [
        Lookalike(found[spelling], role)
        for role, each in others.items()
        for spelling in each
        if role not in taken and spelling in found
    ]
