"""The Rainbow example: its arithmetic against plain versions, and short runs of both presets."""

import contextlib
import copy
import fcntl
import functools
import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support import examples
from support.processes import PATIENCE, wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional

import shmreplay as sr
from benchmarks import gpu

pytestmark = examples.warnings_are_errors


@pytest.fixture
def rainbow(monkeypatch, tmp_path):
    examples.fork_collectors(monkeypatch)
    with examples.importer(monkeypatch, tmp_path) as load:
        torch.manual_seed(0)
        yield load("atari_rainbow")
    torch.set_flush_denormal(False)


def settings(rainbow, *options, actions=3):
    args = rainbow.parse_arguments(["--hidden=16", *options])
    args.actions = actions
    return args


def naive_projection(returns, chances):
    """For one row, as in algorithm 1 of Bellemare et al. (2017)."""
    wanted = np.zeros(51)
    for value, chance in zip(returns.tolist(), chances.tolist(), strict=True):
        position = (min(max(value, -10), 10) + 10) / 0.4
        below = min(int(position), 49)
        wanted[below] += chance * (below + 1 - position)
        wanted[below + 1] += chance * (position - below)
    return wanted


def test_the_projection_agrees_with_a_naive_loop(rainbow):
    support = torch.linspace(-10, 10, 51)
    cases = torch.cartesian_prod(
        torch.tensor([0, 0.4, 1, -3.3, 10, 18, -25]), torch.tensor([0, 0.99**20, 1])
    )
    returns = cases[:, :1] + cases[:, 1:] * support
    chances = torch.randn(len(cases), 51).softmax(1)
    expected = [naive_projection(*row) for row in zip(returns, chances, strict=True)]
    np.testing.assert_allclose(rainbow.project(returns, chances, support), expected, atol=2e-5)


def test_the_small_encoder_is_two_convolutions(rainbow):
    encoder = rainbow.SmallEncoder()
    obs = torch.randint(256, (3, 4, 84, 84), dtype=torch.uint8)
    image = obs / 255
    for layer in (encoder[0], encoder[4]):
        kernel = layer.weight.unflatten(1, (5, 5, -1)).permute(0, 3, 1, 2)
        image = functional.conv2d(image, kernel, layer.bias, stride=5).relu()
    torch.testing.assert_close(encoder(encoder.pixels(obs)), image.permute(0, 2, 3, 1).flatten(1))


def test_a_noisy_layer_equals_one_with_noisy_weights_and_so_do_its_gradients(rainbow):
    layer, x = rainbow.NoisyLinear(5, 3, 0.5), torch.randn(4, 5, requires_grad=True)
    torch.manual_seed(1)
    normal = torch.randn(8)
    before, after = (normal.sign() * normal.abs().sqrt()).split([5, 3])
    weight = layer.weight + layer.weight_sigma * torch.outer(before, after)
    expected = x @ weight + layer.bias + layer.bias_sigma * after
    torch.manual_seed(1)
    got = layer(x)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), [x, *layer.parameters()]) for y in (got, expected))
    )
    assert not torch.equal(layer(x), got)
    torch.testing.assert_close(layer.eval()(x), x @ layer.weight + layer.bias)


