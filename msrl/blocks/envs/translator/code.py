"""The text of a program: flat Python on int64 and float64 variables, which Numba compiles quickly.

A variable is named for its kind, as `i12` or `f13`. Only those that join two paths are assigned twice.
"""

import contextlib
import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from msrl.blocks.envs.translator.errors import Raises, TooLarge
from msrl.blocks.envs.translator.machine.layout import WORD
from msrl.blocks.envs.translator.types import FLOATS, NOTHING, Atom, Bundle, Constant, Number, Type
from msrl.blocks.envs.translator.values import Value

Block = list[Any]  # of lines, of blocks that are filled in later, and of pairs of a head and a block under it
GIVE_UP = "raise RuntimeError"
_VARIABLE = re.compile(r"\b[if]\d+\b")
_ASSIGNMENT = re.compile(r" *([if]\d+) = (.*)")
_MAY_FAIL = re.compile(r"[/%]|\b(?!get_|select_|real\b)\w+\(")
_MOST_VARIABLES = 60_000
_ZERO = {"i": "0", "f": "0.0"}


@dataclass(frozen=True)
class Source:
    """It defines `main(h)`. `symbols` says what each name that it is linked by stands for."""

    text: str
    symbols: dict[str, tuple[Any, ...]] = field(compare=False)


def lines_of(block: Block, indent: str = "") -> Iterator[str]:
    for entry in block:
        if isinstance(entry, str):
            yield indent + entry
        elif isinstance(entry, list):
            yield from lines_of(entry, indent)
        else:
            yield indent + entry[0]
            yield from list(lines_of(entry[1], indent + "    ")) or [indent + "    pass"]


def cannot_fail(block: Block) -> bool:
    return not any(_MAY_FAIL.search(line) or GIVE_UP in line for line in lines_of(block))


def is_arithmetic(block: Block) -> bool:
    """Whether it may as well run when it is not needed."""
    lines = list(lines_of(block))
    return (
        len(lines) <= 6
        and cannot_fail(block)
        and all(_ASSIGNMENT.match(x) and "get_" not in x for x in lines)
    )


def numbered_afresh(lines: Sequence[str], keep: Any = ()) -> list[str]:
    """With variables numbered as they appear, so that the same code has the same text."""
    names: dict[str, str] = {}

    def renamed(match: re.Match[str]) -> str:
        name = match[0]
        return name if name in keep else names.setdefault(name, f"{name[0]}_{len(names)}")

    return [_VARIABLE.sub(renamed, line) for line in lines]


def free_variables(lines: Sequence[str]) -> list[str]:
    assigned = {name for line in lines if " = " in line for name in _VARIABLE.findall(line.split(" = ")[0])}
    return [name for name in dict.fromkeys(_VARIABLE.findall("\n".join(lines))) if name not in assigned]


def _without_unused(lines: list[str]) -> list[str]:
    targets = [
        x[1] if (x := _ASSIGNMENT.match(line)) and not _MAY_FAIL.search(x[2]) else "" for line in lines
    ]
    reads: dict[str, list[str]] = {}
    for target, line in zip(targets, lines, strict=True):
        reads.setdefault(target, []).extend(_VARIABLE.findall(line))
    used, waiting = set(), [""]
    while waiting:
        if (name := waiting.pop()) not in used:
            used.add(name)
            waiting += reads.get(name, ())
    kept: list[str] = []
    for target, line in zip(targets, lines, strict=True):
        if target in used:
            kept.append(line)
        elif kept and kept[-1].endswith(":"):
            kept.append(line[: line.index(target)] + "pass")
    return kept


def number_text(value: Any, kind: str) -> str:
    text = repr(float(value) if kind == "f" else int(value))
    return f"({text})" if text[0] == "-" else text


def plus(address: str, offset: int) -> str:
    return f"{address} + {offset}" if offset else address


