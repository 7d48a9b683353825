"""Loops over whatever has items. Each kind is walked by a counter, so that none needs an iterator's state."""

import collections
import enum
import itertools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from msrl.blocks.envs.translator.errors import Raises, Refusal
from msrl.blocks.envs.translator.flow import Loop
from msrl.blocks.envs.translator.objects import DICTS, SETS
from msrl.blocks.envs.translator.operations import dicts, sequences
from msrl.blocks.envs.translator.operations.scalars import as_index, is_number
from msrl.blocks.envs.translator.operations.sequences import integer
from msrl.blocks.envs.translator.rules import LAZILY, primitive
from msrl.blocks.envs.translator.translation import Translation, describe
from msrl.blocks.envs.translator.types import Array, Bundle, Constant
from msrl.blocks.envs.translator.values import NONE, Value, bundle, literal

Body = Callable[[Value], Any]
_VIEWS = (dicts.KEYS, dicts.VALUES, dicts.ITEMS)
_MOST_UNROLLED = 32
_FALSE, _ZERO = literal(False), literal(0)


@primitive(range)
def _range(t: Translation, *ends: Value) -> Value:
    given = [x if x.is_constant and x.pytype is int else integer(as_index(t, x)) for x in ends]
    start, stop, step = (_ZERO, *given, literal(1)) if len(given) == 1 else (*given, literal(1))[:3]
    t.require(t.apply(operator.ne, step, 0))
    return bundle([start, stop, step], range)


def _walkable(t: Translation, value: Value) -> Value:
    """A dict with named slots has no n-th item."""
    require_order(t, value)
    table = value.items[0] if value.pytype in _VIEWS else value
    return t.apply(list, value) if dicts.is_record_dict(table.atom) else value


@primitive(enumerate, reads=LAZILY)
def _enumerate(t: Translation, iterable: Value, start: Value = _ZERO) -> Value:
    return bundle([_walkable(t, iterable), start], enumerate)


@primitive(zip, reads=LAZILY)
def _zip(t: Translation, *iterables: Value, strict: Value = _FALSE) -> Value:
    parts = []
    for k, each in enumerate(iterables):
        with t.at(k):
            parts.append(_walkable(t, each))
        if strict.constant:
            t.check(f"{cursor(t, parts[0]).length()} == {cursor(t, parts[-1]).length()}")
    return bundle(parts, zip)


@primitive(reversed, reads=LAZILY)
def _reversed(t: Translation, sequence: Value) -> Value:
    return bundle([_walkable(t, sequence)], reversed)


@primitive(itertools.product, reads=LAZILY)
def _product(t: Translation, *iterables: Value, repeat: Value = literal(1)) -> Value:  # noqa: B008
    parts = []
    for k, each in enumerate(iterables):
        with t.at(k):
            parts.append(each if each.pytype is range else t.apply(tuple, each))
    return bundle(parts * repeat.constant, itertools.product)


@primitive(np.ndindex, reads=LAZILY)
def _indices(t: Translation, *shape: Value) -> Value:
    extents = shape[0].items if len(shape) == 1 and shape[0].is_tuple else shape
    for extent in extents:
        t.require(t.apply(operator.ge, extent, 0))
    return bundle([t.apply(range, extent) for extent in extents], itertools.product)


@primitive()
def require_order(_: Translation, iterable: Value) -> None:
    """A set keeps the order that it has in Python for as long as no step makes or changes one."""
    if iterable.pytype in SETS and (iterable.atom.root.is_made or iterable.atom.root.written):
        raise Refusal("the order of a set's items is Python's own", "Use sorted(...).")


