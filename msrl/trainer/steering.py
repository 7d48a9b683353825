"""Changing the settings that a compiled graph reads as inputs: when asked, and along their schedules."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from mindspore import Parameter

from msrl.blocks.commander import Commander
from msrl.blocks.state import hyperparameters, write
from msrl.errors import UsageError

_FORK = "To go on with another value, fork the run: agent.fork(path, cfg=...), or msrl train --from RUN."


class Steering:
    """Keeps an Algorithm's inputs at its settings. Those are `first`, with `changes` on top."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self.first = trainer, trainer.settings
        self.changes: dict[str, Any] = {}
        self._written: dict[str, float] | None = None  # the scheduled values that the inputs have

    @functools.cached_property
    def _followers(self) -> dict[str, list[Parameter]]:
        """By setting. It waits until it is needed, since a subclass adds its own after Algorithm.__init__."""
        names = {id(value): name for name, value in self.first if type(value) is float}
        found: dict[str, list[Parameter]] = {}
        for parameter in hyperparameters(self._trainer):
            if name := parameter.follows.setting or names.get(id(parameter.follows.source)):
                found.setdefault(name, []).append(parameter)
        return found

    def _shapes_a_schedule(self, name: str) -> bool:
        """Whether the Commander's numbers depend on it. A NaN shows that."""
        numbers = _commander_numbers(self.first.model_copy(update={name: math.nan}))
        return bool(np.isnan(numbers).any())

    @functools.cached_property
    def inputs(self) -> list[str]:
        """The settings that can change."""
        reals = [name for name, _ in self.first if self.first.is_real(name)]
        return [name for name in reals if name in self._followers or self._shapes_a_schedule(name)]

    def check_schedules(self) -> None:
        for name in (name for name in self.first.scheduled if name not in self.inputs):
            raise UsageError(f"{name} takes no schedule in this run. These do: {', '.join(self.inputs)}.")

    def checked(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """`values` in the form that `adopt` takes. An old schedule ends, and a new one begins now."""
        present = self._trainer.settings
        known = type(present).model_fields
        for name in (name for name in values if name in known and name not in self.inputs):
            raise UsageError(
                f"{name} is fixed when a run is built. {_FORK} These can be set: {', '.join(self.inputs)}."
            )
        finals = (f"{name}_final" for name in values)
        ends = {final: None for final in finals if getattr(present, final, None) is not None}
        new = present.resolve(present, ends, {name: self._from_now(name, x) for name, x in values.items()})
        for name in (name for name in values if name in self._followers):
            value, may_be_none = getattr(new, name), all(x.follows.setting for x in self._followers[name])
            if not (isinstance(value, float) or (value is None and may_be_none)):
                raise UsageError(f"{name}={value} would change what the graph computes. {_FORK}")
            for parameter in self._followers[name]:
                parameter.follows.function(value)  # it may refuse the value
        return {name: value for name, value in new.model_dump().items() if name in ends or name in values}

    def _from_now(self, name: str, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        if "steps" not in value and self._trainer.steps >= self.first.total_steps:
            raise UsageError(f"The run has reached total_steps, so give the schedule of {name} its steps.")
        return {"start": self._trainer.steps, **value}

    def adopt(self, changes: Mapping[str, Any]) -> None:
        """Make these all the changes since the run began."""
        if changes != self.changes:
            self.changes, settings = dict(changes), self.first.resolve(self.first, changes)
            self._trainer.settings = self._trainer.msrl.settings = settings
            self.write_inputs(self._trainer.steps)

    def state_loaded(self) -> None:
        """An input may be a part of that state."""
        if self.changes or self.first.scheduled:
            self.write_inputs(self._trainer.steps)

    def _scheduled_at(self, step: int) -> tuple[dict[str, float], float]:
        """The values, and the step until which they all hold."""
        s = self._trainer.settings
        found = {name: schedule.at(step, s.total_steps) for name, schedule in s.scheduled.items()}
        until = min((end for _, end in found.values()), default=math.inf)
        return {name: value for name, (value, _) in found.items()}, until

    def write_inputs(self, step: int) -> None:
        self._written, _ = self._scheduled_at(step)
        now = self._trainer.settings.model_copy(update=self._written)
        for name, parameters in self._followers.items():
            for parameter in parameters:
                write(parameter, parameter.follows.function(getattr(now, name)))
        own = hyperparameters(self._trainer.msrl.actor.commander)
        for parameter, number in zip(own, _commander_numbers(now), strict=True):
            write(parameter, number)

    @contextlib.contextmanager
    def on_schedule(self) -> Iterator[None]:
        """Around a call of training, which then ends where a schedule moves on, if it can end there."""
        trainer = self._trainer
        values, until = self._scheduled_at(step := trainer.steps)
        if values != self._written:
            self.write_inputs(step)
        limit = int(trainer.step_limit)
        write(trainer.step_limit, min(limit, until) if trainer.stops_at_any_step else limit)
        try:
            yield
        finally:
            write(trainer.step_limit, limit)

    def logged(self) -> dict[str, float | None]:
        """The present value of each setting that the run began with a schedule for."""
        now, written = self._trainer.settings, self._written or {}
        names = (name for name in self.first.scheduled if name != "learning_rate")  # that one has a column
        return {f"setting/{name}": written.get(name, getattr(now, name)) for name in names}


def _commander_numbers(settings: Any) -> list[float]:
    return [float(each.asnumpy()) for each in hyperparameters(Commander(**settings.schedules()))]
