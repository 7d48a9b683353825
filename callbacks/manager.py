"""Several callbacks as one."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from types import TracebackType
from typing import Any

from msrl.callbacks.callback import Callback, CallbackParam
from msrl.errors import UsageError

_HOOKS = ("begin", "episode_begin", "episode_end", "end")


class CallbackManager(Callback):
    """Calls None, one callback or a list of them in their order, with the timing ones next to the episode."""

    def __init__(self, callbacks: Callback | Iterable[Callback] | None = None) -> None:
        if callbacks is None:
            callbacks = []
        listed: list[Callback] = []
        for callback in callbacks if isinstance(callbacks, Iterable) else [callbacks]:
            if isinstance(callback, type) and issubclass(callback, Callback):
                raise UsageError(f"A callback is an instance: write {callback.__name__}().")
            if not isinstance(callback, Callback):
                raise UsageError(f"A callback must subclass msrl.callbacks.Callback, unlike {callback!r}.")
            _refuse_foreign_hooks(type(callback))
            listed += callback.callbacks if type(callback) is CallbackManager else [callback]
        self.callbacks: list[Callback] = sorted(listed, key=lambda callback: callback.order)
        self._timing_last = sorted(self.callbacks, key=lambda callback: callback.order < 0)
        self.defers_interrupts = any(callback.defers_interrupts for callback in listed)
        self._entered = ExitStack()

    def __enter__(self) -> "CallbackManager":
        with ExitStack() as stack:
            for callback in self.callbacks:
                callback.__enter__()
                stack.push(partial(_close, callback))
            self._entered = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._entered.__exit__(kind, error, traceback)

    def begin(self, params: CallbackParam) -> None:
        for callback in self.callbacks:
            callback.begin(params)

    def episode_begin(self, params: CallbackParam) -> None:
        for callback in self._timing_last:
            callback.episode_begin(params)

    def episode_end(self, params: CallbackParam) -> None:
        for callback in self.callbacks:
            callback.episode_end(params)

    def end(self, params: CallbackParam) -> None:
        for callback in self.callbacks:
            callback.end(params)


def _refuse_foreign_hooks(kind: type) -> None:
    """Other libraries' names for hooks would be passed over in silence."""
    foreign = [name for name in dir(kind) if name.lstrip("_").startswith("on_")]
    if foreign and all(getattr(kind, hook) is getattr(Callback, hook) for hook in _HOOKS):
        raise UsageError(
            f"{kind.__name__}.{foreign[0]} would never be called. The hooks are {', '.join(_HOOKS)}."
        )


def _close(callback: Callback, *error: Any) -> None:
    """Drops what `__exit__` returns, so that no callback hides the run's error."""
    callback.__exit__(*error)
