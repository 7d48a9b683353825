"""Carries a learner's named values out of a compiled call, as their means over the call's updates."""

import math
import re
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.blocks.state import CheckpointKeys, borrow, clear, increase, unstored, zeros
from msrl.engine.jit import while_compiling
from msrl.engine.private.guards import for_reading
from msrl.errors import UsageError

#: For each name, the weighted sum of its values and the sum of the weights.
Totals = dict[str, tuple[float, float]]

_MOST_NAMES = 64
_CELLS = 192  # for the sums of the values, and of their weights
_LOSS, _UPDATES = 0, 1  # the cells that every update adds to
_TAKEN = ("episode", "steps", "seconds", "return", "eval_return", "episodes_ended", "length", "updates")


class UpdateLog(nn.Cell):
    """Sums what `add` is given. A name takes a cell when the compiler first meets it, so none is declared."""

    def __init__(self) -> None:
        super().__init__()
        self.loss, self.updates = zeros(()), zeros(())
        self._cell_of: dict[Any, int] = {"loss": _LOSS, "updates": _UPDATES}
        # For each name, where it is summed: pairs of cells, for the values and for the weights.
        self._of_updates: dict[str, set[tuple[int, int]]] = {}
        self._of_calls: dict[str, set[tuple[int, int]]] = {}
        self._order: dict[int, str] = {}  # the name of each value's cell, in the order of computing
        self._places = while_compiling(self._find_places)
        self.first_non_finite = ""  # a sentence, once `totals` has met a NaN or an infinity
        borrow(self, sums=unstored(np.zeros(_CELLS)), finite_for=unstored(np.zeros(_CELLS)))

    def checkpoint_keys(self) -> CheckpointKeys:
        return {"call_loss": self.loss, "call_updates": self.updates}

    def begin(self) -> None:
        clear(self.sums, self.finite_for)

    def add(self, values: dict[str, Any]) -> None:
        """Count one update. A value of several elements counts as their mean, and None is no value.

        A pair is a value and its weight in the mean, such as 0 for an update that lacks it. "errors" is not
        logged.
        """
        self._sum(values, True)
        # A sum stays NaN once it is, so this counts the updates until each went bad.
        increase(self.finite_for, ops.isfinite(self.sums).astype(ms.float32))

    def note(self, values: dict[str, Any]) -> None:
        """Like `add`, for values that belong to no update. A learner's value of the same name hides one."""
        self._sum(values, False)

    def _sum(self, values: dict[str, Any], is_update: bool) -> None:
        kinds: tuple[tuple[str, bool], ...] = ()
        row: tuple[Tensor, ...] = (_mean(1.0), _mean(1.0)) if is_update else (_mean(1.0),)
        for name, value in values.items():
            if name == "errors" or (value[0] if isinstance(value, tuple) else value) is None:
                continue
            if isinstance(value, tuple):
                weight = _mean(value[1])
                kinds, row = kinds + ((name, True),), row + (_mean(value[0]) * weight, weight)
            else:
                kinds, row = kinds + ((name, False),), row + (_mean(value),)
        ops.scatter_add(self.sums, self._places(kinds, is_update), ops.stack(row))

    def mean_loss(self) -> Tensor:
        loss, updates = ops.unstack(ops.gather(self.sums, Tensor([_LOSS, _UPDATES], ms.int32), 0))
        ops.assign(self.loss, loss)
        ops.assign(self.updates, updates)
        return loss / ops.maximum(updates, 1.0)

    def totals(self, updates: Tensor) -> Totals:
        """From Python, after a call: the values beside the loss. `updates` counts those of the whole run."""
        sums, totals = for_reading(self.sums).tolist()[: len(self._cell_of)], {}
        if math.isfinite(sum(sums)) == bool(self.first_non_finite):
            self.first_non_finite = self._blame(sums, int(updates.asnumpy()))
        for name, pairs in (self._of_updates | self._of_calls | self._of_updates).items():
            total = weight = 0.0
            for value_cell, weight_cell in pairs:
                total, weight = total + sums[value_cell], weight + sums[weight_cell]
            totals[name] = total, weight
        return totals

    def _blame(self, sums: list[float], updates: int) -> str:
        finite_for = self.finite_for.asnumpy().tolist()
        bad = [cell for cell in self._order if not math.isfinite(sums[cell])]
        if not bad:
            return ""
        first = min(bad, key=finite_for.__getitem__)
        number = updates - int(sums[_UPDATES] - finite_for[first]) + 1
        return f"The first value to be NaN or infinite was {self._order[first]}, in update {number:,}."

    def _find_places(self, kinds: tuple[tuple[str, bool], ...], is_update: bool) -> Tensor:
        """The cell for each entry of a row. `kinds` has each value's name, and whether a weight follows."""
        table = self._of_updates if is_update else self._of_calls
        count = self._cell((kinds, is_update))
        places = [count, _UPDATES] if is_update else [count]
        for name, is_weighted in kinds:
            if name == "loss" and is_weighted:
                raise UsageError('A learner must return its "loss" as one tensor, not a pair.')
            cell = _LOSS if name == "loss" else self._cell((kinds, is_update, name))
            weight = self._cell((kinds, is_update, name, "weight")) if is_weighted else count
            places += [cell, weight] if is_weighted else [cell]
            self._order[cell] = name
            if name != "loss":
                _check_name(name, table)
                table.setdefault(name, set()).add((cell, weight))
        return Tensor(np.array(places, np.int32))

    def _cell(self, key: Any) -> int:
        if key not in self._cell_of and len(self._cell_of) == _CELLS:
            raise UsageError(f"A trainer's logged values and their weights must fit in {_CELLS} sums.")
        return self._cell_of.setdefault(key, len(self._cell_of))


def means(totals: Totals) -> dict[str, float | None]:
    """None for a value that nothing gave."""
    return {name: total / weight if weight else None for name, (total, weight) in totals.items()}


def _mean(value: Tensor | float) -> Tensor:
    value = ops.cast(value, ms.float32)
    return value.mean() if value.ndim else value


def _check_name(name: object, known: dict[str, Any]) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w /.-]*", name):
        raise UsageError(f"A learner cannot log {name!r}: use letters, digits and _ / . - in a name.")
    if name in _TAKEN:
        raise UsageError(f"A learner cannot log {name!r}: metrics.csv has that column. Choose another name.")
    if name not in known and len(known) == _MOST_NAMES:
        raise UsageError(
            f"A learner can log {_MOST_NAMES} values beside its loss, and {name!r} is one too many."
        )
