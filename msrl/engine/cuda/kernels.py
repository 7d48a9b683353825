"""Renders a Kernel as the body of a device function, which runs one `job` of it in one block."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from msrl.engine import ir
from msrl.engine.c import scalars
from msrl.engine.c.points import Point, indented, linear
from msrl.engine.cuda import spreading
from msrl.engine.cuda.spreading import THREADS, Bounds, Spread
from msrl.engine.ir import Buffer, Kernel, Shape, View

Pointer = Callable[[Buffer], str]

_MOST_ROUNDS, _MOST_LOADS = 8, 32  # that a thread has in registers at once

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


@dataclass(frozen=True)
class _Share:
    """A job's share of a kernel: one of a chain's `parts`, or else every so many of its points."""

    kernel: Kernel
    parts: Shape
    jobs: int  # that share what is not cut

    @property
    def type(self) -> str:
        """32 bits, in which a card counts twice as fast, wherever all points and addresses fit."""
        sizes = [view.buffer.size for view in ir.accesses(self.kernel.stores) if view.buffer]
        return "int32_t" if max([self.kernel.size, *sizes]) < 1 << 30 else "int64_t"

    @property
    def rank(self) -> str:
        return "job" if self.jobs > 1 else "0"

    def loop(self, name: str, first: str, count: int, step: int, body: list[str], unroll: int) -> list[str]:
        """`first` is below `step`. A known number of rounds lets the compiler start their loads together."""
        whole, rest = divmod(count, step)
        if whole and rest and unroll > 2:  # a test in each round would keep their loads apart
            last = [f"if (const u{self.type} {name} = {first} + {whole * step}; {name} < {count}) {{"]
            return [*self.loop(name, first, whole * step, step, body, unroll), *last, *indented(body), "}"]
        rounds = f"for (u{self.type} round = 0; round < {whole + bool(rest)}; round++) {{"
        head = [f"const u{self.type} {name} = {first} + round * {step};"]
        head += [f"if ({name} >= {count}) break;"] if rest else []
        return [f"#pragma unroll {unroll}", rounds, *indented(head + body), "}"]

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


def render_kernel(kernel: Kernel, parts: Shape, jobs: int, bounds: Bounds, pointer: Pointer) -> list[str]:
    """`jobs` is the number of `parts`, if there are any."""
    if kernel.routine == "sort":
        (keys,), n = ir.views(kernel.stores[0].value), kernel.shape[-1]
        rows = [_place(view, [], pointer) for view in (keys, *(store.target for store in kernel.stores))]
        return [f"sort<{kernel.size // n}, {n}>(job, {'gridDim.x' if jobs > 1 else 1}, {', '.join(rows)});"]
    share = _Share(kernel, parts, 1 if parts else jobs)
    head = [f"ASSUME(job < {jobs});", *share.coordinates("job", parts)]
    if spreading.is_product(kernel):
        return head + _product(share, pointer)
    spread = spreading.spread(kernel, bounds, len(parts), in_one_block=share.jobs == 1)
    if spreading.is_sum(kernel):
        return head + _sum(spread, share, pointer)
    if (index := spread.rising) is None:
        return head + (_in_order if spread.serial else _map)(spread, share, pointer)
    test = f"if (is_rising({_place(index, [], pointer)}, {index.strides[0]}, {spread.terms[0]})) {{"
    as_map, by_buckets = _map(Spread(spread.kernel), share, pointer), _in_order(spread, share, pointer)
    return [*head, test, *indented(as_map), "} else {", *indented(by_buckets), "}"]


def _place(view: View, names: list[str], pointer: Pointer) -> str:
    assert view.buffer is not None
    return f"{pointer(view.buffer)} + {linear(names, view.strides, view.offset)}"


def _side(view: View, shape: Shape, axis: int, corner: list[str], pointer: Pointer) -> str:
    """A `Side` of tiles.h, whose lines go along `axis`."""
    along_sum = view.strides[-1] == 1
    dense = len(shape) + (-1 if along_sum else axis)
    others = [stride for k, stride in enumerate(view.strides) if k != dense and shape[k] > 1]
    in_fours = view.strides[dense] == 1 and not any(x % 4 for x in (view.offset, shape[dense], *others))
    kind = f"Side<{str(along_sum).lower()}, {str(in_fours).lower()}>"
    lines = f"{shape[axis]} - {corner[axis + 1]}"
    return f"{kind}{{{_place(view, corner, pointer)}, {view.strides[axis]}, {view.strides[-1]}, {lines}}}"


def _product(share: _Share, pointer: Pointer) -> list[str]:
    kernel, cut = share.kernel, len(share.parts)
    out, (a, b), shape = kernel.stores[0].target, ir.views(kernel.stores[0].value), kernel.shape
    rows, columns = spreading.tile_of(kernel.routine, shape[cut:], in_one_block=share.jobs == 1)
    tiles = spreading.tiles(shape[cut:], (rows, columns))
    *batch, row, column = _names(cut + len(tiles))
    corner = [*batch, f"{row} * {rows}", f"{column} * {columns}"]
    sides = _side(a, shape, -3, corner, pointer), _side(b, shape, -2, corner, pointer)
    routine = f"tile<{rows}, {columns}>" if kernel.routine == "matmul" else "tile_on_tensor_cores"
    call = f"{routine}({', '.join(sides)}, {shape[-1]}, {_place(out, corner, pointer)}, {out.strides[-3]});"
    body = [*share.coordinates("place", tiles, cut), call]
    return share.loop("place", share.rank, math.prod(tiles), share.jobs, body, unroll=1)


def _sum(spread: Spread, share: _Share, pointer: Pointer) -> list[str]:
    point = _Point(pointer, _names(len(spread.kernel.shape)))
    (store,), lanes = spread.kernel.stores, spread.lanes
    assert store.initial is not None and store.combine
    kind, points, at_once = scalars.value_type(store.target.dtype), math.prod(spread.points), THREADS // lanes
    point.store(store, "total")
    term = [*share.coordinates("term", spread.terms, spread.cut), *point.lines]
    lane, place = (
        (f"% {lanes}", f"/ {lanes}") if spread.lanes_are_neighbours else (f"/ {at_once}", f"% {at_once}")
    )
    both = point.call(store.combine, ["a", "b"], store.target.dtype)
    combine = f"[]({kind} a, {kind} b) -> {kind} {{ return {both}; }}"
    fold = f"total = fold<{lanes}, {1 if spread.lanes_are_neighbours else at_once}>(total, lane, {combine});"
    together = max(_MOST_LOADS // max(len(_inputs(spread.kernel)), 1), 4)
    exists = f"point < {points}" if points % at_once else "true"
    body = [
        f"const u{share.type} lane = threadIdx.x {lane}, point = batch * {at_once} + threadIdx.x {place};",
        *share.coordinates("point", spread.points, spread.cut + spread.serial),
        f"{kind} total = {scalars.literal(store.initial)};",
        f"if ({exists}) {{",
        *indented(share.loop("term", "lane", math.prod(spread.terms), lanes, term, together)),
        "}",
        *([fold] if lanes > 1 else []),
        f"if ({exists} && lane == 0) {point.element(store.target)} = total;",
    ]
    return share.loop("batch", share.rank, spreading.ceil_div(points, at_once), share.jobs, body, unroll=2)


def _map(spread: Spread, share: _Share, pointer: Pointer) -> list[str]:
    """A thread first loads the inputs of several points, so that it waits for memory only once."""
    kernel, step = spread.kernel, share.jobs * THREADS
    loading, point = (_Point(pointer, _names(len(kernel.shape))) for _ in range(2))
    inputs, rounds = _inputs(kernel), spreading.ceil_div(spread.threads, step)
    moving = sum(any(view.strides[spread.cut :]) or bool(view.indices) for view in inputs)
    most = max(min(_MOST_ROUNDS, _MOST_LOADS // max(moving, 1)), 1)
    together = spreading.ceil_div(rounds, spreading.ceil_div(rounds, most))
    loads = [f"in{k}[round] = {loading.element(view)};" for k, view in enumerate(inputs)]
    point.loaded = {view: f"in{k}[round]" for k, view in enumerate(inputs)}
    for store in kernel.stores:
        point.store(store)

    def each_point(lines: list[str]) -> list[str]:
        head = [f"const u{share.type} thread = first + round * {step} + threadIdx.x;"]
        head += [f"if (thread >= {spread.threads}) break;"] if spread.threads % (together * step) else []
        body = [*head, *share.coordinates("thread", spread.points, spread.cut), *lines]
        return [
            "#pragma unroll",
            f"for (int round = 0; round < {together}; round++) {{",
            *indented(body),
            "}",
        ]

    # Left without a value, they would count as live in all the code before this, and be kept on the stack.
    body = [f"{scalars.value_type(view.dtype)} in{k}[{together}] = {{}};" for k, view in enumerate(inputs)]
    body += [*each_point(loading.lines + loads), *each_point(point.lines)]
    return share.loop("first", f"{share.rank} * THREADS", rounds * step, together * step, body, unroll=1)


def _inputs(kernel: Kernel) -> list[View]:
    """What a point reads from memory that it has not written before."""
    found: dict[View, None] = {}
    written: set[Buffer | None] = {None}
    for store in kernel.stores:
        for view in ir.loads(store):
            if not written & {part.buffer for part in ir.views(view)}:
                found[view] = None
        written.add(store.target.buffer)
    return list(found)[:_MOST_LOADS]


def _in_order(spread: Spread, share: _Share, pointer: Pointer) -> list[str]:
    """A scan or a scatter."""
    kernel, points, cut = spread.kernel, math.prod(spread.points), spread.cut
    first, point = kernel.stores[0], _Point(pointer, _names(len(kernel.shape)))
    number = f"thread % {points}" if spread.buckets > 1 else "thread"
    body = share.coordinates(number, spread.points, cut + spread.serial)
    if kernel.routine == "scan":  # what the point before has written stays in a register
        (before,) = (view for view in ir.loads(first) if view.buffer is first.target.buffer)
        start = point.element(replace(before, strides=(*before.strides[:cut], 0, *before.strides[cut + 1 :])))
        body.append(f"{scalars.value_type(before.dtype)} running = {start};")
        point.loaded[before] = "running"
    if spread.buckets > 1:
        address = f"(u{share.type})({point.address(first.target)})"
        point.lines.append(f"if ({address} % {spread.buckets} != thread / {points}) continue;")
    for store in kernel.stores:
        point.store(store)
    if kernel.routine == "scan":
        point.lines.append(f"running = {point.loaded[first.target]};")
    term = [*share.coordinates("term", spread.terms, cut), *point.lines]
    body += share.loop("term", "0", math.prod(spread.terms), 1, term, unroll=4)
    thread = f"{share.rank} * THREADS + threadIdx.x"
    return share.loop("thread", thread, spread.threads, share.jobs * THREADS, body, unroll=1)
