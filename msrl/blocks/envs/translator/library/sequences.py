"""The methods and operators of lists, tuples and deques."""

import operator
from collections import deque
from enum import Enum
from typing import Any

import numpy as np

from msrl.blocks.envs.translator.operations.iteration import as_fixed, require_order
from msrl.blocks.envs.translator.operations.scalars import is_number
from msrl.blocks.envs.translator.operations.sequences import (
    insert_at,
    is_fixed,
    is_sequence,
    new_sequence,
    push,
    remove_at,
    span,
)
from msrl.blocks.envs.translator.rules import AT_ONCE, pure, stands_for
from msrl.blocks.envs.translator.types import Bundle, Handle

_SEQUENCE = list | tuple | deque


def _filled(result: Any, items: Any) -> Any:
    require_order(items)
    for item in items:
        push(result, item)
    return result


@stands_for(list, reads=AT_ONCE)
def _list(items: Any = ()) -> Any:
    return _filled(new_sequence(list), items)


@stands_for(tuple, reads=AT_ONCE)
def _tuple(items: Any = ()) -> Any:
    fixed = as_fixed(items)
    return _filled(new_sequence(tuple), items) if fixed is None else fixed


@stands_for(deque, reads=AT_ONCE)
def _deque(iterable: Any = (), maxlen: Any = None) -> Any:
    result = new_sequence(deque, maxlen)
    result.extend(iterable)
    return result


@stands_for(list.copy, deque.copy)
def _copy(items: Any) -> Any:
    return deque(items, items.maxlen) if isinstance(items, deque) else list(items)


@stands_for(deque.append, whole=(1,))
def _append(items: Any, item: Any) -> None:
    push(items, item)
    if items.maxlen is not None and len(items) > items.maxlen:
        remove_at(items, 0, 1)


@stands_for(deque.appendleft, whole=(1,))
def _append_left(items: Any, item: Any) -> None:
    insert_at(items, 0, item)
    if items.maxlen is not None and len(items) > items.maxlen:
        remove_at(items, len(items) - 1, 1)


@stands_for(list.extend, deque.extend, reads=AT_ONCE)
def _extend(items: Any, others: Any) -> None:
    for item in tuple(others):
        items.append(item) if isinstance(items, deque) else push(items, item)


@stands_for(operator.iadd, when=(list | deque,))
def _add_in_place(items: Any, others: Any) -> Any:
    items.extend(others)
    return items


@stands_for(operator.imul, when=(list,))
def _repeat_in_place(items: Any, count: Any) -> Any:
    items[:] = items * count
    return items


@stands_for(list.insert, whole=(2,))
def _insert(items: Any, index: Any, item: Any) -> None:
    insert_at(items, span(slice(index), len(items))[1], item)


def _place(items: Any, index: Any) -> int:
    index = operator.index(index)
    assert -len(items) <= index < len(items)
    return int(index % len(items))


@stands_for(list.pop, deque.pop)
def _pop(items: Any, index: Any = -1) -> Any:
    item = items[index]
    remove_at(items, _place(items, index), 1)
    return item


@stands_for(deque.popleft)
def _pop_left(items: Any) -> Any:
    return _pop(items, 0)


@stands_for(operator.delitem, when=(list | deque,))
def _delete(items: Any, index: Any) -> None:
    if not isinstance(index, slice):
        remove_at(items, _place(items, index), 1)
        return
    first, count, step = span(index, len(items))
    assert step == 1 and isinstance(items, list)
    remove_at(items, first, count)


@stands_for(list.clear, deque.clear)
def _clear(items: Any) -> None:
    remove_at(items, 0, len(items))


