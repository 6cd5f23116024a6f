"""Warnings about rows that can be read, but probably not as their user meant them."""

from shmreplay.kernels.layout import ADDED, BREAKS, EPISODES
from shmreplay.schema.roles import FLAGS, NEXT_PREFIX
from shmreplay.store.store import Store


def check_episodes(store: Store) -> None:
    """For a call whose result depends on where episodes end."""
    control = store.control
    if 2 * control[BREAKS] > control[ADDED]:
        store.warn_once(
            "breaks",
            "most rows are breaks: their obs is not the previous row's next_obs, so n-step "
            "windows and sequences end after one step. Give each env a stream of its own with "
            "buffer.writer(num_envs), and store obs and next_obs with the same preprocessing.",
        )
    check_ends(store)


def check_ends(store: Store) -> None:
    control, schema = store.control, store.settings.schema
    if schema.lookalikes and (schema.flags or control[EPISODES] == control[BREAKS]):
        check_flags(store)  # Else end_episode() does the flags' job.


def check_flags(store: Store) -> None:
    _warn_of_lookalikes(store, FLAGS, "so it neither ends an episode nor sets a discount")


def check_returns(store: Store, n_step: int) -> None:
    """For a call with `gamma`."""
    if n_step > 1:
        check_episodes(store)
    if store.settings.schema.lookalikes:
        check_flags(store)
        if n_step > 1:
            _warn_of_lookalikes(store, (NEXT_PREFIX,), "so it comes from a window's first step")


def _warn_of_lookalikes(store: Store, roles: tuple[str, ...], effect: str) -> None:
    found = [each for each in store.settings.schema.lookalikes if each.role.startswith(roles)]
    if found:
        names = " and ".join(repr(each.name) for each in found)
        advice = " ".join(each.advice for each in found)
        store.warn_once(roles[0], f"a field named {names} has no role, {effect}. {advice}")
