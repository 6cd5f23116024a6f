"""`Scaler`: a field's mean and standard deviation, and scaling by them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike

from shmreplay.batch import Batch
from shmreplay.buffer import ReplayBuffer
from shmreplay.errors import EmptyError, SchemaError
from shmreplay.schema.leaves import Schema
from shmreplay.schema.roles import NEXT_PREFIX
from shmreplay.support import nested
from shmreplay.support.arrays import is_tensor, to_array
from shmreplay.support.nested import nest

if TYPE_CHECKING:
    from torch import Tensor

VALUES_PER_CHUNK = 2**20

Values: TypeAlias = "ArrayLike | Tensor | Mapping[str, Values]"


class Scaler:
    """Scales one field to `(x - mean) / std`; a feature whose `std` is 0 divides by 1.

    `Scaler.fit(buffer)` measures both. Floats keep their dtype; integers and bools become float32.
    A `Scaler` pickles, so it can be saved beside a policy.

    Args:
        mean: The mean of each feature, which broadcasts against the field's shape. For a nested
            field it is a mapping nested like it; entries that it leaves out are not scaled.
        std: The standard deviation of each feature, in the form of `mean`.
        field: The top-level field to scale. Its `next_` field is scaled alike.

    Raises:
        ValueError: A value is not finite, a `std` is negative, or the two differ in their entries.

    Example:
        >>> import shmreplay as sr
        >>> with sr.ReplayBuffer(10, {"obs": sr.Field()}) as buffer:
        ...     ids = buffer.extend(obs=[10, 30])
        ...     scaler = sr.Scaler.fit(buffer)
        ...     scaler(buffer.latest())["obs"].tolist()
        [-1.0, 1.0]
        >>> scaler.transform([40]).tolist()
        [2.0]
    """

    def __init__(self, mean: Values, std: Values, field: str = "obs") -> None:
        if isinstance(mean, ReplayBuffer):
            raise TypeError(
                "Scaler() takes a mean and a std. To measure a buffer, use Scaler.fit()."
            )
        if not isinstance(field, str):
            raise ValueError(f"field must be the name of a top-level field, got {field!r}")
        means, stds = dict(nested.leaves(mean, (field,))), dict(nested.leaves(std, (field,)))
        if not means or means.keys() != stds.keys():
            raise ValueError(
                "mean and std must have the same entries, and at least one; "
                f"got {list(map('.'.join, means))} and {list(map('.'.join, stds))}"
            )
        self._field = field
        self._scales = {path: _Scale(".".join(path), means[path], stds[path]) for path in means}

    @classmethod
    def fit(cls, buffer: ReplayBuffer, field: str = "obs") -> Scaler:
        """Measure a field over every stored row, in float64 and in bounded memory.

        Args:
            buffer: The rows to measure. Writers may go on meanwhile.
            field: The name of a top-level field, which may be nested.

        Returns:
            A `Scaler` with the mean and standard deviation of each feature of that field.

        Raises:
            SchemaError: The buffer has no such field.
            EmptyError: The buffer has no rows.
            ValueError: The field holds a NaN or an infinity.
        """
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(
                f"Scaler.fit takes a buffer, got {type(buffer).__name__}. "
                "For an array x use Scaler(x.mean(0), x.std(0))."
            )
        if field not in buffer.fields:
            raise SchemaError(
                f"the buffer has no field {field!r}; pass one of {list(buffer.fields)} as field"
            )
        leaves = Schema(buffer.fields).select([field])
        moments = {leaf.path: _Moments() for leaf in leaves}
        rows = max(1, VALUES_PER_CHUNK // sum(leaf.size for leaf in leaves))
        for batch in buffer.epoch(rows, shuffle=False, keys=[field]):
            for path, values in nested.leaves(batch[field], (field,)):
                moments[path].add(values)
        if not moments[leaves[0].path].count:
            raise EmptyError(f"cannot fit a Scaler to {field!r}: the buffer is empty")
        mean = nest((path, moment.mean()) for path, moment in moments.items())
        std = nest((path, moment.std()) for path, moment in moments.items())
        return cls(mean[field], std[field], field)

    @property
    def mean(self) -> np.ndarray | dict[str, Any]:
        """The mean of each feature: a read-only float64 array, or a mapping of them."""
        return nest((path, scale.mean) for path, scale in self._scales.items())[self._field]

    @property
    def std(self) -> np.ndarray | dict[str, Any]:
        """The population standard deviation of each feature, in the form of `mean`."""
        return nest((path, scale.std) for path, scale in self._scales.items())[self._field]

    @overload
    def transform(self, x: Tensor) -> Tensor: ...
    @overload
    def transform(self, x: Mapping[str, Values]) -> dict[str, Any]: ...
    @overload
    def transform(self, x: ArrayLike) -> np.ndarray: ...
    def transform(self, x: Values) -> Tensor | dict[str, Any] | np.ndarray:
        """Scale values of the field, such as an observation that a policy is about to act on.

        Args:
            x: An array, a tensor on any device or a mapping of them, with any leading axes.

        Returns:
            New values of the same shape and kind; tensors stay on their device.

        Raises:
            SchemaError: `x` lacks an entry, or its last axes do not fit the statistics.
        """
        return self._each(x, _Scale.apply)

    @overload
    def inverse_transform(self, x: Tensor) -> Tensor: ...
    @overload
    def inverse_transform(self, x: Mapping[str, Values]) -> dict[str, Any]: ...
    @overload
    def inverse_transform(self, x: ArrayLike) -> np.ndarray: ...
    def inverse_transform(self, x: Values) -> Tensor | dict[str, Any] | np.ndarray:
        """Undo `transform`.

        Args:
            x: Scaled values: an array, a tensor or a mapping of them, with any leading axes.

        Returns:
            New values of the same shape and kind; tensors stay on their device.

        Raises:
            SchemaError: `x` lacks an entry, or its last axes do not fit the statistics.
        """
        return self._each(x, functools.partial(_Scale.apply, inverse=True))

    def __call__(self, batch: Batch) -> Batch:
        """Scale the field and its `next_` field in a batch, and in its `future`.

        The padding of sequences stays zero.

        Args:
            batch: A batch of arrays or of tensors. It is not changed.

        Returns:
            A new batch, which shares everything else with `batch`.

        Raises:
            SchemaError: The batch has neither field, or one that does not fit the statistics.
        """
        if not isinstance(batch, Batch):
            raise TypeError(
                f"a Scaler is called with a Batch, got {type(batch).__name__}. "
                "For a field's own values use transform()."
            )
        drawn, later = self._scaled(batch, batch.mask), self._scaled(batch.future or {}, None)
        if not drawn and not later:
            raise SchemaError(f"this Scaler is for {self._field!r}; the batch has {list(batch)}")
        result = batch.replace(**drawn)
        if later:
            result.future = {**batch.future, **later}
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        # Without the tensors cached for devices, so that loading needs neither torch nor a GPU.
        return type(self), (self.mean, self.std, self._field)

    def _scaled(self, fields: Mapping[str, Any], mask: Any) -> dict[str, Any]:
        """The scaled values of the field and its `next_` field, as far as they are there."""
        apply = functools.partial(_Scale.apply, mask=mask)
        names = self._field, NEXT_PREFIX + self._field
        return {name: self._each(fields[name], apply) for name in names if name in fields}

    def _each(self, x: Any, apply: Callable[[_Scale, Any], Any]) -> Any:
        if isinstance(x, Batch):
            raise TypeError(
                f"transform() and its inverse take a field's values, such as batch[{self._field!r}]"
                ". To scale a Batch, call scaler(batch)."
            )
        values = dict(nested.leaves(x, (self._field,)))
        for path, scale in self._scales.items():
            if path not in values:
                raise SchemaError(
                    f"this Scaler needs {scale.label!r}, but got {list(map('.'.join, values))}"
                )
            values[path] = apply(scale, values[path])
        return nest(values.items())[self._field]


class _Scale:
    """The statistics of one array."""

    def __init__(self, label: str, mean: Any, std: Any) -> None:
        self.label = label
        self.mean = _statistic(f"the mean of {label!r}", mean)
        self.std = _statistic(f"the std of {label!r}", std)
        if (self.std < 0).any():
            raise ValueError(f"the std of {label!r} must not be negative, got {self.std.min()}")
        self._shape = np.broadcast_shapes(self.mean.shape, self.std.shape)
        self._divisor = np.where(self.std == 0, 1.0, self.std)
        self._on_device: dict[Any, tuple[Any, Any]] = {}

    def apply(self, x: Any, *, inverse: bool = False, mask: Any = None) -> Any:
        """Compute in float64, since a float32 mean can be off by more than a small spread."""
        tensor = is_tensor(x)
        x = x if tensor else np.asarray(x)
        self._check_shape(tuple(x.shape))
        mean, divisor = self._tensors(x.device) if tensor else (self.mean, self._divisor)
        wide = x.to(mean.dtype) if tensor else x.astype(np.float64)
        result = wide * divisor + mean if inverse else (wide - mean) / divisor
        if mask is not None:
            padding = ~mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim))
            result = result.masked_fill(padding, 0) if tensor else np.where(padding, 0, result)
        if tensor:
            return result.to(x.dtype) if x.is_floating_point() else result.float()
        return result.astype(x.dtype if x.dtype.kind == "f" else np.float32, copy=False)

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        lengths = zip(reversed(self._shape), reversed(shape), strict=False)
        if len(shape) < len(self._shape) or any(own not in (1, got) for own, got in lengths):
            raise SchemaError(
                f"the statistics of {self.label!r} have shape {self._shape}, "
                f"which does not fit the last axes of a value of shape {shape}"
            )

    def _tensors(self, device: Any) -> tuple[Any, Any]:
        if device not in self._on_device:
            import torch

            dtype = torch.float32 if device.type == "mps" else torch.float64  # MPS has no float64.
            with torch.inference_mode(False):  # Or a later backward() would refuse them.
                self._on_device[device] = (
                    torch.tensor(self.mean, dtype=dtype, device=device),
                    torch.tensor(self._divisor, dtype=dtype, device=device),
                )
        return self._on_device[device]


class _Moments:
    """A running mean and sum of squared deviations, merged chunk by chunk (Chan et al., 1979).

    Values are taken relative to the first row, so a constant feature has a std of exactly 0.
    """

    def __init__(self) -> None:
        self.count = 0
        self._origin: Any = 0.0
        self._mean: Any = 0.0
        self._squares: Any = 0.0

    @np.errstate(invalid="ignore", over="ignore")  # The Scaler refuses what is not finite.
    def add(self, rows: np.ndarray) -> None:
        values = rows.astype(np.float64)
        if not self.count:
            self._origin = values[0].copy()
        values -= self._origin
        mean = values.mean(axis=0)
        values -= mean
        shift, share = mean - self._mean, len(rows) / (self.count + len(rows))
        self._squares += np.square(values, out=values).sum(axis=0) + shift**2 * self.count * share
        self._mean += shift * share
        self.count += len(rows)

    def mean(self) -> np.ndarray:
        return self._origin + self._mean

    def std(self) -> np.ndarray:
        return np.sqrt(self._squares / self.count)


def _statistic(name: str, value: Any) -> np.ndarray:
    array = np.array(to_array(value), dtype=np.float64)
    if not np.isfinite(array).all():
        raise ValueError(
            f"{name} must be finite, got {array}. One NaN or infinity in the data causes this."
        )
    array.flags.writeable = False  # Copies of it are cached.
    return array
