"""A loader's batches by their number: from a plan, from a `Reader` or from the user's own code."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shmreplay.batch import Batch
from shmreplay.buffer import ReplayBuffer
from shmreplay.buffer.mix import Mix
from shmreplay.buffer.reader import Fetcher, Reader
from shmreplay.errors import ClosedError, EmptyError
from shmreplay.learn.transfer import Transfer
from shmreplay.sampling import options
from shmreplay.sampling.plan import Plan
from shmreplay.sampling.sampler import Sampler
from shmreplay.store.handle import Handle
from shmreplay.store.store import Store
from shmreplay.support import checks
from shmreplay.support.rng import QUICK_SEEDS

SCHEDULED = ("beta", "n_step", "gamma", "seed")

_SEED_STEP = 0xB504F333F9DE649  # Odd, so that seeds do not repeat, and unlike the kernels' step.


def sampling_method(source: Any, sampling: Mapping[str, Any]) -> Callable[..., Batch]:
    """The method of `source` that these keyword arguments are meant for."""
    name = _method_name(source, sampling)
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

    transfer: Transfer

    def __init__(
        self,
        source: Any,
        batch_size: int,
        sampling: dict[str, Any],
        transform: Callable[[Batch], Batch] | None,
    ) -> None:
        self._source, self._method = source, sampling_method(source, sampling)
        self._batch_size = options.checked_size(batch_size)
        if transform is not None and not callable(transform):
            raise ValueError(f"transform must be a function of a batch, got {transform!r:.80}")
        self._transform = transform
        if isinstance(sampling.get("keys"), Iterator):  # The first draw would use it up.
            sampling["keys"] = tuple(sampling["keys"])
        self._seed: int | None = None  # Of the whole series.
        if sampling.get("seed") is not None and not callable(sampling["seed"]):
            self._seed = checks.integer("seed", sampling["seed"], 0)
        self._schedules = {x: sampling[x] for x in SCHEDULED if callable(sampling.get(x))}
        name = _method_name(source, sampling)
        try:
            bound = inspect.signature(self._method).bind(batch_size, **sampling)
        except TypeError as error:
            raise TypeError(
                f"Loader passes its other arguments to {name}(), which {error}"
            ) from None
        self._is_custom = _is_custom(source, name)
        if not self._is_custom:
            bound.apply_defaults()
            sampling = dict(bound.arguments)
        self.sampling, self.handles = sampling, _handles_of(source)
        self.is_queue = isinstance(source, Reader)
        self.keys = source._owner.open()._keys if self.is_queue else sampling.get("keys")
        # Whether a batch passes through code that may read, keep or replace its arrays.
        self.reaches_user_code = transform is not None or self._is_custom
        self._may_change = isinstance(source, Mix) or bool({"n_step", "gamma"} & {*self._schedules})
        self._check: Any = options.for_windows if "length" in sampling else options.for_rows
        self._plan_arguments = [*inspect.signature(self._check).parameters]
        self._rejected = 0
        self.reset()
        for handle in self.handles:
            handle.dependents.add(self)

    def reset(self) -> None:
        """A handle calls it when it is closed, so that a loader keeps no buffer in memory."""
        self._sampler: Sampler | None = None
        self._plan: tuple[Plan, Sampler] | None = None  # A plan does not keep its sampler.
        self._fetcher: Fetcher | None = None

    def draw(self, number: int) -> Batch:
        """Draw a batch and send it. Its size and its `receive` are then in `transfer`."""
        try:
            given = self.sampling
            if self._schedules:
                given = given | {name: at(number) for name, at in self._schedules.items()}
            if self._is_custom:
                if self._seed is not None:
                    given = given | {"seed": self._nth_seed(number)}
                batch = _checked(self._method(self._batch_size, **given), "the sampling method")
            elif self.is_queue:
                batch = self._take(given["timeout"])
            else:
                plan = self._plan
                if plan is None or self._may_change:
                    plan = self._plan = self._plan_for(given)
                seed = given["seed"]
                if seed is None or "seed" not in self._schedules:
                    seed = self._nth_seed(number)
                batch = plan[0].run(given["beta"], given.get("gamma"), seed)
            if not self.reaches_user_code:
                return batch
            if self._transform:
                batch = _checked(self._transform(batch), "transform")
        except Exception as error:
            had_no_batch = isinstance(error, EmptyError | TimeoutError | ClosedError)
            self._rejected += self.reaches_user_code and not had_no_batch
            if isinstance(error, StopIteration):  # From `next` it would end the loop in silence.
                raise RuntimeError("a function given to the Loader raised StopIteration") from error
            raise
        return self.transfer.send(batch)

    def stores(self) -> list[Store]:
        """Those that are open: a `Mix` does without one that has no share."""
        return [handle._store for handle in self.handles if handle._store]

    def _nth_seed(self, number: int) -> int:
        """Far apart, so that loaders with neighbouring seeds share no batch."""
        if self._seed is None:
            self._seed = self.handles[0].seeds.next_loader_seed()
        return self._seed ^ (number + self._rejected) * _SEED_STEP % QUICK_SEEDS

    def _plan_for(self, given: dict[str, Any]) -> tuple[Plan, Sampler]:
        sampler = self._sampler = self._sampler or Sampler(self.handles, self._destination())
        keys = None if given["keys"] is None else options.frozen(given["keys"])
        given = given | {"keys": keys, "returns": given.get("gamma") is not None}
        given["batch_size"] = self._batch_size
        shares = self._source.shares if isinstance(self._source, Mix) else None
        call = shares, self._check, *map(given.__getitem__, self._plan_arguments)
        return sampler.plan(call), sampler

    def _take(self, timeout: Any) -> Batch:
        cursor = self._source._owner.adopted()
        fetcher = self._fetcher = self._fetcher or cursor.fetcher_for(self._destination())
        return cursor.take(self._batch_size, checks.seconds("timeout", timeout), fetcher)

    def _destination(self) -> Transfer:
        return Transfer(self.transfer.workers) if self._transform else self.transfer


def _method_name(source: Any, sampling: Mapping[str, Any]) -> str:
    if isinstance(source, Reader):
        return "take"
    return "sample_sequences" if "length" in sampling else "sample"


def _is_custom(source: Any, name: str) -> bool:
    """Whether the user wrote this method, be it in a subclass."""
    owners = (x for x in (source, *type(source).__mro__) if name in getattr(x, "__dict__", ()))
    owner = next(owners, None)
    return not (isinstance(owner, type) and owner in (ReplayBuffer, Mix, Reader))


def _handles_of(source: Any) -> list[Handle]:
    if isinstance(source, Reader):
        return [source._owner.open()._handle]
    buffers = source.buffers if isinstance(source, Mix) else [source]
    return [buffer._handle for buffer in buffers if isinstance(buffer, ReplayBuffer)]


def _checked(batch: Any, origin: str) -> Batch:
    if not isinstance(batch, Batch):
        raise TypeError(
            f"{origin} must return a Batch, got {type(batch).__name__}. To change or add fields, "
            "return batch.replace(...)."
        )
    return batch
