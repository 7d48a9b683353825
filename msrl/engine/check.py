"""`check`: runs a method compiled and eagerly from one state, and compares all that the two leave."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor, nn

from msrl.engine import private
from msrl.engine.errors import CheckFailed
from msrl.engine.jit import Compiled, watcher
from msrl.engine.memory import make_contiguous
from msrl.engine.private import eager
from msrl.engine.recording import structures
from msrl.errors import UsageError, first_line

_TOLERANCE = 1e-3  # of a tensor's largest entry; MindSpore's own tanh is off by 1e-4
# Before it blames the engine, the check tries how far rounding alone moves each value.
_NUDGE, _NUDGES, _MARGIN = 2e-6, 6, 3
_NUDGE_OF_BFLOAT16 = 2.0**-9  # what rounding to its 8 bits does

Values = dict[str, np.ndarray]
Change = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Agreement:
    """What `check` has compared."""

    engine: str
    results: int
    parameters: int

    def __str__(self) -> str:
        return (
            f"The {self.engine} engine agrees with eager mode "
            f"on {self.results} results and {self.parameters} Parameters."
        )


class Snapshot:
    """The values of Parameters, to go back to."""

    def __init__(self, parameters: Iterable[tuple[str, Parameter]] = ()) -> None:
        self.saved: dict[int, tuple[str, Parameter, Tensor, np.ndarray]] = {}
        self.add(parameters)

    def add(self, parameters: Iterable[tuple[str, Parameter]]) -> None:
        for name, parameter in parameters:
            if id(parameter) not in self.saved:
                value = make_contiguous(parameter).asnumpy().copy()
                self.saved[id(parameter)] = name, parameter, Tensor(parameter), value

    def restore(self, change: Change = np.asarray) -> None:
        """Also moves each back to its old memory: in eager mode, `self.p = x` moves a Parameter."""
        for _, parameter, storage, value in self.saved.values():
            parameter.assign_value(storage)
            parameter.copy_(Tensor(np.asarray(change(value))))
        private.finish_eager_work()

    def present(self) -> Values:
        found: Values = {}
        for name, parameter, _, _ in self.saved.values():
            label = f"the Parameter {name}"
            found[label if label not in found else f"{label} ({len(found)})"] = parameter.asnumpy().copy()
        return found


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _flattened(result: Any, name: str = "result") -> Values:
    if isinstance(result, tuple | list | dict) or structures.is_plain_object(result):
        items = (structures.parts(result) or {}).items()
        return {k: v for key, item in items for k, v in _flattened(item, f"{name}[{key!r}]").items()}
    return {name: np.array(result.asnumpy() if isinstance(result, Tensor) else result)}


def _distance(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """0 where both are NaN or the same infinity, and infinite where only one is."""
    if expected.dtype.kind not in "fiub":
        return np.where(found == expected, 0, np.inf)
    same = (found == expected) | ((found != found) & (expected != expected))
    with np.errstate(invalid="ignore"):
        return np.where(
            same, 0, np.nan_to_num(np.abs(found.astype(float) - expected), nan=np.inf, posinf=np.inf)
        )


def _difference(found: np.ndarray | None, expected: np.ndarray | None, slack: float) -> str | None:
    if found is None or expected is None:
        return f"only {'eager mode' if found is None else 'the compiled method'} gives it"
    if found.shape != expected.shape:
        return f"its shape is {found.shape} compiled and {expected.shape} in eager mode"
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) if expected.dtype.kind == "f" else 0
    distance = _distance(found, expected)
    wrong = np.count_nonzero(distance > max(_TOLERANCE * scale, slack))
    if not wrong:
        return None
    worst = np.unravel_index(distance.argmax(), distance.shape)
    values = f"{found[worst]!s} compiled and {expected[worst]!s} in eager mode"
    return (
        f"{wrong:,} of {found.size:,} entries; {list(map(int, worst))} is {values}"
        if worst
        else f"it is {values}"
    )


class _Trial:
    """One call of a method, which can be made again and again from the same state."""

    def __init__(self, method: Callable[..., Any], arguments: tuple[Any, ...], keywords: Any) -> None:
        self.method, self.name = method, getattr(method, "__qualname__", type(method).__name__)
        self.arguments, self.keywords = as_tensors((arguments, keywords), _copied)
        owner = getattr(method, "__self__", method)
        self.state = Snapshot(owner.parameters_and_names() if isinstance(owner, nn.Cell) else ())
        cells = [cell for _, cell in owner.cells_and_names()] if isinstance(owner, nn.Cell) else []
        # Eager mode can also bind attributes anew, as in `self.count += 1`.
        self.attributes = [(members, dict(members)) for cell in cells for members in private.members(cell)]
        self.attributes += [
            (vars(c), {k: v for k, v in vars(c).items() if not k.startswith("_")}) for c in cells
        ]
        self.seen: set[Compiled] = set()

    def restore(self, change: Change = np.asarray) -> None:
        for attributes, values in self.attributes:
            attributes.update(values)
        self.state.restore(change)

    def _watch(self, compiled: Compiled) -> None:
        if compiled in self.seen:
            return
        if any(
            x.operator.name == "PyFunc" and not hasattr(x.operator, "only_reports")
            for x in compiled.source.ops
        ):
            raise UsageError(
                f"{compiled.name} calls Python, as a Gymnasium environment does, and that cannot be run "
                "twice from one state. Check a method that does not, such as the update."
            )
        self.seen.add(compiled)
        self.state.add((p.name, p) for p in compiled.binding.parameters)

    def _run(self, change: Change) -> Values:
        arguments, keywords = as_tensors(
            (self.arguments, self.keywords), lambda x: Tensor(np.asarray(change(x)))
        )
        result = self.method(*arguments, **keywords)
        private.finish_eager_work()  # where an eager operator's error comes out
        return _flattened(result) | self.state.present()

    def compiled(self, change: Change = np.copy) -> Values:
        self.restore(change)
        with setting(watcher, self._watch):
            found = self._run(change)
        if not self.seen:
            raise UsageError(f"{self.name} ran nothing that is compiled. Decorate it with @msrl.jit.")
        return found

    def eager(self, change: Change = np.copy) -> Values:
        self.restore(change)
        private.reset_eager_mode()
        try:
            with eager.running():
                return self._run(change)
        except Exception as error:
            private.reset_eager_mode()
            raise UsageError(
                f"{self.name} cannot be checked, since it fails in eager mode: {first_line(error)}"
            ) from error

    def rounding(self) -> dict[str, float]:
        """How far each value moves, either way, when every float that goes in moves in its last digits."""
        rng = np.random.default_rng(0)
        nudge = _NUDGE_OF_BFLOAT16 if any(each.wants_bfloat16 for each in self.seen) else _NUDGE
        # An update that all but cancels a Parameter leaves an error in the last digit of its old value.
        self.restore()
        before = {name: x for name, x in self.state.present().items() if x.dtype.kind == "f"}
        moves = {
            name: np.finfo(x.dtype).eps * np.abs(x[np.isfinite(x)]).max(initial=0)
            for name, x in before.items()
        }

        def nudged(x: np.ndarray) -> np.ndarray:
            if x.dtype.kind != "f":
                return x.copy()
            noise = nudge * rng.standard_normal(x.shape) * (x != np.round(x))  # whole numbers may be counts
            return (x * (1 + noise)).astype(x.dtype)

        for run in (self.eager, self.compiled):
            usual = run()
            for name, value in run().items():
                if _difference(value, usual.get(name), 0):
                    raise UsageError(
                        f"{self.name} cannot be checked: two runs from one state differ in {name}. "
                        "A graph draws NumPy's random numbers only once, and MindSpore's have no state. "
                        "Use a RandomStream."
                    )
            for name, value in (item for _ in range(_NUDGES) for item in run(nudged).items()):
                if name in usual and value.shape == usual[name].shape:
                    distance = _distance(value, usual[name])
                    moves[name] = distance[np.isfinite(distance)].max(initial=moves.get(name, 0))
        return moves


def as_tensors(value: Any, convert: Callable[[Any], Tensor]) -> Any:
    """Nested arguments, with `convert` applied to each array and each tensor that is no Parameter."""
    return structures.mapped(
        lambda x: convert(x) if isinstance(x, Tensor | np.ndarray) and not isinstance(x, Parameter) else x,
        value,
    )


def _copied(x: Any) -> Any:
    return np.array(x.asnumpy() if isinstance(x, Tensor) else x)


def check(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Agreement:
    """Run a `@jit` method compiled, and then as plain Python in MindSpore's eager mode, from the same state.

    Raises CheckFailed, which names the first result or Parameter that differs by more than rounding explains.
    Either way, every Parameter is left as it was.
    """
    if not callable(method):
        raise UsageError(
            f"check takes the method itself, as in check(cell.run, x), not a {type(method).__name__}."
        )
    trial = _Trial(method, arguments, keywords)
    try:
        found, expected = trial.compiled(), trial.eager()
        differing = [name for name in expected | found if _difference(found.get(name), expected.get(name), 0)]
        rounding = trial.rounding() if differing else {}
    finally:
        trial.restore()
    engine = "graph" if any(compiled.engine == "graph" for compiled in trial.seen) else "native"
    for name in differing:
        if how := _difference(found.get(name), expected.get(name), _MARGIN * rounding.get(name, 0)):
            raise CheckFailed(
                f"{trial.name} on the {engine} engine differs from eager mode in {name}: {how}."
            )
    return Agreement(engine, len(found) - len(trial.state.saved), len(trial.state.saved))
