"""What a draw depends on, with the handle's seed and with its own."""

import threading

import numpy as np
import pytest
from support.rows import STEP, assert_distribution, episode

import shmreplay as sr

PRIORITIES = [None, sr.Proportional(), sr.Rank(refresh_every=1)]
DRAWS = [
    lambda buffer, seed: buffer.sample(16, n_step=3, gamma=0.9, seed=seed),
    lambda buffer, seed: buffer.sample(8, replace=False, seed=seed),
    lambda buffer, seed: buffer.sample(16, latest=20, future=sr.Future(), seed=seed),
    lambda buffer, seed: buffer.get(buffer.ids(), future=sr.Future(discount=0.8), seed=seed),
    lambda buffer, seed: buffer.sample_sequences(8, 3, burn_in=1, pad=False, seed=seed),
    lambda buffer, seed: buffer.sample_sequences(8, 3, by="episode", seed=seed),
]


def train(buffer, steps):
    """An episode and a draw of each kind in every step. Returns all that was drawn."""
    drawn = []
    for number in steps:
        buffer.extend(episode(100 * number, 9 + number % 5))
        for draw in DRAWS:
            batch = draw(buffer, number)
            drawn.append(batch.to_dict())
            if buffer.stats()["priority"]:
                buffer.update_priorities(batch.ids, 1 + batch["obs"] % 7)
    return drawn


@pytest.mark.parametrize("priority", PRIORITIES, ids=repr)
def test_a_run_resumed_from_an_episodes_end_draws_what_the_unbroken_one_draws(
    make_buffer, tmp_path, priority
):
    unbroken, broken = (make_buffer(100, STEP, priority=priority, seed=seed) for seed in (1, 2))
    train(broken, range(12))
    broken.save(tmp_path / "run.npz")

    with sr.ReplayBuffer.load(tmp_path / "run.npz") as resumed:
        np.testing.assert_equal(
            train(resumed, range(12, 25)), train(unbroken, range(25))[12 * len(DRAWS) :]
        )


@pytest.mark.parametrize("priority", PRIORITIES, ids=repr)
def test_only_the_handles_own_random_draws_move_its_sequence(make_buffer, tmp_path, priority):
    def draws_of_a_new_thread(buffer):
        drawn = []
        thread = threading.Thread(target=lambda: drawn.append(buffer.sample(32).ids.tolist()))
        thread.start()
        thread.join(60)
        return drawn[0], buffer.sample(32).ids.tolist()

    quiet, busy = (make_buffer(100, STEP, priority=priority, seed=7) for _ in range(2))
    for buffer in (quiet, busy):
        buffer.extend(episode(0, 50))
    busy.get(busy.ids()), busy.latest(), busy.sample_starts(), list(busy.epoch(8, shuffle=False))
    busy.save(tmp_path / "run.npz")
    for draw in DRAWS:
        draw(busy, 3)

    assert draws_of_a_new_thread(busy) == draws_of_a_new_thread(quiet)


def test_consecutive_seeds_give_independent_draws(make_buffer):
    buffer = make_buffer(5, STEP)
    buffer.extend(episode(0, 5))

    firsts = np.array([buffer.sample(1, seed=seed).ids[0] for seed in range(4000)])

    assert_distribution(5 * firsts[::2] + firsts[1::2], dict.fromkeys(range(25), 1))


@pytest.mark.parametrize("seed", [-1, 0.5, "1", True])
def test_a_bad_seed_is_named(make_buffer, seed):
    with pytest.raises(ValueError, match="seed"):
        make_buffer(5, STEP).sample(1, seed=seed)
