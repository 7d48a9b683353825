"""Finds runs of kernels that threads can share with no waiting between them.

Cut along the batch, a whole forward pass is such a run: each thread's rows of one layer need only its own
rows of the layer before, which are still in its cache.
"""

from msrl.engine import ir
from msrl.engine.analysis import parts_are_apart
from msrl.engine.ir import Band, Kernel, Program, Statement
from msrl.engine.passes.grouping import Group, grouped

_WORTH_A_THREAD = 2_500  # nanoseconds; a handover costs half a microsecond, and moving data costs more
_COSTLY = {"exp": 8, "log": 12, "tanh": 10, "sqrt": 5, "div": 3, "sin": 20, "cos": 20}


def _operations(expr: ir.Expr) -> int:
    if isinstance(expr, ir.Apply):
        return _COSTLY.get(expr.function, 1) + sum(map(_operations, expr.arguments))
    return 1


def _nanoseconds(kernel: Kernel) -> float:
    """A rough guess, which only decides whether threads are worth asking."""
    if kernel.routine:  # a matrix product
        return kernel.size / 50
    return kernel.size * sum(1 + _operations(store.value) for store in kernel.stores) / 50


def _can_split(group: Group, parts: int) -> bool:
    if not group.kernels:
        return False
    kernel = group.kernels[0]
    if kernel.routine in ("scan", "sort") or not kernel.shape or kernel.shape[0] % parts:
        return False
    return parts_are_apart([kernel], group.effects.written, parts)


def form_bands(program: Program, parts: int) -> None:
    for block in ir.all_blocks(program.body):
        _form_bands_in(block, parts)


def _form_bands_in(block: list[Statement], parts: int) -> None:
    splits = {statement for statement in block if _can_split(Group.of(statement), parts)}

    def can_join(group: Group, new: Group) -> bool:
        both_split = group.statements[0] in splits and new.statements[0] in splits
        return both_split and parts_are_apart(group.kernels + new.kernels, group.conflicts(new), parts)

    def worthwhile(group: Group) -> bool:
        return group.statements[0] in splits and sum(map(_nanoseconds, group.kernels)) >= _WORTH_A_THREAD

    groups = grouped(block, can_join, hoist=lambda new: new.statements[0] not in splits)
    if any(map(worthwhile, groups)):
        block[:] = [s for g in groups for s in ([Band(parts, g.kernels)] if worthwhile(g) else g.statements)]
