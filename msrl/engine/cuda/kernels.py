"""Renders a Kernel as the body of a device function, which a `team` of blocks runs."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from msrl.engine import ir
from msrl.engine.c import scalars
from msrl.engine.c.points import Point, indented, linear
from msrl.engine.cuda import spreading
from msrl.engine.cuda.spreading import BUSY_BLOCKS, THREADS, Bounds, Spread
from msrl.engine.ir import Buffer, Kernel, Shape, View

Pointer = Callable[[Buffer], str]

# NVRTC has no -fwrapv, and the random streams count on integers that wrap around.
_WRAPPING = {
    "add": "(uint64_t){0} + {1}",
    "sub": "(uint64_t){0} - {1}",
    "mul": "(uint64_t){0} * {1}",
    "neg": "-(uint64_t){0}",
    "abs": "{0} < 0 ? -(uint64_t){0} : {0}",
}


class _Point(Point):
    @staticmethod
    def call(function: str, arguments: list[str], dtype: np.dtype) -> str:
        if dtype.kind in "iu" and function in _WRAPPING:
            return _WRAPPING[function].format(*arguments)
        return scalars.call(function, arguments, dtype)


class _Counting:
    """Counts in 32 bits, which a card does twice as fast, wherever all points and addresses fit."""

    def __init__(self, kernel: Kernel) -> None:
        sizes = [view.buffer.size for view in ir.accesses(kernel.stores) if view.buffer]
        self.type = "int32_t" if max([kernel.size, *sizes]) < 1 << 30 else "int64_t"

    def loop(self, name: str, first: str, count: int, step: str | int, body: list[str]) -> list[str]:
        head = f"for (u{self.type} {name} = {first}; {name} < {count}; {name} += {step}) {{"
        return [head, *indented(body), "}"]

    def coordinates(self, number: str, shape: Shape, first: int = 0) -> list[str]:
        """Declares the coordinates of the point with that row-major number, as i0 or from i{first} on."""
        lines = []
        for axis, extent in enumerate(shape):
            inner = math.prod(shape[axis + 1 :])
            value = number + (f" / {inner}" if inner > 1 else "") + (f" % {extent}" if axis else "")
            lines.append(f"const {self.type} i{first + axis} = {value};")
        return lines


def _names(count: int) -> list[str]:
    return [f"i{axis}" for axis in range(count)]


def render_kernel(kernel: Kernel, bounds: Bounds, pointer: Pointer) -> list[str]:
    if spreading.is_product(kernel):
        return _product(kernel, pointer)
    if kernel.routine == "sort":
        (keys,), n = ir.views(kernel.stores[0].value), kernel.shape[-1]
        rows = [_place(view, [], pointer) for view in (keys, *(store.target for store in kernel.stores))]
        return [f"sort(team, {kernel.size // n}, {n}, {', '.join(rows)});"]
    spread = spreading.spread(kernel, bounds)
    if spreading.is_sum(kernel):
        return _sum(spread, pointer)
    if (index := spread.rising) is None:
        return _in_order(spread, pointer)
    test = f"if (is_rising({_place(index, [], pointer)}, {index.strides[0]}, {spread.terms[0]})) {{"
    as_map, by_buckets = _in_order(Spread(spread.kernel), pointer), _in_order(spread, pointer)
    return [test, *indented(as_map), "} else {", *indented(by_buckets), "}"]


def _place(view: View, names: list[str], pointer: Pointer) -> str:
    assert view.buffer is not None
    return f"{pointer(view.buffer)} + {linear(names, view.strides, view.offset)}"


def _product(kernel: Kernel, pointer: Pointer) -> list[str]:
    side, count = spreading.tile_side(kernel), _Counting(kernel)
    out, (a, b), (m, n, k) = kernel.stores[0].target, ir.views(kernel.stores[0].value), kernel.shape[-3:]
    tiles = spreading.tiles(kernel, side)
    *batch, row, column = _names(len(tiles))
    corner = [*batch, f"{row} * {side}", f"{column} * {side}"]
    arguments = (
        f"{{{_place(a, corner, pointer)}, {a.strides[-3]}, {a.strides[-1]}, {m} - {corner[-2]}}}",
        f"{{{_place(b, corner, pointer)}, {b.strides[-2]}, {b.strides[-1]}, {n} - {corner[-1]}}}",
        f"{k}, {_place(out, corner, pointer)}, {out.strides[-3]}",
    )
    routine = f"tile<{side}>" if kernel.routine == "matmul" else "tile_on_tensor_cores"
    body = [*count.coordinates("job", tiles), f"{routine}({', '.join(arguments)});"]
    return count.loop("job", "team.rank", math.prod(tiles), "team.size", body)


def _sum(spread: Spread, pointer: Pointer) -> list[str]:
    point = _Point(pointer, _names(len(spread.kernel.shape)))
    (store,), count, lanes = spread.kernel.stores, _Counting(spread.kernel), spread.lanes
    assert store.initial is not None and store.combine
    kind, points, at_once = scalars.value_type(store.target.dtype), math.prod(spread.points), THREADS // lanes
    point.store(store, "total")
    term = [*count.coordinates("term", spread.terms), *point.lines]
    lane, place = (
        (f"% {lanes}", f"/ {lanes}") if spread.lanes_are_neighbours else (f"/ {at_once}", f"% {at_once}")
    )
    both = point.call(store.combine, ["a", "b"], store.target.dtype)
    combine = f"[]({kind} a, {kind} b) -> {kind} {{ return {both}; }}"
    fold = f"total = fold<{lanes}, {1 if spread.lanes_are_neighbours else at_once}>(total, lane, {combine});"
    body = [
        f"const u{count.type} lane = threadIdx.x {lane}, point = job * {at_once} + threadIdx.x {place};",
        *count.coordinates("point", spread.points, spread.serial),
        f"{kind} total = {scalars.literal(store.initial)};",
        f"if (point < {points})",
        *indented(["#pragma unroll 4", *count.loop("term", "lane", math.prod(spread.terms), lanes, term)]),
        *([fold] if lanes > 1 else []),
        f"if (point < {points} && lane == 0) {point.element(store.target)} = total;",
    ]
    return count.loop("job", "team.rank", spreading.ceil_div(points, at_once), "team.size", body)


def _in_order(spread: Spread, pointer: Pointer) -> list[str]:
    """A map, a scan or a scatter."""
    kernel, count, points = spread.kernel, _Counting(spread.kernel), math.prod(spread.points)
    first, point = kernel.stores[0], _Point(pointer, _names(len(kernel.shape)))
    body = count.coordinates(
        f"thread % {points}" if spread.buckets > 1 else "thread", spread.points, spread.serial
    )
    if kernel.routine == "scan":  # what the point before has written stays in a register
        (before,) = (view for view in ir.loads(first) if view.buffer is first.target.buffer)
        start = point.element(replace(before, strides=(0, *before.strides[1:])))
        body.append(f"{scalars.value_type(before.dtype)} running = {start};")
        point.loaded[before] = "running"
    if spread.buckets > 1:
        address = f"(u{count.type})({point.address(first.target)})"
        point.lines.append(f"if ({address} % {spread.buckets} != thread / {points}) continue;")
    for store in kernel.stores:
        point.store(store)
    if kernel.routine == "scan":
        point.lines.append(f"running = {point.loaded[first.target]};")
    if spread.serial:
        term = [*count.coordinates("term", spread.terms), *point.lines]
        body += ["#pragma unroll 4", *count.loop("term", "0", math.prod(spread.terms), 1, term)]
    else:
        body += point.lines
    # Where a thread has many points, unrolling lets it wait for several loads at once.
    unroll = 4 if spread.threads > 4 * BUSY_BLOCKS * THREADS and not spread.serial else 1
    loop = count.loop("thread", "team.thread()", spread.threads, "team.threads()", body)
    return [f"#pragma unroll {unroll}", *loop]
