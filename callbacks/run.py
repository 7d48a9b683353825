"""The callbacks that keep a run's folder: its metrics and its checkpoints.

    with RunFolder.create(path, ..., resume=True) as run:
        record = RunRecord(run, trainer)
        trainer.train(episodes, [EvaluateCallback(), MetricsCallback(record), SaveCallback(record)])

They run after the other callbacks wherever they are listed, so a checkpoint holds all that its episode did.
"""

import contextlib
from collections.abc import Callable
from time import monotonic
from types import TracebackType

from msrl.blocks.storage.disk import WriteError, warn
from msrl.blocks.storage.metrics import Row
from msrl.blocks.storage.network_writer import find_non_finite
from msrl.blocks.storage.run_record import RunRecord
from msrl.callbacks.callback import Callback, CallbackParam
from msrl.callbacks.loss import check_loss, diverged
from msrl.errors import UsageError, whole_number

_SAVE_SHARE = 0.03  # of a run's time


class _RunCallback(Callback):
    def __init__(self, record: RunRecord) -> None:
        self.record = record
        self._origin = 0.0

    def begin(self, params: CallbackParam) -> None:
        self._origin = monotonic() - self.record.seconds

    def _count(self, params: CallbackParam) -> None:
        """Bring the record up to this episode, if the other callback has not."""
        record = self.record
        if record.episode != params.cur_episode + 1:
            record.episode = params.cur_episode + 1
            record.steps += params.steps
            record.seconds = monotonic() - self._origin


class MetricsCallback(_RunCallback):
    """Logs a row for each episode. `more(params)` gives the values of the record's own `columns`.

    The trainer's `logged_values` follow those. The first row of a run decides which of them have a column.
    """

    order = 1

    def __init__(self, record: RunRecord, more: Callable[[CallbackParam], Row] | None = None) -> None:
        super().__init__(record)
        self.more = more
        self._known: set[str] = set()

    def episode_end(self, params: CallbackParam) -> None:
        self._count(params)
        record = self.record
        row = (record.episode, record.steps, round(record.seconds, 3), *self._results(params))
        if params.metrics and not self._known.issuperset(params.metrics):
            self._take_names(list(params.metrics))
        row += tuple(map(params.metrics.get, record.metrics.logged))
        if len(row) != len(record.metrics.columns):
            raise UsageError(
                f"A row has {len(row)} values for the columns {', '.join(record.metrics.columns)}."
            )
        record.metrics.add(row)

    def _take_names(self, names: list[str]) -> None:
        log = self.record.metrics
        log.add_columns(names)
        left_out = [name for name in names if name not in log.logged and name not in self._known]
        if left_out and log.logged:  # a run from before there were such columns misses none
            warn(f"This run's metrics began without a column for {', '.join(left_out)}, and go on so.")
        self._known.update(names)

    def _results(self, params: CallbackParam) -> Row:
        return (
            params.loss,
            params.total_rewards,
            params.eval_result,
            *(self.more(params) if self.more else ()),
        )

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # The rows before an error help to explain it, but a full disk must not hide it.
        with contextlib.suppress(WriteError) if error else contextlib.nullcontext():
            self.record.metrics.sync()


class SaveCallback(_RunCallback):
    """Saves a checkpoint every `seconds`, at the end, on Ctrl-C or SIGTERM, and for a new best score.

    The interval grows where saving would take over 3% of the time. `every_steps` replaces it with a fixed
    number of environment steps. A NaN raises DivergedError. After any error nothing is saved, since the state
    may be from the middle of an episode.
    """

    order = 2
    defers_interrupts = True

    def __init__(self, record: RunRecord, *, seconds: float = 15.0, every_steps: int | None = None) -> None:
        super().__init__(record)
        self.seconds = seconds
        self.every_steps = None if every_steps is None else whole_number("every_steps", every_steps, least=1)
        self._due = 0.0

    def begin(self, params: CallbackParam) -> None:
        super().begin(params)
        self._due = monotonic() + self.seconds

    def episode_end(self, params: CallbackParam) -> None:
        self._count(params)
        check_loss(params)
        self._offer_best(params)
        if self.every_steps is None:
            due = monotonic() >= self._due
        else:
            steps = self.record.steps
            due = steps // self.every_steps > (steps - params.steps) // self.every_steps
        if due:
            self._save(params)

    def end(self, params: CallbackParam) -> None:
        self._offer_best(params)  # another callback's `end` may have evaluated
        self._save(params)

    def _offer_best(self, params: CallbackParam) -> None:
        if params.eval_result is not None:
            self._check_weights(params)
            self.record.offer_best(params.eval_result)

    def _save(self, params: CallbackParam) -> None:
        started = monotonic()
        self._check_weights(params)
        self.record.save()
        now = monotonic()
        self._due = now + max(self.seconds, (now - started) / _SAVE_SHARE)

    def _check_weights(self, params: CallbackParam) -> None:
        if bad := find_non_finite(params.vars):
            raise diverged(f"{bad} is NaN or infinite", self.record.episode, params._cause())
