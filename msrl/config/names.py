"""How an algorithm's, an environment's or a file's name is shown to people."""

import shlex
from pathlib import Path


def title_of(name: str) -> str:
    """An algorithm's or an environment's name without its file or module."""
    return name.rpartition(":")[2]


def shell_path(path: Path) -> str:
    """`path` as one word of a command, relative if it is below the current folder."""
    text = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return shlex.quote(f"./{text}" if text.startswith(("-", "~")) else text)
