"""A loader's batches by their number: the arguments of each draw, its seed and its transform."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from shmreplay.batch import Batch
from shmreplay.buffer import ReplayBuffer
from shmreplay.buffer.mix import Mix
from shmreplay.errors import EmptyError
from shmreplay.sampling import options
from shmreplay.sampling.sampler import Sampler
from shmreplay.sampling.source import Destination
from shmreplay.support import checks
from shmreplay.support.rng import QUICK_SEEDS

SCHEDULED = ("beta", "n_step", "gamma", "seed")

_SEED_STEP = 0xB504F333F9DE649  # Odd, so that seeds do not repeat, and unlike the dice's own step.
_BUILT_IN = (ReplayBuffer.sample, ReplayBuffer.sample_sequences, Mix.sample, Mix.sample_sequences)


def sampling_method(source: Any, sampling: Mapping[str, Any]) -> Callable[..., Batch]:
    """The method of `source` that these keyword arguments are meant for."""
    name = "sample_sequences" if "length" in sampling else "sample"
    method = getattr(source, name, None)
    if not callable(method) or isinstance(source, type):
        raise TypeError(
            f"pass a buffer and then a batch size. The first argument is {source!r:.80}, which is "
            f"not an object with a {name}() method."
        )
    return method


class Draws:
    """A batch depends on its number, the seed and the stored rows, and on no earlier call.

    Only a batch that the user's code rejects moves the seeds on, or it would come again for ever.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int,
        sampling: dict[str, Any],
        transform: Callable[[Batch], Batch] | None,
    ) -> None:
        self._method = sampling_method(source, sampling)
        self._batch_size = options.checked_size(batch_size)
        if transform is not None and not callable(transform):
            raise ValueError(f"transform must be a function of a batch, got {transform!r:.80}")
        self._transform = transform
        if isinstance(sampling.get("keys"), Iterator):  # The first draw would use it up.
            sampling["keys"] = tuple(sampling["keys"])
        if sampling.get("seed") is not None and not callable(sampling["seed"]):
            sampling["seed"] = partial(self._nth_seed, checks.integer("seed", sampling["seed"], 0))
        self._schedules = {x: sampling[x] for x in SCHEDULED if callable(sampling.get(x))}
        try:
            bound = inspect.signature(self._method).bind(batch_size, **sampling)
        except TypeError as error:
            name = getattr(self._method, "__name__", "sample")
            raise TypeError(
                f"Loader passes its other arguments to {name}(), which {error}"
            ) from None
        self._is_built_in = getattr(self._method, "__func__", None) in _BUILT_IN
        if self._is_built_in:
            bound.apply_defaults()
            self.source = self._method.__self__  # type: ignore[attr-defined]
            sampling = {x: value for x, value in bound.arguments.items() if x != "batch_size"}
        self.sampling = sampling
        self.number = self._rejected = 0
        self._sampler: Sampler | None = None
        self._seed: int | None = None

    @property
    def reaches_user_code(self) -> bool:
        """Whether a batch passes through code that may read, keep or replace its arrays."""
        return self._transform is not None or not self._is_built_in

    def draw(self, into: Destination) -> Batch:
        try:
            batch = self._sample(into)
            return _checked(self._transform(batch), "transform") if self._transform else batch
        except Exception as error:
            if self.reaches_user_code and not isinstance(error, EmptyError | TimeoutError):
                self._rejected += 1
            if isinstance(error, StopIteration):  # From `next` it would end the loop in silence.
                raise RuntimeError("a function given to the Loader raised StopIteration") from error
            raise

    def _sample(self, into: Destination) -> Batch:
        if not self._is_built_in:
            return _checked(
                self._method(self._batch_size, **self._options()), "the sampling method"
            )
        is_mix, given = isinstance(self.source, Mix), self._options()
        if not self._sampler:
            handles = [x._handle for x in (self.source.buffers if is_mix else [self.source])]
            self._sampler = Sampler(handles, into)
        given["returns"], seed = given.get("gamma") is not None, given["seed"]
        if seed is None:
            if self._seed is None:
                first = self.source.buffers[0] if is_mix else self.source
                self._seed = first._handle.seeds.next_loader_seed()
            seed = self._nth_seed(self._seed, self.number)
        check = options.for_windows if "length" in given else options.for_rows
        given |= {"batch_size": self._batch_size, "keys": options.names_in(given["keys"])}
        arguments = [given[name] for name in inspect.signature(check).parameters]
        plan = self._sampler.plan((self.source.shares if is_mix else None, check, *arguments))
        return plan.run(given["beta"], given.get("gamma"), seed)

    def _options(self) -> dict[str, Any]:
        return self.sampling | {name: at(self.number) for name, at in self._schedules.items()}

    def _nth_seed(self, seed: int, number: int) -> int:
        """Far apart, so that loaders with neighbouring seeds share no batch."""
        return seed ^ (number + self._rejected) * _SEED_STEP % QUICK_SEEDS


def _checked(batch: Any, origin: str) -> Batch:
    if not isinstance(batch, Batch):
        raise TypeError(
            f"{origin} must return a Batch, got {type(batch).__name__}. To change or add fields, "
            "return batch.replace(...)."
        )
    return batch
