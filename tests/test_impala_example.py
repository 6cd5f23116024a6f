"""The IMPALA example: its V-trace against the paper's recursion, and a brief run."""

import re

import numpy as np
import pytest
import torch
from support import examples

import shmreplay as sr

pytestmark = examples.warnings_are_errors


@pytest.fixture
def script(monkeypatch, tmp_path):
    with examples.importer(monkeypatch, tmp_path) as load:
        yield load("impala")


def naive_vtrace(steps, gamma):
    """The target and advantage of the first of an unroll's remaining steps."""
    step = steps[0]
    ratio = min(1, np.exp(step["new_log_prob"] - step["log_prob"]))
    next_value = 0 if step["terminated"] else step["next_value"]
    if step["terminated"] or step["truncated"] or len(steps) == 1:
        next_target = next_value
    else:
        next_target, _ = naive_vtrace(steps[1:], gamma)
    error = step["reward"] + gamma * next_value - step["value"]
    target = step["value"] + ratio * error + gamma * ratio * (next_target - next_value)
    return target, ratio * (step["reward"] + gamma * next_target - step["value"])


def test_vtrace_follows_the_recursion_across_terminations_and_truncations(script, make_buffer):
    rng, count, length = np.random.default_rng(0), 30, 8
    numbers = ("reward", "log_prob", "new_log_prob", "value", "next_value")
    rows = {name: rng.normal(size=count * length) for name in numbers}
    rows |= {name: rng.random(count * length) < 0.1 for name in ("terminated", "truncated")}
    goes_on = np.flatnonzero(~(rows["terminated"] | rows["truncated"])[:-1])
    rows["next_value"][goes_on] = rows["value"][goes_on + 1]
    buffer = make_buffer(1_000, {name: sr.Field((), rows[name].dtype) for name in rows})
    buffer.extend(rows)
    with buffer.reader(length) as reader:
        batch = reader.take(count).to("cpu")

    results = script.vtrace(batch, batch["value"], batch["next_value"], batch["new_log_prob"])

    steps = [dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)]
    expected = [
        naive_vtrace(steps[at : (at // length + 1) * length], script.GAMMA)
        for at in range(len(steps))
    ]
    np.testing.assert_allclose(torch.stack(results, 2).reshape(-1, 2), expected, atol=1e-9)


def test_it_learns(script, monkeypatch, capfd):
    examples.fork_collectors(monkeypatch)

    script.main(["--updates=75"])

    output, errors = capfd.readouterr()
    examples.assert_untroubled(errors)
    assert max(map(float, re.findall(r"return +([\d.]+)", output))) > 70  # Random play scores 22.
