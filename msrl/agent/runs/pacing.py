"""The callbacks that say when an agent's training evaluates, and when it ends."""

import math
import numbers
from typing import Any

from msrl.blocks.commander import MAX_STEPS
from msrl.blocks.storage.run_record import RunRecord
from msrl.callbacks.callback import Callback, CallbackParam
from msrl.errors import UsageError, whole_number
from msrl.trainer.collector import Counts

_EVALUATION_SHARE = 0.03  # of a run's work
_ROWS_FOR_A_STEP = 10  # in an update, cost about as much as one step of an environment in Python


def check_plan(
    step: Any, target: Any, eval_every: Any, save_every: Any, patience: Any, own_evaluation: bool = False
) -> None:
    """Refuse what `Agent.train` cannot do. With `own_evaluation`, a user's callback may evaluate."""
    for name, value, least in [
        ("step", step, 0),
        ("eval_every", eval_every, 0),
        ("save_every", save_every, 1),
        ("patience", patience, 1),
    ]:
        if value is not None:
            whole_number(name, value, least)
    if step is not None and step > MAX_STEPS:
        raise UsageError(f"A run can take at most {MAX_STEPS:,} steps, not {int(step):,}.")
    is_number = isinstance(target, numbers.Real) and not isinstance(target, bool) and not math.isnan(target)
    if target is not None and not is_number:
        raise UsageError(f"target_return must be a number, not {target!r}.")
    for name, value in (("target_return", target), ("patience", patience)):
        if value is not None and eval_every == 0 and not own_evaluation:
            raise UsageError(f"{name} needs evaluations, and eval_every=0 turns them off.")


class Evaluation(Callback):
    """Evaluates after the episode that passes a multiple of `every` steps, or the run's `total`.

    With `skip_if_costly`, it leaves out those before `total` that would be over 3% of the work. That is
    counted in steps, and not by the clock, so that a seed fixes which evaluations take place.
    """

    def __init__(self, record: RunRecord, every: int, total: int, skip_if_costly: bool = False) -> None:
        self.record, self.every, self.total, self.skip_if_costly = record, every, total, skip_if_costly
        self._due = self._after(record.steps)

    def _after(self, steps: int) -> int:
        due = (steps // self.every + 1) * self.every
        return min(due, self.total) if steps < self.total else due

    def episode_end(self, params: CallbackParam) -> None:
        steps = self.record.steps + params.steps  # the record counts this episode later
        if steps < self._due:
            return
        work, rests_until = self._work(steps, params), self.record.extras.get("evaluation_rests_until", 0)
        skipped = self.skip_if_costly and steps < self.total and work < rests_until
        if not skipped and not params.ready_to_evaluate():
            return
        self._due = self._after(steps)
        if skipped:
            return
        # Also on the way out after a signal, since a resumed run does not come back to it.
        before = self._evaluation_steps()
        params.eval_result = params.evaluate()
        if self.skip_if_costly:
            rest = (self._evaluation_steps() - before) * (1 / _EVALUATION_SHARE - 1)
            self.record.extras["evaluation_rests_until"] = work + round(rest)

    def _work(self, steps: int, params: CallbackParam) -> int:
        """Of training so far. An environment that evaluation shares is the costly part, so only it counts."""
        trainer, updates = self.record.trainer, int(Counts(*params.others).updates)
        rows = 0 if trainer.shares_environment else updates * trainer.settings.rows_in_update()
        return steps + rows // _ROWS_FOR_A_STEP

    def _evaluation_steps(self) -> int:
        return int(self.record.trainer.msrl.eval_env.runner.steps) if self.skip_if_costly else 0


class Goal(Callback):
    """Stops at `steps`, at an evaluation of `target` or more, or after `patience` in a row with no gain.

    The record keeps the last evaluation, and the count of those. A change of settings takes that back to 0.
    """

    def __init__(self, record: RunRecord, steps: int, target: float | None, patience: int | None) -> None:
        self.record, self.steps, self.target, self.patience = record, steps, target, patience
        self.reason = self._reached(record.steps)

    def _without_gain(self) -> int:
        kept = self.record.extras.get("without_gain", {})
        return int(kept["evaluations"]) if kept.get("changes") == self.record.trainer.steering.changes else 0

    def _reached(self, steps: int) -> str | None:
        last: Any = self.record.extras.get("evaluation")
        if self.target is not None and last and last["steps"] == steps and last["return"] >= self.target:
            return "target_return"
        if steps >= self.steps:
            return "steps"
        return "patience" if self.patience and self._without_gain() >= self.patience else None

    def episode_end(self, params: CallbackParam) -> None:
        steps = self.record.steps + params.steps
        if params.eval_result is not None:
            self.record.extras["evaluation"] = {"steps": steps, "return": float(params.eval_result)}
            self._count(params.eval_result, has_learnt=bool(Counts(*params.others).updates))
        elif steps < self.steps:
            return
        if reason := self._reached(steps):
            params.request_stop(reason)

    def _count(self, score: float, has_learnt: bool) -> None:
        best = self.record.best_score  # the record gets this evaluation later
        count = 0 if best is None or score > best or not has_learnt else self._without_gain() + 1
        self.record.extras["without_gain"] = {
            "evaluations": count,
            "changes": self.record.trainer.steering.changes,
        }

    def end(self, params: CallbackParam) -> None:
        self.reason = params.stop_reason or "callback"
