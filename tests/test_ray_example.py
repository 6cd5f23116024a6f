"""The code for Ray, with real collectors and a stand-in for Ray, which would use the network."""

import re
from itertools import islice

import numpy as np
import pytest
from support import examples, stand_in_ray
from support.processes import wait_until

import shmreplay as sr

pytestmark = examples.warnings_are_errors


@pytest.fixture
def ray(monkeypatch):
    return stand_in_ray.install(monkeypatch)


@pytest.fixture
def script(ray, monkeypatch, tmp_path):
    examples.fork_collectors(monkeypatch)
    with examples.importer(monkeypatch, tmp_path) as load:
        yield load("ray_apex")


@pytest.fixture
def nodes(ray, script):
    nodes = [ray.remote(script.Node).remote(1) for _ in range(2)]
    yield nodes
    for node in nodes:
        node.instance.close()


@pytest.fixture
def network(script):
    return script.Network()


@pytest.fixture
def pieces(script, nodes, network):
    return script.pieces_from(nodes, network, np.random.default_rng(0))


@pytest.fixture
def central(script, make_buffer):
    return make_buffer(20_000, sr.fields_for(script.make_envs(1)), priority=sr.Proportional())


def wait_until_full(script, node):
    reader = node.instance.reader
    wait_until(lambda: reader.available() == script.NODE_CAPACITY)


def test_it_learns(script, capfd):
    script.main(["--updates=1000"])

    output, errors = capfd.readouterr()
    examples.assert_untroubled(errors)
    assert max(map(float, re.findall(r"return +([\d.]+)", output))) > 50  # Random play scores 22.


def test_a_slow_learner_holds_the_nodes_back_and_gets_each_row_once(script, nodes, pieces, central):
    central.ingest(next(pieces))
    for _ in range(3):
        for node in nodes:
            wait_until_full(script, node)
        for piece in islice(pieces, 2):
            central.ingest(piece)
    for node in nodes:
        wait_until_full(script, node)

    collected = sum(node.instance.buffer.stats()["added"] for node in nodes)
    assert collected == len(central) + 2 * (script.PIECE + script.NODE_CAPACITY)
    rows = central.get(central.ids(), n_step=2, gamma=1)
    assert len(np.unique(rows["obs"], axis=0)) == len(central)
    cut_short = (rows.steps == 1) & ~rows["terminated"] & ~rows["truncated"]
    assert 0 < cut_short.sum() <= 2 * script.ENVS  # Only each env's newest row.


def test_a_restarted_node_joins_with_new_episodes_and_the_newest_weights(
    script, nodes, network, pieces, central
):
    for piece in islice(pieces, 4):
        central.ingest(piece)
    network.layers[0].bias.data.fill_(3)
    nodes[0].restart()
    for piece in islice(pieces, 8):
        central.ingest(piece)

    assert nodes[0].instance.buffer.stats()["sampled"] > 0
    assert len(np.unique(central.latest()["obs"], axis=0)) == len(central)
    assert central.stats()["breaks"] == 0
    for node in nodes:
        pulled = script.Network()
        node.instance.weights.pull(pulled)
        assert (pulled.layers[0].bias == 3).all()


def test_a_collectors_error_comes_from_a_request_and_interrupts_nothing(
    ray, script, nodes, monkeypatch, tmp_path
):
    def fail(collector, buffer, weights):
        wait_until((tmp_path / "now").exists)
        raise ValueError("the env broke")

    monkeypatch.setattr(script, "collect", fail)
    request = {"w": np.zeros(1)}, 0
    assert ray.get(nodes[0].exchange.remote(*request)) is None
    (tmp_path / "now").touch()
    collectors = nodes[0].instance.collectors
    wait_until(lambda: collectors.status()[0]["state"] == "stopped")

    with pytest.raises(sr.CollectorError, match="the env broke"):
        ray.get(nodes[0].exchange.remote(*request))


def test_the_docs_actor_attaches_by_name(ray):
    # The block is marked "py", so that test_docs.py never starts a Ray that is installed.
    page = (examples.EXAMPLES.parent / "docs" / "distributed.md").read_text()
    (code,) = re.findall(r"^```py\n(.*?)^```", page, re.M | re.S)
    names = {}

    exec(code, names)

    player = names["player"].instance
    with player.buffer, player.weights:
        assert len(player.buffer) == 1
