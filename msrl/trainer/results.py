"""What an episode returned, as callbacks get it: Python numbers and NumPy arrays.

mindspore-rl hands its callbacks Tensors. So that those run unchanged, each value passes for one too.
"""

import numbers
import sys
from typing import Any

import numpy as np
import yaml
from mindspore import Tensor

from msrl.callbacks.callback import CallbackParam
from msrl.errors import UsageError

EXPECTED = "(loss, rewards, steps) or (loss, rewards, steps, others)"


class _LikeTensor:
    """For a number. `source` is what it is the mean or the sum of, where that had a shape."""

    plain: type
    source: Any = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """mindspore-rl's callbacks pass over a result unless `isinstance(result, Tensor)`.

        MindSpore itself is told the truth, or `Tensor(params.loss, float32)` would fail.
        """
        frame = sys._getframe(1)
        frame = sys._getframe(2) if frame.f_globals.get("__name__") == "abc" else frame
        return type(self) if frame.f_globals.get("__name__", "").startswith("mindspore.") else Tensor

    def asnumpy(self) -> np.ndarray:
        return np.array(self.plain(self) if self.source is None else self.source)

    def __getattr__(self, name: str) -> Any:
        if name not in ("item", "mean", "sum", "shape", "ndim", "size", "astype", "numpy", "tolist"):
            raise AttributeError(f"{self.plain.__name__!r} object has no attribute {name!r}")
        found = getattr(Tensor(self.asnumpy()), name)
        if name not in ("mean", "sum"):
            return found
        # `np.mean(x)` and `np.sum(x)` call these too, and always pass `out`.
        plain = getattr(np.asarray(self.plain(self)), name)
        return lambda *given, **named: (plain if "out" in named else found)(*given, **named)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain, (self.plain(self),)


class _Float(_LikeTensor, float):
    plain = float


class _Int(_LikeTensor, int):
    plain = int


class _MeanOfSeveral(_Float):
    def __getitem__(self, index: Any) -> Any:
        part = self.source[index]
        return _Float(part.item()) if isinstance(part, np.generic) else part


class _Array(np.ndarray):
    def asnumpy(self) -> np.ndarray:
        return np.asarray(self)


for _dumper in (yaml.Dumper, yaml.SafeDumper):  # they go by a value's exact class
    _dumper.add_multi_representer(
        _LikeTensor, lambda dumper, value: dumper.represent_data(value.plain(value))
    )


def record(result: Any, params: CallbackParam) -> None:
    """Put the result of `train_one_episode` into `params`."""
    if not isinstance(result, (tuple, list)) or len(result) not in (3, 4):
        got = f"{len(result)} values" if isinstance(result, (tuple, list)) else f"one {type(result).__name__}"
        raise UsageError(f"train_one_episode must return 3 or 4 values, {EXPECTED}, but it returned {got}.")
    params.loss = mean(result[0], "train_one_episode", "the loss")
    params.total_rewards = mean(result[1], "train_one_episode", "the rewards")
    steps = _plain(result[2])
    try:
        params.steps = steps if type(steps) is _Int else _Int(np.sum(steps))
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"train_one_episode must return a number as the steps, not {steps!r}.") from None
    params.others = _plain(result[3]) if len(result) == 4 else None


def _plain(value: Any) -> Any:
    """Tensors as Python numbers, or as copies in NumPy: a result may share a Parameter's memory."""
    kind = type(value)
    if kind in (tuple, list):
        return kind([_plain(item) for item in value])
    if issubclass(kind, tuple) and hasattr(kind, "_make"):
        return kind._make(map(_plain, value))
    if issubclass(kind, Tensor):
        if not value.shape:
            return _number(value.item())  # ten times as fast as going through NumPy
        array = value.asnumpy().copy()
        return _number(array.item(), array) if array.size == 1 else array.view(_Array)
    if kind is dict:
        return {key: _plain(item) for key, item in value.items()}
    return value


def _number(value: Any, source: Any = None) -> Any:
    if type(value) not in (float, int):
        return value
    number: _LikeTensor = _Float(value) if type(value) is float else _Int(value)
    if source is not None:
        number.source = source
    return number


def mean(value: Any, method: str, what: str) -> float:
    value = _plain(value)
    if type(value) is _Float:
        return value
    if isinstance(value, numbers.Real):
        return _Float(value)
    try:
        result = _MeanOfSeveral(np.mean(value))
    except (TypeError, ValueError):
        raise UsageError(f"{method} must return a number as {what}, not {value!r}.") from None
    result.source = value
    return result
