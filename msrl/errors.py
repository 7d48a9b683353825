"""The errors that a user can cause and mend. The command line prints them as one line."""

import difflib
from collections.abc import Iterable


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
