"""The names by which an engine is chosen. MindSpore is not imported here."""

import os
import re

from msrl.errors import UsageError, suggestion

ENGINES = ("auto", "native", "graph", "eager")


def card_in(choice: str) -> int | None:
    """The NVIDIA card that "cuda" or "cuda:1" names for the native engine. None for any other choice."""
    found = None if choice in ENGINES else re.fullmatch(r"cuda(?::([0-9]+))?", choice)
    return None if found is None else int(found[1] or 0)


def resolve_engine(engine: str | None = None) -> str:
    """The choice of engine: `engine`, or else `$MSRL_ENGINE`, or else "auto"."""
    if engine in ENGINES:
        return engine
    chosen = str(engine or os.environ.get("MSRL_ENGINE") or "auto").strip().lower()
    if chosen not in ENGINES and card_in(chosen) is None:
        origin = "engine" if engine else "MSRL_ENGINE"
        raise UsageError(
            f"{origin} is {chosen!r}, which is no engine. {suggestion(chosen, [*ENGINES, 'cuda'])}"
        )
    return chosen
