import numpy as np
import pytest

import shmreplay as sr


@pytest.mark.parametrize(("reward", "flag"), [((2, 3), 3), (3, 2)])
def test_gamma_refuses_a_reward_that_does_not_start_with_the_agent_axis(make_buffer, reward, flag):
    buffer = make_buffer(4, {"reward": sr.Field(reward), "done": sr.Field(flag, bool)})

    with pytest.raises(ValueError, match="agent axes of 'done'"):
        buffer.sample(1, gamma=0.5)


@pytest.mark.parametrize(("flag", "discount"), [("terminated", 0), ("truncated", 1)])
def test_a_window_ends_before_an_agent_plays_again(make_buffer, flag, discount):
    buffer = make_buffer(8, dict.fromkeys(["reward", "terminated", "truncated"], sr.Field(2)))
    flags = dict.fromkeys(["terminated", "truncated"], np.zeros((5, 2)))
    ids = buffer.extend(
        flags | {flag: [[0, 0], [1, 0], [0, 0], [0, 0], [0, 0]]}, reward=np.ones((5, 2))
    )

    batch = buffer.get(ids[[0, 2]], n_step=4, gamma=1)

    assert batch["reward"].tolist() == [[2, 2], [3, 3]]
    assert batch.discount.tolist() == [[discount, 1], [1, 1]]


@pytest.mark.parametrize(
    ("terminated", "truncated", "reward", "discount"),
    [([0, 1, 0], [0, 0, 1], 2, 0), ([0, 0, 1], [0, 1, 0], 2, 1), ([0, 1, 1], [0, 0, 1], 3, 0)],
    ids=["back for the time limit", "back to be terminated", "stays out"],
)
def test_an_agent_whose_flag_changes_has_played_again(
    make_buffer, terminated, truncated, reward, discount
):
    buffer = make_buffer(8, dict.fromkeys(["reward", "terminated", "truncated"], sr.Field(2)))
    buffer.extend(
        reward=np.ones((3, 2)),
        terminated=np.transpose([terminated, [0, 0, 0]]),
        truncated=np.transpose([truncated, [0, 0, 1]]),
    )

    batch = buffer.get([0], n_step=4, gamma=1)

    assert (batch["reward"][0, 0], batch.discount[0, 0]) == (reward, discount)
