from typing import ClassVar

import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_adversary_v3, simple_speaker_listener_v4
from numpy.testing import assert_array_equal
from pettingzoo import AECEnv, ParallelEnv

import shmreplay as sr


class Relay(ParallelEnv):
    """Each agent is there from its first step to its last, sees the time and earns its action."""

    metadata: ClassVar = {"name": "relay"}

    def __init__(self, spans, truncated=()):
        self.possible_agents = list(spans)
        self._spans = spans
        self._truncated = truncated

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1 + self.possible_agents.index(agent),))

    def action_space(self, agent):
        return spaces.Discrete(9)

    def reset(self, seed=None, options=None):
        self._time = 0
        return self._look(), {}

    def step(self, actions):
        self._time += 1
        obs = self._look()
        present = [agent for agent in obs if agent != "common"]
        gone = {agent: agent not in self.agents for agent in present}
        terminated = {agent: gone[agent] and agent not in self._truncated for agent in present}
        truncated = {agent: gone[agent] and agent in self._truncated for agent in present}
        return obs, {agent: actions.get(agent, 0) for agent in present}, terminated, truncated, {}

    def _look(self):
        now, spans = self._time, self._spans.items()
        self.agents = [agent for agent, (first, last) in spans if first <= now < last]
        return {"common": "no agent's"} | {
            agent: np.full(self.observation_space(agent).shape, 10.0 + now)
            for agent, (first, last) in spans
            if first <= now <= last
        }


def play(buffer, env, episodes=1, **options):
    recorder = sr.Recorder(buffer, env, **options)
    for _ in range(episodes):
        recorder.reset()
        while env.agents:
            recorder.step(dict.fromkeys(env.agents, 4))
    return recorder


def test_agents_keep_their_own_shapes_and_their_order():
    fields = sr.fields_for(simple_speaker_listener_v4.parallel_env(continuous_actions=True))

    assert list(fields["obs"].items()) == [("speaker_0", sr.Field(3)), ("listener_0", sr.Field(11))]
    assert fields["next_obs"] == fields["obs"]
    assert fields["action"] == {"speaker_0": sr.Field(3), "listener_0": sr.Field(5)}
    assert fields["reward"] == sr.Field(2)
    assert fields["terminated"] == fields["truncated"] == sr.Field(2, bool)


@pytest.mark.parametrize("continuous", [False, True])
def test_rows_are_what_the_particle_env_returned(make_buffer, continuous):
    env = simple_adversary_v3.parallel_env(max_cycles=5, continuous_actions=continuous)
    buffer = make_buffer(16, sr.fields_for(env) | {"state": sr.Field(env.state_space.shape)})
    recorder = sr.Recorder(buffer, env)
    agents = env.possible_agents

    for seed in range(3):
        obs, _ = recorder.reset(seed=seed)
        for number, agent in enumerate(agents):
            env.action_space(agent).seed(10 * seed + number)
        while env.agents:
            before, state = obs, env.state()
            actions = {agent: env.action_space(agent).sample() for agent in agents}
            obs, *per_agent, _ = recorder.step(actions, state=state)

            row = buffer.get(recorder.ids)
            assert_array_equal(row["state"], [state])
            for name, given in {"obs": before, "action": actions, "next_obs": obs}.items():
                for agent in agents:
                    assert_array_equal(row[name][agent], [given[agent]])
            for name, given in zip(("reward", "terminated", "truncated"), per_agent, strict=True):
                assert_array_equal(row[name], np.float32([[given[agent] for agent in agents]]))

    stats = buffer.stats()
    assert (stats["size"], stats["episodes"], stats["breaks"]) == (15, 3, 0)


def test_an_agent_that_has_left_keeps_its_last_observation_and_flags(make_buffer):
    env = Relay({"dies": (0, 1), "tires": (0, 2), "stays": (0, 3)}, truncated=["tires", "stays"])
    buffer = make_buffer(8, sr.fields_for(env))

    play(buffer, env, episodes=2)

    rows = buffer.latest(3)
    assert rows["obs"]["dies"][:, 0].tolist() == [10, 11, 11]
    assert rows["next_obs"]["tires"][:, 0].tolist() == [11, 12, 12]
    assert rows["action"]["dies"].tolist() == [4, 0, 0]
    assert rows["reward"].tolist() == [[4, 4, 4], [0, 4, 4], [0, 0, 4]]
    assert rows["terminated"].tolist() == [[1, 0, 0]] * 3
    assert rows["truncated"].tolist() == [[0, 0, 0], [0, 1, 0], [0, 1, 1]]
    assert (buffer.stats()["episodes"], buffer.stats()["breaks"]) == (2, 0)

    window = buffer.get(buffer.ids()[:1], n_step=5, gamma=0.5)
    assert window["reward"].tolist() == [[4, 6, 7]] and window.steps == 3
    assert window.discount.tolist() == [[0, 0.125, 0.125]]


