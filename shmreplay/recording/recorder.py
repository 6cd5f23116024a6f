"""`Recorder`: steps an env and stores its real transitions."""

import copy
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, Protocol, get_args

import numpy as np
from numpy.typing import ArrayLike

from shmreplay.buffer import ReplayBuffer
from shmreplay.errors import SchemaError
from shmreplay.recording import spaces, wrappers
from shmreplay.recording.autoreset import Mode
from shmreplay.recording.conventions import adapter_for
from shmreplay.recording.rows import RESULT_FIELDS, Request, RowWriter, Transform
from shmreplay.schema.leaves import is_scaled
from shmreplay.schema.values import OMITTED
from shmreplay.support import checks, nested
from shmreplay.support.arrays import to_array

_FILLED_IN = {"obs", "action", *RESULT_FIELDS}


class Env(Protocol):
    """An env of any library that a `Recorder` knows. Their signatures differ."""

    @property
    def reset(self) -> Callable[..., Any]: ...

    @property
    def step(self) -> Callable[..., Any]: ...


class Recorder:
    """Steps an env and stores its real transitions, however the env resets.

    Call `reset` and `step` on the recorder in place of the env. It fills in those of `obs`,
    `action`, `reward`, `next_obs`, `terminated` (or `done`) and `truncated` that the buffer
    declares, and leaves out the parts of a nested observation that it does not.

    Args:
        buffer: Where the rows go. `fields_for(env)` gives fields that fit.
        env: A single or vector env of Gymnasium (from 0.29) or gym 0.26, ALE's vector env, a
            Stable-Baselines3 `VecEnv`, an EnvPool, a batched simulator such as Isaac Lab or
            ManiSkill, or a PettingZoo parallel env.
        autoreset: For an env that does not declare when it resets by itself: in the step after an
            episode's end (`"next_step"`), in the step that ends it (`"same_step"`), or never
            (`"disabled"`).
        info: Fields to fill from the same keys of each step's `info`, or of its final info where
            the env has already reset.
        drop_truncated: Whether to leave out a truncated step whose final observation the env does
            not give, and with it that step's reward. Otherwise such a step raises.
        transform: Changes what is stored, and not what `step` returns. It is called as
            `transform(row, info)` for each step, with the known fields as NumPy arrays that have
            the env axis first, and the env's `info`. It returns the fields to change or fill,
            which may be any but the observations. A flag that it sets ends the stored episode. It
            also sees the envs that only reset in this step, whose rows are not stored.

    Raises:
        TypeError: The env follows no convention that is known here.
        ValueError: `autoreset` contradicts the env, or is missing for a vector env that declares
            no mode. Or `info` names no field of the buffer.

    Example:
        >>> import gymnasium as gym
        >>> import shmreplay as sr
        >>> envs = gym.make_vec("CartPole-v1", 4)
        >>> with sr.ReplayBuffer(1_000, sr.fields_for(envs)) as buffer:
        ...     recorder = sr.Recorder(buffer, envs)
        ...     obs, info = recorder.reset(seed=0)
        ...     obs, reward, terminated, truncated, info = recorder.step(envs.action_space.sample())
        ...     len(buffer)
        4
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        env: Env,
        *,
        autoreset: Mode | None = None,
        info: Iterable[str] = (),
        drop_truncated: bool = False,
        transform: Transform | None = None,
    ) -> None:
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(f"Recorder takes a buffer and then an env, got {buffer!r} first")
        checks.choice("autoreset", autoreset, *get_args(Mode), None)
        checks.flag("drop_truncated", drop_truncated)
        if not (transform is None or callable(transform)):
            raise TypeError(f"transform must be a function of (row, info), got {transform!r:.80}")
        fields = buffer.fields
        from_info = _info_names(info, [name for name in fields if name not in _FILLED_IN])
        self._env: Any = env
        self._adapter = adapter_for(env, fields, autoreset)
        self._rows = RowWriter(buffer, env, self._adapter, from_info, drop_truncated, transform)
        self._has_transform = transform is not None
        self._env_has_send = _has_send(env)
        self._stores_action = "action" in fields
        # Stable-Baselines3's SAC and TD3 learn from actions that are scaled to [-1, 1].
        self._bounds = spaces.action_bounds(env) if is_scaled(fields.get("action")) else None
        self._extra = fields.keys() - {*_FILLED_IN, *from_info}
        self._blanks = {
            name: nested.map_leaves(lambda _: OMITTED, fields[name])
            for name in self._extra
            if all(field.mutable for _, field in nested.leaves(fields[name]))
        }
        self._has_begun = False
        # The step that `send` began. Its result is to come from the env's `recv`, or a thread.
        self._sent: tuple[Request, Future[Any] | None] | None = None

    @property
    def ids(self) -> np.ndarray:
        """The last step's row ids, one per env that answered, with -1 where none was stored."""
        return self._rows.ids

    def reset(self, **kwargs: Any) -> Any:
        """Reset the env, and end the open episodes of the envs that this resets.

        Args:
            **kwargs: Those of the env's `reset`, such as `seed`, or `options={"reset_mask": mask}`
                to reset only some envs. A `VecEnv` is given `seed` and `options` beforehand.

        Returns:
            What the env's `reset` returns.

        Raises:
            RuntimeError: A `send` is unanswered, or the env answers in parts and was reset before.
            TypeError: The result follows no convention that is known here.
        """
        if self._sent is not None:
            raise _unanswered()
        chosen = self._adapter.before_reset(kwargs)  # The env may remove a mask from its options.
        result = None
        try:
            self._rows.obs_is_stale = True
            result = self._adapter.reset(kwargs)
            self._rows.start(self._adapter.after_reset(result, chosen))
            self._has_begun = True
        except BaseException:
            self._recover(result)
            raise
        return result

    def step(
        self,
        action: Any,
        env_id: ArrayLike | None = None,
        *,
        priority: ArrayLike | None = None,
        **extra_fields: Any,
    ) -> Any:
        """Step the env, and store a row for each env that made a real step.

        If the env raises or Ctrl-C interrupts the call, all open episodes end. You can go on,
        though the next step is not stored. An env with workers then asks for a reset or a new env.

        Args:
            action: Passed to the env as it is.
            env_id: For EnvPool, the envs that the action is for. By default they are all of a
                synchronous pool, and those that answered last of an asynchronous one.
            priority: One number, or one per env. By default, that of a new row.
            **extra_fields: A value, or one per env, for each other field of the buffer. A mutable
                one may be left out, and is then zero. So may one that `transform` fills.

        Returns:
            What the env's `step` returns. The new rows' ids are in `ids`.

        Raises:
            RuntimeError: A `reset` or `recv` is due first.
            SchemaError: A field is missing or unknown, and the env was not stepped. Or a value
                does not fit its field, so that this step is lost and its episodes end.
            ReplayError: The env's results contradict its autoreset mode or leave it unknown, or a
                truncated step lacks its final observation. The step is not stored.
            TypeError: The result follows no convention that is known here.
        """
        request = self._request(action, env_id, priority, extra_fields)
        adapter, rows, result = self._adapter, self._rows, None
        try:
            rows.obs_is_stale = True
            names = adapter.step_arguments
            result = self._env.step(action, *names) if names else self._env.step(action)
            rows.store(request, adapter.after_step(result))
        except BaseException:
            self._recover(result)
            raise
        return result

    def send(
        self,
        action: Any,
        env_id: ArrayLike | None = None,
        *,
        priority: ArrayLike | None = None,
        **extra_fields: Any,
    ) -> None:
        """Start a step of a batched env, which runs until `recv`.

        An env without these two calls of its own steps on a thread. One that renders in this
        process, or is a simulator such as Isaac Lab, makes its whole step here.

        Args:
            action: Passed to the env as it is.
            env_id: For EnvPool, the envs that the action is for, as in `step`.
            priority: One number, or one per env. By default, that of a new row.
            **extra_fields: A value, or one per env, for each other field, as in `step`.

        Raises:
            RuntimeError: A `reset` or `recv` is due first.
            SchemaError: A field is missing or unknown. Nothing was sent.
            TypeError: The env is not batched.
        """
        env, adapter = self._env, self._adapter
        if not (adapter.is_batched or self._env_has_send):
            raise TypeError(f"the single env {adapter.name} has no send and recv; call step()")
        request = self._request(action, env_id, priority, extra_fields)
        future: Future[Any] | None = None
        try:
            self._rows.obs_is_stale = True
            if self._env_has_send:
                env.send(action, *adapter.step_arguments)
            elif adapter.needs_callers_thread:
                (future := Future()).set_result(env.step(action))
            else:
                _step_on_thread(env, (action, *adapter.step_arguments), future := Future())
            self._sent = request, future
        except BaseException:
            if future is not None and not future.cancel():
                future.exception()  # The next call must not overlap that step.
            self._recover(None)
            raise

    def recv(self) -> Any:
        """Finish the step that `send` started, and store the rows of the envs that answer.

        Returns:
            What `step` would have returned. The new rows' ids are in `ids`.

        Raises:
            RuntimeError: Nothing was sent.
            SchemaError: A value does not fit its field, so that this step is lost.
            ReplayError: As for `step`.
        """
        if self._sent is None:
            raise RuntimeError("recv() has nothing to wait for; call send() first")
        (request, future), result = self._sent, None
        if future is not None:
            future.exception()  # After Ctrl-C in this wait, the step is still to be received.
        try:
            self._sent = None
            result = self._env.recv() if future is None else future.result()
            self._rows.store(request, self._adapter.after_step(result))
        except BaseException:
            self._recover(result)
            raise
        return result

    def _request(
        self, action: Any, env_id: Any, priority: Any, extra_fields: dict[str, Any]
    ) -> Request:
        if not self._has_begun:
            raise RuntimeError("call the recorder's reset() before its first step")
        if self._sent is not None:
            raise _unanswered()
        if env_id is not None:
            if "env_id" in self._extra:
                extra_fields["env_id"] = env_id
            elif not self._adapter.takes_env_id:
                name = self._adapter.name
                raise SchemaError(f"env_id is neither a field nor an argument of {name}'s step")
        if extra_fields.keys() != self._extra:
            extra_fields = self._with_blanks(extra_fields)
        action = self._adapter.before_step(action, env_id)
        values = spaces.snapshot(extra_fields) if extra_fields else {}
        if self._stores_action:
            values["action"] = action if self._bounds is None else _scaled(action, *self._bounds)
        if priority is not None:
            priority = spaces.snapshot(priority)
        if (env_ids := self._adapter.action_env_ids) is not None:
            self._rows.pending.put(env_ids, values, priority)
        return values, priority, env_ids

    def _with_blanks(self, given: dict[str, Any]) -> dict[str, Any]:
        """Each step has every field, so that none keeps the value of an earlier step."""
        filled = self._blanks | given
        if not (filled.keys() == self._extra or (self._has_transform and {*filled} < self._extra)):
            optional = f" and may have {sorted(self._blanks)}" if self._blanks else ""
            raise SchemaError(
                "a step needs the buffer's other fields as keywords, "
                f"{sorted(self._extra - self._blanks.keys())}{optional}, but got {sorted(given)}. "
                "The env was not stepped. Only fields named obs and next_obs get its observations."
            )
        return filled

    def _recover(self, result: Any) -> None:
        """After an error. `result` is the env's, or `None` if the error came before that."""
        if self._rows.obs_is_stale:
            self._sent = None
            self._adapter.lose_track(env_answered=result is not None)
            self._rows.lose_track()


