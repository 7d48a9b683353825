"""Keeps the side effects of one graph out of the next.

MindSpore's front end marks a function once any call of it has had a side effect. After `ops.scatter_nd_add`,
say, the mark spreads through shared helpers to `x[0]` or `not x`. Those operators keep it until the process
ends, and a later graph that calls Python fails with "Illegal AnfNode". So each graph gets new operators.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from mindspore import ops
from mindspore.graph._parse.resources import convert_object_map
from mindspore.ops.composite import multitype_ops

# The modules that define Python's operators for a graph: `+`, `not`, indexing and so on.
_HOMES = [home for name, home in vars(multitype_ops).items() if name.endswith("_impl")]


@functools.cache
def _code_of(home: Any) -> Any:
    return home.__loader__.get_code(home.__name__)


def _unmarked(home: Any) -> list[tuple[Any, Any]]:
    """Each of its operators, and a new one like it. Only their module's code knows how to make them."""
    twin = {"__name__": home.__name__, "__package__": home.__package__}
    exec(_code_of(home), twin)
    pairs = [(old, twin[name]) for name, old in vars(home).items() if isinstance(old, ops.MultitypeFuncGraph)]
    for old, new in pairs:
        for types, function in old.entries[len(new.entries) :]:  # registered from elsewhere
            new.register(*types)(function)
    twin.update(vars(home))  # or its functions and the new operators would keep each other alive
    return pairs


@contextlib.contextmanager
def without_stray_marks() -> Iterator[None]:
    """The parser looks up in `convert_object_map` whatever a name stands for."""
    before = dict(convert_object_map)
    new = dict(pair for home in _HOMES for pair in _unmarked(home))
    convert_object_map.update(new | {key: new.get(value, value) for key, value in before.items()})
    try:
        yield
    finally:
        convert_object_map.clear()
        convert_object_map.update(before)
