"""Carries a learner's named values out of a compiled call, as their means over the call's updates."""

import re

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.blocks.policy import Fields
from msrl.blocks.state import CheckpointKeys, borrow, clear, increase, unstored, zeros
from msrl.errors import UsageError

_SLOTS = 64
_TAKEN = ("episode", "steps", "seconds", "return", "eval_return", "episodes_ended", "length", "updates")


class UpdateLog(nn.Cell):
    """Sums what `add` is given. A name takes a slot when the compiler first meets it, so none is declared."""

    def __init__(self) -> None:
        super().__init__()
        self.loss, self.updates = zeros(()), zeros(())
        self._names: list[str] = []  # by slot
        self._places = ops.constexpr(self._find_places, reuse_result=False)
        borrow(self, sums=unstored(np.zeros((2, _SLOTS))))  # of the values, and of how often each came

    def checkpoint_keys(self) -> CheckpointKeys:
        return {"call_loss": self.loss, "call_updates": self.updates}

    def begin(self) -> None:
        clear(self.loss, self.updates, self.sums)

    def add(self, values: Fields) -> None:
        """Count one update. A value of several elements counts as their mean. "errors" is not logged."""
        increase(self.loss, _mean(values["loss"]))
        increase(self.updates, 1.0)
        names: tuple[str, ...] = ()
        means: tuple[Tensor, ...] = (_mean(0.0), _mean(1.0))
        for name, value in values.items():
            if name not in ("loss", "errors"):
                names, means = names + (name,), means + (_mean(value),)
        if names:
            increase(self.sums, ops.gather(ops.stack(means), self._places(names), 0))

    def mean_loss(self) -> Tensor:
        return self.loss / ops.maximum(self.updates, 1.0)

    def means(self) -> dict[str, float | None]:
        """From Python, after a call: the values beside the loss. None for one that no update gave."""
        if not self._names:
            return {}
        totals, counts = self.sums.asnumpy().tolist()
        return {name: totals[k] / counts[k] if counts[k] else None for k, name in enumerate(self._names)}

    def _find_places(self, names: tuple[str, ...]) -> Tensor:
        """For each entry of `sums`, where its increase is in (0, 1, *values)."""
        places = np.zeros((2, _SLOTS), np.int32)
        for k, name in enumerate(names):
            if name not in self._names:
                _check_name(name, len(self._names))
                self._names.append(name)
            places[:, self._names.index(name)] = k + 2, 1
        return Tensor(places)


def _mean(value: Tensor | float) -> Tensor:
    value = ops.cast(value, ms.float32)
    return value.mean() if value.ndim else value


def _check_name(name: object, slot: int) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w /.-]*", name):
        raise UsageError(f"A learner cannot log {name!r}: use letters, digits and _ / . - in a name.")
    if name in _TAKEN:
        raise UsageError(f"A learner cannot log {name!r}: metrics.csv has that column. Choose another name.")
    if slot == _SLOTS:
        raise UsageError(f"A learner can log {_SLOTS} values beside its loss, and {name!r} is one too many.")
