"""How a translation ends, or one path through it."""

from dataclasses import dataclass
from typing import Any

_ANY_WAY = "Do that in __init__, or write it out with loops, math and NumPy's basic functions."
_WAYS = {  # by a name, or else by its package
    "int": "Keep it below 2**63, or make it a float.",
    "ndarray": "Use booleans, integers, float32 or float64.",
    "Counter": "Use defaultdict(int).",
    "RClass": "Use np.concatenate.",
    "multivariate_normal": "Take the Cholesky factor in __init__, and multiply standard_normal by it.",
    "_lru_cache_wrapper": "Leave out the cache, or fill a table in __init__.",
    "pandas": "Take its numbers out in __init__, with .to_numpy().",
    "random": "Draw from self.np_random.",
    "itertools": "Keep a list and an index into it.",
    "statistics": "Use NumPy's, such as np.mean.",
    "datetime": "Count minutes or days as numbers.",
}


@dataclass(frozen=True)
class Place:
    """A line of the user's."""

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} (`{self.text}`)"


class Refusal(Exception):
    """Why something stays in Python, and if there is one, a `way` to write it that would compile."""

    def __init__(self, reason: str, way: str = "", place: Place | None = None) -> None:
        super().__init__(reason)
        self.reason, self.way, self.place = reason, way, place

    def __str__(self) -> str:
        cause = f"At {self.place}, {self.reason}" if self.place else self.reason[0].upper() + self.reason[1:]
        return f"{cause}. {self.way}".rstrip()


def as_refusal(error: Exception) -> Refusal:
    return error if isinstance(error, Refusal) else Refusal(f"compiling fails with {error!r:.200}")


class TooLarge(Refusal):
    """No other path is worth following."""


class Unreachable(Exception):
    """Nothing follows on this path: it has returned, or left a loop."""


class Raises(Unreachable):
    """Python would raise an exception here. The program leaves such a step to Python, which then does."""


def title(function: Any) -> str:
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", repr(function))
    package = _package(function)
    return name if package in ("builtins", "io", "operator") else f"{name} (from {package})"


def _package(thing: Any) -> str:
    return str(getattr(thing, "__module__", None) or "builtins").partition(".")[0].lstrip("_")


def way_around(thing: Any) -> str:
    """For a function or a class that cannot be compiled."""
    return _WAYS.get(getattr(thing, "__name__", "")) or _WAYS.get(_package(thing), _ANY_WAY)


def unsupported(target: Any) -> Refusal:
    if type(getattr(target, "__self__", None)).__name__ in ("RandomState", "Random"):
        return Refusal(
            f"{target.__name__} draws from a generator that the whole process shares", _WAYS["random"]
        )
    return Refusal(f"{title(target)} cannot be compiled", way_around(target))
