"""How a translation ends, or one path through it."""

from dataclasses import dataclass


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

    error: Exception | None = None  # with the translator's own traceback

    def __init__(self, reason: str, way: str = "", place: Place | None = None) -> None:
        super().__init__(reason)
        self.reason, self.way, self.place = reason, way, place

    def __str__(self) -> str:
        cause = f"At {self.place}, {self.reason}" if self.place else self.reason[0].upper() + self.reason[1:]
        return f"{cause}. {self.way}".rstrip()


class TooLarge(Refusal):
    """No other path is worth following."""


class Unreachable(Exception):
    """Nothing follows on this path: it has returned, or left a loop."""


class Raises(Unreachable):
    """Python would raise an exception here. The program leaves such a step to Python, which then does."""