@pytest.mark.parametrize("name", ["small", "nature", "impala"])
def test_an_update_follows_the_weighted_double_q_loss(rainbow, name):
    args = settings(rainbow, f"--network={name}")
    network, target = rainbow.Network(args).eval(), rainbow.Network(args).eval()
    image = sr.Field((4, 84, 84), np.uint8)
    fields = {"obs": image, "next_obs": image, "action": sr.Field((), int), "reward": sr.Field()}
    obs = np.random.default_rng(0).integers(256, size=(4, 4, 84, 84), dtype=np.uint8)
    with sr.ReplayBuffer(3, fields | {"terminated": sr.Field((), bool)}) as buffer:
        ids = buffer.extend(
            obs=obs[:3], next_obs=obs[1:], action=[2, 0, 1], reward=[1, 0, -1], terminated=[0, 0, 1]
        )
        batch = buffer.get(ids, n_step=2, gamma=0.5).replace(weights=np.float32([1, 0.5, 0.2]))

    plain, expected = copy.deepcopy(network), []
    now, later = (
        net(net.encoder.pixels(torch.from_numpy(obs))).softmax(2) for net in (plain, target)
    )
    rows = [(2, 1, 0.25, 2), (0, -0.5, 0, 3), (1, -1, 0, 3)]
    for row, (action, reward, discount, end) in enumerate(rows):
        best = (now[end] * plain.support).sum(1).argmax()
        wanted = naive_projection(reward + discount * plain.support, later[end, best])
        expected.append(-(torch.from_numpy(wanted).float() * now[row, action].log()).sum())
    ((expected[0] + 0.5 * expected[1] + 0.2 * expected[2]) / 3).backward()

    optimizer = torch.optim.SGD(network.parameters(), lr=1)
    losses = rainbow.learn(network, target, optimizer, batch.to("cpu"))
    torch.testing.assert_close(losses, torch.stack(expected), atol=1e-4, rtol=0)
    for after, before in zip(network.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(after, before if before.grad is None else before - before.grad)


@pytest.mark.parametrize("preset, ends", [("100k", 3), ("200m", 1)])
def test_a_game_is_stored_clipped_and_scored_raw(rainbow, preset, ends):
    args = settings(rainbow, f"--preset={preset}", "--envs=1")
    with contextlib.closing(rainbow.make_envs(args, 1)) as env:
        fields = sr.fields_for(env, stack=4)
    with sr.ReplayBuffer(2_000, fields) as buffer:
        group, scores, steps = rainbow.Group(args, buffer, seed=0), [], 0
        while not scores:
            group.recorder.send(np.array([3]))  # Ms. Pac-Man has 3 lives, and a dot is worth 10.
            scores, steps = group.recv(), steps + 1
        rows = buffer.latest(keys=["reward", "terminated"])
    assert len(rows.ids) == steps and rows["terminated"].sum() == ends and rows["terminated"][-1]
    assert set(rows["reward"]) == {0, 1} and scores == [10 * rows["reward"].sum()]


TINY = ["--dir=run", "--hidden=16", "--capacity=1000", "--min-size=40", "--batch-size=4"]
TINY += ["--eval-games=1", "--final-games=0", "--target-every=4", "--device=cpu"]
TINY_100K = [*TINY, "--replay-ratio=4"]  # An update for each step, as in the preset.


@pytest.fixture
def short_games(rainbow, monkeypatch):
    make = rainbow.AtariVectorEnv
    monkeypatch.setattr(
        rainbow, "AtariVectorEnv", functools.partial(make, max_num_frames_per_episode=120)
    )


def result():
    return json.loads(Path("run/result.json").read_text())


def logged():
    """The frames at which each name was logged."""
    events = EventAccumulator("run").Reload()
    return {tag: [event.step for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_100k_keeps_its_budget_and_evaluates_beside_training(rainbow, short_games, monkeypatch):
    reports, messages = sr.Collectors.func.reports, []

    def with_an_evaluation(workers):  # Called once, after the last update.
        wait_until(lambda: messages.extend(reports(workers)) or messages)
        return messages

    monkeypatch.setattr(sr.Collectors.func, "reports", with_an_evaluation)
    monkeypatch.setattr(rainbow, "LOG_SECONDS", 1e9)
    rainbow.main([*TINY_100K, "--frames=240", "--eval-every=200", "--final-games=2"])

    assert (result()["frames"], result()["updates"], len(result()["scores"])) == (240, 20, 2)
    frames = logged()
    assert frames["eval/score"] == [200]
    assert frames["eval/final_score"] == frames["train/score"] == frames["train/loss"] == [240]
    state = torch.load("run/learner.pt")  # The 20th update was followed by a copy.
    torch.testing.assert_close(*(state[name]["value.0.weight"] for name in ("network", "target")))
    with sr.ReplayBuffer.load("run/buffer.npz") as buffer:
        assert len(set(buffer.priorities(buffer.ids()))) > 10


def test_200m_is_paced_and_resumes(rainbow, short_games):
    options = [*TINY, "--preset=200m", "--collectors=1", "--envs=2", "--cache-gb=0.01"]
    for frames, updates in [(200, 20), (280, 60), (280, 60)]:  # The last has nothing to learn.
        rainbow.main([*options, f"--frames={frames}"])

        assert result()["updates"] == updates and abs(result()["frames"] - frames) <= 48
    assert result()["speed/frames_per_second"] > 0 and 0 < result()["speed/waiting_share"] < 1
    assert len(logged()["train/loss"]) >= 2


@pytest.mark.parametrize(
    "stop, error", [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_stopped_run_goes_on_where_it_was(rainbow, monkeypatch, stop, error):
    learn, seen, options = rainbow.learn, [], [*TINY_100K, "--frames=200"]

    def stop_at_the_sixth(network, target, optimizer, batch):
        seen.append(copy.deepcopy([x.state_dict() for x in (network, target, optimizer)]))
        if len(seen) == 6:
            os.kill(os.getpid(), stop)
            time.sleep(PATIENCE)
        return learn(network, target, optimizer, batch)

    monkeypatch.setattr(rainbow, "learn", stop_at_the_sixth)
    with pytest.raises(error):
        rainbow.main(options)
    with sr.ReplayBuffer.load("run/buffer.npz") as buffer:
        rows = buffer.latest()
    with pytest.raises(SystemExit, match="has n_step = 20, not 3"):
        rainbow.main([*options, "--n-step=3"])
    rainbow.main(options)

    assert (result()["frames"], result()["updates"], len(seen)) == (200, 10, 11)
    for stopped, resumed in zip(seen[5], seen[6], strict=True):
        torch.testing.assert_close(stopped.get("state", stopped), resumed.get("state", resumed))
    with sr.ReplayBuffer.load("run/buffer.npz") as buffer:
        assert len(rows.ids) == 46
        np.testing.assert_array_equal(buffer.get(rows.ids)["obs"], rows["obs"])


def test_a_folder_serves_one_run_at_a_time(rainbow):
    os.mkdir("run")
    with open("run/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(SystemExit, match="Another run is using"):
            rainbow.main(TINY)


@pytest.mark.parametrize(
    "option, message",
    [
        ("--game=MsPacman", "ms_pacman"),
        ("--network=big", "small, nature, impala"),
        ("--frames=6400", "--min-size"),
        ("--batch-size=0", "--batch-size"),
    ],
)
def test_a_wrong_option_is_named(rainbow, capsys, option, message):
    with pytest.raises(SystemExit):
        rainbow.main([option])
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("installed", [True, False])
def test_make_gpu_times_the_200m_preset_where_ale_is_installed(monkeypatch, tmp_path, installed):
    assert "rainbow" in gpu.SECTIONS
    monkeypatch.setattr(gpu, "SECTIONS", ("rainbow",))
    monkeypatch.setattr(gpu, "run_tests", lambda: (True, ""))
    if not installed:
        monkeypatch.setitem(sys.modules, "ale_py", None)

    gpu.main(["--quick", "--output", str(tmp_path / "gpu.md")])

    text = (tmp_path / "gpu.md").read_text(encoding="utf-8")
    assert bool(re.search(r"\d frames/s.*learner waits[^\n]*\d %", text, re.S)) == installed
    assert ("left out: no ale_py" in text) != installed