def fixed_items(value: Value) -> list[Value] | None:
    """Its items, if their number is known now."""
    if value.type.is_union:
        return None
    if value.is_tuple:
        return value.items
    if isinstance(value.atom, Constant) and isinstance(value.constant, str | bytes | enum.EnumMeta):
        return [literal(item) for item in value.constant]
    if value.pytype is range and not value.words:
        numbers = range(*(part.constant for part in value.items))
        return list(map(literal, numbers)) if len(numbers) <= _MOST_UNROLLED else None
    if (
        value.pytype is enumerate
        and (items := fixed_items(value.items[0])) is not None
        and not value.items[1].words
    ):
        return [bundle([literal(k), item]) for k, item in enumerate(items, value.items[1].constant)]
    if value.pytype in (zip, reversed) and None not in (columns := list(map(fixed_items, value.items))):
        rows: Any = columns
        return rows[0][::-1] if value.pytype is reversed else list(map(bundle, zip(*rows, strict=False)))
    return None


@primitive()
def as_fixed(_: Translation, iterable: Value) -> Value:
    """A tuple of its items, or None if their number is not known now."""
    return NONE if (items := fixed_items(iterable)) is None else bundle(items)


@dataclass
class Cursor:
    """`length` is asked for before each item, since a list may grow meanwhile."""

    length: Callable[[], str]
    item: Callable[[str], Value]


def _unchanging(t: Translation, inner: Cursor) -> Cursor:
    """Python refuses to go on with a dict or a deque that has changed."""
    first = t.let(inner.length())
    return Cursor(lambda: t.let(f"within({inner.length()}, {first}, {first})"), inner.item)


def _of_range(t: Translation, start: Value, stop: Value, step: Value) -> Cursor:
    first, last, stride = (as_index(t, part) for part in (start, stop, step))
    extent = t.let(f"sub({last}, {first})" if stride == "1" else f"-(sub({first}, {last}) // {stride})")
    extent = t.let(f"select_i({extent} > 0, {extent}, 0)")
    return Cursor(lambda: extent, lambda k: t.number(int, f"{first} + {k} * {stride}"))


def _of_bundle(t: Translation, value: Value) -> Cursor:
    if value.pytype is range:
        return _of_range(t, *value.items)
    if value.pytype in _VIEWS:
        keys, values = (cursor(t, dicts.column(t, value.items[0], literal(x))) for x in ("keys", "values"))
        pairs = Cursor(keys.length, lambda k: bundle([keys.item(k), values.item(k)]))
        return _unchanging(t, {dicts.KEYS: keys, dicts.VALUES: values}.get(value.pytype, pairs))
    parts = [cursor(t, each) for each in value.items[: 1 if value.pytype is enumerate else None]]
    if value.pytype is enumerate:
        start = as_index(t, value.items[1])
        return Cursor(parts[0].length, lambda k: bundle([t.number(int, f"{k} + {start}"), parts[0].item(k)]))
    lengths = [t.let(part.length()) for part in parts]
    if value.pytype is reversed:
        return Cursor(lambda: lengths[0], lambda k: parts[0].item(t.let(f"{lengths[0]} - 1 - {k}")))
    if value.pytype is zip:
        return Cursor(
            lambda: t.let(f"min({', '.join([*(part.length() for part in parts), '1 << 62'])})"),
            lambda k: bundle([part.item(k) for part in parts]),
        )
    sizes = [" * ".join([*lengths[n:], "1"]) for n in range(len(parts) + 1)]
    return Cursor(
        lambda: t.let(sizes[0]),
        lambda k: bundle(
            [x.item(t.let(f"{k} // ({sizes[n + 1]}) % {lengths[n]}")) for n, x in enumerate(parts)]
        ),
    )


