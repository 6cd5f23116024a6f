"""The Rainbow example: its arithmetic against plain versions, and short runs of both presets."""

import contextlib
import copy

import numpy as np
import pytest
import torch
from support import examples
from torch.nn import functional

import shmreplay as sr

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
