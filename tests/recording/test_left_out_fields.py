"""A mutable field that a step leaves out is zero, whatever earlier steps gave."""

from functools import partial

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from support.convention_envs import Pool
from support.recordings import actions
from support.scripted_envs import Counter

import shmreplay as sr

LATER = sr.Field(mutable=True)
EXTRA = {"value": LATER, "state": {"h": LATER, "c": LATER}, "head": {"own": sr.Field(), "y": LATER}}
ENVS = {
    "single": (partial(Counter, 999), 1),
    "vector": (partial(SyncVectorEnv, [partial(Counter, 2), partial(Counter, 3)]), 2),
    "in_parts": (partial(Pool, 2, 3, 1, 5, batch_size=2), 2),
}


@pytest.mark.parametrize("kind", ENVS)
def test_each_row_has_what_its_own_step_gave_and_else_zero(make_buffer, kind):
    make_env, count = ENVS[kind]
    env, rng, expected = make_env(), np.random.default_rng(0), {}
    buffer = make_buffer(512, sr.fields_for(env) | EXTRA)
    recorder = sr.Recorder(buffer, env)
    recorder.reset()

    for number, action in enumerate(actions(60, count)):
        value, h, c, y = chosen = (rng.random(4) < 0.5) & (number > 0)
        state = {name: action for name, given in (("h", h), ("c", c)) if given}
        given = {"head": {"own": action, "y": action} if y else {"own": action}}
        given |= ({"value": action} if value else {}) | ({"state": state} if state else {})
        recorder.step(action[0] if kind == "single" else action, **given)
        expected |= {each: [each, *(each * chosen)] for each in action}

    rows = buffer.latest()
    columns = rows["head"]["own"], rows["value"], *rows["state"].values(), rows["head"]["y"]
    assert len(buffer) >= 60
    assert np.transpose(columns).tolist() == [expected[each] for each in rows["action"]]


@pytest.mark.parametrize("given", [{}, {"head": {"own": 1}, "valeu": 1}])
def test_a_missing_or_mistyped_name_is_still_refused(make_buffer, given):
    buffer = make_buffer(8, {"obs": sr.Field()} | EXTRA)
    recorder = sr.Recorder(buffer, Counter(9))
    recorder.reset()

    with pytest.raises(sr.SchemaError, match=r"\['head'\] and may have \['state', 'value'\]"):
        recorder.step(0, **given)

    assert recorder.step(0, head={"own": 1})[0] == 1
