"""What the translator knows how to call, apart from functions whose source it reads.

A primitive emits code: it gets the Translation, and a Value for each argument. A stand-in is plain Python
that does what the function does, and is translated in its place. Either is used once for each combination
of its arguments' atoms, unless it takes them `whole`.
"""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

# Each allows what those before it do.
LAZILY = 1  # a tuple will do for a list, since it is not kept
AT_ONCE = 2  # its first argument is read to the end, so a generator need not wait
AS_ARRAYS = 3  # the same holds for all arguments, and for the lists within them


@dataclass(frozen=True)
class Rule:
    """`when` has a class for each leading argument, or is a function of all their atoms.

    `reads` says how it takes a list or a generator that is written in the call.
    """

    function: Callable[..., Any]
    is_primitive: bool
    when: Any = ()
    whole: Collection[int] = ()
    reads: int = 0

    def applies(self, atoms: list[Any]) -> bool:
        if callable(self.when):
            return bool(self.when(*atoms))
        pairs = zip(atoms, self.when, strict=False)
        return len(atoms) >= len(self.when) and all(issubclass(atom.pytype, kind) for atom, kind in pairs)

    def accepts(self, count: int, names: tuple[str, ...]) -> bool:
        return _accepts(self.function, count + self.is_primitive, names)


@functools.cache
def _accepts(function: Any, count: int, names: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(names))
    except TypeError:
        return False
    return True


RULES: dict[Any, list[Rule]] = {}
PURE: set[Any] = set()  # functions that are simply called, if all their arguments are constants
LIBRARIES: set[str] = set()  # the modules of stand-ins, whose globals are constants


def from_(first: int) -> range:
    """For `whole`: this argument and all later ones, named or not."""
    return range(first, 256)


def _register(is_primitive: bool, targets: tuple[Any, ...], how: dict[str, Any]) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        if not is_primitive:
            LIBRARIES.add(function.__module__)
        for target in targets or (function,):
            rules = RULES.setdefault(target, [])
            rules.append(Rule(function, is_primitive, **how))
            rules.sort(key=lambda rule: not rule.when)
        return function

    return register


def primitive(*targets: Any, **how: Any) -> Callable[[Any], Any]:
    """For these functions. With none, stand-ins call it by its own name."""
    return _register(True, targets, how)


def stands_for(*targets: Any, **how: Any) -> Callable[[Any], Any]:
    """With no targets, it is a helper that sees one atom for each argument."""
    return _register(False, targets, how)


def pure(*functions: Any) -> Any:
    for function in functions:
        PURE.add(function)
        RULES.setdefault(function, [])
    return functions[0]