def _has_send(env: Any) -> bool:
    """Whether `send` and `recv` are the halves of this very `step`, and bypass no wrapper's."""
    owner = next((kind for kind in type(env).__mro__ if "step" in vars(kind)), object)
    return {"send", "recv"} <= vars(owner).keys()


def _step_on_thread(env: Any, arguments: tuple[Any, ...], future: Future[Any]) -> None:
    """`Thread.start` returns once the thread runs, so the step is under way before the caller."""
    arguments = _copy_action(arguments)  # The caller may reuse its array at once.
    base: Any = wrappers.layers(env)[-1] if wrappers.has_subprocesses(env) else None

    def step() -> Any:
        try:
            return env.step(*arguments)
        finally:
            if base is not None:
                del base.close

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(step())
            except BaseException as error:
                future.set_exception(error)

    def close_after_step(*args: Any, **kwargs: Any) -> Any:
        if thread.is_alive():
            thread.join()
        return type(base).close(base, *args, **kwargs)

    thread = threading.Thread(target=run, name="shmreplay-step")
    if base is not None:
        # Its own `close` would read the same answers from the pipes, and one reader would hang.
        base.close = close_after_step
    thread.start()


def _copy_action(action: Any) -> Any:
    """A copy in the action's own types, which the env expects."""
    if type(action) is tuple:
        return tuple(map(_copy_action, action))
    if type(action) is dict:
        return {key: _copy_action(part) for key, part in action.items()}
    return action.clone() if hasattr(action, "clone") else copy.deepcopy(action)


def _scaled(action: Any, middle: np.ndarray, half: np.ndarray) -> np.ndarray:
    array = to_array(action)
    if array.size % middle.size:
        raise SchemaError(
            f"field 'action' expects shape {middle.shape} for each env, got {array.shape}. The env "
            "was not stepped."
        )
    return ((array.reshape(-1, *middle.shape) - middle) / half).reshape(array.shape)


def _info_names(info: Any, others: list[str]) -> tuple[str, ...]:
    names = tuple(info) if isinstance(info, Iterable) and not isinstance(info, str) else (info,)
    if not all(isinstance(name, str) and name in others for name in names):
        raise SchemaError(
            f"info={info!r} must name fields of the buffer that the recorder does not fill in "
            f"otherwise, which are {others}. Declare a field for each key that you want."
        )
    return names


def _unanswered() -> RuntimeError:
    return RuntimeError("the last send() has not been answered; call recv() first")
