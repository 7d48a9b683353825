"""What C and CUDA have in common in a kernel: the order of its axes, and the code for one point."""

from collections.abc import Callable
from dataclasses import replace

from msrl.engine import ir
from msrl.engine.c import scalars
from msrl.engine.ir import Buffer, Expr, Kernel, Literal, Role, Store, View


def memory_views(kernel: Kernel) -> list[View]:
    views = dict.fromkeys(ir.accesses(kernel.stores))
    return [view for view in views if view.buffer is None or view.buffer.role is not Role.REGISTER]


def with_axes(kernel: Kernel, axes: list[int], shape: list[int]) -> Kernel:
    stores = ir.rewrite_stores(kernel.stores, lambda v: replace(v, strides=tuple(v.strides[k] for k in axes)))
    return Kernel(tuple(shape), stores, kernel.routine)


def coalesced(kernel: Kernel, fixed: int) -> Kernel:
    """After the first `fixed`, the axes in memory order, merged where every view steps evenly across two."""
    views = memory_views(kernel)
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
    return with_axes(kernel, axes, shape)


def indented(lines: list[str]) -> list[str]:
    return ["  " + line for line in lines]


def function(signature: str, lines: list[str]) -> str:
    return "\n".join([signature + " {", *indented(lines), "}\n"])


def linear(names: list[str], strides: ir.Shape, offset: int) -> str:
    """Σ name * stride + offset, over as many axes as there are names."""
    terms = [name if s == 1 else f"{name} * {s}" for name, s in zip(names, strides, strict=False) if s]
    return " + ".join(terms + [str(offset)] * (offset != 0 or not terms))


class Point:
    """The straight-line code for one point. Equal expressions get one variable."""

    call = staticmethod(scalars.call)

    def __init__(self, pointer: Callable[[Buffer], str], coordinates: list[str]) -> None:
        self.pointer, self.coordinates = pointer, coordinates
        self.lines: list[str] = []
        self.computed: dict[tuple[str, str], str] = {}
        self.loaded: dict[View, str] = {}
        self.products: set[str] = set()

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
        arguments = [self.value(a) for a in expr.arguments]
        if expr.function == "sub" and expr.dtype.kind == "f":
            # A compiler would leave one product unrounded, and x * x - x * x could then be below zero.
            arguments = [f"({x} + 0.0f)" if x in self.products else x for x in arguments]
        key = self.call(expr.function, arguments, expr.dtype), c_type
        if key not in self.computed:
            self.computed[key] = self._bind(*key)
            self.products |= {self.computed[key]} if expr.function == "mul" else set()
        return self.computed[key]

    def store(self, store: Store, accumulator: str | None = None) -> None:
        value, target = self.value(store.value), store.target
        assert target.buffer is not None
        if target.buffer.role is not Role.REGISTER:
            place = accumulator or self.element(target)
            if store.combine:
                old = self._bind(place, scalars.value_type(target.dtype))
                value = self.call(store.combine, [old, value], target.dtype)
            self.lines.append(f"{place} = {value};")
        self.loaded = {
            view: name
            for view, name in self.loaded.items()
            if all(part.buffer is not target.buffer for part in ir.views(view))
        }
        if not store.combine:
            self.loaded[target] = value
