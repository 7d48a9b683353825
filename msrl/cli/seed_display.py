"""Showing how the runs of `msrl train --seeds` go."""

import sys
import time
from datetime import timedelta

from msrl.agent.runs.bar import live_bar

_LINE_SECONDS = 10.0


class Display:
    """One line for all runs: a live bar in a terminal, and a line now and then anywhere else."""

    def __init__(self, count: int) -> None:
        self.count, self.ended = count, 0
        self.steps: dict[int, int] = {}
        self.goal: int | None = None
        self._restored = 0
        self._start: tuple[float, int] | None = None
        self._said: set[str] = set()
        self._due = time.monotonic() + _LINE_SECONDS
        self.bar = live_bar() if sys.stdout.isatty() else None
        self._task = self.bar.add_task("starting", total=None) if self.bar else None

    def say(self, line: str) -> None:
        if self.bar:
            self.bar.console.print(line, markup=False)
        else:
            print(line, flush=True)

    def is_new(self, text: str) -> bool:
        is_new = text not in self._said
        self._said.add(text)
        return is_new

    def begun(self, seed: int, beginning: str | None, steps: int, goal: int) -> None:
        self.steps[seed], self.goal, self._restored = steps, goal, self._restored + steps
        if beginning and self.is_new(beginning):
            self.say(beginning)

    def end(self, seed: int) -> None:
        self.steps[seed], self.ended = self.goal or 0, self.ended + 1

    def refresh(self) -> None:
        if self.goal is None:
            return
        done, total = sum(min(n, self.goal) for n in self.steps.values()), self.goal * self.count
        now = time.monotonic()
        new, status = done - self._restored, f"{self.ended} of {self.count} seeds"
        if self._start is None:
            self._start = (now, new) if new > 0 else None  # the time before was for compiling
        elif new > self._start[1]:
            speed = (new - self._start[1]) / (now - self._start[0])
            status += f"  {speed:,.0f} steps/s  {timedelta(seconds=round((total - done) / speed))} left"
        if self.bar:
            self.bar.update(self._task, total=total, completed=done, description=status, refresh=True)
        elif now >= self._due:
            self._due = now + _LINE_SECONDS
            print(f"{done / max(total, 1):4.0%}  {status}", flush=True)
