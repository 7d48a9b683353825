"""What the analysis allows is true, element by element. And the verifier catches each broken rule."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msrl.engine import analysis, ir, passes
from msrl.engine.errors import BrokenProgram
from msrl.engine.ir import (
    Apply,
    Band,
    Buffer,
    Chain,
    Check,
    If,
    Kernel,
    Literal,
    Loop,
    Program,
    Repeat,
    Role,
    Stage,
    Store,
    View,
)
from msrl.engine.verify import verify

FLOAT, INT = np.dtype("float32"), np.dtype("int32")
ZERO = Literal(0.0, FLOAT)


@st.composite
def accesses(draw, first=None):
    shape = (first or draw(st.integers(1, 4)), *draw(st.lists(st.integers(1, 4), max_size=2)))
    strides = tuple(draw(st.sampled_from([0, 1, 1, 2, 3, 4, 6, 8, 12, 16, -1, -4])) for _ in shape)
    addresses = np.tensordot(strides, np.indices(shape), 1)
    offset = draw(st.integers(0, 2)) - int(addresses.min())
    return shape, strides, offset, addresses + offset


@given(accesses(), st.integers(0, 1))
@settings(max_examples=500, derandomize=True, deadline=None)
def test_one_access(access, spare):
    shape, strides, offset, addresses = access
    view = View(Buffer(FLOAT, int(addresses.max()) + 1 + spare), strides, offset)
    assert analysis.reach(view, shape) == (addresses.min(), addresses.max())
    assert not analysis.is_one_to_one(view, shape) or len(np.unique(addresses)) == addresses.size
    assert not analysis.covers(view, shape) or len(np.unique(addresses)) == view.buffer.size


@given(accesses(first=4), accesses(first=4))
@settings(max_examples=1000, derandomize=True, deadline=None)
def test_parts_that_are_apart_share_no_element(first, second):
    buffer = Buffer(FLOAT, 999)
    kernels = [Kernel(shape, [Store(View(buffer, *place), ZERO)]) for shape, *place, _ in (first, second)]
    halves = [{*first[3][part].flat, *second[3][part].flat} for part in (slice(2), slice(2, 4))]
    assert not analysis.parts_are_apart(kernels, {buffer}, 2) or halves[0].isdisjoint(halves[1])


@given(accesses())
@settings(max_examples=2000, derandomize=True, deadline=None)
def test_with_a_period_an_address_tells_its_coordinate(access):
    shape, strides, offset, addresses = access
    for axis in range(len(shape)):
        if period := analysis.period(View(Buffer(FLOAT, 999), strides, offset), shape, axis):
            assert (addresses % period * shape[axis] // period == np.indices(shape)[axis]).all()


@pytest.mark.parametrize(("step", "period"), [(12, 12), (24, 12), (4, None), (1, None)])
def test_an_index_keeps_a_period_if_it_moves_by_whole_ones(step, period):
    assert analysis.period(View(A, (4, 1), 0, ((View(INDEX, (0, 0)), step),)), (3, 4), 0) == period


@given(accesses(), accesses(), st.integers(0, 9))
@settings(max_examples=2000, derandomize=True, deadline=None)
def test_accesses_that_cannot_overlap_share_no_element(first, second, shift):
    buffer = Buffer(FLOAT, 999)
    one, other = View(buffer, first[1], first[2]), View(buffer, second[1], second[2] + shift)
    is_apart = set(first[3].flat).isdisjoint((second[3] + shift).flat)
    assert analysis.may_overlap(one, first[0], other, second[0]) or is_apart


@given(accesses(), st.sampled_from([0, 1, 2, 4, 16]), st.integers(1, 4))
@settings(max_examples=2000, derandomize=True, deadline=None)
def test_an_axis_that_keeps_points_apart_does_so_for_any_index(access, step, bound):
    shape, strides, offset, addresses = access
    index = View(Buffer(INT, 99), (1,) * len(shape))
    view = View(Buffer(FLOAT, 999), strides, offset, ((index, step),))
    for axis in range(len(shape)):
        if analysis.keeps_apart(view, shape, axis, {index.buffer: bound}):
            slices = [
                np.unique(np.add.outer(x, step * np.arange(bound))) for x in np.moveaxis(addresses, axis, 0)
            ]
            assert len(np.unique(np.concatenate(slices))) == sum(map(len, slices))


def test_columns_are_apart_and_so_are_the_rows_of_a_gathers_gradient():
    buffer, index = Buffer(FLOAT, 40), View(Buffer(INT, 8), (1,))
    assert not analysis.may_overlap(View(buffer, (5, 1)), (8, 3), View(buffer, (5,), 3), (8,))
    assert analysis.keeps_apart(View(buffer, (5,), 0, ((index, 1),)), (8,), 0, {index.buffer: 5})


A, B, INDEX = Buffer(FLOAT, 8), Buffer(FLOAT, 8), Buffer(INT, 8, Role.SHARED)
STATE, FLAG = Buffer(FLOAT, 8, Role.STATE), View(Buffer(INT, 1, Role.STATE), ())


def line(buffer, stride=1, offset=0):
    return View(buffer, (stride,), offset)


def copy(target, value, extent=8):
    return Kernel((extent,), [Store(target, value)])


@pytest.mark.parametrize(
    ("rows", "step", "role", "differ"),
    [
        ([2, 0, 3], 2, Role.CONSTANT, True),
        ([2, 0, 2], 2, Role.CONSTANT, False),
        ([2, 0, 3], 1, Role.CONSTANT, False),  # rows of two elements, that begin one apart
        ([2, 0, 3], 2, Role.TEMPORARY, False),
    ],
)
def test_constant_rows_are_known_to_differ(rows, step, role, differ):
    index = Buffer(np.dtype("int32"), 3, role, np.int32(rows))
    target = View(Buffer(np.dtype("float32"), 8), (0, 1), 0, ((View(index, (1, 0)), step),))
    assert analysis.is_known_to_differ(target, (3, 2)) == differ


def test_buffers_are_shared_only_if_the_read_comes_first():
    fill, take = Store(line(B), ZERO), Store(line(B), line(A))
    assert analysis.can_share(Kernel((8,), [take, fill]), A, B)
    assert not analysis.can_share(Kernel((8,), [fill, take]), A, B)
    assert not analysis.can_share(copy(line(B), line(A, -1, 7)), A, B)
    assert not analysis.can_share(Kernel((8,), [Store(line(B), line(A), "add", ZERO)]), A, B)


def gathered(bound):
    return [Check(INDEX, bound, "Gather")] * bool(bound) + [
        copy(line(A), View(STATE, (0,), 0, ((line(INDEX), 1),)))
    ]


def looping():
    loop = Loop()
    loop.body += [copy(line(STATE), line(A)), copy(line(B), ZERO), If(FLAG, [Repeat(loop)], [])]
    return [copy(line(A), ZERO), loop]


def in_halves(*kernels):
    return [Stage([Chain([ir.cut(kernel, [0], (2,)) for kernel in kernels], (2,))])]


def scattered_in_halves(step):
    """Four columns of the row that an index picks, and rows that lie `step` apart."""
    row = View(A, (1,), 0, ((line(INDEX, 0), step),))
    return [Check(INDEX, 2, "Scatter"), *in_halves(copy(row, ZERO, 4))]


def cut_loop(stride):
    """Each half of A is the condition of a part, if they lie `stride` apart."""
    loop = Loop(is_cut=True)
    loop.body = [If(line(A, stride), [*in_halves(FILL), Repeat(loop)], [])]
    return [FILL, loop]


FILL, READ = copy(line(A), ZERO), copy(line(STATE), line(A))
# A broken program, its nearest twin that is sound, and what the verifier says.
RULES = [
    ([copy(line(A, 1, 1), ZERO)], [FILL], "touches elements 1 to 8 of a buffer of 8"),
    (gathered(9), gathered(8), "touches elements 0 to 8"),
    (gathered(None), gathered(8), "an index that nothing has checked"),
    (
        [copy(line(A), ZERO, 7), READ],
        [copy(line(A, 2), ZERO, 4), copy(line(A, 2, 1), ZERO, 4), READ],
        "may not hold",
    ),
    ([If(FLAG, [FILL], []), READ], [If(FLAG, [FILL], [copy(line(A), ZERO)]), READ], "may not hold"),
    (
        [copy(line(STATE), line(STATE, -1, 7))],
        [copy(line(STATE), Apply("neg", (line(STATE),), FLOAT))],
        "another point",
    ),
    (
        [copy(line(A, 0), line(STATE))],
        [Kernel((8,), [Store(line(A, 0), line(STATE), "add", ZERO)])],
        "another point",
    ),
    (
        [Band(2, [FILL, copy(line(B), line(A, -1, 7))])],
        [Band(2, [FILL, copy(line(B), line(A))])],
        "another part",
    ),
    ([Stage([Chain([FILL]), Chain([READ])])], [Stage([Chain([FILL, READ])])], "another chain"),
    (in_halves(FILL, copy(line(B), line(A, -1, 7))), in_halves(FILL, copy(line(B), line(A))), "another part"),
    (
        in_halves(FILL, copy(line(B), line(A, 0))),
        in_halves(FILL, copy(line(B), line(STATE, 0))),
        "another part",
    ),
    (
        [Stage([Chain([copy(line(A), ZERO, 5)]), Chain([copy(line(A, 1, 4), ZERO, 4)])])],
        [Stage([Chain([copy(line(A), ZERO, 4)]), Chain([copy(line(A, 1, 4), ZERO, 4)])])],
        "another chain",
    ),
    (scattered_in_halves(2), scattered_in_halves(4), "another part"),
    (cut_loop(0), cut_loop(4), "another part"),
]


@pytest.mark.parametrize(("broken", "sound", "message"), RULES)
def test_the_verifier_holds_each_rule(broken, sound, message):
    verify(Program([], sound, ()), "lowering")
    with pytest.raises(BrokenProgram, match=f"After lowering, statement .*{message}"):
        verify(Program([], broken, ()), "lowering")


def test_the_verifier_sees_a_temporary_that_is_overwritten_before_the_next_round():
    verify(Program([], looping(), ()), "planning", {A: range(32), B: range(32, 64)})
    with pytest.raises(BrokenProgram, match="may not hold"):
        verify(Program([], looping(), ()), "planning", {A: range(32), B: range(16, 48)})


def test_the_verifier_names_the_pass(monkeypatch):
    monkeypatch.setattr(passes.fusion, "fuse", lambda program, **_: program.body.reverse())
    with pytest.raises(BrokenProgram, match=r"After the pass fuse, statement 0 \(a kernel over \[8\]\)"):
        passes.optimize(Program([], [copy(line(A), ZERO), copy(line(STATE), line(A))], ()), 1)
