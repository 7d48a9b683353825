"""Matches kernels to the hand-tuned routines of the runtime."""

from dataclasses import dataclass, replace

from msrl.engine import ir
from msrl.engine.c.finishes import Finish
from msrl.engine.c.points import coalesced
from msrl.engine.ir import Kernel, Shape, View

_TRANSPOSE_BLOCK = 8


@dataclass
class Struct:
    """It stands for its address."""

    name: str
    fields: list["Argument"]


Argument = View | Struct | int | str


@dataclass
class Routine:
    """A call of `name` at each point of the `outer` axes. A View stands for its address at that point."""

    name: str
    outer: Shape
    arguments: list[Argument]


def _described(finish: Finish | None, out: View) -> Argument:
    if finish is None:
        return 0
    bias = finish.bias and replace(finish.bias, strides=(0,) * len(out.strides))
    gate = finish.gate and replace(finish.gate, strides=out.strides, offset=finish.gate.offset + out.offset)
    return Struct("Finish", [bias or 0, int(finish.rectifies), gate or 0])


def routine_for(kernel: Kernel, fixed: int, finish: Finish | None) -> Routine | None:
    """The routine that computes `kernel`, if any. The first `fixed` axes stay outside it."""
    store = kernel.stores[0]
    out = store.target
    arguments: list[Argument]
    if kernel.routine in ("matmul", "matmul_bfloat16", "dots"):
        a, b = ir.views(store.value)
        sizes, (row, column) = list(kernel.shape[-3:]), out.strides[-3:-1]
        if kernel.routine != "dots":
            arguments = [a, a.strides[-3], a.strides[-1], b, b.strides[-1], out, row, _described(finish, out)]
        else:
            arguments = [a, a.strides[-3], b, b.strides[-2], out, row, column]
        return Routine(kernel.routine, kernel.shape[:-3], [*sizes, *arguments])
    if kernel.routine == "windows":
        return _windows(kernel, fixed, finish)
    if kernel.routine == "sort":
        (keys,) = ir.views(store.value)
        return Routine("sort", kernel.shape[:-1], [kernel.shape[-1], keys, out, kernel.stores[1].target])
    is_copy = len(kernel.stores) == 1 and isinstance(store.value, View) and not store.combine
    return _transposition(coalesced(kernel, fixed), fixed) if is_copy and not kernel.routine else None


def _windows(kernel: Kernel, fixed: int, finish: Finish | None) -> Routine:
    """An axis that the result lacks is summed over. One that b lacks counts rows, and any other is a loop."""
    store = kernel.stores[0]
    out, (a, b), last = store.target, ir.views(store.value), len(kernel.shape) - 1
    outer = max([fixed, *(axis + 1 for axis in range(last) if b.strides[axis] and out.strides[axis])])
    rows = [axis for axis in range(outer, last) if out.strides[axis]]
    steps = [axis for axis in range(outer, last) if not out.strides[axis]]

    def described(axes: list[int]) -> Struct:
        lists = (
            ", ".join(str(x[axis]) for axis in axes) or "0" for x in (kernel.shape, a.strides, out.strides)
        )
        return Struct("Axes", [len(axes), *("{" + each + "}" for each in lists)])

    b_step = b.strides[steps[-1]] if steps else 0
    arguments: list[Argument] = [
        described(rows),
        described(steps),
        kernel.shape[-1],
        a,
        b,
        b_step,
        out,
    ]
    return Routine(
        "windows", kernel.shape[:outer], [*arguments, int(store.initial is None), _described(finish, out)]
    )


def _transposition(kernel: Kernel, fixed: int) -> Routine | None:
    target, (source, *_) = kernel.stores[0].target, ir.views(kernel.stores[0].value)
    if len(kernel.shape) < fixed + 2 or source.indices or target.indices or source.dtype != "float32":
        return None
    if min(kernel.shape[-2:]) < _TRANSPOSE_BLOCK:
        return None
    for rows, columns in ((-2, -1), (-1, -2)):
        if source.strides[columns] == target.strides[rows] == 1:
            sizes = [kernel.shape[rows], kernel.shape[columns]]
            arguments: list[Argument] = [
                source,
                source.strides[rows],
                target,
                target.strides[columns],
            ]
            return Routine("transpose", kernel.shape[:-2], [*sizes, *arguments])
    return None
