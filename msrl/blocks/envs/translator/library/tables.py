"""The methods of dicts and sets. A table keeps its keys in the order of their coming, beside a hash index.

`index_of` also runs in Python, when a table is loaded.
"""

import collections
import operator
from collections.abc import Hashable
from typing import Any

import numpy as np

from msrl.blocks.envs.translator.library.sequences import is_same
from msrl.blocks.envs.translator.operations import dicts
from msrl.blocks.envs.translator.operations.dicts import column, has_columns, is_table, new_table, viewed
from msrl.blocks.envs.translator.operations.iteration import require_order
from msrl.blocks.envs.translator.operations.sequences import push, remove_at
from msrl.blocks.envs.translator.rules import AT_ONCE, stands_for

_SET = set | frozenset
_SEARCHED = 8  # a table of no more keys has no index
_PRIME = 1_000_000_007


def _hash(key: Any) -> int:
    """The same for equal keys."""
    if isinstance(key, tuple):
        mixed = 0
        for part in key:
            mixed = (mixed * 8191 + _hash(part)) % _PRIME
        return mixed
    if isinstance(key, int | float | np.number | np.bool_) and abs(float(key)) < 1e15:
        return int(key) % _PRIME
    return 0


def _first_place(index: Any, key: Any) -> int:
    return _hash(key) * 2654435761 % _PRIME % len(index)


def _enter(index: Any, key: Any, number: int) -> None:
    place = _first_place(index, key)
    while index[place] >= 0:
        place = (place + 1) % len(index)
    index[place] = number


def index_of(keys: Any) -> list[int]:
    index = [-1] * (4 * len(keys) if len(keys) > _SEARCHED else 0)
    for number in range(len(keys) if index else 0):
        _enter(index, keys[number], number)
    return index


def _rebuild(table: Any) -> None:
    index = column(table, "index")
    remove_at(index, 0, len(index))
    for number in index_of(column(table, "keys")):
        push(index, number)


def _find(table: Any, key: Any) -> int:
    """The key's number, or -1."""
    assert isinstance(key, Hashable)
    keys, index = column(table, "keys"), column(table, "index")
    place = _first_place(index, key) if len(index) else 0
    while place < len(keys) if not len(index) else index[place] >= 0:
        number = index[place] if len(index) else place
        if is_same(keys[number], key):
            return int(number)
        place = (place + 1) % len(index) if len(index) else place + 1
    return -1


def _add_key(table: Any, key: Any) -> None:
    keys, index = column(table, "keys"), column(table, "index")
    push(keys, key)
    if 2 * len(keys) <= len(index):
        _enter(index, key, len(keys) - 1)
    elif len(keys) > _SEARCHED:
        _rebuild(table)


@stands_for(len, when=is_table)
def _length(table: Any) -> int:
    return len(column(table, "keys"))


@stands_for(operator.contains, when=is_table)
def _contains(table: Any, key: Any) -> bool:
    return _find(table, key) >= 0


@stands_for(operator.getitem, when=is_table)
def _item(table: Any, key: Any) -> Any:
    number = _find(table, key)
    if number < 0 and isinstance(table, collections.defaultdict):
        table[key] = table.default_factory()  # type: ignore[misc]
    elif number < 0:
        raise KeyError
    return column(table, "values")[number]


@stands_for(operator.setitem, when=is_table, whole=(2,))
def _set_item(table: Any, key: Any, value: Any) -> None:
    assert isinstance(table, dict)
    if (number := _find(table, key)) >= 0:
        column(table, "values")[number] = value
    else:
        _add_key(table, key)
        push(column(table, "values"), value)


@stands_for(operator.delitem, set.remove, when=is_table)
def _delete(table: Any, key: Any) -> None:
    number = _find(table, key)
    assert number >= 0
    remove_at(column(table, "keys"), number, 1)
    if isinstance(table, dict):
        remove_at(column(table, "values"), number, 1)
    _rebuild(table)


# Dicts of either kind.


@stands_for(collections.OrderedDict, reads=AT_ONCE)
def _ordered_dict(pairs: Any = (), /) -> Any:
    result = new_table(collections.OrderedDict)
    result.update(pairs)
    return result