def cursor(t: Translation, value: Value) -> Cursor:
    atom = value.atom
    if (value.is_tuple or isinstance(atom, Constant)) and (items := fixed_items(value)) is not None:
        return Cursor(lambda: str(len(items)), lambda k: sequences.pick(t, items, k))
    if sequences.is_sequence(atom) or isinstance(atom, Array):
        plain = Cursor(
            lambda: t.apply(len, value).word, lambda k: t.apply(operator.getitem, value, integer(k))
        )
        return _unchanging(t, plain) if atom.pytype is collections.deque else plain
    if not t.frame.is_library:
        require_order(t, value)
    if atom.pytype in (*DICTS, *SETS):
        return _of_bundle(t, bundle([value], dicts.KEYS))
    if isinstance(atom, Bundle) and atom.pytype in (
        range,
        enumerate,
        zip,
        reversed,
        itertools.product,
        *_VIEWS,
    ):
        return _of_bundle(t, value)
    if value == NONE or is_number(atom):
        raise Raises
    raise Refusal(
        f"a loop over a {describe(value)} cannot be compiled", "Loop over a list, an array or a range."
    )


@primitive(len, when=(range,))
def _length(t: Translation, numbers: Value) -> Value:
    return integer(cursor(t, numbers).length())


@primitive(operator.getitem, when=(range,))
def _item(t: Translation, numbers: Value, index: Value) -> Value:
    walk = cursor(t, numbers)
    return walk.item(t.let(f"position({as_index(t, index)}, {walk.length()})"))


def _visitor(t: Translation, value: Value, body: Body) -> tuple[Callable[[], str], Callable[[str], Any]]:
    """How many rounds a loop has, and what to do in each."""
    kind, record = (value.pytype, value.items[0]) if value.pytype in _VIEWS else (dicts.KEYS, value)
    if not dicts.is_record_dict(record.atom):
        walk = cursor(t, value)
        return walk.length, lambda k: body(walk.item(k))
    size = t.apply(len, record).word

    def entry(name: Any) -> Any:
        pair = [literal(name), t.read_slot(record, name)]
        return body(bundle(pair) if kind is dicts.ITEMS else pair[kind is dicts.VALUES])

    def visit(k: str) -> None:  # each key gets a copy of the body, which then knows its value's type
        offsets = record.atom.root.offsets()
        tests = {x: t.let(f"get_i8({record.word} + {offsets[x]}) == {k} + 1") for x in dicts.names_of(record)}
        options = [(test, lambda name=name: entry(name)) for name, test in tests.items()]
        t.branch([*options, (f"({' + '.join(['0', *tests.values()])} == 0)", lambda: None)])

    def rounds() -> str:
        t.check(f"{t.apply(len, record).word} == {size}")
        return t.let(f"get_i8({record.word})")

    return rounds, visit


def _differ(items: list[Value]) -> bool:
    """Whether one variable for all of them would be a union, or hold objects of different layouts."""
    shapes = {
        tuple(x.pytype if is_number(x) else id(getattr(x, "root", x.key)) for x in item.type.within())
        for item in items
    }
    return len(shapes) > 1


def for_each(t: Translation, iterable: Value, body: Body, names: Iterable[str], has_exits: bool) -> Value:
    """Run `body`, which assigns `names`, for each item. The result says whether it has met no `break`."""
    counter, is_whole = f"<counter {t.context}>", f"<is whole {t.context}>"

    def walk(value: Value) -> Value:
        items = None if has_exits else fixed_items(value)
        if items is not None and len(items) <= _MOST_UNROLLED and (t.frame.is_library or _differ(items)):
            for k, item in enumerate(items):
                with t.at(("item", k)):
                    body(item)
            return literal(True)
        rounds, visit = _visitor(t, value, body)

        def end(loop: Loop) -> None:
            t.frame.variables[is_whole] = literal(True)
            t.leave(loop.breaks, "break")

        def once(loop: Loop) -> None:
            k = t.frame.variables[counter].word
            t.either(t.number(bool, f"{k} >= {rounds()}"), lambda: end(loop))
            t.frame.variables[counter] = t.number(int, f"{k} + 1")
            visit(k)

        t.frame.variables |= {counter: integer("0"), is_whole: _FALSE}
        t.loop([counter, *names], once)
        del t.frame.variables[counter]
        return t.frame.variables.pop(is_whole)

    return t.split(iterable, walk)
