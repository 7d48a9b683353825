"""A user's function as source code, and the objects that the names in it stand for."""

import ast
import inspect
from dataclasses import dataclass
from typing import Any

from mindspore import nn


def is_users(function: Any) -> bool:
    """Whether it is a function with statements, from outside MindSpore."""
    is_named = inspect.isfunction(function) and function.__name__ != "<lambda>"
    return is_named and not str(function.__module__).startswith("mindspore.")


@dataclass(frozen=True)
class Scope:
    """A function, and the object whose method it is, or None."""

    function: Any
    owner: Any

    def line(self, line_in_function: int) -> int:
        return int(self.function.__code__.co_firstlineno + line_in_function - 1)

    def place(self, line_in_function: int) -> str:
        return f"At {self.function.__code__.co_filename}:{self.line(line_in_function)}"

    def object(self, node: ast.AST) -> Any:
        """The object that a chain of attributes and constant subscripts names, or None."""
        match node:
            case ast.Name("self"):
                return self.owner
            case ast.Name(name) if name not in self.function.__code__.co_varnames:
                return self.function.__globals__.get(name)
            case ast.Attribute(base, name):
                parent = self.object(base)
                if isinstance(inspect.getattr_static(parent, name, None), property):
                    return None  # reading it would run the user's code
                return getattr(parent, name, None)
            case ast.Subscript(base, ast.Constant(key)):
                items = self.object(base)
                if isinstance(items, list | tuple | nn.CellList | nn.SequentialCell):
                    items = dict(enumerate(items))
                return items.get(key) if isinstance(items, dict) else None
        return None