@stands_for(list.reverse, deque.reverse)
def _reverse(items: Any) -> None:
    for k in range(len(items) // 2):
        items[k], items[-1 - k] = items[-1 - k], items[k]


@stands_for(deque.rotate)
def _rotate(items: Any, n: Any = 1) -> None:
    for _ in range(n % len(items) if items else 0):
        items.appendleft(items.pop())


@stands_for(list.sort)
def _sort(items: Any, *, key: Any = None, reverse: Any = False) -> None:
    for k, item in enumerate(sorted(items, key=key, reverse=reverse)):
        items[k] = item


@stands_for(operator.getitem, when=lambda items, index: is_sequence(items) and index.pytype is slice)
def _slice(items: Any, part: Any) -> Any:
    assert not isinstance(items, deque)
    result, (first, count, step) = new_sequence(type(items)), span(part, len(items))
    for k in range(count):
        push(result, items[first + k * step])
    return result


@stands_for(operator.setitem, when=(list, slice))
def _set_slice(items: Any, part: Any, others: Any) -> None:
    others, first = list(others), span(part, len(items))[0]
    del items[part]
    for k, item in enumerate(others):
        insert_at(items, first + k, item)


def _are_alike(a: Any, b: Any) -> bool:
    return any(issubclass(a.pytype, kind) and issubclass(b.pytype, kind) for kind in (list, tuple, deque))


@stands_for(operator.add, when=lambda a, b: _are_alike(a, b) and a.pytype is not deque)
def _joined(a: Any, b: Any) -> Any:
    return _filled(_filled(new_sequence(list if isinstance(a, list) else tuple), a), b)


@stands_for(operator.mul, when=(list | tuple, int))
def _repeated(items: Any, count: int) -> Any:
    result = new_sequence(list if isinstance(items, list) else tuple)
    for _ in range(count):
        _filled(result, items)
    return result


@stands_for(operator.mul, when=(int, list | tuple))
def _times(count: int, items: Any) -> Any:
    return items * count


# Searching and comparing.


@stands_for()
def is_same(a: Any, b: Any) -> bool:
    """As a container compares its items: an object is equal to itself, even NaN."""
    if isinstance(a, float | np.floating):
        assert a == a
    elif not isinstance(a, int | np.generic | str | bytes | tuple | Enum) and a is b:
        return True
    return bool(a == b)


@stands_for(operator.contains, when=(_SEQUENCE | range,))
def _contains(items: Any, wanted: Any) -> bool:
    if not is_fixed(items):
        return any(is_same(item, wanted) for item in items)
    found = False
    for item in items:
        found = found or is_same(item, wanted)
    return found


@stands_for(list.index, tuple.index, deque.index, whole=(1,))
def _index(items: Any, wanted: Any) -> int:
    return next(k for k, item in enumerate(items) if is_same(item, wanted))


@stands_for(list.count, tuple.count, deque.count, whole=(1,))
def _count(items: Any, wanted: Any) -> int:
    return sum(is_same(item, wanted) for item in items)


@stands_for(list.remove, deque.remove, whole=(1,))
def _remove(items: Any, wanted: Any) -> None:
    remove_at(items, items.index(wanted), 1)


@stands_for(operator.eq, when=_are_alike)
def _equal(a: Any, b: Any) -> bool:
    if len(a) != len(b):
        return False
    if not (is_fixed(a) and is_fixed(b)):
        return all(is_same(x, y) for x, y in zip(a, b, strict=False))
    is_equal = True
    for x, y in zip(a, b, strict=False):
        is_equal = is_equal and is_same(x, y)
    return is_equal


def _ordered(function: Any) -> None:
    @stands_for(function, when=_are_alike)
    def compare(a: Any, b: Any) -> Any:
        for x, y in zip(a, b, strict=False):
            if not is_same(x, y):
                return function(x, y)
        return function(len(a), len(b))


for _function in (operator.lt, operator.le, operator.gt, operator.ge):
    _ordered(_function)


def _family(atom: Any) -> Any:
    """Values of different families are never equal. None where that is not known."""
    if isinstance(atom, Handle) or (isinstance(atom, Bundle) and atom.pytype is str):
        return str if atom.pytype is str else None
    kinds = (list, tuple, deque, dict, set | frozenset, str, bytes, Enum, type(None), type)
    return int if is_number(atom) else next((kind for kind in kinds if issubclass(atom.pytype, kind)), None)


def _are_unrelated(a: Any, b: Any) -> bool:
    has_items = any(issubclass(x.pytype, _SEQUENCE) for x in (a, b))
    is_broadcast = has_items and any(issubclass(x.pytype, np.number | np.bool_) for x in (a, b))
    return not is_broadcast and None not in (_family(a), _family(b)) and _family(a) != _family(b)


@stands_for(operator.eq, when=_are_unrelated)
def _unrelated(_: Any, __: Any) -> bool:
    return False


@stands_for(operator.ne)
def _differ(a: Any, b: Any) -> bool:
    return not a == b  # noqa: SIM201


pure(operator.contains)
