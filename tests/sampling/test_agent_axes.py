import pytest

import shmreplay as sr


@pytest.mark.parametrize(("reward", "flag"), [((2, 3), 3), (3, 2)])
def test_gamma_refuses_a_reward_that_does_not_start_with_the_agent_axis(make_buffer, reward, flag):
    buffer = make_buffer(4, {"reward": sr.Field(reward), "done": sr.Field(flag, bool)})

    with pytest.raises(ValueError, match="agent axes of 'done'"):
        buffer.sample(1, gamma=0.5)
