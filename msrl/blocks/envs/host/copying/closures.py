"""Copies of the functions that an environment holds, which `deepcopy` would leave tied to the original."""

import contextlib
import copy
import dis
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from msrl.blocks.envs.host.layers import is_instance

_LIBRARIES = {"numpy", "scipy", "pandas", "torch", "jax", "mindspore", "gymnasium", *sys.stdlib_module_names}
_DEQUE_WRITES = {"append", "appendleft", "extend", "extendleft", "pop", "popleft", "rotate", "clear"}
_REORDERS = {"SWAP", "ROT_THREE", "ROT_FOUR"}


def is_from_library(definition: Any) -> bool:
    """Whether a class or a function is of a package whose own way of being copied is known to be right."""
    return str(getattr(definition, "__module__", "")).partition(".")[0] in _LIBRARIES


class _Globals(dict[str, Any]):
    """A module's variables as they are at each moment, but for the few that a copy has of its own."""

    def __init__(self, module: dict[str, Any]) -> None:
        super().__init__({key: module[key] for key in ("__builtins__", "__name__") if key in module})
        self.module = module

    def __missing__(self, name: str) -> Any:
        return self.module[name]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _cells(function: FunctionType) -> dict[str, CellType]:
    """The variables of enclosing functions that have a value yet."""
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            cell.cell_contents  # noqa: B018
            cells[name] = cell
    return cells


def _globals_read(function: FunctionType) -> dict[str, Any]:
    names = {each.argval for each in _instructions(function.__code__) if each.opname == "LOAD_GLOBAL"}
    found = {}
    for name in sorted(names):
        with contextlib.suppress(KeyError):
            found[name] = function.__globals__[name]
    return found


def _is_changed_by(steps: list[dis.Instruction]) -> bool:
    """Whether the instructions that follow the loading of a container write into it."""
    if steps[0].opname in ("LOAD_METHOD", "LOAD_ATTR"):
        return steps[0].argval in _DEQUE_WRITES
    above, last = 0, ""  # how many values lie over it on the stack
    for step in steps:
        above += dis.stack_effect(step.opcode, step.arg, jump=False)
        if above < 0:  # `x[i] = v` takes one value from beneath it, and `x[i] += v` reorders the stack first
            return step.opname in ("STORE_SUBSCR", "STORE_SLICE") and (above == -2 or last in _REORDERS)
        last = step.opname
    return False


def _state_cells(function: FunctionType) -> list[CellType]:
    """The variables in which a closure remembers something from call to call."""
    steps, cells = list(_instructions(function.__code__)), _cells(function)
    changed = {step.argval for step in steps if step.opname == "STORE_DEREF"}
    for at, step in enumerate(steps):
        if step.opname == "LOAD_DEREF" and step.argval in cells:
            is_call = steps[at + 1].opname in ("LOAD_METHOD", "LOAD_ATTR")
            kinds = deque if is_call else (deque, dict, list, np.ndarray)  # a list that grows is a shared log
            if isinstance(cells[step.argval].cell_contents, kinds) and _is_changed_by(steps[at + 1 :]):
                changed.add(step.argval)
    return [cell for name, cell in cells.items() if name in changed]


class Closures:
    """The functions among an environment's `parts` that refer to a part, or have a state.

    Whatever else a function refers to, such as a schedule or the agent, its copies share.
    """

    def __init__(self, parts: dict[int, Any]) -> None:
        self._parts = parts
        self._is_tied: dict[int, bool] = {}
        self._tied: list[FunctionType] = []
        self._state: set[int] = set()
        for part in parts.values():
            if isinstance(part, FunctionType):
                self._belongs(part)

    def _belongs(self, value: Any) -> bool:
        """Whether each copy of the environment needs a `value` of its own."""
        if isinstance(value, FunctionType):
            if id(value) not in self._is_tied:
                self._is_tied[id(value)] = False  # for a function that calls itself
                self._is_tied[id(value)] = self._examine(value)
            return self._is_tied[id(value)]
        if isinstance(value, MethodType):
            return self._belongs(value.__self__)
        if id(value) in self._parts:
            return True
        held = value.values() if isinstance(value, dict) else getattr(value, "__dict__", {}).values()
        held = value if isinstance(value, list | tuple) else held
        is_object = not isinstance(value, type | ModuleType)
        return is_object and any(id(each) in self._parts and is_instance(each) for each in held)

    def _examine(self, function: FunctionType) -> bool:
        if is_from_library(function) and not function.__closure__:
            return False
        state = [] if is_from_library(function) else _state_cells(function)
        self._state.update(map(id, state))
        used = [cell.cell_contents for cell in _cells(function).values()]
        used += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        is_tied = any([self._belongs(each) for each in (*used, *_globals_read(function).values())])
        if is_tied or state:
            self._tied.append(function)
        return is_tied or bool(state)

    @contextlib.contextmanager
    def copied(self, memo: dict[int, Any]) -> Iterator[None]:
        """A `deepcopy` with `memo` within this gets new functions. They are filled last, for cycles."""
        cells: dict[int, tuple[CellType, CellType]] = {}
        for old in self._tied:
            for cell in _cells(old).values():
                if id(cell) in self._state or self._belongs(cell.cell_contents):
                    cells.setdefault(id(cell), (cell, CellType()))
            closure = tuple(
                cells[id(cell)][1] if id(cell) in cells else cell for cell in old.__closure__ or ()
            )
            has_own = any(map(self._belongs, _globals_read(old).values()))
            scope = _Globals(old.__globals__) if has_own else old.__globals__
            memo[id(old)] = FunctionType(old.__code__, scope, old.__name__, None, closure)
        yield
        for old_cell, new_cell in cells.values():
            new_cell.cell_contents = copy.deepcopy(old_cell.cell_contents, memo)
        for old in self._tied:
            self._fill(
                memo[id(old)], old, lambda each: copy.deepcopy(each, memo) if self._belongs(each) else each
            )

    def _fill(self, new: FunctionType, old: FunctionType, own: Callable[[Any], Any]) -> None:
        vars(new).update(vars(old))
        new.__defaults__ = tuple(map(own, old.__defaults__ or ()))
        new.__kwdefaults__ = {name: own(value) for name, value in (old.__kwdefaults__ or {}).items()}
        read = _globals_read(old).items()
        new.__globals__.update({name: own(value) for name, value in read if self._belongs(value)})
