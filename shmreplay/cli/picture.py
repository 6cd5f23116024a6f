"""The picture of `show`: sampled frames above, histograms of the stored rows below."""

import contextlib
import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import EngFormatter

from shmreplay.batch import Batch
from shmreplay.buffer import ReplayBuffer
from shmreplay.errors import EmptyError
from shmreplay.schema.fields import Frames
from shmreplay.schema.leaves import Leaf, Schema
from shmreplay.support import nested
from shmreplay.support.text import printable

_MIN_SIDE = 5  # Anything smaller is taken for channels or features.
_MAX_FIELDS = 3
_MAX_PLANES = 6
_HISTOGRAM_VALUES = 100_000
_BINS = 50
_ATTEMPTS = 3
_COLOUR = "#3b6ea5"

# Inches.
_CELL = 1.35
_MIN_WIDTH = 9.0
_CAPTION = 0.75
_HISTOGRAM_HEIGHT = 2.7


def draw(buffer: ReplayBuffer, rows: int) -> Figure:
    stats, schema = buffer.stats(), Schema(buffer.fields)
    if not stats["size"]:
        raise EmptyError(f"{buffer.name!r} holds no rows yet, so there is nothing to show")
    twins = {schema.twin(leaf) for leaf in schema.leaves}
    pictured = [leaf for leaf in schema.leaves if _is_image(leaf) and leaf not in twins]
    pictured = pictured[:_MAX_FIELDS]
    batch = _sample(buffer, rows, pictured) if pictured else None
    strips = [_planes(leaf, nested.at(batch, leaf.path)) for leaf in pictured]
    width = max(_MIN_WIDTH, _CELL * rows * bool(strips))
    heights = [_strip_height(strip, min(width / rows, 2 * _CELL)) for strip in strips]
    heights.append(_HISTOGRAM_HEIGHT)

    figure = Figure((width, sum(heights) + 0.5), dpi=130, layout="constrained")
    figure.suptitle(
        f"{buffer.name}: {stats['size']:,} of {stats['capacity']:,} rows, "
        f"{stats['episodes']:,} finished episodes",
        fontweight="bold",
        parse_math=False,
    )
    panels = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for panel, leaf, strip in zip(panels, pictured, strips, strict=False):
        assert batch is not None
        _draw_frames(panel, leaf, strip, _captions(buffer, batch.ids, bool(stats["priority"])))
    _draw_histograms(panels[-1], buffer, schema, bool(stats["priority"]))
    return figure


def _sample(buffer: ReplayBuffer, rows: int, leaves: list[Leaf]) -> Batch:
    """Rows picked evenly at random. `sample` would count them, and wait for a rate limit."""
    keys = {leaf.path[0] for leaf in leaves}
    for _ in range(_ATTEMPTS):
        ids = buffer.ids()
        chosen = np.random.default_rng().choice(ids, min(rows, len(ids)), replace=False)
        with contextlib.suppress(KeyError):  # A writer got there first.
            return buffer.get(np.sort(chosen), keys=keys)
    return buffer.latest(rows, keys=keys)


def _is_image(leaf: Leaf) -> bool:
    return sum(length >= _MIN_SIDE for length in leaf.field.shape) >= 2


def _planes(leaf: Leaf, values: np.ndarray) -> list[np.ndarray]:
    """Grey or colour images, one array for all rows per frame of a stack or per channel."""
    field = leaf.field
    frames = [values]
    if isinstance(field, Frames):
        frames = np.split(values, field.stack, axis=field.axis % len(field.shape) + 1)
    planes = []
    for frame in frames[-_MAX_PLANES:]:
        planes += _channels(frame)
    return planes[-_MAX_PLANES:]


def _channels(frames: np.ndarray) -> list[np.ndarray]:
    shape = [length for length in frames.shape[1:] if length != 1]
    if len(shape) <= 2:
        return [frames.reshape(len(frames), *[1] * (2 - len(shape)), *shape)]
    frames = frames.reshape(len(frames), *shape)
    if len(shape) > 3:
        return [
            plane for part in np.moveaxis(frames, 1, 0)[-_MAX_PLANES:] for plane in _channels(part)
        ]
    if shape[0] <= shape[2]:
        frames = np.moveaxis(frames, 1, -1)
    return [frames] if frames.shape[-1] == 3 else list(np.moveaxis(frames, -1, 0))


