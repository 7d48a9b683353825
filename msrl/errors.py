"""The errors that a user can cause and mend. The command line prints them as one line."""

import difflib
import math
import numbers
from collections.abc import Iterable
from typing import Any


class MsrlError(Exception):
    """Base of the errors whose message says what was wrong, where, and what to do next."""


class UsageError(MsrlError, ValueError):
    """An argument, a setting or a name is not valid."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence with the known names nearest to `name`, or with all of them when none is near."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    near = difflib.get_close_matches(name.lower(), by_lower, n=3)
    if near:
        return f"Did you mean {' or '.join(by_lower[match] for match in near)}?"
    return f"Choose from: {', '.join(by_lower.values())}."


def whole_number(name: str, value: Any, least: int = 0) -> int:
    """Check an argument that counts something."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0 or value < least:
        raise UsageError(f"{name} must be a whole number from {least}, not {value!r}.")
    return int(value) if isinstance(value, numbers.Integral) else math.floor(float(value))


def first_line(error: BaseException) -> str:
    """The gist of another library's error: MindSpore's go on for pages, under ruled headings."""
    lines = (line.strip() for line in str(error).splitlines())
    return next((line for line in lines if line and not line.startswith(("---", "- "))), type(error).__name__)


def flag(name: str, value: object) -> bool:
    """`value` as True or False. Text is refused, since "false" would count as true."""
    if isinstance(value, str) or value not in (True, False):
        raise UsageError(f"{name} must be True or False, not {value!r:.60}.")
    return bool(value)
