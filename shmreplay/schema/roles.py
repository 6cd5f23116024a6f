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
    "is_done is_terminal is_terminated not_done not_dones notdone nonterminal nonterminals",
    "truncated": "truncated truncateds truncation truncations is_truncated is_last timeout "
    "timeouts time_out time_outs timed_out episode_end episode_ends",
    "reward": "reward rewards rew rews",
}
_NEXT_FORMS = ("{}_next", "{}_tp1", "{}_t1", "{}2", "{}_prime", "new_{}", "next{}", "next_{}")


class Lookalike(NamedTuple):
    """A field whose name nearly has a role that no other field has."""

    name: str
    role: str

    @property
    def advice(self) -> str:
        if self.name.lower().startswith("no"):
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
    taken = {*names, "terminated"} if "done" in names else names
    return [
        Lookalike(name, role)
        for role in (*_LOOKALIKES, NEXT_PREFIX + observation_name(names))
        for name in names
        if role not in taken and name.lower() in spellings(role)
    ]
