"""Refusing a call whose result would be wrong because a field only nearly has a role.

The names raise the suspicion, in `schema.roles`. The stored rows can confirm or lift it.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from shmreplay.errors import SchemaError
from shmreplay.kernels.layout import ADDED, BREAKS, EPISODES, NEXT_LINK, PREVIOUS_LINK, STAMP
from shmreplay.schema.fields import Frames
from shmreplay.schema.leaves import Leaf
from shmreplay.schema.roles import FLAGS, NEXT_PREFIX, Lookalike
from shmreplay.store.store import Store

_FEW_BREAKS = 8  # Fewer may be the resets of a run that has only just begun.
_PIECE_BYTES = 2**22


@dataclass
class _Findings:
    """What one handle has learned from the rows, so that it reads each only once."""

    checked: dict[tuple[str, bool, bool], int] = field(default_factory=dict)  # Up to which id.
    no_flags: set[str] = field(default_factory=set)
    ends_by_hand: bool = False
    harmless_breaks: int = 0


_FINDINGS: WeakKeyDictionary[Store, _Findings] = WeakKeyDictionary()


def check_roles(
    store: Store,
    *,
    streams: bool = False,
    episodes: bool = False,
    returns: bool = False,
    next_fields: bool = False,
    keys: Collection[str] | None = None,
) -> None:
    """Raise `SchemaError` if the call that these arguments describe would give a wrong result.

    Args:
        store: The buffer.
        streams: It goes from a row to the next of its env, also across the ends of episodes.
        episodes: It depends on where episodes end. That includes `streams`.
        returns: It gives a discount.
        next_fields: It takes the `next_` fields from a later row.
        keys: The fields that it fetches, if not all.
    """
    if (episodes or streams) and 2 * store.control[BREAKS] > store.control[ADDED]:
        _check_breaks(store)
    for each in store.settings.schema.lookalikes:
        misplaced = each.role.startswith(NEXT_PREFIX) and not each.name.startswith(NEXT_PREFIX)
        if next_fields and misplaced and (keys is None or each.name in keys):
            raise _refusal(store, each, "an n-step transition would take it from its first step")
        ends, discounts = episodes and each.ends, returns and each.discounts
        if (ends or discounts) and _is_missed(store, each, ends, discounts):
            wrong = "the discount would be wrong" if discounts else "episodes would run together"
            raise _refusal(store, each, wrong)


def check_flags(store: Store) -> None:
    """For a writer that drops the row after a flag, and has no rows to judge by."""
    for each in store.settings.schema.lookalikes:
        if each.sure and each.role in FLAGS:
            raise _refusal(store, each, "the reset that follows it would be stored as a step")


def _refusal(store: Store, lookalike: Lookalike, effect: str) -> SchemaError:
    same_kind = [lookalike, *(x for x in store.settings.schema.lookalikes if x.sure)]
    advice = " ".join(dict.fromkeys(each.advice for each in same_kind))
    return SchemaError(
        f"the field {lookalike.name!r} has no role, so {effect}. {advice} "
        "If it means something else, give it a name that is less like that one."
    )


def _check_breaks(store: Store) -> None:
    """The counters also count rows that are gone, so the stored ones decide."""
    findings, breaks = _FINDINGS.setdefault(store, _Findings()), store.control[BREAKS]
    if breaks < findings.harmless_breaks + _FEW_BREAKS:
        return
    ends, size = _unflagged_ends(store), store.size()
    if 2 * ends > size:
        raise SchemaError(
            "most rows are breaks: their obs is not the previous row's next_obs, so n-step "
            "windows and sequences would end after one step. Give each env a stream of its own "
            "with buffer.writer(num_envs), and store obs and next_obs with the same "
            "preprocessing. Rows that are not consecutive steps can only be drawn one by one."
        )
    findings.harmless_breaks = breaks + size // 8


def _is_missed(store: Store, lookalike: Lookalike, ends: bool, discounts: bool) -> bool:
    schema, findings = store.settings.schema, _FINDINGS.setdefault(store, _Findings())
    if lookalike.name in findings.no_flags:
        return False
    question, (lowest, head) = (lookalike.name, ends, discounts), store.live_range()
    leaves = schema.under((lookalike.name,))
    for ids in _pieces(store, max(lowest, findings.checked.get(question, 0)), head):
        # A row that starts an episode is compared with no other.
        links = _words(store, ids, PREVIOUS_LINK)
        later, earlier = ids[links & 1 == 0], links[links & 1 == 0] >> 1
        joined: Any
        if lookalike.role not in FLAGS:
            joined = _differ(store, leaves, later, earlier)
        elif not all(_could_be_flags(_values(store, leaf, ids)) for leaf in leaves):
            findings.no_flags.add(lookalike.name)
            return False
        else:
            joined = _is_set(store, lookalike, later if lookalike.starts else earlier).all(axis=1)
        if ends and (joined & _is_live(store, later) & _is_live(store, earlier)).any():
            return True
        if discounts:
            wrong = _is_set(store, lookalike, ids).any(axis=1)
            if schema.terminated:  # It is `done`, and this field marks time-outs.
                wrong &= _values(store, schema.terminated, ids).any(axis=1)
            if (wrong & _is_live(store, ids)).any():
                return True
    findings.checked[question] = head
    # Do not wait for the first wrong row, which may come hours into a run.
    return lookalike.sure and (discounts or not _ends_by_hand(store, findings))


def _ends_by_hand(store: Store, findings: _Findings) -> bool:
    """Whether `end_episode()` does the job of the missing flag."""
    if not findings.ends_by_hand:
        ends = _unflagged_ends(store) if store.settings.schema.flags else store.control[EPISODES]
        findings.ends_by_hand = ends > store.control[BREAKS]
    return findings.ends_by_hand


def _unflagged_ends(store: Store) -> int:
    """How many stored rows end their episode by a break or by `end_episode()`."""
    count = 0
    for ids in _pieces(store, *store.live_range()):
        ended = _words(store, ids, NEXT_LINK) & 1 == 1
        for flag in store.settings.schema.flags:
            ended &= ~_values(store, flag, ids).any(axis=1)
        count += int(ended.sum())
    return count


def _differ(store: Store, leaves: list[Leaf], later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """Where the observation is not the one that these fields held in the row before."""
    schema, differ = store.settings.schema, np.zeros(len(later), bool)
    for leaf in leaves:
        obs = schema.by_path[(schema.observation, *leaf.path[1:])]
        if any(isinstance(x.field, Frames) or x.field.mutable for x in (leaf, obs)):
            differ |= len(schema.flags) < 2  # They are not in the row, so only flags can tell.
            continue
        now, before = _values(store, obs, later), _values(store, leaf, earlier)
        differ |= ~np.isclose(now, before, rtol=1e-3, atol=1e-7, equal_nan=True).all(axis=1)
    return differ


def _could_be_flags(values: np.ndarray) -> bool:
    """Zeros and ones, or in place of the ones a discount or a full byte. NaN says nothing."""
    kinds = np.unique(values[(values != 0) & np.isfinite(values)])
    return len(kinds) == 0 or (len(kinds) == 1 and (0 < kinds[0] <= 1 or kinds[0] == 255))


def _is_set(store: Store, lookalike: Lookalike, ids: np.ndarray) -> np.ndarray:
    leaves = store.settings.schema.under((lookalike.name,))
    return (np.hstack([_values(store, leaf, ids) for leaf in leaves]) != 0) != lookalike.inverted


def _pieces(store: Store, lowest: int, head: int) -> Iterator[np.ndarray]:
    step = max(_PIECE_BYTES // store.layout.slot_bytes, 1)
    for start in range(lowest, head, step):
        ids = np.arange(start, min(start + step, head))
        yield ids[_is_live(store, ids)]


def _is_live(store: Store, ids: np.ndarray) -> np.ndarray:
    """Asked again after a read, so that a row that was being overwritten refuses nothing."""
    return (_words(store, ids, STAMP) == ids + 1) & (ids >= store.live_range()[0])


def _words(store: Store, ids: np.ndarray, offset: int) -> np.ndarray:
    return _bytes(store, ids, offset, 8).view(np.int64)[:, 0]


def _values(store: Store, leaf: Leaf, ids: np.ndarray) -> np.ndarray:
    return _bytes(store, ids, store.layout.offsets[leaf], leaf.nbytes).view(leaf.field.dtype)


def _bytes(store: Store, ids: np.ndarray, offset: int, count: int) -> np.ndarray:
    rows = store.records(store.layout.rows, store.capacity, store.layout.slot_bytes)
    return rows.view(np.uint8)[ids % store.capacity, offset : offset + count]
