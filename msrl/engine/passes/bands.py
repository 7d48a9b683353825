"""Finds runs of kernels that threads can share with no waiting between them.

Cut along the batch, a whole forward pass is such a run: each thread's rows of one layer need only its own
rows of the layer before, which are still in its cache.
"""

from msrl.engine import ir
from msrl.engine.ir import Band, Buffer, Kernel, Program, Role, Statement, View
from msrl.engine.passes.grouping import Group, grouped

_WORTH_A_THREAD = 2_500  # nanoseconds; a handover costs half a microsecond, and moving data costs more
_COSTLY = {"exp": 8, "log": 12, "tanh": 10, "sqrt": 5, "div": 3, "sin": 20, "cos": 20}


def _operations(expr: ir.Expr) -> int:
    if isinstance(expr, ir.Apply):
        return _COSTLY.get(expr.function, 1) + sum(map(_operations, expr.arguments))
    return 1


def _nanoseconds(kernel: Kernel) -> float:
    """A rough guess, which only decides whether threads are worth asking."""
    if kernel.routine in ("matmul", "dots"):
        return kernel.size / 50
    return kernel.size * sum(1 + _operations(store.value) for store in kernel.stores) / 50


def _step(kernel: Kernel, view: View, parts: int) -> int | None:
    """The distance between the parts' addresses, if part p stays in the p-th piece of each period."""
    rows = kernel.shape[0] // parts
    step = view.strides[0] * rows
    if view.indices or step <= 0 or min(view.strides) < 0:
        return None
    period = step * parts
    extents = (rows, *kernel.shape[1:])
    reach = sum((n - 1) * stride for n, stride in zip(extents, view.strides, strict=True) if stride % period)
    return step if view.offset % period + reach < step else None


def _parts_are_apart(groups: list[Group], buffers: set[Buffer], parts: int) -> bool:
    steps: dict[Buffer | None, int | None] = {}
    for group in groups:
        for kernel, view in group.accesses({b for b in buffers if b.role is not Role.REGISTER}):
            step = _step(kernel, view, parts)
            if step is None or steps.setdefault(view.buffer, step) != step:
                return False
    return True


def _can_split(group: Group, parts: int) -> bool:
    if not group.kernels:
        return False
    kernel = group.kernels[0]
    if kernel.routine in ("scan", "sort") or not kernel.shape or kernel.shape[0] % parts:
        return False
    return _parts_are_apart([group], group.written, parts)


def form_bands(program: Program, parts: int) -> None:
    for block in ir.all_blocks(program.body):
        _form_bands_in(block, parts)


def _form_bands_in(block: list[Statement], parts: int) -> None:
    splits = {statement for statement in block if _can_split(Group.of(statement), parts)}

    def can_join(group: Group, new: Group) -> bool:
        both_split = group.statements[0] in splits and new.statements[0] in splits
        return both_split and _parts_are_apart([group, new], group.shared(new), parts)

    def worthwhile(group: Group) -> bool:
        return group.statements[0] in splits and sum(map(_nanoseconds, group.kernels)) >= _WORTH_A_THREAD

    groups = grouped(block, can_join, hoist=lambda new: new.statements[0] not in splits)
    if any(map(worthwhile, groups)):
        block[:] = [s for g in groups for s in ([Band(parts, g.kernels)] if worthwhile(g) else g.statements)]
