from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from support.convention_envs import MaskingSimulator
from support.scripted_envs import Counter, Mixed

import shmreplay as sr


def env_with(observations, actions=None):
    actions = spaces.Discrete(2) if actions is None else actions
    return SimpleNamespace(observation_space=observations, action_space=actions)


def test_a_vector_env_has_the_fields_of_one_env():
    expected = {
        "obs": sr.Field(4, "float32"),
        "action": sr.Field((), "int64"),
        "reward": sr.Field((), "float32"),
        "next_obs": sr.Field(4, "float32"),
        "terminated": sr.Field((), bool),
        "truncated": sr.Field((), bool),
    }
    vector = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 3))

    for env in (gym.make("CartPole-v1"), vector):
        assert type(sr.fields_for(env)) is dict
        assert sr.fields_for(env) == expected


def test_dicts_and_tuples_nest_and_only_images_become_frames():
    fields = sr.fields_for(Mixed(3), stack=2)

    assert fields["next_obs"] == fields["obs"]
    assert fields["obs"] == {
        "count": sr.Field((), "int64"),
        "image": sr.Frames((2, 3, 3), "uint8", stack=2),
        "pair": {"0": sr.Field((2, 2), "int8"), "1": sr.Field(2, "int64")},
    }
    assert fields["action"] == {"0": sr.Field(2, "int64"), "1": {"push": sr.Field(2, "float32")}}
    assert sr.fields_for(Mixed(3))["obs"]["image"] == sr.Field((2, 3, 3), "uint8")


def test_frames_split_along_the_given_axis_and_actions_never_do():
    image = spaces.Box(0, 1, (5, 5, 4), np.float16)

    fields = sr.fields_for(env_with(image, image), stack=4, axis=-1)

    assert fields["obs"] == sr.Frames((5, 5, 4), "float16", stack=4, axis=-1)
    assert fields["action"] == sr.Field((5, 5, 4), "float16")
    with pytest.raises(sr.SchemaError, match=r"obs.*axis=-1"):
        sr.fields_for(env_with(image), stack=4, axis=0)


@pytest.mark.parametrize(
    ("shape", "stack", "expected"),
    [
        ((4, 84, 84), 4, (4, 0)),
        ((84, 84, 4), 4, (4, -1)),
        ((9, 84, 84), 3, (3, 0)),
        ((84, 84, 12), 4, (4, -1)),
        ((4, 4, 4), 4, (4, 0)),
        ((84, 84, 3), 4, (1, 0)),
        ((3, 84, 84), 4, (1, 0)),
        ((4, 84, 84, 3), 4, (4, 0)),
        ((84, 84, 3, 4), 4, (4, -1)),
    ],
)
def test_each_image_gets_the_axis_that_its_frames_are_stacked_on(shape, stack, expected):
    images = spaces.Dict(a=spaces.Box(0, 255, shape, np.uint8), b=spaces.Box(0, 1, (stack, 9, 9)))

    fields = sr.fields_for(env_with(images), stack=stack)["next_obs"]

    assert (fields["a"].stack, fields["a"].axis) == expected
    assert (fields["b"].stack, fields["b"].axis) == (stack, 0)


@pytest.mark.parametrize("stack", [0, -4, 2.5, "4", 10**9])
def test_a_stack_that_is_no_count_is_refused(stack):
    with pytest.raises(sr.SchemaError, match="stack must be"):
        sr.fields_for(Mixed(3), stack=stack)


@pytest.mark.parametrize(
    "empty",
    [
        spaces.Box(0, 1, (0,)),
        spaces.Dict(),
        spaces.Tuple(()),
        spaces.Dict(a=spaces.Box(0, 1, (3, 0))),
    ],
)
def test_empty_spaces_are_left_out_and_the_rest_keep_their_names(empty):
    both = spaces.Tuple((empty, spaces.Discrete(2)))

    fields = sr.fields_for(env_with(both, both))

    assert fields["obs"] == fields["next_obs"] == fields["action"] == {"1": sr.Field((), "int64")}
    assert list(sr.fields_for(env_with(empty))) == ["action", "reward", "terminated", "truncated"]


def test_the_reward_follows_the_reward_space_unless_a_wrapper_sums_it():
    class Summed(gym.RewardWrapper):
        def reward(self, reward):
            return reward.sum()

    env = Mixed(3)
    env.reward_space = spaces.Box(0, 1, (3,))

    fields = sr.fields_for(gym.wrappers.TimeLimit(env, 5))

    assert fields["reward"] == sr.Field(3) and fields["terminated"] == sr.Field((), bool)
    assert sr.fields_for(Summed(env))["reward"] == sr.Field()


def test_a_wrapped_simulator_has_the_fields_of_one_env():
    env = MaskingSimulator(2, 3, 4)
    doubled = gym.wrappers.TransformObservation(env, None, spaces.Box(0, 1, (3, 2)))

    assert sr.fields_for(gym.Wrapper(env)) == sr.fields_for(env) == sr.fields_for(Counter(1))
    assert sr.fields_for(gym.Wrapper(doubled))["obs"] == sr.Field(2)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Text(5),
        spaces.Sequence(spaces.Discrete(2)),
        spaces.Graph(spaces.Discrete(2), None),
        spaces.OneOf([spaces.Discrete(2), spaces.MultiBinary(3)]),
    ],
    ids=lambda space: type(space).__name__,
)
def test_a_space_that_cannot_be_stored_is_named_with_its_place(space):
    kind = type(space).__name__
    with pytest.raises(sr.SchemaError, match=rf"obs\.inner\.1: .*{kind}"):
        sr.fields_for(env_with(spaces.Dict(inner=spaces.Tuple((spaces.Discrete(2), space)))))
    with pytest.raises(sr.SchemaError, match=f"action: .*{kind}"):
        sr.fields_for(env_with(spaces.Discrete(2), space))


def test_keys_that_are_equal_as_strings_are_refused():
    space = spaces.Dict([(1, spaces.Discrete(2)), ("1", spaces.Discrete(3))])

    with pytest.raises(sr.SchemaError, match="must differ as strings"):
        sr.fields_for(env_with(space))


def test_something_that_is_no_env_is_refused():
    with pytest.raises(TypeError, match="observation_space"):
        sr.fields_for("CartPole-v1")


@pytest.mark.parametrize(("stack", "frames"), [(None, 1), (2, 2)])
def test_compress_reaches_the_images_of_observations_and_nothing_else(stack, frames):
    expected = sr.fields_for(Mixed(3))
    for name in ("obs", "next_obs"):
        expected[name]["image"] = sr.Frames((2, 3, 3), stack=frames, compress=True)

    assert sr.fields_for(Mixed(3), stack=stack, compress=True) == expected


def test_a_compress_that_is_no_bool_is_refused_even_without_images():
    with pytest.raises(ValueError, match="compress must be True or False"):
        sr.fields_for(Counter(1), compress="False")
