"""The vector search of one tree node, against a plain cumulative sum."""

import numba
import numpy as np

from shmreplay.kernels.layout import FAN_OUT
from shmreplay.kernels.simd import RESOLUTION, pick_child


@numba.njit
def pick_children(nodes, draws):
    picked = np.empty((len(nodes), len(draws)), np.int64)
    for node in range(len(nodes)):
        for draw in range(len(draws)):
            picked[node, draw] = pick_child(np.int64(nodes[node].ctypes.data), draws[draw])
    return picked


def test_a_child_owns_exactly_its_share_of_the_draws():
    random = np.random.default_rng(0)
    # Whole masses that sum to 64 make every boundary exact, and many lanes have none.
    nodes = np.float32(
        [random.multinomial(64, random.dirichlet([0.2] * FAN_OUT)) for _ in range(300)]
    )
    boundaries = np.arange(65) * (RESOLUTION // 64)
    draws = np.concatenate([boundaries[:-1], boundaries[1:] - 1])

    expected = [np.searchsorted(node.cumsum(), 64 * draws / RESOLUTION, "right") for node in nodes]

    np.testing.assert_array_equal(pick_children(nodes, draws), expected)


def test_rounding_never_picks_a_child_without_mass():
    random = np.random.default_rng(0)
    for node in np.float32(10 ** random.uniform(-4, 4, (2000, FAN_OUT))):
        node[random.permutation(FAN_OUT)[: random.integers(1, FAN_OUT)]] = 0
        ends = node.cumsum(dtype=np.float64) / node.sum(dtype=np.float64) * RESOLUTION
        near_ends = np.append(0, ends)[:, None] + np.arange(-4, 5)
        draws = near_ends.ravel().astype(np.int64).clip(0, RESOLUTION - 1)

        picked = pick_children(node[None], draws)[0]

        assert node[picked].all()
        assert np.all((np.append(0, ends)[picked] - 8 <= draws) & (draws <= ends[picked] + 8))


def test_a_node_without_mass_has_no_child():
    picked = pick_children(np.zeros((1, FAN_OUT), np.float32), np.array([0, RESOLUTION - 1]))
    assert picked.tolist() == [[-1, -1]]


def test_a_single_tiny_or_huge_mass_owns_every_draw():
    for mass in (np.finfo(np.float32).smallest_normal, np.finfo(np.float32).max):
        picked = pick_children(
            mass * np.eye(FAN_OUT, dtype=np.float32), np.array([0, RESOLUTION - 1])
        )
        assert picked.T.tolist() == [list(range(FAN_OUT))] * 2