def test_an_agent_that_has_not_come_yet_is_zeros_and_terminated(make_buffer):
    env = Relay({0: (0, 3), 1: (2, 3), 2: (9, 9)})
    buffer = make_buffer(8, sr.fields_for(env))

    play(buffer, env)

    rows = buffer.latest()
    assert rows["next_obs"]["1"][:, 0].tolist() == [0, 12, 13] and not rows["obs"]["2"].any()
    assert rows["terminated"].tolist() == [[0, 1, 1], [0, 0, 1], [1, 1, 1]]
    assert (buffer.stats()["episodes"], buffer.stats()["breaks"]) == (1, 0)


class Respawn(Relay):
    """Agent "b" leaves in the second step and is back in the fourth."""

    def _look(self):
        self._spans["b"] = (0, 2) if self._time <= 2 else (4, 6)
        return super()._look()


def test_an_agent_that_comes_back_stays_flagged_until_the_row_in_which_it_arrives(make_buffer):
    env = Respawn({"a": (0, 6), "b": None})
    buffer = make_buffer(8, sr.fields_for(env))

    play(buffer, env)

    rows = buffer.latest()
    assert rows["terminated"][:, 1].tolist() == [0, 1, 1, 0, 0, 1]
    assert rows["action"]["b"].tolist() == rows["reward"][:, 1].tolist() == [4, 4, 0, 0, 4, 4]
    assert rows["next_obs"]["b"][:, 0].tolist() == [11, 12, 12, 14, 15, 16]
    assert (buffer.stats()["episodes"], buffer.stats()["breaks"]) == (1, 0)


def test_info_and_several_objectives_get_an_agent_axis(make_buffer):
    class Detailed(Relay):
        def reward_space(self, agent):
            return spaces.Box(0, 9, (3,))

        def step(self, actions):
            obs, reward, *flags, _ = super().step(actions)
            info = {agent: {"cost": self._time + 0.5} for agent in reward} | {"state": self._time}
            return obs, {agent: np.arange(3) * reward[agent] for agent in reward}, *flags, info

    env = Detailed({"a": (0, 1), "b": (0, 2)})
    buffer = make_buffer(8, sr.fields_for(env) | {"cost": sr.Field(2), "state": sr.Field()})

    play(buffer, env, info=["cost", "state"])

    rows = buffer.latest()
    assert rows["cost"].tolist() == [[1.5, 1.5], [0, 2.5]] and rows["state"].tolist() == [1, 2]
    assert rows["reward"][1].tolist() == [[0, 0, 0], [0, 4, 8]]
    assert rows["terminated"].tolist() == [[1, 0], [1, 1]]


def test_agents_and_parts_that_the_buffer_does_not_declare_are_left_out(make_buffer):
    class Talking(Relay):
        def _look(self):
            return {key: {"x": seen, "say": "hi"} for key, seen in super()._look().items()}

    buffer = make_buffer(8, {"obs": {"b": {"x": sr.Field(2)}}})

    play(buffer, Talking({"a": (0, 1), "b": (0, 2)}))

    assert buffer.latest()["obs"]["b"]["x"].tolist() == [[10, 10], [11, 11]]


def test_a_turn_based_game_is_not_told_to_convert_itself():
    class Turns(AECEnv):
        metadata: ClassVar = {"name": "turns", "is_parallelizable": False}

    with pytest.raises(TypeError, match=r"buffer\.writer") as caught:
        sr.fields_for(Turns())
    assert "parallel" not in str(caught.value)


def test_episodes_end_with_the_last_agent_although_the_buffer_lacks_the_flags(make_buffer):
    buffer = make_buffer(8, {"reward": sr.Field(2)})

    play(buffer, Relay({"a": (0, 1), "b": (0, 3)}), episodes=2)

    assert_array_equal(buffer.sample_starts().ids, buffer.ids()[::3])


def test_misuse_is_explained_before_the_env_steps(make_buffer):
    env = Relay({"a": (0, 1), "b": (0, 2)})
    buffer = make_buffer(8, sr.fields_for(env))
    recorder = play(buffer, env)

    with pytest.raises(RuntimeError, match=r"reset\(\)"):
        recorder.step({})
    recorder.reset()
    for action in ({"a": 1}, [1, 1]):
        with pytest.raises(sr.SchemaError, match=r"each of \['a', 'b'\]"):
            recorder.step(action)
    assert len(buffer) == 2 and env.agents == ["a", "b"]

    with pytest.raises(TypeError, match="parallel_env"):
        sr.fields_for(simple_adversary_v3.env())
    with pytest.raises(sr.SchemaError, match="possible_agents"):
        sr.fields_for(Relay({}))
