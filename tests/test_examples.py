"""Each example, run briefly. Those of one process run in this one, which has torch loaded."""

import contextlib
import csv
import importlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.processes import wait_until

import shmreplay as sr

EXAMPLES = Path(__file__).parent.parent / "examples"
TIMEOUT = 120
SMALL_ATARI = ["--capacity=4000", "--min-size=200", "--batch-size=8"]


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Imports an example by name, and undoes what running it does to torch."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    with torch.random.fork_rng(devices=[]):
        yield importlib.import_module
    torch.set_num_threads(threads)


@pytest.fixture
def run(example, capsys):
    """Runs an example's `main`, and returns what it printed."""

    def run(name, *arguments):
        example(name).main(arguments)
        return capsys.readouterr().out

    return run


def numbers_after(word, output):
    return [float(number) for number in re.findall(rf"{word} +(-?[\d.]+)", output)]


def test_cartpole_learns_and_resumes_with_its_rows_and_its_pace(run):
    options = ["--collectors=1", "--checkpoint=saved"]
    first = run("cartpole_dqn", *options, "--updates=1000")
    assert max(numbers_after("return", first)) > 50  # Random play scores about 22.
    updates = int(numbers_after("update", first)[-1])
    with sr.ReplayBuffer.load("saved/buffer.npz") as buffer:
        saved = buffer.latest()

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


def test_recurrent_dqn_improves_on_its_first_policy(run):
    output = run("recurrent_dqn", "--updates=500")

    assert numbers_after("return", output)[-1] > 20  # An untrained greedy policy scores about 9.


@pytest.mark.parametrize("remembers", [True, False])
def test_burn_in_from_the_stored_state_rebuilds_the_state_that_acted(
    example, make_buffer, remembers
):
    script = example("recurrent_dqn")
    network, envs = script.Network(remembers), script.make_envs(2)
    buffer = make_buffer(1_000, sr.fields_for(envs) | {"state": sr.Field(script.STATE_SIZE)})
    recorder = sr.Recorder(buffer, envs)
    obs, _ = recorder.reset(seed=0)
    state, states_after = torch.zeros(2, script.STATE_SIZE), {}
    for step in range(100):
        _, next_state = network.act(obs, state)
        obs, *_ = recorder.step(np.full(2, step % 2), state=state)
        states_after |= dict(zip(recorder.ids.tolist(), next_state, strict=True))
        state = next_state * torch.from_numpy(recorder.ids >= 0)[:, None]

    batch = buffer.sample_sequences(128, script.LENGTH, burn_in=script.BURN_IN).to("cpu")

    assert not batch.mask[:, 0].all() and not batch.mask[:, -1].all()
    real = batch.mask[:, script.BURN_IN :]
    expected = [states_after[row] for row in batch.ids[:, script.BURN_IN :][real.numpy()]]
    torch.testing.assert_close(network.unroll(batch)[real], torch.stack(expected))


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
    command += [f"--rdzv-endpoint={tmp_path / 'launcher'}", EXAMPLES / "ddp_dqn.py"]
    command += ["--updates=20", f"--store={tmp_path / 'ranks'}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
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


def members_of(session):
    """The live processes of a session: whatever its leader started, orphans included."""
    members = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, _, _, own_session, *_ = (entry / "stat").read_text().rpartition(")")[2].split()
            if int(own_session) == session and state != "Z":
                members.append(int(entry.name))
    return members


def blocks_mapped_by(pid):
    """Found by inode, since a block may be mapped before it has its name."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    inodes = {int(line.split()[4]) for line in lines if "/dev/shm/" in line}
    with os.scandir("/dev/shm") as entries:
        return {Path(entry) for entry in entries if entry.inode() in inodes}


@pytest.fixture
def start_apex(tmp_path):
    """Starts the Atari example as a terminal would, and waits until it has saved some training."""
    started, blocks = [], set()

    def start(*arguments):
        log = tmp_path / f"{len(started)}.log"
        command = [sys.executable, EXAMPLES / "atari_apex.py", "--seconds=600", *arguments]
        with log.open("w") as file:
            process = subprocess.Popen(
                command,
                cwd=tmp_path,
                stdout=file,
                stderr=file,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        started.append(process)
        # Each report shows the fill as a percentage, and is followed by a save.
        wait_until(lambda: log.read_text().count("%") >= 2 or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        own = blocks_mapped_by(process.pid)
        blocks.update(own)
        return process, log, own

    yield start
    for process in started:
        process.terminate()
        process.wait(TIMEOUT)
    for block in blocks:
        block.unlink(missing_ok=True)


def test_apex_resumes_after_a_kill_and_ctrl_c_leaves_nothing(start_apex, tmp_path):
    options = [*SMALL_ATARI, "--collectors=1", "--checkpoint=run.pt", "--curve=curve"]
    killed, _, _ = start_apex(*options)
    killed.kill()
    wait_until(lambda: not members_of(killed.pid))
    saved = torch.load(tmp_path / "run.pt")
    with sr.ReplayBuffer.attach(saved["buffer"]) as buffer:
        rows, updates = len(buffer), saved["network"]["updates"].item()
    assert rows >= 200 and updates > 0

    resumed, log, blocks = start_apex(*options)
    with sr.ReplayBuffer.attach(saved["buffer"]) as buffer:
        wait_until(lambda: buffer.stats()["added"] > rows + 100)
    assert len(blocks) == 2 and len(members_of(resumed.pid)) > 1
    os.killpg(resumed.pid, signal.SIGINT)

    assert resumed.wait(TIMEOUT) == 0
    wait_until(lambda: not members_of(resumed.pid))
    assert not any(block.exists() for block in blocks)
    output = log.read_text()
    assert f"resumed at update {updates:,}" in output and f"holds {rows:,} rows" in output
    assert "Traceback" not in output
    with open(tmp_path / "curve.csv") as file:
        curve = [int(line["updates"]) for line in csv.DictReader(file)]
    assert curve == sorted(curve) and updates in curve[:-1]


def test_apex_stops_on_time_with_priorities_from_its_actors(run, example, monkeypatch):
    script, priorities = example("atari_apex"), []

    def learn(network, target, optimizer, batch):
        """Looks at the priorities before the learner has set any."""
        with sr.ReplayBuffer.attach(torch.load("run.pt")["buffer"]) as buffer:
            priorities.append(buffer.priorities(buffer.ids()))
        return 0.25, np.ones(len(batch.ids))

    monkeypatch.setattr(script, "learn", learn)

    output = run("atari_apex", *SMALL_ATARI, "--seconds=0", "--checkpoint=run.pt", "--curve=c")

    assert len(set(priorities[0])) > 20
    assert "2 collectors" in output
    with open("c.csv") as file:
        (line,) = csv.DictReader(file)
    assert float(line["loss"]) == 0.25 and float(line["fill"]) >= 200 / 4000
    assert Path("c.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(FileNotFoundError):
        sr.ReplayBuffer.attach(torch.load("run.pt")["buffer"])