def _strip_height(planes: list[np.ndarray], cell_width: float) -> float:
    height, width = planes[0].shape[1:3]
    return len(planes) * cell_width * min(max(height / width, 0.3), 1.5) * 0.95 + _CAPTION


def _captions(buffer: ReplayBuffer, ids: np.ndarray, prioritized: bool) -> list[str]:
    if not prioritized:
        return [f"id {id_:,}" for id_ in ids]
    pairs = zip(ids, buffer.priorities(ids), strict=True)
    return [f"id {id_:,}\npriority {priority:.3g}" for id_, priority in pairs]


def _draw_frames(
    panel: SubFigure, leaf: Leaf, planes: list[np.ndarray], captions: list[str]
) -> None:
    """One column per row, with its frames from oldest to newest going down."""
    title = f"{printable(leaf.label)}: {leaf.field.dtype.name} {leaf.field.shape}"
    panel.suptitle(title, x=0.005, ha="left", fontsize=10, parse_math=False)
    grid = panel.subplots(len(planes), max(len(captions), 1), squeeze=False)
    for cell in grid.flat:
        cell.set(xticks=[], yticks=[])  # The border stays, or a white edge would vanish.
    for cells, images in zip(grid, _unit_range(np.stack(planes)), strict=True):
        for cell, image in zip(cells, images, strict=False):
            cell.imshow(image, cmap="gray", vmin=0, vmax=1)
    for cell, caption in zip(grid[0], captions, strict=False):
        cell.set_title(caption, fontsize=8)


def _unit_range(images: np.ndarray) -> np.ndarray:
    """Stretch all images alike, so that grids of small numbers and dim screens show too."""
    images = images.astype(np.float64)
    finite = images[np.isfinite(images)]
    low, high = finite.min(initial=0), finite.max(initial=0)
    return np.nan_to_num((images - low) / (high - low or 1), posinf=1, neginf=0)


def _draw_histograms(
    panel: SubFigure, buffer: ReplayBuffer, schema: Schema, prioritized: bool
) -> None:
    left, right = panel.subplots(1, 2)
    if prioritized:
        _draw_priorities(left, buffer.priorities(buffer.ids()))
    else:
        left.set_axis_off()
        left.text(0.5, 0.5, "no priorities: draws are uniform", ha="center", color="dimgray")
    leaf = schema.reward or schema.leaves[0]
    top_level = sum(other.size for other in schema.select(leaf.path[:1]))
    batch = buffer.latest(math.ceil(_HISTOGRAM_VALUES / top_level), keys=leaf.path[:1])
    values = nested.at(batch, leaf.path).astype(np.float64)
    values = values[np.isfinite(values)]
    right.hist(values, _even_bins(values), color=_COLOUR, log=bool(values.size))
    if values.size:
        right.set_ylim(bottom=0.5)  # Or the axis starts at the rarest value's bar, and hides it.
    label = printable(leaf.label)
    _label(right, f"{label} in the newest {len(batch.ids):,} rows", label, "values")


def _draw_priorities(axes: Axes, priorities: np.ndarray) -> None:
    priorities = priorities[np.isfinite(priorities)]  # Rows that went meanwhile are NaN.
    positive = priorities[priorities > 0].astype(np.float64)
    title = f"priorities of {len(priorities):,} rows"
    if positive.size and positive.max() > 100 * positive.min():
        axes.set_xscale("log")
        edges = np.geomspace(positive.min(), positive.max(), _BINS + 1)
        axes.hist(positive, edges.tolist(), color=_COLOUR)
        if zeros := len(priorities) - len(positive):
            title += f" ({zeros:,} at 0 not shown)"
    else:
        axes.hist(priorities, _even_bins(priorities), color=_COLOUR)
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    _label(axes, title, "priority", "rows")


def _even_bins(values: np.ndarray) -> list[float]:
    """Edges that stay apart also when all values are equal and large."""
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    if high - low <= 1e-9 * abs(high):
        margin = abs(high) / 2 or 1
        low, high = low - margin, high + margin
    return np.linspace(low, high, _BINS + 2).tolist()  # An odd count centres a lone value.


def _label(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set_title(title, fontsize=10, loc="left", parse_math=False)
    axes.set_xlabel(x, fontsize=9, parse_math=False)
    axes.set_ylabel(y, fontsize=9)
    axes.tick_params(which="both", labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
