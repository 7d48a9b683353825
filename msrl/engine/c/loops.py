"""Renders a Kernel as the body of a C function: chooses the loop order, and writes loops that vectorise."""

from collections.abc import Callable
from dataclasses import replace

from msrl.engine import analysis, ir
from msrl.engine.c import scalars
from msrl.engine.c.products import LANES
from msrl.engine.ir import Buffer, Expr, Kernel, Literal, Role, Store, View


def _memory_views(kernel: Kernel) -> list[View]:
    views = dict.fromkeys(ir.accesses(kernel.stores))
    return [view for view in views if view.buffer is None or view.buffer.role is not Role.REGISTER]


def _with_axes(kernel: Kernel, axes: list[int], shape: list[int]) -> Kernel:
    stores = ir.rewrite_stores(kernel.stores, lambda v: replace(v, strides=tuple(v.strides[k] for k in axes)))
    return Kernel(tuple(shape), stores, kernel.routine)


def coalesced(kernel: Kernel, fixed: int) -> Kernel:
    """After the first `fixed`, the axes in memory order, merged where every view steps evenly across two."""
    views = _memory_views(kernel)
    order = sorted(
        range(fixed, len(kernel.shape)), key=lambda k: -sum(abs(view.strides[k]) for view in views)
    )
    axes, shape = list(range(fixed)), list(kernel.shape[:fixed])
    for k in order:
        extent = kernel.shape[k]
        if len(axes) > fixed and all(view.strides[axes[-1]] == view.strides[k] * extent for view in views):
            axes[-1], shape[-1] = k, shape[-1] * extent
        elif extent > 1:
            axes.append(k)
            shape.append(extent)
    return _with_axes(kernel, axes, shape)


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
    for view in _memory_views(kernel):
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
    return _with_axes(kernel, axes, [kernel.shape[k] for k in axes]), not _is_serial(kernel, inner)


def _indented(lines: list[str]) -> list[str]:
    return ["  " + line for line in lines]


def _loop(variable: str, extent: int, body: list[str], vector: bool = False, step: int = 1) -> list[str]:
    head = f"for (long {variable} = 0; {variable} < {extent}; {variable} += {step}) {{"
    return [*(["#pragma omp simd"] if vector else []), head, *_indented(body), "}"]


def linear(names: list[str], strides: ir.Shape, offset: int) -> str:
    """Σ name * stride + offset, over as many axes as there are names."""
    terms = [name if s == 1 else f"{name} * {s}" for name, s in zip(names, strides, strict=False) if s]
    return " + ".join(terms + [str(offset)] * (offset != 0 or not terms))


class _Point:
    """The straight-line code for one point. Equal expressions get one variable."""

    def __init__(self, pointer: Callable[[Buffer], str], coordinates: list[str]) -> None:
        self.pointer, self.coordinates = pointer, coordinates
        self.lines: list[str] = []
        self.computed: dict[tuple[str, str], str] = {}
        self.loaded: dict[View, str] = {}

    def _bind(self, text: str, c_type: str) -> str:
        self.lines.append(f"const {c_type} v{len(self.lines)} = {text};")
        return f"v{len(self.lines) - 1}"

    def address(self, view: View) -> str:
        picked = "".join(f" + {self.value(index)} * {step}L" for index, step in view.indices)
        return linear(self.coordinates, view.strides, view.offset) + picked

    def element(self, view: View) -> str:
        if view.buffer is None:  # in 32 bits throughout, or the loop would compute it in half-empty vectors
            return linear([f"(int32_t){name}" for name in self.coordinates], view.strides, view.offset)
        return f"{self.pointer(view.buffer)}[{self.address(view)}]"

    def value(self, expr: Expr) -> str:
        c_type = scalars.value_type(expr.dtype)
        if isinstance(expr, Literal):
            return scalars.literal(expr)
        if isinstance(expr, View):
            if expr not in self.loaded:
                self.loaded[expr] = self._bind(self.element(expr), c_type)
            return self.loaded[expr]
        key = scalars.call(expr.function, [self.value(a) for a in expr.arguments], expr.dtype), c_type
        if key not in self.computed:
            self.computed[key] = self._bind(*key)
        return self.computed[key]

    def store(self, store: Store, accumulator: str | None = None) -> None:
        value, target = self.value(store.value), store.target
        assert target.buffer is not None
        if target.buffer.role is not Role.REGISTER:
            place = accumulator or self.element(target)
            if store.combine:
                old = self._bind(place, scalars.value_type(target.dtype))
                value = scalars.call(store.combine, [old, value], target.dtype)
            self.lines.append(f"{place} = {value};")
        self.loaded = {
            view: name
            for view, name in self.loaded.items()
            if all(part.buffer is not target.buffer for part in ir.views(view))
        }
        if not store.combine:
            self.loaded[target] = value


def render_loops(kernel: Kernel, given: list[str], pointer: Callable[[Buffer], str]) -> list[str]:
    """Loops over the kernel's axes, but for the first ones, whose coordinates the variables `given` hold."""
    kernel, vector = _arranged(kernel, len(given))
    names = given + [f"i{k}" for k in range(len(given), len(kernel.shape))]
    # A reduction along the innermost axis gets an accumulator for each lane. The lanes are spelled out, and
    # folded in a fixed order, so that the sum does not depend on what the compiler makes of the loop.
    across = [s for s in kernel.stores if vector and s.initial is not None and not s.target.strides[-1]]

    def point(coordinates: list[str]) -> list[str]:
        code = _Point(pointer, coordinates)
        for store in kernel.stores:
            code.store(store, f"lanes{across.index(store)}[l]" if store in across else None)
        return code.lines

    if across:
        lines = _reducing_loop(kernel, across, point, _Point(pointer, names[:-1]))
    else:
        lines = _loop(names[-1], kernel.shape[-1], point(names), vector) if names != given else point(names)
    for name, extent in reversed(list(zip(names, kernel.shape, strict=True))[len(given) : -1]):
        lines = _loop(name, extent, lines)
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
    kernel: Kernel, reductions: list[Store], point: Callable[[list[str]], list[str]], outer: _Point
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
