"""Whether a batch's environments are stepped in Python or compiled. It imports the translator late."""

import contextlib
import json
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from msrl.blocks.envs.errors import EnvWarning
from msrl.blocks.envs.translator.errors import Refusal, as_refusal
from msrl.engine.shortcut import WithShortcut
from msrl.errors import UsageError

_FEWEST_STEPS = 20_000  # for fewer, `auto` does not even look
_FORMAT = 1


class Steps(WithShortcut):
    """`runner.step`, for a PyFunc. `note` says in a line how the environments are stepped, and why."""

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self._runner = runner
        self._machine: Any = None
        self.backend, self.note = "gymnasium", ""
        self._obstacle: str | None = None
        self._is_open = False  # whether `auto` may yet compile
        self._depth, self._lock = 0, threading.RLock()
        self._restored: bytes | None = None  # the saved state that the environments are still in
        self.evaluation: Any = None  # the batch's EvaluationBatch, as a weak proxy

    @property
    def is_compiled(self) -> bool:
        return self._machine is not None

    def __call__(self, actions: np.ndarray) -> Any:
        self._restored = None
        if self._machine is None or not self._depth:
            return self._runner.step(actions)
        with self._lock:
            self._load()
            return (self._machine or self._runner).step(actions)

    @contextlib.contextmanager
    def playing(self) -> Iterator[None]:
        """Only within it is compiled code used, and may the environments' objects lag behind."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            self._catch_up()

    def _catch_up(self) -> None:
        if self._machine:
            with self._lock:
                self._machine.store()

    def close(self) -> None:
        self._machine = self._runner.catch_up = None

    # The choice.

    def choose(self, backend: str, obstacle: str | None, at_once: bool) -> None:
        """`obstacle` is what rules compiling out. Unless `at_once`, Numba waits for the first step."""
        self.backend, self._obstacle, self._is_open = backend, obstacle, backend == "auto"
        if backend == "compiled":
            self._translate()
        if self._machine and at_once:
            self._load()
            self._catch_up()

    def expect(self, steps: int) -> None:
        """So many are to come, which may repay compiling."""
        if not self._is_open or steps <= 0:
            return
        if steps >= _FEWEST_STEPS or self._obstacle:
            self._translate()
        with self._or_python():
            if self._machine:
                from msrl.blocks.envs.host.translated.preparing import repays

                self._is_open = not repays(self._machine, steps)
        if self._is_open:
            self._machine, self.note = None, f"Python, since {steps:,} steps would not repay compiling it."
        elif self._machine:
            self._load()
            self._catch_up()

    def _translate(self) -> None:
        with self._or_python():
            if self._obstacle:
                raise Refusal(self._obstacle)
            from msrl.blocks.envs.host.translated.machine import Machine

            self._machine, self._runner.catch_up = Machine(self._runner, self.shortcut), self._catch_up
            self._is_open, self.note = False, "compiled"

    def _load(self) -> None:
        from msrl.blocks.envs.host.translated.preparing import load_checked

        with self._or_python():
            if self.backend == "auto":
                self._machine.require_gain()
            if not self._machine.is_loaded:
                load_checked(self._machine)

    @contextlib.contextmanager
    def _or_python(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever it is, Python can still step them
            self._catch_up()
            reason = as_refusal(error)
            if self.backend == "compiled":
                raise UsageError(f"env_backend is 'compiled', but the environment cannot be. {reason}") from (
                    None if reason is error else error
                )
            self._machine, self._is_open, self.note = None, False, f"Python. {reason}"

    # Checkpoints.

    def _states(self, envs: list[Any]) -> list[Any]:
        from msrl.blocks.envs.host.translated.saved_state import State

        self._catch_up()
        self._machine.read()  # Python may have changed what the program must hold for
        return [State(env, self._machine.program, self._machine.layouts) for env in envs]

    def saved(self) -> bytes | None:
        """The state of compiled environments, or why it cannot be saved. None for those in Python."""
        if self._machine is None:
            return None
        content: dict[str, Any] = {"format": _FORMAT}
        try:
            content["states"] = [each.saved() for each in self._states(self._runner.envs)]
        except Exception as error:  # the rest of the checkpoint must not be lost
            content["unsaved"] = as_refusal(error).reason
        with contextlib.suppress(Exception):  # it may be of a class that the program does not know
            if self.evaluation is not None and self.evaluation.runner.has_played:
                content["evaluation"] = self._states(self.evaluation.runner.envs)[0].saved()
        return json.dumps(content).encode()

    def restore(self, saved: bytes | None, has_trained: bool) -> None:
        """Go on as a stored run began: compiled, from what `saved` gave, or in Python."""
        if saved is None and has_trained and self._is_open:
            self._is_open, self.note = False, "Python, as this run began."
        if saved is None or saved == self._restored:
            self._restored = saved
            return
        self._restored, content = None, json.loads(saved)
        if self._is_open:
            self._translate()
        try:
            if content["format"] != _FORMAT:
                raise Refusal("a later msrl has saved their state")
            if self._machine is None or "states" not in content:
                raise Refusal(content.get("unsaved", "they are no longer compiled"))
            pairs = zip(self._states(self._runner.envs), content["states"], strict=True)
            for action in [action for state, each in pairs for action in state.restoring(each)]:
                action()
            self._restored = saved
            if "evaluation" in content and self.evaluation is not None:
                self._restore_evaluation(content["evaluation"])
        except Refusal as reason:
            warnings.warn(f"The environments begin new episodes: {reason.reason}.", EnvWarning, stacklevel=1)

    def _restore_evaluation(self, saved: dict[str, Any]) -> None:
        """What `reset` does not clear goes from one evaluation into the next, so it is state too."""
        with contextlib.suppress(Refusal, UsageError):  # a run may go on with another environment for them
            self.evaluation.restart_from_python()
            for action in self._states(self.evaluation.runner.envs)[0].restoring(saved):
                action()

    @property
    def is_restored(self) -> bool:
        return self._restored is not None

    def restarted(self) -> None:
        self._restored = None
