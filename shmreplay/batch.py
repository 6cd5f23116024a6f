"""`Batch`: what every way of reading returns."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from shmreplay.support import checks, nested

# How a batch was drawn from the whole buffer: beta, the number of rows, each drawn row's mass
# (None if uniform), and the total mass (None if the masses are chances already).
Odds = tuple[float, int, np.ndarray | None, float | None]


class Batch(Mapping[str, Any]):
    """A read-only mapping from field names to arrays that the caller owns, nested as declared.

    `ids` are the rows' ids and `weights` their importance weights. `discount` and `steps` are set
    when `gamma` was given, `mask` and `first` for sequences; otherwise they are `None`.
    """

    __slots__ = ("_fields", "_odds", "discount", "first", "ids", "mask", "steps", "weights")

    def __init__(
        self,
        fields: dict[str, Any],
        ids: np.ndarray,
        odds: Odds | None,
        weights: Any,
        discount: Any = None,
        steps: Any = None,
        mask: Any = None,
        first: Any = None,
    ) -> None:
        self._fields = fields
        self._odds = odds
        self.ids = ids
        self.weights = weights
        self.discount = discount
        self.steps = steps
        self.mask = mask
        self.first = first

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"<Batch of shape {self.ids.shape}: {', '.join(self._fields)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self._fields, self.ids, self._odds, *self._extras())

    def to(self, device: Any) -> "Batch":
        """The same batch with torch tensors on `device`. `ids` stay a NumPy array."""
        torch = checks.optional_module("torch", "torch")

        def move(array: Any) -> Any:
            return (torch.from_numpy(array) if isinstance(array, np.ndarray) else array).to(device)

        return self._map(move)

    def _extras(self) -> tuple[Any, ...]:
        return self.weights, self.discount, self.steps, self.mask, self.first

    def _map(self, function: Callable[[Any], Any]) -> "Batch":
        """Apply `function` to every array but `ids`."""
        extras = [None if extra is None else function(extra) for extra in self._extras()]
        return Batch(nested.map_leaves(function, self._fields), self.ids, self._odds, *extras)

    def _replace(self, /, **fields: Any) -> "Batch":
        return Batch(self._fields | fields, self.ids, self._odds, *self._extras())
