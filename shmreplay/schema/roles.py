"""The top-level names that mean something to the buffer, and those that look as if they did.

No lookalike may gain a role, since the layout of stored blocks follows the roles.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from shmreplay.support import nested

RESERVED_NAMES = ("priority", "env_ids")
FLAGS = ("terminated", "done", "truncated")
NUMERIC_ROLES = ("reward", *FLAGS)
NEXT_PREFIX = "next_"

OBSERVATIONS = ("obs", "observation", "observations", "state", "states")


def plain_name(name: str) -> str:
    """One form for `nextObs`, `Next-Obs` and `next_obs`. The mark in `state_` stays."""
    letters = "".join(letter for letter in name.lower() if letter.isalnum())
    return letters + "_" * name.endswith("_")


def spellings(words: str) -> frozenset[str]:
    """The `plain_name` of each word."""
    return frozenset(map(plain_name, words.split()))


REWARDS = spellings("reward rewards rew rews r reward_t next_reward")
TERMINATIONS = spellings(
    "terminated terminateds terminal terminals terminal1 terminals1 termination terminations "
    "terminate term terms is_terminal is_terminated next_terminated absorbing game_over"
)
TRUNCATIONS = spellings(
    "truncated truncateds truncation truncations truncate trunc truncs is_truncated timeout "
    "timeouts is_timeout timed_out TimeLimit.truncated next_truncated time_limit time_limits "
    "time_limit_reached"
)
DONES = spellings("done dones is_done done_flag done_flags dones_float next_done next_dones")
LASTS = spellings(
    "is_last episode_end episode_ends end_of_episode episode_done episode_terminals episode_over "
    "ep_end ep_done"
)
STARTS = spellings("is_first is_init episode_start episode_starts")
NOT_DONES = spellings(
    "not_done not_dones not_done_no_max nonterminal nonterminals not_terminal not_terminated"
)
_NOT_TRUNCATIONS = spellings("bad_mask bad_masks not_truncated not_timeout")
# These often mean something else, so only their values can show that they were meant as flags.
_MAYBE_TERMINATIONS = spellings("d dw dead")
_MAYBE_ENDS = spellings("end ends last")
_MAYBE_NOT_DONES = spellings("masks cont continue continues")
_MAYBE_DISCOUNTS = spellings("mask discount discounts")

_NEXT_FORMS = ("next_{}", "{}_next", "{}_tp1", "{}_prime", "{}_")  # Of any field.
_NEXT_OBSERVATION_FORMS = ("new_{}", "{}_new", "{}_t1", "{}2")


class Lookalike(NamedTuple):
    """A field whose name nearly has a role that no other field has."""

    name: str
    role: str
    ends: bool = False  # It shows where episodes end.
    discounts: bool = False  # It shows where the discount is 0.
    sure: bool = True  # The name alone says that it is meant for the role.
    inverted: bool = False  # It is zero where the flag would be set.
    starts: bool = False  # It is set in the row after the one with the flag.

    @property
    def advice(self) -> str:
        if self.starts:
            return "Store 'terminated' and 'truncated' in the row that ends an episode."
        if self.inverted:
            return f"Store the opposite of {self.name!r} as {self.role!r}."
        advice = f"Rename {self.name!r} to {self.role!r}"
        if self.role == "truncated" and self.discounts:
            return f"{advice}, and leave 'done' unset at a time-out."
        return f"{advice}."


def observation_name(names: Collection[str]) -> str:
    """The field that must equal the previous row's `next_` twin within an episode."""
    found = [name for name in OBSERVATIONS if name in names]
    with_twin = [name for name in found if name == "obs" or NEXT_PREFIX + name in names]
    return next(iter(with_twin + found), "obs")


def next_spellings(name: str) -> frozenset[str]:
    """What people call the observation after the one of this name."""
    return spellings(" ".join(x.format(name) for x in (*_NEXT_FORMS, *_NEXT_OBSERVATION_FORMS)))


def lookalikes(fields: Mapping[str, Any]) -> list[Lookalike]:
    others = [name for name in fields if name not in NUMERIC_ROLES]
    found = [Lookalike(x, "reward") for x in others if plain_name(x) in REWARDS]
    flags = [flag for name in others if (flag := _as_flag(name, fields))]
    return [*([] if "reward" in fields else found), *flags, *_next_lookalikes(fields)]


def _as_flag(name: str, fields: Mapping[str, Any]) -> Lookalike | None:
    plain, has_ends = plain_name(name), any(flag in fields for flag in FLAGS)
    inverted = plain in NOT_DONES | _MAYBE_NOT_DONES | _MAYBE_DISCOUNTS
    flag = None
    if "terminated" not in fields and "done" not in fields:
        sure = plain in TERMINATIONS | DONES | NOT_DONES
        if sure or inverted or plain in _MAYBE_TERMINATIONS:
            ends = plain not in _MAYBE_DISCOUNTS
            flag = Lookalike(name, "terminated", ends, True, sure, inverted)
    if not flag and "truncated" not in fields:
        if plain in TRUNCATIONS | _NOT_TRUNCATIONS:
            done = "done" in fields  # It may be set at time-outs too, which the values show.
            flag = Lookalike(name, "truncated", True, done, not done, plain in _NOT_TRUNCATIONS)
        elif plain in LASTS | _MAYBE_ENDS | DONES:
            sure = plain not in _MAYBE_ENDS and "done" not in fields
            flag = Lookalike(name, "truncated", ends=True, sure=sure)
        elif plain in STARTS:
            flag = Lookalike(name, "truncated", ends=True, sure=not has_ends, starts=True)
    if not flag:
        return None
    parts = [field for _, field in nested.leaves(fields[name])]
    if any(part.mutable or hasattr(part, "stack") for part in parts):  # No flag can be.
        return None
    # A vector of action masks is no flag. One with the agent axes of another flag may be.
    agents = {size for other in FLAGS for size in _sizes(fields.get(other, {})).values()}
    return flag if flag.sure or set(_sizes(fields[name]).values()) <= {1, *agents} else None


def _next_lookalikes(fields: Mapping[str, Any]) -> Iterator[Lookalike]:
    by_plain = {plain_name(name): name for name in fields}
    for name, field in fields.items():
        if NEXT_PREFIX + name in fields:
            continue
        stems, forms = [name, name.removesuffix("_t")], list(_NEXT_FORMS)
        is_observation = name == observation_name(fields)
        if is_observation:
            stems += [other for other in OBSERVATIONS if other not in fields]
        if is_observation or name in ("o", "s"):
            forms += _NEXT_OBSERVATION_FORMS
        spellings = [form.format(stem) for stem in stems for form in forms]
        if name in ("obs0", "state0"):
            spellings.append(name[:-1] + "1")
        for other in dict.fromkeys(by_plain.get(plain_name(spelling)) for spelling in spellings):
            if other and other != name and _sizes(fields[other]) == _sizes(field):
                # `obs2` may be a second camera, which says nothing of episodes.
                ends = is_observation and not other.endswith(("1", "2"))
                yield Lookalike(other, NEXT_PREFIX + name, ends, sure=False)


def _sizes(fields: Any) -> dict[nested.Path, int]:
    return {path: math.prod(field.shape) for path, field in nested.leaves(fields)}
