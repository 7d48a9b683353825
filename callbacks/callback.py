"""What a callback is, and what it is told."""

from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

from msrl.errors import UsageError

_C = TypeVar("_C", bound="Callback")


def _no_evaluate() -> float:
    raise UsageError("This CallbackParam has no evaluate function. Trainer.train sets it.")


@dataclass
class CallbackParam(MutableMapping[str, Any]):
    """The state of a run. One object serves all callbacks, which may add attributes of their own.

    As in mindspore-rl, `params["loss"]` is `params.loss`, and an episode's results have `asnumpy()`.
    """

    episodes_num: int = 0  # the run ends when this many episodes are done, restored ones included
    cur_episode: int = 0  # from 0; in `begin` the first to run, in `end` the last that ran
    loss: float = 0.0
    total_rewards: float = 0.0
    steps: int = 0  # of this episode
    others: Any = None  # the fourth result of train_one_episode, with Tensors as numbers or NumPy arrays
    vars: dict[str, Any] = field(default_factory=dict)  # trainable_variables()
    eval_rate: int = 0  # set by EvaluateCallback
    evaluate: Callable[[], float] = _no_evaluate
    eval_result: float | None = None  # the score, if an earlier callback evaluated after this episode
    stop_reason: str | None = None
    stop_requested: bool = False
    interrupted: bool = False  # the stop came from a signal: leave out slow work
    metrics: dict[str, float | None] = field(default_factory=dict, kw_only=True)  # logged_values()
    # False while `evaluate` would cut a training episode short, since the two share one environment.
    ready_to_evaluate: Callable[[], bool] = field(default=lambda: True, kw_only=True)
    _own_folders: set[Path] = field(default_factory=set, repr=False)  # those with this run's checkpoints
    _cause: Callable[[], str] = field(default=str, repr=False, kw_only=True)  # names the first NaN

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        vars(self)[name] = value

    def __delitem__(self, name: str) -> None:
        del vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in vars(self) if not str(name).startswith("_"))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def is_due(self, rate: int) -> bool:
        """Whether this episode completes a multiple of `rate` episodes. Never, for a rate of 0."""
        return rate > 0 and (self.cur_episode + 1) % rate == 0

    def request_stop(self, reason: str | None = None) -> None:
        """End the run before the next episode. The other callbacks still see this one, and `end` runs."""
        self.stop_requested = True
        self.stop_reason = self.stop_reason or reason


class Callback:
    """Hooks into `Trainer.train`. `end` runs when the run ends well, `__exit__` however it ends."""

    #: Lower runs first, and equals run as listed. Below 0 is for timing: such a callback is also the last
    #: to see an episode begin, so that it times the episode alone.
    order = 0
    #: If set, Ctrl-C and SIGTERM wait for the end of the episode, and the `end` hooks run before the exit.
    defers_interrupts = False
    #: If set, a run on several workers calls it on worker 0 alone.
    first_worker_only = False

    def __enter__(self: _C) -> _C:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Release what the callback holds."""

    def begin(self, params: CallbackParam) -> None:
        """Before the first episode."""

    def episode_begin(self, params: CallbackParam) -> None:
        """Before each episode."""

    def episode_end(self, params: CallbackParam) -> None:
        """After each episode."""

    def end(self, params: CallbackParam) -> None:
        """After the last episode."""
