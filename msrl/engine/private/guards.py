"""Tells when Python is about to use a Parameter whose newest value may be elsewhere.

Every method of a Tensor and every eager operator looks up some attribute of it before it touches the data. So
a guarded Parameter gets a subclass that reports such a lookup. These look up nothing:

- A graph of MindSpore's holds its Parameters in C++, so running one reports them all.
- Indexing reads an index or an assigned value in C++, as does `x.data = value`, so they are wrapped.
- An operator that takes a size or another plain number reads it in C++. That goes unseen.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mindspore import Parameter, Tensor
from mindspore.graph import api

_KEY = "_msrl_guard"
_NO_DATA = frozenset({"dtype", "_dtype", "shape", "_shape", "size", "_size", "ndim", "nbytes", "_nbytes"})
# Listing a Cell's Parameters, and a recording's guards, ask for these.
_NO_DATA |= {
    "inited_param",
    "_inited_param",
    "is_unstored",
    "name",
    "requires_grad",
    "param_info",
    "_param_info",
}


class _Guard:
    """Its Parameter keeps it alive, and so whatever `on_use` holds."""

    def __init__(self, on_use: Callable[[], None], read: Callable[[], Tensor]) -> None:
        self.on_use, self.read = on_use, read


_guards: weakref.WeakValueDictionary[int, _Guard] = weakref.WeakValueDictionary()  # by the Parameter's id


def report_use(parameters: Iterable[Parameter] | None = None) -> None:
    """Of these Parameters, or of all."""
    if _guards:
        for key in list(_guards) if parameters is None else map(id, parameters):
            if found := _guards.get(key):
                found.on_use()


def for_reading(parameter: Tensor) -> Tensor:
    """A tensor with its newest value, to read at once. That is no use, so a card need not get it again."""
    found = _guards.get(id(parameter)) if _guards else None
    return parameter if found is None else found.read()


@functools.cache
def _guarded(kind: Any) -> type:
    def lookup(self: Parameter, name: str) -> Any:
        if name not in _NO_DATA:  # `__class__` counts too: it is all that `Tensor(parameter)` asks for
            report_use([self])
        return kind.__getattribute__(self, name)

    def assign(self: Parameter, name: str, value: Any) -> None:
        report_use([self])
        kind.__setattr__(self, name, value)

    return type(kind.__name__, (kind,), {"__getattribute__": lookup, "__setattr__": assign})


@functools.cache
def _watch_graphs() -> None:
    def reporting(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            report_use()
            return method(*arguments, **keywords)

        return call

    for executor, name in ((api._JitExecutor, "__call__"), (api._CellGraphExecutor, "run")):
        setattr(executor, name, reporting(getattr(executor, name)))


def _parameters_in(value: Any) -> Iterator[Parameter]:
    if issubclass(type(value), Parameter):  # `isinstance` might ask for `__class__`
        yield value
    elif type(value) is slice:
        yield from _parameters_in((value.start, value.stop, value.step))
    elif isinstance(value, tuple | list):
        for each in value:
            yield from _parameters_in(each)


@functools.cache
def _watch_indexing() -> None:
    def reporting(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(tensor: Tensor, *arguments: Any) -> Any:
            report_use(_parameters_in(arguments))
            return method(tensor, *arguments)

        return call

    Tensor.__getitem__, Tensor.__setitem__ = reporting(Tensor.__getitem__), reporting(Tensor.__setitem__)
    Tensor.data = property(Tensor.data.__get__, reporting(Tensor.data.__set__))


def guard(parameter: Parameter, on_use: Callable[[], None], read: Callable[[], Tensor]) -> None:
    """Have `on_use` called before the next use. It must `unguard` the Parameter. See `for_reading`."""
    _watch_graphs()
    _watch_indexing()
    _guards[id(parameter)] = vars(parameter)[_KEY] = _Guard(on_use, read)
    kind: Any = type(parameter)
    parameter.__class__ = _guarded(kind)


def unguard(parameter: Parameter) -> None:
    kind: Any = type(parameter).__base__
    kind.__setattr__(parameter, "__class__", kind)
    del _guards[id(parameter)], vars(parameter)[_KEY]