class Code:
    """Writes lines into the present `block`, and collects functions."""

    def __init__(self) -> None:
        self.start()

    def start(self) -> None:
        self.block: Block = []
        self._numbers = itertools.count()
        self._functions: dict[str, str] = {}  # names, by text
        self._externals: dict[str, tuple[str, tuple[Any, ...]]] = {}
        self.tags: dict[Hashable, int] = {}

    # Lines.

    def line(self, text: str) -> None:
        self.block.append(text)

    def variable(self, kind: str) -> str:
        if (number := next(self._numbers)) > _MOST_VARIABLES:
            raise TooLarge("the code is too large to compile")
        return f"{kind}{number}"

    def let(self, expression: str, kind: str = "i") -> str:
        self.line(f"{(name := self.variable(kind))} = {expression}")
        return name

    def number(self, pytype: type, expression: str) -> Value:
        return Value.of(Number(pytype), self.let(expression, "f" if pytype in FLOATS else "i"))

    def check(self, condition: str) -> None:
        """Leave the step to Python unless it holds."""
        self.line(f"check({condition})")

    @contextlib.contextmanager
    def into(self, block: Block) -> Iterator[Block]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    def read(self, address: str, held: Type, offset: int = 0) -> Value:
        if not held.atoms:
            raise Raises
        words = (
            self.let(f"get_{k}8({plus(address, offset + n * WORD)})", k) for n, k in enumerate(held.kinds)
        )
        return Value(held, tuple(words))

    def write(self, address: str, value: Value, offset: int = 0) -> None:
        for n, (kind, word) in enumerate(zip(value.type.kinds, value.words, strict=True)):
            self.line(f"put_{kind}8({plus(address, offset + n * WORD)}, {word})")

    # Functions.

    def external(self, name: str, letters: str, *about: Any) -> str:
        """A function that is linked in, or with no `letters` an address. `build` reads what it is `about`."""
        declaration = f"external('msrl_{name}', '{letters}')" if letters else f"address_of('msrl_{name}')"
        self._externals[name] = f"{name} = {declaration}", about
        return name

    def routine(self, name: str, *arguments: Any) -> str:
        function = self.external(f"routine_{name}", "i:" + "i" * len(arguments), "routine", name)
        return f"{function}({', '.join(map(str, arguments))})"

    def run(self, name: str, *arguments: Any) -> str:
        """Call a routine that takes the heap and may fail."""
        return self.let(f"ok({self.routine(name, 'h', *arguments)})")

    def function(self, block: Block, kinds: str) -> str:
        """A call of a function that is made of `block`, which returns words of these `kinds`."""
        lines = _without_unused(list(lines_of(block, "    ")))
        taken, names = free_variables(lines), {"i": "int64", "f": "float64"}
        result = f"Tuple(({', '.join(map(names.__getitem__, kinds))}))" if kinds[1:] else names[kinds or "i"]
        signature = f"{result}({', '.join(['int64', *(names[name[0]] for name in taken)])})"
        head, *body = numbered_afresh([", ".join(["h", *taken]), *lines])
        text = "\n".join([f"@function('{signature}')", f"def NAME({head}):", *body])
        name = self._functions.setdefault(text, f"function{len(self._functions)}")
        return f"{name}({', '.join(['h', *taken])})"

    def source(self, main: Block) -> Source:
        name = self.function(main, "i").partition("(")[0]
        needed, texts = {name}, []
        for text, each in reversed(self._functions.items()):
            if each in needed:
                texts.append(text.replace("NAME", each, 1))
                needed.update(re.findall(r"\b\w+(?=\()", text))
        externals = {key: self._externals[key] for key in sorted(needed & self._externals.keys())}
        parts = ["\n".join(line for line, _ in externals.values()), *reversed(texts), f"main = {name}\n"]
        return Source("\n\n".join(parts), {f"msrl_{key}": about for key, (_, about) in externals.items()})

    # Unions.

    def tag(self, atom: Atom) -> int:
        return self.tags.setdefault(atom.key, len(self.tags))

    def is_atom(self, value: Value, atom: Atom) -> str:
        return f"({value.word} == {self.tag(atom)})"

    def converted(self, value: Value, wider: Type) -> Value:
        """The same value in the words of a type that includes its own."""
        if value.type is wider:
            return value
        if not value.type.is_union:
            return self._as_member(value, wider)
        options = [(atom, self._as_member(value.as_atom(atom), wider)) for atom in value.type.atoms]
        words = [value.word]
        for n, kind in list(enumerate(wider.kinds))[1:]:
            holders = [(atom, each) for atom, each in options if n in wider.places(wider.by_key[atom.key])]
            words.append(self._select(kind, [(self.is_atom(value, x), each.words[n]) for x, each in holders]))
        return Value(wider, tuple(words))

    def _as_member(self, value: Value, wider: Type) -> Value:
        atom = value.atom
        own: Any = wider.by_key.get(atom.key) or wider.by_key[atom.pytype]
        words = list(value.words)
        if isinstance(atom, Constant) and isinstance(own, Number):
            words = [number_text(atom.value, own.kinds)]
        elif isinstance(own, Bundle):
            words = [
                x for pair in zip(value.items, own.items, strict=True) for x in self.converted(*pair).words
            ]
        if not wider.is_union:
            return Value(wider, tuple(words))
        placed = dict(zip(wider.places(own), words, strict=True)) | {0: str(self.tag(own))}
        return Value(wider, tuple(placed.get(n, _ZERO[kind]) for n, kind in enumerate(wider.kinds)))

    def _select(self, kind: str, options: Sequence[tuple[str, str]]) -> str:
        """The word whose condition holds. The last one's is not looked at."""
        result = last = options[-1][1] if options else _ZERO[kind]
        for condition, word in options[:-1]:
            if word != last:
                result = self.let(f"select_{kind}({condition}, {word}, {result})", kind)
        return result

    def choose(self, options: Sequence[tuple[str, Value]]) -> Value:
        """The value whose condition holds, without a branch. Exactly one does."""
        joined = union_of([value for _, value in options])
        rows = [(condition, self.converted(value, joined)) for condition, value in options]
        words = []
        for n, kind in enumerate(joined.kinds):
            pairs = zip(rows, options, strict=True)
            used = [(test, row.words[n]) for (test, row), (_, given) in pairs if _uses(given.type, joined, n)]
            words.append(self._select(kind, used))
        return Value(joined, tuple(words))

    def join(self, ends: Sequence[tuple[Block, Value]]) -> Value:
        """The value of whichever of these blocks has run. Each gets the lines that pass its own on."""
        if all(value == ends[0][1] for _, value in ends):
            return ends[0][1]
        joined, rows = union_of([value for _, value in ends]), []
        for block, value in ends:
            with self.into(block):
                rows.append(self.converted(value, joined).words)
        words = []
        for kind, column in zip(joined.kinds, zip(*rows, strict=True), strict=True):
            words.append(column[0] if len(set(column)) == 1 else self.variable(kind))
            for (block, _), word in zip(ends, column, strict=True):
                block += [f"{words[-1]} = {word}"] * (word != words[-1])
        return Value(joined, tuple(words))


def _uses(own: Type, joined: Type, n: int) -> bool:
    members = (joined.by_key.get(atom.key) or joined.by_key[atom.pytype] for atom in own.atoms)
    return n == 0 or any(n in joined.places(member) for member in members)


def union_of(values: Sequence[Value]) -> Type:
    joined = NOTHING
    for value in values:
        joined |= value.type
    return joined
