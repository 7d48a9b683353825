"""Arrays: making them, their shapes, their elements, and views of them."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from msrl.blocks.envs.translator.errors import Raises, Refusal
from msrl.blocks.envs.translator.machine import layout as at
from msrl.blocks.envs.translator.machine.layout import AXES, AXIS, DATA, STRIDE, dtype_code
from msrl.blocks.envs.translator.operations import scalars
from msrl.blocks.envs.translator.operations.scalars import as_index
from msrl.blocks.envs.translator.operations.sequences import integer, is_sequence, is_tuple, span, unpack
from msrl.blocks.envs.translator.rules import AS_ARRAYS, primitive, pure
from msrl.blocks.envs.translator.translation import Translation, describe
from msrl.blocks.envs.translator.types import BOOLS, NUMBERS, Array
from msrl.blocks.envs.translator.values import NONE, Value, bundle, literal

Axis = tuple[str, str]  # an extent and a stride
_ALL = bundle([NONE] * 3, slice)
_ELLIPSIS = literal(Ellipsis)


def is_array(atom: Any, *_: Any) -> bool:
    return isinstance(atom, Array)


def _dtype(given: Value) -> np.dtype:
    dtype = np.dtype(given.constant)
    if dtype.type not in NUMBERS or not dtype.isnative:
        raise Refusal(
            f"an array of {dtype} cannot be compiled", "Use booleans, integers, float32 or float64."
        )
    return dtype


def numeric(array: Value) -> Value:
    _dtype(literal(array.atom.dtype))
    return array


def _axis(array: Value, k: int) -> Axis:
    return f"get_i8({array.word} + {AXES + k * AXIS})", f"get_i8({array.word} + {AXES + k * AXIS + STRIDE})"


def _data(array: Value) -> str:
    return f"get_i8({array.word} + {DATA})"


@primitive(np.ndarray.shape)
def _shape(t: Translation, array: Value) -> Value:
    return bundle([t.number(int, _axis(array, k)[0]) for k in range(array.atom.ndim)])


@primitive(np.ndarray.size)
def _size(t: Translation, array: Value) -> Value:
    extents = [each.word for each in _shape(t, array).items]
    return t.number(int, " * ".join(extents)) if extents else literal(1)


@primitive(np.ndarray.ndim)
def _ndim(_: Translation, array: Value) -> Value:
    return literal(array.atom.ndim)


@primitive(np.ndarray.dtype)
def _dtype_of(_: Translation, array: Value) -> Value:
    return literal(array.atom.dtype if is_array(array.atom) else np.dtype(array.pytype))


@primitive(len, when=is_array)
def _length(t: Translation, array: Value) -> Value:
    if not array.atom.ndim:
        raise Raises
    return t.number(int, _axis(array, 0)[0])


def _put_extents(t: Translation, shape: Value) -> int:
    """At SCRATCH. Returns how many."""
    if is_sequence(shape.atom) or shape.atom.ndim:
        raise Refusal("the number of axes must be plain from the code", "Give the shape as a tuple.")
    extents = [as_index(t, each) for each in (shape.items if shape.is_tuple else [shape])]
    if len(extents) > at.MOST_AXES:
        raise Refusal(f"an array has more than {at.MOST_AXES} axes")
    for k, extent in enumerate(extents):
        t.line(f"put_i8(h + {at.SCRATCH + k * AXIS}, {extent})")
    return len(extents)


@primitive(np.zeros, np.empty, reads=AS_ARRAYS)
def zeros(t: Translation, shape: Value, dtype: Value = NONE) -> Value:
    kind, ndim = _dtype(dtype), _put_extents(t, shape)
    return t.made(Array(kind, ndim), t.run("zeros", dtype_code(kind), ndim))


@primitive()
def vector(t: Translation, numbers: Value, dtype: Value) -> Value:
    """Of a tuple."""
    array = zeros(t, literal(len(numbers.items)), dtype)
    data = t.let(_data(array))
    for k, number in enumerate(numbers.items):
        put(t, f"{data} + {k * array.atom.dtype.itemsize}", array.atom.dtype, number)
    return array


def boxed(t: Translation, number: Value, dtype: np.dtype) -> Value:
    """As an array with no axes."""
    array = zeros(t, literal(()), literal(dtype))
    put(t, _data(array), dtype, number)
    return array


@primitive()
def copied(t: Translation, array: Value, dtype: Value, keeps_order: Value) -> Value:
    kind = _dtype(dtype)
    word = t.run("copy", numeric(array).word, dtype_code(kind), int(keeps_order.constant))
    return t.made(Array(kind, array.atom.ndim), word)


@primitive()
def in_order_of(t: Translation, new: Value, model: Value) -> Value:
    if new.atom.ndim > 1:
        t.line(t.routine("follow_order", new.word, model.word))
    return new


@primitive()
def is_contiguous(t: Translation, array: Value) -> Value:
    return t.number(bool, t.routine("is_contiguous", array.word))


def _like(t: Translation, array: Value, ndim: int, word: str) -> Value:
    atom = array.atom.viewed(ndim)
    return t.made(atom, word) if array.word in t.just_made else Value.of(atom, word)


@primitive(reads=AS_ARRAYS)
def reshaped(t: Translation, array: Value, shape: Value) -> Value:
    ndim = _put_extents(t, shape)
    return _like(t, array, ndim, t.run("reshape", array.word, ndim))


def _view(t: Translation, array: Value, axes: Sequence[Axis], offsets: Sequence[str] = ()) -> Value:
    if len(axes) > at.MOST_AXES:
        raise Refusal(f"an array has more than {at.MOST_AXES} axes")
    word = t.run("new_view", array.word, len(axes))
    if offsets:
        t.line(f"put_i8({word} + {DATA}, {' + '.join([_data(array), *offsets])})")
    for k, (extent, stride) in enumerate(axes):
        t.line(f"put_i8({word} + {AXES + k * AXIS}, {extent})")
        t.line(f"put_i8({word} + {AXES + k * AXIS + STRIDE}, {stride})")
    return _like(t, array, len(axes), word)


@primitive()
def transposed(t: Translation, array: Value, order: Value) -> Value:
    ndim = array.atom.ndim
    axes = [k + ndim * (k < 0) for k in order.constant]
    if sorted(axes) != list(range(ndim)):
        raise Raises
    return _view(t, array, [_axis(array, k) for k in axes])


@primitive()
def diagonal_of(t: Translation, matrix: Value) -> Value:
    (rows, down), (columns, across) = _axis(matrix, 0), _axis(matrix, 1)
    view = _view(t, matrix, [(f"min({rows}, {columns})", f"{down} + {across}")])
    t.line(f"put_i8({view.word} + {at.WRITEABLE}, 0)")
    t.just_made.discard(view.word)
    return view


@primitive()
def true_places(t: Translation, flags: Value) -> Value:
    """`np.flatnonzero`, of contiguous booleans."""
    return t.made(Array(np.int64, 1), t.run("flatnonzero", flags.word))


# Elements.


def get(t: Translation, address: str, atom: Array) -> Value:
    dtype = atom.dtype
    kind = "i" if dtype.itemsize == 8 and dtype.kind != "f" else dtype.kind if dtype.kind in "if" else "u"
    text = f"get_{kind}{dtype.itemsize}({address})"
    if dtype.type in NUMBERS:
        return t.number(dtype.type, f"within({text}, 0, {2**63 - 1})" if dtype == np.uint64 else text)
    code = t.let(text)
    options = [(f"({code} == {ord(letter or chr(0))})", literal(letter)) for letter in sorted(atom.letters)]
    t.check(" | ".join(test for test, _ in options))
    return t.choose(options)


def put(t: Translation, address: str, dtype: np.dtype, value: Value) -> None:
    def number(each: Value) -> Value:
        each = t.apply(np.ndarray.item, each) if is_array(each.atom) and not each.atom.ndim else each
        if not scalars.is_number(each.atom) and each != NONE:
            raise Refusal(f"a {describe(each)} is put where one number goes")
        return scalars.cast(dtype.type, t, each)

    word = t.cases([value], number).word
    t.line(f"put_{'f' if dtype.kind == 'f' else 'i'}{dtype.itemsize}({address}, {word})")


@primitive()
def first_element(t: Translation, array: Value) -> Value:
    """Of one that has any."""
    return get(t, _data(array), array.atom)


def mark_written(t: Translation, array: Value) -> None:
    for slot in numeric(array).atom.origins:
        t.changes(array, slot, "arrays_written")
    if array.word not in t.just_made:
        t.check(f"get_i8({array.word} + {at.WRITEABLE}) != 0")


def assign(t: Translation, array: Value, value: Value) -> None:
    """`array[...] = value`."""

    def one(each: Value) -> None:
        dtype = array.atom.dtype
        each = boxed(t, each, dtype) if scalars.is_number(each.atom) else each
        t.run(
            "assign",
            array.word,
            numeric(each if is_array(each.atom) else t.apply(np.array, each, dtype)).word,
        )

    mark_written(t, array)
    t.cases([value], one)


# Indexing.


def _is_index_array(part: Value) -> bool:
    return part.atom.ndim > 0 or part.is_tuple or is_sequence(part.atom)


def _with_parts(t: Translation, array: Value, index: Value, action: Any) -> Value:
    """Calls `action` with a part of the index for each axis or new axis. A mask becomes index arrays."""

    def lists_as_arrays(*parts: Value) -> Value:
        given = []
        for k, part in enumerate(parts):
            with t.at(k):
                given.append(t.apply(np.asarray, part) if _is_index_array(part) else part)
        return t.cases(given, expanded)

    def expanded(*parts: Value) -> Value:
        widths = [
            x.atom.ndim if is_array(x.atom) and x.atom.dtype == bool else x not in (NONE, _ELLIPSIS)
            for x in parts
        ]
        if (rest := array.atom.ndim - sum(widths)) < 0 or parts.count(_ELLIPSIS) > 1:
            raise Raises
        result: list[Value] = []
        for part, width in zip((*parts, _ELLIPSIS), (*widths, 0), strict=True):
            if part.pytype in BOOLS or (is_array(part.atom) and not width):
                raise Refusal("True and False add an axis where they index an array", "Index with int(...).")
            if part == _ELLIPSIS:
                result, rest = result + [_ALL] * rest, 0
            elif is_array(part.atom) and part.atom.dtype == bool:
                first = sum(each != NONE for each in result)
                for k in range(width):
                    t.check(f"{_axis(part, k)[0]} == {_axis(array, first + k)[0]}")
                result += t.apply(np.nonzero, part).items
            else:
                result.append(part)
        return action(result, _ELLIPSIS in parts)

    is_tuple_of_places = is_sequence(index.atom) and index.pytype is tuple
    parts = (
        index.items
        if index.is_tuple
        else unpack(t, index, array.atom.ndim)
        if is_tuple_of_places
        else [index]
    )
    return t.cases(parts, lists_as_arrays)


def _located(t: Translation, array: Value, parts: Sequence[Value]) -> tuple[list[Axis], list[str]]:
    """The axes and the offsets that the parts leave. Those that arrays index come first, and whole."""
    indexed, others, offsets, k = list[Axis](), list[Axis](), list[str](), 0
    for part in parts:
        if part == NONE:
            others.append(("1", "0"))
            continue
        extent, stride = _axis(array, k)
        if _is_index_array(part) or part == _ALL:
            (others if part == _ALL else indexed).append((extent, stride))
        elif part.pytype is slice:
            first, count, step = (each.word for each in span(t, part, integer(t.let(extent))).items)
            offsets.append(f"{first} * {stride}")
            others.append((count, f"{stride} * {step}"))
        else:
            offsets.append(t.let(f"offset({array.word} + {AXES + k * AXIS}, {as_index(t, part)})"))
        k += 1
    return indexed + others, offsets


def _index_arrays(parts: Sequence[Value]) -> tuple[Value, int]:
    """With where their axes go in the result: to their own place if they stand together, or else first."""
    arrays = [part for part in parts if _is_index_array(part)]
    places = [k for k, part in enumerate(parts) if part != NONE and part.pytype is not slice]
    return bundle(arrays), places[0] if arrays and places[-1] - places[0] < len(places) else 0


def gather(array: Any, indices: Any, place: int) -> Any:
    """Stands for indexing its first axes with arrays. Its rule is in `library.indexing`."""


def scatter(array: Any, indices: Any, place: int, value: Any) -> None:
    """Stands for assigning to what `gather` reads."""


@primitive(operator.getitem, when=is_array)
def _item(t: Translation, array: Value, index: Value) -> Value:
    def read(parts: list[Value], has_ellipsis: bool) -> Value:
        (axes, offsets), (arrays, place) = _located(t, array, parts), _index_arrays(parts)
        if not axes and not has_ellipsis:
            return get(t, " + ".join([_data(array), *offsets]), array.atom)
        view = _view(t, array, axes, offsets)
        return t.apply(gather, view, arrays, place) if arrays.items else view

    return _with_parts(t, array, index, read)


@primitive(operator.setitem, when=is_array, whole=(2,))
def _set_item(t: Translation, array: Value, index: Value, value: Value) -> None:
    def write(parts: list[Value], has_ellipsis: bool) -> None:
        (axes, offsets), (arrays, place) = _located(t, array, parts), _index_arrays(parts)
        if arrays.items:
            t.apply(scatter, _view(t, array, axes, offsets), arrays, place, value)
        elif not axes and not any(atom.ndim for atom in value.type.atoms):
            mark_written(t, array)
            put(t, " + ".join([_data(array), *offsets]), array.atom.dtype, value)
        else:
            if not axes and not has_ellipsis:
                t.hand_over("NumPy warns of an array that is put where one number goes", "Put in its item().")
            is_whole = all(part == _ALL for part in parts)
            assign(t, array if is_whole else _view(t, array, axes, offsets), value)

    _with_parts(t, array, index, write)


@primitive()
def as_code_points(_: Translation, letters: Value) -> Value:
    return Value.of(Array(f"u{letters.atom.dtype.itemsize}", letters.atom.ndim), letters.word)


pure(np.dtype, np.iinfo, np.finfo, np.issubdtype, np.can_cast, np.promote_types, np.result_type)


@primitive()
def depth(_: Translation, value: Value) -> Value:
    """How many axes `np.array(value)` has, unless a list on the way is empty."""

    def of(atom: Any, inside: tuple[Any, ...] = ()) -> int:
        if not (is_sequence(atom) or is_tuple(atom)) or any(atom == each for each in inside):
            return 1 if atom.pytype is range else int(atom.ndim)
        held = atom.items if is_tuple(atom) else [slot.type for slot in atom.root.slots.values()]
        return 1 + max((of(each, (*inside, atom)) for item in held for each in item.atoms), default=0)

    return literal(of(value.atom))
