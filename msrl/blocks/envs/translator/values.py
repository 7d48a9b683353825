"""A value in a program: its type, and the variable or the literal that holds each of its words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msrl.blocks.envs.translator.errors import Refusal
from msrl.blocks.envs.translator.types import Atom, Bundle, Constant, Type


@dataclass(frozen=True)
class Value:
    type: Type
    words: tuple[str, ...] = ()

    @classmethod
    def of(cls, atom: Atom, *words: str) -> "Value":
        return cls(Type(atom), words)

    @property
    def atom(self) -> Any:
        """Of one that is no union."""
        (atom,) = self.type.atoms
        return atom

    @property
    def pytype(self) -> Any:
        return self.atom.pytype

    @property
    def word(self) -> str:
        return self.words[0]

    @property
    def is_constant(self) -> bool:
        """A tuple of constants is one too."""
        atom = None if self.words or len(self.type.atoms) != 1 else self.atom
        return isinstance(atom, Constant) or (self.is_tuple and all(item.is_constant for item in self.items))

    @property
    def is_tuple(self) -> bool:
        """Of a fixed length."""
        return len(self.type.atoms) == 1 and isinstance(self.atom, Bundle) and issubclass(self.pytype, tuple)

    @property
    def constant(self) -> Any:
        if not self.is_constant:
            raise Refusal("an argument here must be a constant", "Write its value in the call.")
        if not self.is_tuple:
            return self.atom.value
        return tuple.__new__(self.pytype, [item.constant for item in self.items])

    @property
    def items(self) -> list["Value"]:
        """Of a bundle."""
        words = iter(self.words)
        return [Value(item, tuple(next(words) for _ in item.kinds)) for item in self.atom.items]

    def as_atom(self, atom: Atom) -> "Value":
        """Where it is known to be that one."""
        return Value.of(atom, *(self.words[place] for place in self.type.places(atom)))


def bundle(items: Sequence[Value], pytype: type = tuple, about: Any = None) -> Value:
    words = (word for item in items for word in item.words)
    return Value.of(Bundle(pytype, tuple(item.type for item in items), about), *words)


def literal(value: Any) -> Value:
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return bundle(list(map(literal, value)), type(value))
    return Value.of(Constant(value))


NONE = literal(None)
