"""`Batch`: what every way of reading returns."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from shmreplay.errors import SchemaError
from shmreplay.support import checks, nested
from shmreplay.support.arrays import is_tensor, to_array
from shmreplay.support.text import printable

if TYPE_CHECKING:
    import torch

# In the order in which `Batch` takes them, and pickles hold them.
ATTRIBUTES = (
    *("weights", "discount", "steps", "mask", "first"),
    *("future", "offset", "relabelled", "source"),
)
attributes_of = operator.attrgetter(*ATTRIBUTES)


class Odds(NamedTuple):
    """How a batch was drawn from a whole buffer, so that learners can weigh theirs together."""

    beta: float
    population: int
    masses: np.ndarray | None  # Of each drawn row; None if all are equal.
    total: float | None  # Of all masses; None or 0 if they are chances already.


class Batch(Mapping[str, Any]):
    """A read-only mapping from field names to arrays that you own, nested as declared.

    An attribute that the call did not set is `None`.

    Attributes:
        ids: The rows' ids, always a NumPy array; -1 for padding.
        weights: Importance weights, one for each row or window.
        discount: With `gamma`, the factor for the value of `next_obs`.
        steps: With `gamma`, how many steps each transition spans.
        mask: For sequences, which steps are real.
        first: For sequences, which steps begin an episode.
        future: With `future=`, the fields of each later row.
        offset: With `future=`, how many steps later that row is.
        relabelled: With `hindsight=`, which rows have a new goal.
        source: From a `Mix`, the index of each row's buffer.
    """

    __slots__ = ("_fields", "_odds", "_slab", "ids", *ATTRIBUTES)

    def __init__(
        self,
        fields: dict[str, Any],
        ids: np.ndarray,
        odds: tuple[Any, ...] | None,  # The values of `Odds`: a plain tuple is quicker to make.
        weights: Any,
        discount: Any = None,
        steps: Any = None,
        mask: Any = None,
        first: Any = None,
        future: Any = None,
        offset: Any = None,
        relabelled: Any = None,
        source: Any = None,
    ) -> None:
        self._fields = fields
        self._odds = odds
        self._slab: Any = None  # `Layout.numpy_batch` sets a `ReusedSlab`, which makes `to` quick.
        self.ids = ids
        self.weights = weights
        self.discount = discount
        self.steps = steps
        self.mask = mask
        self.first = first
        self.future = future
        self.offset = offset
        self.relabelled = relabelled
        self.source = source

    def __getitem__(self, name: str) -> Any:
        try:
            return self._fields[name]
        except KeyError:
            if name == "ids" or name in ATTRIBUTES:
                raise KeyError(f"{name} is not a field but an attribute: batch.{name}") from None
            raise

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"<Batch of shape {self.ids.shape}: {', '.join(map(printable, self._fields))}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self._fields, self.ids, self._odds, *attributes_of(self))

    def to(self, device: torch.device | str | int) -> Batch:
        """The same batch with torch tensors.

        Args:
            device: Where they should be. On the CPU they share the batch's memory.

        Returns:
            A new batch. Its `ids` stay a NumPy array.
        """
        batch = self._slab and self._slab.as_tensors(self)
        if batch is None:
            torch = sys.modules.get("torch") or checks.optional_module("torch", "torch")
            try:
                batch = map_arrays(self, torch.from_numpy)
            except (TypeError, ValueError):  # It has tensors already, or what `replace` was given.
                return map_arrays(self, lambda array: _as_tensor(array, torch, device))
        if device == "cpu" or getattr(device, "type", None) == "cpu":
            return batch
        return map_arrays(batch, lambda tensor: tensor.to(device))

    def replace(self, /, **fields: Any) -> Batch:
        """A batch with some top-level fields set or added.

        Args:
            **fields: The new values, which are taken as they are. The name of an attribute that is
                set, such as `weights`, changes that attribute, unless a field has the same name.

        Returns:
            A new batch that shares all else with this one.
        """
        ids, *attributes = [
            value if value is None or name in self._fields else fields.pop(name, value)
            for name, value in zip(("ids", *ATTRIBUTES), (self.ids, *attributes_of(self)))  # noqa: B905
        ]
        return Batch(self._fields | fields, ids, self._odds, *attributes)

    def take(self, index: ArrayLike | slice | torch.Tensor) -> Batch:
        """Some of the rows or windows, with their attributes, on the batch's device.

        Args:
            index: Positions, a mask or a slice. `ids` are on the host, so a tensor on a GPU is
                waited for; NumPy positions and CPU tensors are not.

        Returns:
            A new batch. For a slice that goes forwards, its arrays are views.

        Raises:
            IndexError: A position is out of range, or the mask has another length.
            ValueError: `index` is none of the three.

        Example:
            >>> import shmreplay as sr
            >>> buffer = sr.ReplayBuffer(10, {"x": sr.Field()})
            >>> _ = buffer.extend(x=[5, 6, 7])
            >>> buffer.latest().take([2, 0])["x"].tolist()
            [7.0, 5.0]
        """
        if isinstance(index, slice) and (index.step or 1) > 0:
            return map_arrays(self, lambda array: array[index], self.ids[index])
        positions = _positions(index, len(self.ids))
        ids = self.ids[positions]  # Checks the range, which a GPU would answer with a crash.
        positions = np.where(positions < 0, positions + len(self.ids), positions)
        on_device: dict[Any, Any] = {}

        def pick(array: Any) -> Any:
            if not is_tensor(array):
                return array[positions]
            torch = checks.optional_module("torch", "torch")
            if array.device not in on_device:
                there = torch.from_numpy(positions).to(array.device, non_blocking=array.is_cuda)
                on_device[array.device] = there
            if array.dtype in (torch.uint16, torch.uint32, torch.uint64):
                # Not every torch indexes these.
                signed = getattr(torch, f"int{8 * array.element_size()}")
                return array.view(signed)[on_device[array.device]].view(array.dtype)
            return array[on_device[array.device]]

        return map_arrays(self, pick, ids)

    def to_dict(self) -> dict[str, Any]:
        """The fields and each attribute that is set, for JAX, a `DataLoader` or `torch.save`.

        Returns:
            Plain nested dicts. Arrays are the batch's own; a tensor that shares its storage with
            others is copied, so that it can be saved alone. In a batch of tensors `ids` become a
            CPU tensor, since `torch.load` refuses NumPy arrays.

        Raises:
            SchemaError: A field has the name of an attribute that is set.
        """
        batch = map_arrays(self, _standing_alone)
        ids = batch.ids
        if is_tensor(batch.weights):
            ids = checks.optional_module("torch", "torch").tensor(ids, device="cpu")
        named = zip(("ids", *ATTRIBUTES), (ids, *attributes_of(batch)), strict=True)
        attributes = {name: value for name, value in named if value is not None}
        if clashes := sorted(attributes.keys() & batch._fields.keys()):
            raise SchemaError(
                f"{clashes} would name both a field and an attribute of the batch. Rename the "
                "field, or leave it out with keys=."
            )
        return batch._fields | attributes


def odds_of(batch: Batch) -> Odds | None:
    """`None` unless the batch was drawn from all the rows of one buffer."""
    return None if batch._odds is None else Odds(*batch._odds)


def map_arrays(batch: Batch, function: Callable[[Any], Any], ids: Any = None) -> Batch:
    """Apply `function` to every array but `ids`. Give `ids` if it changes which rows there are."""
    fields = {
        name: function(value) if type(value) is ndarray else nested.map_leaves(function, value)
        for name, value in batch._fields.items()
    }
    attributes = [
        x if x is None else function(x) if type(x) is ndarray else nested.map_leaves(function, x)
        for x in attributes_of(batch)
    ]
    if ids is None:
        return Batch(fields, batch.ids, batch._odds, *attributes)
    return Batch(fields, ids, None, *attributes)


def arrays_of(batch: Batch) -> list[Any]:
    """Every array but `ids`."""
    arrays: list[Any] = []
    map_arrays(batch, arrays.append)
    return arrays


def _as_tensor(array: Any, torch: Any, device: Any) -> Any:
    if isinstance(array, ndarray) and min(array.strides, default=0) < 0:
        array = array.copy()  # Torch cannot share a flipped one.
    return torch.as_tensor(array, device=device)


def _positions(index: Any, count: int) -> np.ndarray:
    if isinstance(index, slice):
        return np.arange(count)[index]
    if isinstance(index, tuple) and len(index) == 1 and np.ndim(index[0]):
        index = index[0]  # As `nonzero` and `where` give it.
    array = to_array(index)
    if array.dtype.kind == "b" and array.ndim == 1:
        return np.arange(count)[array]
    if array.ndim == 0 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(
            f"take() needs an array of positions, a 1-D mask or a slice, got {index!r:.80}"
        )
    return (np.minimum(array, count) if array.dtype == np.uint64 else array).astype(np.int64)


def _standing_alone(array: Any) -> Any:
    if not is_tensor(array) or checks.optional_module("torch", "torch").compiler.is_compiling():
        return array
    return array.clone() if array.untyped_storage().nbytes() > array.nbytes else array
