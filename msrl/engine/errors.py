"""What goes wrong in compiling and running a graph."""

import contextlib
from collections.abc import Iterator
from typing import Any

from msrl.errors import MsrlError, UsageError


class NativeUnavailable(MsrlError, RuntimeError):
    """The native engine cannot run this graph here. The graph engine may."""

    node: Any = None  # the MindIR node that it cannot run, if one is to blame


class Refused(UsageError):
    """Compiled, this code would not do what it does in plain Python, on any engine."""


@contextlib.contextmanager
def blaming(node: Any) -> Iterator[None]:
    """Marks a refusal that is raised inside with the node that caused it, unless an inner node has."""
    try:
        yield
    except NativeUnavailable as refusal:
        refusal.node = refusal.node or node
        raise


class IndexOutOfRange(MsrlError, IndexError):
    """A graph used an index outside its tensor."""

    @classmethod
    def of(cls, operator: str, index: int, bound: int) -> "IndexOutOfRange":
        return cls(f"{operator}: index {index} is outside a dimension of size {bound}.")


class CardError(MsrlError, RuntimeError):
    """An NVIDIA card is missing, is full, or has failed."""


class BrokenProgram(MsrlError, RuntimeError):
    """A program breaks a rule of the IR. That is a fault of the engine, never of the user's code."""


class CheckFailed(MsrlError, AssertionError):
    """A method gives one thing compiled and another in eager mode."""
