"""What some functions can reach, by the names in their source."""

import ast
import hashlib
import linecache
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType

from msrl.engine.cache import libraries
from msrl.engine.errors import Unaccountable

Chain = tuple[str, ...]  # a global and its attributes: ("ops", "relu")

_BY_NAME = ("getattr", "hasattr")
_ALL_AT_ONCE = {"__dict__", "__globals__", "__getattribute__", "__closure__"}
_digests: weakref.WeakKeyDictionary[CodeType, dict[str, str]] = weakref.WeakKeyDictionary()


@dataclass
class Mentions:
    """Of the functions that one graph was made from."""

    names: set[str] = field(default_factory=set)  # every attribute, and every string, which may name one
    # The attributes that are used as a whole, as in `f(self.a)`, and not only for a part, as in `self.a.b`.
    whole: set[str] = field(default_factory=set)
    users_names: set[str] = field(default_factory=set)  # those of `names` in a user's code
    chains: dict[str, list[Chain]] = field(default_factory=dict)  # by the digest of a function's code

    def add(self, function: FunctionType, tree: ast.AST) -> set[str]:
        """Take in a function. Returns the names of the functions and of its own methods that it may call."""
        code = function.__code__
        nodes = [node for statement in _body(tree) for node in ast.walk(statement)]
        inner = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
        strings = {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        names = {node.attr for node in attributes} | set(filter(str.isidentifier, strings))
        self.names |= names
        self.whole |= {node.attr for node in attributes if id(node) not in inner} | (names & strings)
        if not libraries.is_library(function):
            _refuse_computed_names(code, nodes, names)
        if libraries.is_users(function):
            self.users_names |= names
        types = set(
            map(id, _types_asked_for(nodes))
        )  # for those it matters which class, and not how it is made
        found = {_chain(node) + ("__mro__",) * (id(node) in types) for node in nodes if id(node) not in inner}
        outside = {name for each in _nested(code) for name in each.co_names}  # and so no local variable
        chains = self.chains[digest(code)] = sorted(chain for chain in found if chain and chain[0] in outside)
        return {
            chain[-1] for chain in found if (chain in chains and len(chain) == 1) or chain[:-1] == ("self",)
        }


def among(members: Collection[str], names: set[str]) -> set[str]:
    """The members that `names` has. Python stores a private one, `__k`, as `_Class__k`."""
    found = names.intersection(members)
    return found | {x for x in members if "__" in x[1:] and x[0] == "_" and x[x.index("__", 1) :] in names}


def _body(tree: ast.AST) -> list[ast.stmt]:
    """Without decorators and annotations. For a lambda, it is the statement around it."""
    statements = getattr(tree, "body", [])
    return statements[0].body if statements and isinstance(statements[0], ast.FunctionDef) else statements


def _chain(node: ast.AST) -> Chain:
    if isinstance(node, ast.Attribute):
        return (*start, node.attr) if (start := _chain(node.value)) else ()
    return (node.id,) if isinstance(node, ast.Name) else ()


def _types_asked_for(nodes: list[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        if isinstance(node, ast.Call) and len(node.args) == 2:
            place = {"isinstance": 1, "issubclass": 1, "super": 0}.get(getattr(node.func, "id", ""))
            if place is not None:
                yield from (each for each in ast.walk(node.args[place]) if _chain(each))


def _refuse_computed_names(code: CodeType, nodes: list[ast.AST], names: set[str]) -> None:
    uses = sum(isinstance(node, ast.Name) and node.id in _BY_NAME for node in nodes)
    literal = sum(
        getattr(node.func, "id", None) in _BY_NAME and isinstance(node.args[1], ast.Constant)
        for node in nodes
        if isinstance(node, ast.Call) and len(node.args) > 1
    )
    if uses > literal or names & _ALL_AT_ONCE:
        raise Unaccountable(f"{code.co_name} reads an attribute by a name that it computes")
    if any(isinstance(node, ast.Name) and node.id.startswith("__") and node.id[-1] != "_" for node in nodes):
        raise Unaccountable(f"{code.co_name} has a name that begins with two underscores")
    if any(isinstance(node, ast.Import | ast.ImportFrom) for node in nodes):
        raise Unaccountable(f"{code.co_name} has an import inside it")


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _constant(value: object) -> object:
    if isinstance(value, frozenset):  # its order differs from one process to the next
        return sorted(map(repr, value))
    return value.co_name if isinstance(value, CodeType) else value


def digest(code: CodeType) -> str:
    """Of what a function does, wherever it stands."""
    known = _digests.setdefault(code, {})
    if code.co_filename not in known:
        parts = [
            (c.co_code, c.co_names, c.co_varnames, c.co_freevars, c.co_flags, *map(_constant, c.co_consts))
            for c in _nested(code)
        ]
        counts = code.co_argcount, code.co_kwonlyargcount
        known[code.co_filename] = hashlib.sha256(repr((counts, parts)).encode()).hexdigest()[:24]
    return known[code.co_filename]


def source_lines(code: CodeType) -> list[str]:
    """As they are in its file now. MindSpore compiles those, which need not be what Python has imported."""
    linecache.checkcache(code.co_filename)
    last = max(line or 0 for each in _nested(code) for _, _, line in each.co_lines())
    return linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : last]
