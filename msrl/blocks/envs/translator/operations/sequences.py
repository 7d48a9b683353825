"""Tuples, lists and deques: making them, and their items one at a time. `library.sequences` has the rest."""

import collections
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from msrl.blocks.envs.translator.errors import Raises, Refusal
from msrl.blocks.envs.translator.machine import layout as at
from msrl.blocks.envs.translator.objects import SEQUENCES
from msrl.blocks.envs.translator.operations.scalars import as_index
from msrl.blocks.envs.translator.rules import from_, primitive, pure
from msrl.blocks.envs.translator.translation import Translation
from msrl.blocks.envs.translator.types import ITEM, Bundle, Constant, Node, Number, Slot
from msrl.blocks.envs.translator.values import NONE, Value, bundle, literal

pure(len, operator.getitem)


def is_sequence(atom: Any, *_: Any) -> bool:
    return isinstance(atom, Node) and atom.pytype in SEQUENCES


def is_tuple(atom: Any, *_: Any) -> bool:
    return isinstance(atom, Bundle) and issubclass(atom.pytype, tuple)


def integer(word: str) -> Value:
    return Value.of(Number(int), word)


def _slot(sequence: Value) -> Slot:
    return sequence.atom.root.slots.setdefault(ITEM, Slot())


def _width(sequence: Value) -> int:
    return len(_slot(sequence).type.kinds)


def length_of(sequence: Value) -> str:
    return f"get_i8({sequence.word} + {at.LENGTH})"


def _address(t: Translation, sequence: Value, index: Value) -> str:
    place = f"shown(h, {sequence.word}, position({as_index(t, index)}, {length_of(sequence)}))"
    return t.let(f"get_i8({sequence.word} + {at.ITEMS}) + {place} * {_width(sequence) * at.WORD}")


@primitive()
def new_sequence(t: Translation, kind: Value, maxlen: Value = NONE) -> Value:
    limit = -1 if maxlen == NONE else f"within({as_index(t, maxlen)}, 0, 1 << 62)"
    return t.made(t.node(kind.constant), t.run("new_sequence", limit))


def list_of(t: Translation, items: Sequence[Value]) -> Value:
    result = new_sequence(t, literal(list))
    for item in items:
        push(t, result, item)
    return result


@primitive(len, when=is_sequence)
def _length(t: Translation, sequence: Value) -> Value:
    return t.number(int, length_of(sequence))


@primitive(collections.deque.maxlen)
def _maxlen(t: Translation, sequence: Value) -> Value:
    limit = t.let(f"get_i8({sequence.word} + {at.MAXLEN})")
    return t.choose([(f"({limit} < 0)", NONE), (f"({limit} >= 0)", integer(limit))])


def _has_one_index(atom: Any, index: Any, *_: Any) -> bool:
    return is_sequence(atom) and index.pytype is not slice


@primitive(operator.getitem, when=_has_one_index)
def _item(t: Translation, sequence: Value, index: Value) -> Value:
    return t.read(_address(t, sequence, index), _slot(sequence).type)


@primitive(operator.setitem, when=_has_one_index, whole=(2,))
def _set_item(t: Translation, sequence: Value, index: Value, value: Value) -> None:
    if sequence.pytype is tuple:
        raise Raises
    value = t.storable(_slot(sequence), value)
    t.changes(sequence, _slot(sequence))
    t.write(_address(t, sequence, index), value)


@primitive(whole=(2,))
def insert_at(t: Translation, sequence: Value, index: Value, value: Value) -> None:
    """The index is from 0 to the length."""
    value = t.storable(_slot(sequence), value)
    t.changes(sequence, _slot(sequence))
    t.write(t.run("open_gap", sequence.word, _width(sequence), as_index(t, index)), value)


@primitive(whole=(1,))
@primitive(list.append, whole=(1,))
def push(t: Translation, sequence: Value, value: Value) -> None:
    insert_at(t, sequence, integer(length_of(sequence)), value)


@primitive()
def remove_at(t: Translation, sequence: Value, index: Value, count: Value) -> None:
    """They must all be there."""
    t.changes(sequence, _slot(sequence))
    t.run("close_gap", sequence.word, _width(sequence), as_index(t, index), as_index(t, count))


# Tuples of a fixed length.


def pick(t: Translation, items: Sequence[Value], index: str) -> Value:
    if not items:
        raise Raises
    place = t.let(f"position({index}, {len(items)})")
    return t.choose([(f"({place} == {k})", item) for k, item in enumerate(items)])


@primitive(len, when=is_tuple)
def _fixed_length(_: Translation, items: Value) -> Value:
    return literal(len(items.atom.items))