@stands_for(collections.defaultdict, when=(type,))
def _default_dict(factory: Any) -> Any:
    return new_table(collections.defaultdict, factory)


@stands_for(dicts.add_pairs)
def _add_pairs(table: Any, pairs: Any) -> None:
    if isinstance(pairs, dict):
        for key, value in pairs.items():
            table[key] = value
    else:
        require_order(pairs)
        for key, value in pairs:
            table[key] = value


@stands_for(dict.fromkeys, whole=(1,))
def _from_keys(keys: Any, value: Any = None) -> Any:
    require_order(keys)
    return {key: value for key in keys}


@stands_for(dict.copy)
def _copy(table: Any) -> Any:
    return dict(table)


@stands_for(operator.or_, when=(dict, dict))
def _merged(table: Any, others: Any) -> Any:
    return {**table, **others}


@stands_for(operator.ior, when=(dict | set,))
def _merge(table: Any, others: Any) -> Any:
    table.update(others)
    return table


@stands_for(dict.get, whole=(2,))
def _get(table: Any, key: Any, default: Any = None) -> Any:
    return table[key] if key in table else default  # noqa: SIM401


@stands_for(dict.setdefault, whole=(2,))
def _set_default(table: Any, key: Any, default: Any = None) -> Any:
    if key not in table:
        table[key] = default
    return table[key]


@stands_for(dict.pop, collections.OrderedDict.pop, whole=(2,))
def _pop(table: Any, key: Any, *default: Any) -> Any:
    if key not in table:
        return default[0]
    value = table[key]
    del table[key]
    return value


@stands_for(dict.clear, set.clear)
def _clear(table: Any) -> None:
    if has_columns(table):
        for name in ("keys", "values", "index"):
            remove_at(column(table, name), 0, len(column(table, name)))
    else:
        for key in list(table):
            del table[key]


@stands_for(operator.eq, when=(dict, dict))
def _equal(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(key in b and is_same(value, b[key]) for key, value in a.items())


@stands_for(len, when=(dicts.KEYS | dicts.VALUES | dicts.ITEMS,))
def _length_of_view(view: Any) -> int:
    return len(viewed(view))


@stands_for(operator.contains, when=(dicts.KEYS | dicts.VALUES,))
def _view_contains(view: Any, wanted: Any) -> bool:
    return wanted in (viewed(view) if isinstance(view, dicts.KEYS) else list(view))


# Sets.


@stands_for(set, reads=AT_ONCE)
def _set(items: Any = ()) -> Any:
    result = new_table(set)
    result.update(items)
    return result


@stands_for(set.add)
def _add(table: Any, key: Any) -> None:
    if _find(table, key) < 0:
        _add_key(table, key)


@stands_for(set.update, reads=AT_ONCE)
def _add_all(table: Any, items: Any) -> None:
    for item in items:
        table.add(item)


@stands_for(set.discard)
def _discard(table: Any, key: Any) -> None:
    if key in table:
        table.remove(key)


@stands_for(operator.isub, when=(set, _SET))
def _discard_all(table: Any, items: Any) -> Any:
    for item in set(items):
        table.discard(item)
    return table


@stands_for(set.copy)
def _copy_of_set(table: Any) -> Any:
    return set(table)


@stands_for(operator.or_, set.union, when=(set, _SET))
def _union(a: Any, b: Any) -> Any:
    return _merge(set(a), b)


@stands_for(operator.and_, set.intersection, when=(set, _SET))
def _intersection(a: Any, b: Any) -> Any:
    return {item for item in a if item in b}


@stands_for(operator.sub, set.difference, when=(set, _SET))
def _difference(a: Any, b: Any) -> Any:
    return {item for item in a if item not in b}


@stands_for(operator.le, set.issubset, when=(_SET, _SET))
def _is_subset(a: Any, b: Any) -> bool:
    return all(item in b for item in a)


@stands_for(operator.eq, when=(_SET, _SET))
def _equal_sets(a: Any, b: Any) -> bool:
    return len(a) == len(b) and _is_subset(a, b)
