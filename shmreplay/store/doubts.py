"""The former names of the checks in `roles`, until their callers have switched."""

from shmreplay.store.roles import check_flags, check_roles
from shmreplay.store.store import Store

__all__ = ["check_ends", "check_episodes", "check_flags", "check_returns"]


def check_episodes(store: Store) -> None:
    check_roles(store, episodes=True)


check_ends = check_episodes


def check_returns(store: Store, n_step: int) -> None:
    check_roles(store, episodes=n_step > 1, returns=True, next_fields=n_step > 1)
