"""Each example but the Atari one, run briefly: in this process, which has torch, if it can be."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import examples

import shmreplay as sr

pytestmark = examples.warnings_are_errors

TIMEOUT = 120


@pytest.fixture
def example(monkeypatch, tmp_path):
    with examples.importer(monkeypatch, tmp_path) as load:
        yield load


@pytest.fixture
def run(example, capfd):
    """Runs an example's `main`, and returns what it printed."""

    def run(name, *arguments):
        example(name).main(arguments)
        output, errors = capfd.readouterr()
        examples.assert_untroubled(errors)
        return output

    return run


def numbers_after(word, output):
    return [float(number) for number in re.findall(rf"{word} +(-?[\d.]+)", output)]


def test_cartpole_learns_and_resumes_with_its_rows_and_its_pace(run, monkeypatch):
    options = ["--collectors=1", "--checkpoint=saved"]
    first = run("cartpole_dqn", *options, "--updates=1000")
    assert max(numbers_after("return", first)) > 50  # Random play scores about 22.
    updates = int(numbers_after("update", first)[-1])
    with sr.ReplayBuffer.load("saved/buffer.npz") as buffer:
        saved = buffer.latest()
    examples.fork_collectors(monkeypatch)

    second = run("cartpole_dqn", *options, f"--updates={updates + 100}")

    assert f"resumed at update {updates} with {len(saved.ids)} rows" in second
    with sr.ReplayBuffer.load("saved/buffer.npz") as buffer:
        np.testing.assert_array_equal(buffer.get(saved.ids)["obs"], saved["obs"])
        stats = buffer.stats()
    assert stats["sampled"] == 128 * (updates + 100)
    assert stats["added"] == pytest.approx(1_000 + stats["sampled"] / 16, abs=300)


def test_sac_swings_the_pendulum_up(run):
    output = run("pendulum_sac", "--steps=2000")

    assert numbers_after("return", output)[-1] > -1_000  # Random play scores about -1,200.


def test_demonstrations_get_the_car_to_the_flag(run):
    helped = run("demonstrations_sac", "--steps=3000")
    alone = run("demonstrations_sac", "--steps=1000", "--demonstrations=0")

    assert "reached 90" in helped
    assert max(numbers_after("return", alone)) < 10  # Only the flag pays anything.


def test_hindsight_reaches_goals_that_the_same_agent_misses_without_it(run):
    options = ["hindsight_dqn", "--bits=12", "--updates=500"]

    (with_it,) = numbers_after("success", run(*options))
    (without,) = numbers_after("success", run(*options, "--no-hindsight"))

    assert with_it > 50 and without < 10


def test_recurrent_dqn_improves_on_its_first_policy(run):
    output = run("recurrent_dqn", "--updates=500")

    assert numbers_after("return", output)[-1] > 20  # An untrained greedy policy scores about 9.


def record_with_states(script, network, make_buffer):
    """The buffer, and by id the state that the network had after each row."""
    envs, field = script.make_envs(2), sr.Field(script.STATE_SIZE, mutable=True)
    buffer = make_buffer(1_000, sr.fields_for(envs) | {"state": field})
    recorder = sr.Recorder(buffer, envs)
    obs, _ = recorder.reset(seed=0)
    state, states_after = torch.zeros(2, script.STATE_SIZE), {}
    for step in range(100):
        _, next_state = network.act(obs, state)
        obs, *_ = recorder.step(np.full(2, step % 2), state=state)
        states_after |= dict(zip(recorder.ids.tolist(), next_state, strict=True))
        state = next_state * torch.from_numpy(recorder.ids >= 0)[:, None]
    return buffer, states_after


@pytest.mark.parametrize("remembers", [True, False])
def test_burn_in_from_the_stored_state_rebuilds_the_state_that_acted(
    example, make_buffer, remembers
):
    script = example("recurrent_dqn")
    network = script.Network(remembers)
    buffer, states_after = record_with_states(script, network, make_buffer)

    batch = buffer.sample_sequences(128, script.LENGTH, burn_in=script.BURN_IN).to("cpu")

    assert not batch.mask[:, 0].all() and not batch.mask[:, -1].all()
    real = batch.mask[:, script.BURN_IN :]
    expected = [states_after[row] for row in batch.ids[:, script.BURN_IN :][real.numpy()]]
    torch.testing.assert_close(network.unroll(batch)[real], torch.stack(expected))


def test_refreshing_turns_stored_states_into_those_of_the_new_network(example, make_buffer):
    script = example("recurrent_dqn")
    old, new = script.Network(True), script.Network(True)
    stale, _ = record_with_states(script, old, make_buffer)
    fresh, _ = record_with_states(script, new, make_buffer)
    assert not np.allclose(stale.latest()["state"], fresh.latest()["state"], atol=0.01)

    for _ in range(20):
        batch = stale.sample_sequences(512, script.LENGTH, burn_in=script.BURN_IN).to("cpu")
        script.refresh_states(stale, batch, new.unroll(batch))

    np.testing.assert_allclose(stale.latest()["state"], fresh.latest()["state"], atol=1e-5)


def test_maddpg_beats_random_play(run):
    random_play, learned = numbers_after("return", run("maddpg", "--steps=4000", "--episodes=20"))

    assert learned > random_play


def test_offline_agent_nears_the_recorded_policy_from_the_file_alone(run):
    output = run("offline_td3bc", "--updates=400", "--data=data.npz")

    recorded, _, learned = numbers_after("return", output)
    assert "value of 100 starts" in output
    assert recorded > -250 and learned > -400  # Random play scores about -1,200.
    assert "recorded 20000 rows" in output


def test_ddp_ranks_with_unequal_shards_end_with_equal_parameters(tmp_path):
    # Torch's TCP store listens on every address, so launcher and ranks meet through files.
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
    command += [f"--rdzv-endpoint={tmp_path / 'launcher'}", examples.EXAMPLES / "ddp_dqn.py"]
    command += ["--updates=20", f"--store={tmp_path / 'ranks'}"]
    environment = examples.strict_environment() | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            output, _ = launcher.communicate(timeout=TIMEOUT)
        finally:
            launcher.terminate()  # Unlike a kill, this lets it end its ranks.

    assert launcher.returncode == 0
    assert "parameters are equal on 2 ranks" in output
    by_rank = "\n".join(sorted(output.splitlines()))
    small, large = numbers_after("rows", by_rank)
    light, heavy = numbers_after("mean weight", by_rank)
    assert large > 2 * small and heavy > light