@primitive(operator.getitem, when=is_tuple)
def _tuple_item(t: Translation, items: Value, index: Value) -> Value:
    if index.pytype is slice and all(part.is_constant for part in index.items):
        return bundle(items.items[slice(*(part.constant for part in index.items))])
    if index.pytype is slice:
        return t.apply(tuple, t.apply(operator.getitem, list_of(t, items.items), index))
    if (
        index.is_constant
        and isinstance(k := index.constant, int)
        and -len(items.items) <= k < len(items.items)
    ):
        return items.items[k]
    return pick(t, items.items, as_index(t, index))


@primitive(operator.getitem, when=(str | bytes,))
def _letter(t: Translation, text: Value, index: Value) -> Value:
    if not text.is_constant:
        raise Refusal("text that is made as the program runs can be kept, but not looked into")
    if index.pytype is slice:
        return literal(text.constant[slice(*(part.constant for part in index.items))])
    return pick(t, list(map(literal, text.constant)), as_index(t, index))


@primitive(operator.add, when=lambda *atoms: all(map(is_tuple, atoms)))
def _joined(_: Translation, first: Value, second: Value) -> Value:
    return bundle(first.items + second.items)


@primitive(operator.mul, when=lambda items, count: is_tuple(items) and not count.kinds)
def _repeated(_: Translation, items: Value, count: Value) -> Value:
    return bundle(items.items * count.constant)


def unpack(t: Translation, value: Value, count: int) -> list[Value]:
    """Its items, of which there must be so many."""

    def one(each: Value) -> Value:
        if not (each.is_tuple or is_sequence(each.atom) or each.atom.ndim):
            each = t.apply(tuple, each)
        t.require(t.apply(operator.eq, t.apply(len, each), count))
        return bundle([t.apply(operator.getitem, each, k) for k in range(count)])

    return t.cases([value], one).items


# Slices.


@primitive(slice)
def _slice(_: Translation, *parts: Value) -> Value:
    return bundle((NONE, *parts, NONE) if len(parts) == 1 else (*parts, NONE)[:3], slice)


@primitive()
def span(t: Translation, part: Value, length: Value) -> Value:
    """The first index that a slice takes from so many items, how many it takes, and its step."""

    def one(start: Value, stop: Value, step: Value) -> Value:
        n, stride = length.word, "1" if step == NONE else as_index(t, step)
        is_backwards = step.is_constant and step != NONE and step.constant < 0
        if not is_backwards and step != NONE:
            t.check(f"{stride} > 0")
        ends = []
        for end, default in zip((start, stop), (f"{n} - 1", "-1") if is_backwards else ("0", n), strict=True):
            given = f"clamp({as_index(t, end)}, {n}, {-int(is_backwards)})" if end != NONE else default
            ends.append(t.let(given))
        extent = f"{ends[1]} - {ends[0]}"
        if stride != "1":
            extent = f"({extent} + {stride} {'+' if is_backwards else '-'} 1) // {stride}"
        extent = t.let(extent)
        return bundle(
            [integer(ends[0]), t.number(int, f"select_i({extent} > 0, {extent}, 0)"), integer(stride)]
        )

    return t.cases(part.items, one)


@primitive(str.format, whole=from_(1))
def _formatted(t: Translation, template: Value, *values: Value) -> Value:
    """Python puts it together, if it ever gets to see it."""
    if not all(
        isinstance(x, Number | Constant) or is_tuple(x) for each in values for x in each.type.within()
    ):
        raise Refusal("text is made of more than numbers and constants")
    before, hole, after = template.constant.partition("{:}")
    if hole and (before or after) and len(values) == 1 and not values[0].type.is_union:
        numbers, is_whole = (
            t.survey.numbered.get((before, after)),
            issubclass(values[0].pytype, int | np.integer),
        )
        if numbers and is_whole and values[0].pytype is not bool and not {"{", "}"} & {*before, *after}:
            return _label(t, template.constant, sorted(numbers), values[0])
    return bundle(values, str, template.constant)


def _label(t: Translation, template: str, numbers: list[int], number: Value) -> Value:
    """One of the labels that the environment holds, such as an agent's name. Python makes any other."""
    if number.is_constant:
        return literal(template.format(number.constant))
    tests = {t.let(f"{number.word} == {each}"): literal(template.format(each)) for each in numbers}
    t.check(f"{' + '.join(tests)} != 0")
    return t.branch([(test, lambda label=label: label) for test, label in tests.items()])


@primitive(str, whole=(0,))
def _as_text(t: Translation, value: Value) -> Value:
    return _formatted(t, literal("{!s}"), value)


@primitive()
def is_fixed(_: Translation, value: Value) -> Value:
    """Whether it is a tuple whose length is known now."""
    return literal(value.is_tuple)
