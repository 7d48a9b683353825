"""Renders a Kernel as the body of a C function: chooses the loop order, and writes loops that vectorise."""

from collections.abc import Callable
from dataclasses import replace

from msrl.engine import analysis, ir
from msrl.engine.c import scalars
from msrl.engine.c.points import Point, coalesced, indented, memory_views, with_axes
from msrl.engine.c.products import LANES
from msrl.engine.ir import Buffer, Kernel, Store, View

_WIDEST_SHUFFLED = 4  # the stride up to which a compiler loads whole vectors, and shuffles them
_OPERATIONS_FOR_A_STRIDE = 4  # that repay filling a vector one element at a time


class _StridedPoint(Point):
    """Hides each wide stride of the innermost loop from the compiler."""

    def address(self, view: View) -> str:
        if abs(stride := view.strides[-1]) <= _WIDEST_SHUFFLED:
            return super().address(view)
        others = super().address(replace(view, strides=(*view.strides[:-1], 0)))
        return f"{others} + {self.coordinates[-1]} * (one * {stride})"


def _hides_strides(kernel: Kernel) -> bool:
    wide = sum(abs(view.strides[-1]) > _WIDEST_SHUFFLED for view in memory_views(kernel))
    operations = sum(ir.count_operations(store.value) for store in kernel.stores)
    return 0 < wide * _OPERATIONS_FOR_A_STRIDE <= operations


def _is_serial(kernel: Kernel, axis: int) -> bool:
    """Whether two points along `axis` may touch the same element, other than by a reduction."""
    if kernel.routine == "scan" and axis == len(kernel.shape) - 1:
        return True
    return any(s.target.indices and analysis.may_repeat_along(s.target, axis) for s in kernel.stores)


def _cost_as_innermost(kernel: Kernel, axis: int) -> float:
    """Roughly, cycles for each point."""
    extent = kernel.shape[axis]
    lanes = 1 if _is_serial(kernel, axis) else min(LANES, 1 << (extent.bit_length() - 1))
    cost = (1 + sum(ir.count_operations(store.value) for store in kernel.stores)) / lanes + 2 / extent
    for view in memory_views(kernel):
        dense = view.strides[axis] in (0, 1) and not any(index.strides[axis] for index, _ in view.indices)
        cost += 1 / lanes if dense or view.buffer is None else 1
    return cost + sum(
        12 / extent for store in kernel.stores if store.combine and not store.target.strides[axis]
    )


def _arranged(kernel: Kernel, fixed: int) -> tuple[Kernel, bool]:
    """The kernel with its axes in loop order, and whether the innermost may run in vectors."""
    if kernel.routine != "scan":
        kernel = coalesced(kernel, fixed)
    if len(kernel.shape) == fixed:
        return kernel, False
    inner = min(reversed(range(fixed, len(kernel.shape))), key=lambda axis: _cost_as_innermost(kernel, axis))
    axes = [k for k in range(len(kernel.shape)) if k != inner] + [inner]
    return with_axes(kernel, axes, [kernel.shape[k] for k in axes]), not _is_serial(kernel, inner)


def _loop(variable: str, extent: int, body: list[str], vector: bool = False, step: int = 1) -> list[str]:
    head = f"for (long {variable} = 0; {variable} < {extent}; {variable} += {step}) {{"
    return [*(["#pragma omp simd"] if vector else []), head, *indented(body), "}"]


def render_loops(kernel: Kernel, given: list[str], pointer: Callable[[Buffer], str]) -> list[str]:
    """Loops over the kernel's axes, but for the first ones, whose coordinates the variables `given` hold."""
    kernel, vector = _arranged(kernel, len(given))
    names = given + [f"i{k}" for k in range(len(given), len(kernel.shape))]
    # A reduction along the innermost axis gets an accumulator for each lane. The lanes are spelled out, and
    # folded in a fixed order, so that the sum does not depend on what the compiler makes of the loop.
    across = [s for s in kernel.stores if vector and s.initial is not None and not s.target.strides[-1]]

    hides_strides = vector and _hides_strides(kernel)

    def point(coordinates: list[str]) -> list[str]:
        code = (_StridedPoint if hides_strides else Point)(pointer, coordinates)
        for store in kernel.stores:
            code.store(store, f"lanes{across.index(store)}[l]" if store in across else None)
        return code.lines

    if across:
        lines = _reducing_loop(kernel, across, point, Point(pointer, names[:-1]))
    else:
        lines = _loop(names[-1], kernel.shape[-1], point(names), vector) if names != given else point(names)
    for name, extent in reversed(list(zip(names, kernel.shape, strict=True))[len(given) : -1]):
        lines = _loop(name, extent, lines)
    if hides_strides:
        lines = ["UNKNOWN_ONE(one);", *lines]
    for store in kernel.stores:
        if store.initial is not None and not (store in across and 0 not in store.target.strides[:-1]):
            extents = (
                n if stride else 1 for n, stride in zip(kernel.shape, store.target.strides, strict=True)
            )
            lines = (
                render_loops(Kernel(tuple(extents), [Store(store.target, store.initial)]), given, pointer)
                + lines
            )
    return lines


def _reducing_loop(
    kernel: Kernel, reductions: list[Store], point: Callable[[list[str]], list[str]], outer: Point
) -> list[str]:
    extent = kernel.shape[-1]
    width = min(LANES, 1 << (extent.bit_length() - 1))
    whole = extent - extent % width
    lines = []
    for k, store in enumerate(reductions):
        assert store.initial is not None
        lines.append(f"{scalars.value_type(store.target.dtype)} lanes{k}[{width}];")
        lines += _loop("l", width, [f"lanes{k}[l] = {scalars.literal(store.initial)};"], vector=True)
    lines += _loop("j", whole, _loop("l", width, point([*outer.coordinates, "(j + l)"]), True), step=width)
    if extent > whole:
        lines += _loop("l", extent - whole, point([*outer.coordinates, f"({whole} + l)"]), vector=True)
    for k, store in enumerate(reductions):
        combine, dtype, place = store.combine or "", store.target.dtype, outer.element(store.target)
        for half in (width >> shift for shift in range(1, width.bit_length())):
            fold = scalars.call(combine, [f"lanes{k}[l]", f"lanes{k}[l + {half}]"], dtype)
            lines += _loop("l", half, [f"lanes{k}[l] = {fold};"], vector=half > 2)
        partial = 0 in store.target.strides[:-1]
        total = scalars.call(combine, [place, f"lanes{k}[0]"], dtype) if partial else f"lanes{k}[0]"
        lines.append(f"{place} = {total};")
    return lines
