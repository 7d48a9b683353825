"""Showing how training goes: a live bar in a terminal, and plain lines anywhere else."""

import sys
from collections import deque
from datetime import timedelta
from time import monotonic
from typing import Any

from msrl.agent.runs.bar import live_bar
from msrl.blocks.storage.run_record import RunRecord
from msrl.callbacks.callback import Callback, CallbackParam
from msrl.trainer.collector import Counts

_BAR_SECONDS = 0.2
_LINE_SECONDS = 10.0  # and a line for each tenth of the way
_RECENT_EPISODES = 20


def _score(value: float) -> str:
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.2f}"


class Progress(Callback):
    """Measures the speed, and shows it if `shown`.

    The first episode and the first evaluation compile, so the speed leaves them out.
    """

    order = 3

    def __init__(self, record: RunRecord, goal: int, title: str, shown: bool) -> None:
        self.record, self.goal, self.title, self.shown = record, goal, title, shown
        self.steps_per_second: float | None = None
        self._recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_EPISODES)
        self._bar: Any = None
        self._start: tuple[float, int] | None = None
        self._due_time = self._due_steps = 0.0
        self._shown_steps, self._note = -1, ""
        self._last_time, self._evaluated = 0.0, False
        self._tenth = (goal - record.steps) / 10

    def begin(self, params: CallbackParam) -> None:
        if not self.shown:
            return
        origin = f" from step {self.record.steps:,}" if self.record.steps else ""
        print(f"Training {self.title}{origin} to step {self.goal:,}, in {self.record.run.path}", flush=True)
        if (agents := self.record.trainer.msrl.env.agents) and agents.takes_turns:
            against = self.record.trainer.settings.eval_opponent
            print(f"The return is that of {agents.names[0]}. eval is wins less losses against {against}.")
        elif agents:
            print(
                f"A return is the {self.record.trainer.settings.reported_return} over {agents.count} agents."
            )
        if sys.stdout.isatty():
            self._bar = live_bar()
        if self._bar:
            self._task = self._bar.add_task("compiling", total=self.goal, completed=self.record.steps)
            self._bar.start()

    def episode_end(self, params: CallbackParam) -> None:
        if episodes := Counts(*params.others).episodes:
            self._recent.append((episodes, params.total_rewards))
        steps, now = self.record.steps, monotonic()
        if params.eval_result is not None and not self._evaluated:
            self._evaluated = True
            if self._start:
                self._start = (self._start[0] + now - self._last_time, self._start[1] + params.steps)
        self._last_time = now
        if self.shown and (note := self.record.trainer.msrl.env.note) != self._note:
            self._note = note
            print(f"Environment: {note}", flush=True)
        if self._start is None:
            self._start = (now, steps)
            self._postpone(now, steps)
            if self.shown:
                print(f"Engine: {self.record.trainer.engine_used}", flush=True)
        elif now >= self._due_time or steps >= self._due_steps:
            self._update(now, steps)

    def end(self, params: CallbackParam) -> None:
        if self._start is not None and self._shown_steps != self.record.steps:
            self._update(monotonic(), self.record.steps)

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def _postpone(self, now: float, steps: int) -> None:
        self._due_time = now + (_BAR_SECONDS if self._bar else _LINE_SECONDS)
        self._due_steps = self.goal - (self.goal - steps - 1) // self._tenth * self._tenth

    def _update(self, now: float, steps: int) -> None:
        if self._start and steps > self._start[1]:
            self.steps_per_second = (steps - self._start[1]) / (now - self._start[0])
        self._postpone(now, steps)
        self._shown_steps = steps
        if self._bar:
            self._bar.update(self._task, completed=steps, description=self._status(steps), refresh=True)
        elif self.shown:
            print(f"step {steps:>{len(f'{self.goal:,}')},}  {self._status(steps)}", flush=True)

    def _status(self, steps: int) -> str:
        parts = []
        episodes = total = 0.0
        for count, mean in reversed(self._recent):
            if episodes < _RECENT_EPISODES:
                episodes, total = episodes + count, total + count * mean
        if episodes:
            parts.append(f"return {_score(total / episodes)}")
        if last := self.record.extras.get("evaluation"):
            parts.append(f"eval {_score(last['return'])}")
        if (loss := self.record.extras.get("held_out_loss")) is not None:
            parts.append(f"held-out loss {loss:.4g}")
        if speed := self.steps_per_second:
            left = timedelta(seconds=round(max(self.goal - steps, 0) / speed))
            parts += [f"{speed:,.0f} steps/s", f"{left} left"]
        return "  ".join(parts)
