"""Dicts and sets. One whose keys are strings or enums is a record, and any other a table: see `Node`."""

import collections
import operator
from functools import partial
from typing import Any

from msrl.blocks.envs.translator.errors import Raises
from msrl.blocks.envs.translator.objects import DICTS, NAMES, SETS
from msrl.blocks.envs.translator.operations.sequences import new_sequence
from msrl.blocks.envs.translator.rules import AT_ONCE, from_, primitive
from msrl.blocks.envs.translator.translation import Translation
from msrl.blocks.envs.translator.types import COLUMNS, Column, Constant, Node
from msrl.blocks.envs.translator.values import NONE, Value, bundle, literal

KEYS, VALUES, ITEMS = (type(getattr({}, name)()) for name in ("keys", "values", "items"))


def is_table(atom: Any, *_: Any) -> bool:
    return isinstance(atom, Node) and atom.root.is_table


def is_record_dict(atom: Any, *keys: Any) -> bool:
    """Using any other key with it makes it a table."""
    if not isinstance(atom, Node) or atom.pytype not in DICTS:
        return False
    if keys and not (isinstance(keys[0], Constant) and isinstance(keys[0].value, NAMES)):
        atom.root.become_table()
    return not atom.root.is_table


@primitive()
def new_table(t: Translation, kind: Value, factory: Value = NONE) -> Value:
    """An empty dict or set."""
    node = t.node(kind.constant, factory.constant)
    if node.pytype in SETS:
        node.become_table()
    table = t.new_record(node)
    for name in COLUMNS if node.is_table else ():
        with t.at(name):
            t.write_slot(table, name, new_sequence(t, literal(Column)))
    return table


@primitive()
def column(t: Translation, table: Value, name: Value) -> Value:
    found = t.read_slot(table, name.constant)
    return t.made(found.atom, found.word) if table.word in t.just_made else found


@primitive(vars(collections.defaultdict)["default_factory"])
def _factory(_: Translation, table: Value) -> Value:
    return literal(table.atom.about)


def names_of(record: Value) -> list[Any]:
    return [name for name in record.atom.root.offsets() if name is not None]


@primitive(operator.getitem, when=is_record_dict)
def _entry(t: Translation, record: Value, key: Value) -> Value:
    if factory := record.atom.about:
        t.either(
            t.has_slot(record, key.constant), lambda: None, lambda: _set(t, record, key, t.apply(factory))
        )
    return t.read_slot(record, key.constant)


@primitive(operator.setitem, when=is_record_dict, whole=(2,))
def _set(t: Translation, record: Value, key: Value, value: Value) -> None:
    t.write_slot(record, key.constant, value)


@primitive(operator.delitem, when=is_record_dict)
def _delete(t: Translation, record: Value, key: Value) -> None:
    t.clear_slot(record, key.constant)


@primitive(operator.contains, when=is_record_dict)
def _has(t: Translation, record: Value, key: Value) -> Value:
    return t.has_slot(record, key.constant)


@primitive(len, when=is_record_dict)
def _length(t: Translation, record: Value) -> Value:
    offsets = record.atom.root.offsets()
    stamps = [f"(get_i8({record.word} + {offsets[name]}) != 0)" for name in names_of(record)]
    return t.number(int, " + ".join(["0", *stamps]))


def add_pairs(table: Any, pairs: Any) -> None:
    """Stands for `update` with one argument. `library.tables` has its rule."""


@primitive(dict.update, collections.OrderedDict.update, reads=AT_ONCE, whole=from_(1))
def _update(t: Translation, table: Value, pairs: Value | None = None, /, **entries: Value) -> None:
    if pairs:
        t.apply(add_pairs, table, pairs)
    for name, value in entries.items():
        t.apply(operator.setitem, table, name, value)


@primitive(dict, reads=AT_ONCE, whole=from_(0))
def _dict(t: Translation, pairs: Value | None = None, /, **entries: Value) -> Value:
    _update(t, table := new_table(t, literal(dict)), pairs, **entries)
    return table


@primitive()
def has_columns(_: Translation, table: Value) -> Value:
    return literal(is_table(table.atom))


def _view(kind: type, _: Translation, table: Value) -> Value:
    return bundle([table], kind)


@primitive()
def viewed(_: Translation, view: Value) -> Value:
    """The dict behind its keys, values or items."""
    return view.items[0]


def keywords_of(t: Translation, record: Value) -> dict[str, Value]:
    """For `**record`. It must have all the keys that it ever has."""
    if not is_record_dict(record.atom):
        raise Raises
    return {name: t.read_slot(record, name) for name in names_of(record)}


for _name, _kind in (("keys", KEYS), ("values", VALUES), ("items", ITEMS)):
    primitive(getattr(dict, _name), getattr(collections.OrderedDict, _name))(partial(_view, _kind))
