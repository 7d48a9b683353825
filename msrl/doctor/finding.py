"""One line of what `msrl doctor --env` reports."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """A "problem" gives wrong results or an error. A "warning" may, or may slow learning."""

    topic: str
    status: Literal["ok", "warning", "problem"]
    text: str
