"""Finds the maps that a product can apply to its sums while they are still in registers.

Those are a bias, a ReLU and a ReLU's gradient, where the map writes over the product's result.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from msrl.engine import analysis, ir
from msrl.engine.array import FLOAT32
from msrl.engine.ir import Apply, Expr, Kernel, Literal, Statement, View

_WITH_FINISH = ("matmul", "matmul_bfloat16", "windows")
_ZERO = Literal(0.0, FLOAT32)


@dataclass(frozen=True)
class Finish:
    """`struct Finish` of interface.h, in place of the kernel `instead_of`."""

    instead_of: Kernel
    bias: View | None = None
    rectifies: bool = False
    gate: View | None = None


def finishes_in(statements: Sequence[Statement]) -> dict[Statement, Finish]:
    """By product. `statements` run one after the other."""
    found: dict[Statement, Finish] = {}
    for place, product in enumerate(statements):
        if not (isinstance(product, Kernel) and product.routine in _WITH_FINISH):
            continue
        written = set(ir.effects(product).written)
        (result,) = written
        for later in statements[place + 1 :]:
            if not isinstance(later, Kernel):
                break
            effects = ir.effects(later)
            if result in effects.read | effects.written:
                # What else it reads must be ready when the product begins.
                if effects.read & written == {result} and (finish := _as_finish(product, later)):
                    found[product] = finish
                break
            written |= effects.written
    return found


def _as_finish(product: Kernel, kernel: Kernel) -> Finish | None:
    total, store = product.stores[0], kernel.stores[0]
    x, value = store.target, store.value
    if kernel.routine or len(kernel.stores) > 1 or store.combine or x.buffer is not total.target.buffer:
        return None
    is_whole = analysis.covers(total.target, product.shape) and analysis.covers(x, kernel.shape)
    if total.initial is None or not is_whole or x.offset:
        return None
    match value:
        case Apply("select", (Apply("lt", (zero, View() as gate)), kept, otherwise)) if kept == x:
            fits = zero == otherwise == _ZERO and _is_plain(gate, x) and gate.strides == x.strides
            return Finish(kernel, gate=gate) if fits else None
        case Apply("select", (Apply("lt", (tested, zero)), otherwise, kept)) if tested == kept:
            rectifies, value = zero == otherwise == _ZERO, kept
            if not rectifies:
                return None
        case _:
            rectifies = False
    if value == x:
        return Finish(kernel, rectifies=rectifies)
    columns = product.shape[-1 if product.routine == "windows" else -2]
    bias = _bias_in(value, x, kernel.shape, columns)
    return None if bias is None else Finish(kernel, bias, rectifies)


def _is_plain(view: View, result: View) -> bool:
    return view.buffer not in (None, result.buffer) and view.dtype == FLOAT32 and not view.indices


def _bias_in(value: Expr, x: View, shape: ir.Shape, columns: int) -> View | None:
    """What `value` adds to x, if that is one dense row for all rows."""
    if not (isinstance(value, Apply) and value.function == "add" and x in value.arguments):
        return None
    bias = value.arguments[value.arguments[0] == x]
    along_row = tuple(int(stride == 1 and n == columns) for stride, n in zip(x.strides, shape, strict=True))
    fits = isinstance(bias, View) and _is_plain(bias, x) and bias.strides == along_row and any(along_row)
    return bias if fits and isinstance(bias, View) else None
