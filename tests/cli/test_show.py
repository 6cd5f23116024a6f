"""`shmreplay show`."""

import matplotlib.image
import numpy as np
import pytest

import shmreplay as sr
from shmreplay.cli import picture
from shmreplay.cli.blocks import observe


def test_show_writes_a_png_named_after_the_buffer(run, buffer):
    assert run("show", "game", "--rows", "2") == "wrote game.png\n"
    assert matplotlib.image.imread("game.png", format="png").std() > 0.1


def test_the_picture_has_each_captioned_rows_frames_and_all_priorities(buffer):
    *cells, priorities, rewards = picture.draw(buffer, 32).axes

    for row, (older, newer) in enumerate(zip(cells[:10], cells[10:], strict=True)):
        assert older.get_title() == f"id {row}\npriority {row + 1}"
        np.testing.assert_allclose(older.images[0].get_array(), np.full((6, 8), row / 10))
        np.testing.assert_allclose(newer.images[0].get_array(), np.full((6, 8), (row + 1) / 10))
    for histogram, low in ((priorities, 1), (rewards, 0)):
        filled = [bar.get_center()[0] for bar in histogram.patches if bar.get_height() == 1]
        np.testing.assert_allclose(filled, np.arange(10) + low, atol=0.1)


@pytest.mark.parametrize(
    ("field", "images"),
    [
        (sr.Field(4), []),
        (sr.Field((6, 8), bool), [(6, 8)]),
        (sr.Field((6, 8, 3), "uint8"), [(6, 8, 3)]),
        (sr.Frames((6, 8, 4), stack=4, axis=-1), [(6, 8)] * 4),
        (sr.Frames((9, 10, 12), stack=3), [(10, 12, 3)] * 3),
        (sr.Frames((2, 6, 8, 3), stack=2), [(6, 8, 3)] * 2),
        (sr.Field((2, 6, 8, 3)), [(6, 8, 3)] * 2),
    ],
)
def test_the_picture_splits_any_layout_into_images_and_leaves_out_the_twin(make, field, images):
    buffer = make("it", {"obs": {"eye": field}, "next_obs": {"eye": field}})
    buffer.add(obs={"eye": np.ones(field.shape)}, next_obs={"eye": np.zeros(field.shape)})

    drawn = [image for axes in picture.draw(buffer, 1).axes for image in axes.images]

    assert [image.get_array().shape for image in drawn] == images


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("values", "priorities"),
    [([np.nan, np.inf, -np.inf], [0, 0, 0]), ([1e30] * 3, [0, 1e-9, 1e9])],
)
def test_show_copes_with_extreme_values(run, make, values, priorities):
    buffer = make("$it_", {"$x^": sr.Field((5, 5))}, priority=sr.Proportional(eps=0))
    buffer.extend({"$x^": np.multiply.outer(values, np.ones((5, 5)))}, priority=priorities)

    run("show", "$it_", "-o", "picture")

    assert matplotlib.image.imread("picture", format="png").std() > 0


def test_show_says_when_there_is_nothing_to_show(run, make):
    make("empty")
    assert "no rows yet" in run("show", "empty", status=1)


def test_the_rarest_reward_has_a_bar_that_can_be_seen(make):
    buffer = make("sparse", {"reward": sr.Field()}, 600)
    buffer.extend(reward=[0] * 587 + [-1] * 13)

    assert picture.draw(buffer, 1).axes[-1].get_ylim()[0] < 1


def test_the_picture_of_compressed_frames_is_that_of_plain_ones(folder, make):
    stacks = np.random.default_rng(0).integers(3, size=(5, 2, 6, 8))
    drawn = []
    for compress in (False, True):
        buffer = make(f"it{compress}", {"obs": sr.Frames((2, 6, 8), stack=2, compress=compress)}, 3)
        buffer.extend(obs=stacks)
        with observe(buffer.name, folder) as seen:
            drawn.append(
                [x.get_array() for axes in picture.draw(seen, 3).axes for x in axes.images]
            )

    for images in drawn:
        np.testing.assert_array_equal(images, np.concatenate(stacks[2:].swapaxes(0, 1)) / 2)
