"""`Recorder`: steps an env and stores its real transitions."""

from collections.abc import Callable, Iterable
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from shmreplay.buffer import ReplayBuffer
from shmreplay.errors import SchemaError
from shmreplay.recording import sending, snapshots, wrappers
from shmreplay.recording.adapters import adapter_for
from shmreplay.recording.adapters.base import Wanted
from shmreplay.recording.protocols import Env, Mode
from shmreplay.recording.rows import ANSWERS, Given, RowWriter, Transform
from shmreplay.schema.values import OMITTED
from shmreplay.support import checks, nested

_FILLED_IN = {"obs", "action", *ANSWERS}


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
        transform: Called as `transform(row, info)` for each step, with the fields as arrays that
            have the env axis first. It returns the fields to change or fill, which may be any but
            the observations. A flag that it sets ends the stored episode.

    Raises:
        TypeError: The env follows no convention that is known here.
        ValueError: `autoreset` contradicts the env, or `info` names no field of the buffer.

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
        transform: Transform | None = None,
    ) -> None:
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(f"Recorder takes a buffer and then an env, got {buffer!r} first")
        checks.choice("autoreset", autoreset, *get_args(Mode), None)
        fields = buffer.fields
        from_info = _info_names(info, [name for name in fields if name not in _FILLED_IN])
        self._env: Any = env
        self._adapter = adapter_for(env, Wanted(fields, autoreset))
        self._rows = RowWriter(buffer, env, self._adapter, from_info, transform)
        self._may_fill = transform is not None
        self._stores_action = "action" in fields
        self._extra = fields.keys() - {*_FILLED_IN, *from_info}
        self._blanks = {
            name: nested.map_leaves(lambda _: OMITTED, fields[name])
            for name in self._extra
            if all(field.mutable for _, field in nested.leaves(fields[name]))
        }
        self._has_begun = False
        self._sent: tuple[Given, Callable[[], Any]] | None = None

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
        try:
            self._rows.is_behind = True
            result = self._adapter.reset(kwargs)
            self._rows.start(self._adapter.after_reset(result, chosen))
            self._has_begun = True
        except BaseException as error:
            self._recover(error)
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

        If the env raises or Ctrl-C interrupts the call, all open episodes end. You can go on; the
        next step is not stored, since its first observation is unknown.

        Args:
            action: Passed to the env as it is.
            env_id: For EnvPool, the envs that the action is for. By default they are all of a
                synchronous pool, and those that answered last of an asynchronous one.
            priority: One number, or one per env. By default, that of a new row.
            **extra_fields: A value, or one per env, for each other field of the buffer. A mutable
                one may be left out, and is then zero.

        Returns:
            What the env's `step` returns. The new rows' ids are in `ids`.

        Raises:
            RuntimeError: A `reset` or `recv` is due first.
            SchemaError: A field is missing or unknown, and the env was not stepped. Or a value
                does not fit its field, so that this step is lost and its episodes end.
            ReplayError: The env's results contradict its autoreset mode. The step is not stored.
            TypeError: The result follows no convention that is known here.
        """
        request = self._request(action, env_id, priority, extra_fields)
        adapter, rows = self._adapter, self._rows
        try:
            rows.is_behind = True
            names = adapter.step_arguments
            result = self._env.step(action, *names) if names else self._env.step(action)
            rows.store(request, adapter.after_step(result))
        except BaseException as error:
            self._recover(error)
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
        """Start a step of the env, which runs until `recv`.

        Args:
            action: Passed to the env as it is.
            env_id: For EnvPool, the envs that the action is for, as in `step`.
            priority: One number, or one per env. By default, that of a new row.
            **extra_fields: A value, or one per env, for each other field, as in `step`.

        Raises:
            RuntimeError: A `reset` or `recv` is due first.
            SchemaError: A field is missing or unknown. Nothing was sent.
        """
        request = self._request(action, env_id, priority, extra_fields)
        try:
            self._rows.is_behind = True
            self._sent = request, sending.send(self._env, action, *self._adapter.step_arguments)
        except BaseException as error:
            self._recover(error)
            raise

    def recv(self) -> Any:
        """Finish the step that `send` started, and store the rows of the envs that answer.

        Returns:
            What the env's `recv` returns. The new rows' ids are in `ids`.

        Raises:
            RuntimeError: Nothing was sent.
            SchemaError: A value does not fit its field, so that this step is lost.
            ReplayError: The env's results contradict its autoreset mode.
        """
        if self._sent is None:
            raise RuntimeError("recv() has nothing to wait for; call send() first")
        request, receive = self._sent
        try:
            self._sent = None
            result = receive()
            self._rows.store(request, self._adapter.after_step(result))
        except BaseException as error:
            self._recover(error)
            raise
        return result

    def _request(
        self, action: Any, env_id: Any, priority: Any, extra_fields: dict[str, Any]
    ) -> Given:
        if not self._has_begun:
            raise RuntimeError("call the recorder's reset() before its first step")
        if self._sent is not None:
            raise _unanswered()
        if env_id is not None:
            if "env_id" in self._extra:
                extra_fields["env_id"] = env_id
            elif not self._adapter.takes_env_id:
                name = wrappers.name_of(self._env)
                raise SchemaError(f"env_id is neither a field nor an argument of {name}'s step")
        if extra_fields.keys() != self._extra:
            extra_fields = self._with_blanks(extra_fields)
        action = self._adapter.before_step(action, env_id)
        values = snapshots.snapshot(extra_fields) if extra_fields else {}
        if self._stores_action:
            values["action"] = action
        if priority is not None:
            priority = snapshots.snapshot(priority)
        if (asked := self._adapter.asked) is not None:
            self._rows.waiting.put(asked, values, priority)
        return values, priority, asked

    def _with_blanks(self, given: dict[str, Any]) -> dict[str, Any]:
        """Each step has every field, so that none keeps the value of an earlier step."""
        filled = self._blanks | given
        if filled.keys() != self._extra and not (self._may_fill and filled.keys() < self._extra):
            optional = f" and may have {sorted(self._blanks)}" if self._blanks else ""
            raise SchemaError(
                "a step needs the buffer's other fields as keywords, "
                f"{sorted(self._extra - self._blanks.keys())}{optional}, but got {sorted(given)}. "
                "The env was not stepped. Only fields named obs and next_obs get its observations."
            )
        return filled

    def _recover(self, error: BaseException) -> None:
        if self._rows.is_behind:
            self._sent = None
            self._adapter.lose_track(error)
            self._rows.lose_track()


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
