"""Runs functions compiled, and compares their results or gradients with NumPy's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.blocks.state import borrow, variable
from msrl.engine.errors import NativeUnavailable
from msrl.engine.jit import jit
from msrl.errors import first_line

ROUNDED = 1e-4
PRODUCTS = 5e-3  # cards multiply matrices with 11 bits


class Trial(NamedTuple):
    """Arrays among the `arguments` become Parameters, which the compiler cannot work out in advance."""

    name: str
    function: Any
    in_numpy: Callable[..., Any]
    arguments: tuple[Any, ...]
    tolerance: float = 0.0
    differentiated: int = 0  # if not 0, the results are the gradients for so many leading arguments

    def expected(self) -> list[np.ndarray]:
        wide = [x.astype(np.float64) if self.tolerance and _is_real(x) else x for x in self.arguments]
        if self.differentiated:
            return [self._slope(wide, k) for k in range(self.differentiated)]
        return _arrays(self.in_numpy(*wide))

    def _slope(self, arguments: list[Any], k: int) -> np.ndarray:
        """The gradient of `_Call.loss`, by central differences."""
        slope, step = np.zeros(arguments[k].shape), 1e-5
        for index in np.ndindex(slope.shape):
            for change in (step, -step):
                moved = arguments[k].copy()
                moved[index] += change
                result = self.in_numpy(*arguments[:k], moved, *arguments[k + 1 :])
                slope[index] += np.square(result).sum() / (2 * change)
        return slope

    def complaint(self, results: Any) -> str | None:
        for found, expected in zip(_arrays(results), self.expected(), strict=True):
            if found.shape != expected.shape:
                return f"gave the shape {found.shape} for {expected.shape}"
            floor = np.abs(expected).max() if self.tolerance == PRODUCTS or self.differentiated else 0.01
            wrong = found != expected
            if self.tolerance:
                wrong = ~np.isclose(found, expected, self.tolerance, self.tolerance * floor)
            if wrong.any():
                count = f"{wrong.sum()} of {wrong.size} are wrong"
                return f"gave {found[wrong][0]} for {expected[wrong][0]}; {count}"
        return None


def _is_real(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == np.float32


def _arrays(results: Any) -> list[np.ndarray]:
    each = results if isinstance(results, tuple | list) else [results]
    return [x.asnumpy() if isinstance(x, Tensor) else np.asarray(x) for x in each]


class _Call(nn.Cell):
    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self.function = trial.function
        arguments = list(trial.arguments)
        for k, x in enumerate(arguments):
            if isinstance(x, np.ndarray):
                arguments[k] = variable(x, x.dtype)
                setattr(self, f"argument{k}", arguments[k])
        borrow(self, inputs=tuple(arguments[: trial.differentiated]))
        borrow(self, others=tuple(arguments[trial.differentiated :]))

    def loss(self, inputs: tuple[Tensor, ...]) -> Tensor:
        return ops.square(self.function(*(inputs + self.others))).sum()

    def construct(self) -> Any:
        if self.inputs:
            return ms.grad(self.loss)(self.inputs)
        return self.function(*self.others)


class Together(nn.Cell):
    """Trials as one graph, since each compilation has a high fixed cost."""

    def __init__(self, trials: Sequence[Trial], engine: str | None = None) -> None:
        super().__init__()
        self.engine, self.calls = engine, nn.CellList([_Call(trial) for trial in trials])

    @jit
    def construct(self) -> tuple[Any, ...]:
        results: tuple[Any, ...] = ()
        for call in self.calls:
            results += (call(),)
        return results


def faults(engine: str, trials: Sequence[Trial]) -> dict[str, str]:
    """What went wrong, by the trial's name. A graph that raises is halved until the cause stands alone."""
    try:
        results = [_arrays(result) for result in Together(trials, engine)()]
    except NativeUnavailable:
        raise
    except Exception as error:
        if len(trials) == 1:
            return {trials[0].name: f"{type(error).__name__}: {first_line(error)}"}
        return faults(engine, trials[: len(trials) // 2]) | faults(engine, trials[len(trials) // 2 :])
    found = {trial.name: trial.complaint(result) for trial, result in zip(trials, results, strict=True)}
    return {name: complaint for name, complaint in found.items() if complaint}
