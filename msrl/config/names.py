"""How an algorithm's, an environment's or a file's name is shown to people."""

import re
import shlex
from pathlib import Path

PETTINGZOO_MODULE, PETTINGZOO_FACTORIES = re.compile(r"_v\d+$"), ("env", "parallel_env", "raw_env")


def title_of(name: str) -> str:
    """An algorithm's or an environment's name without its file or module.

    PettingZoo's are named by their module, as in mpe2.simple_spread_v4:parallel_env.
    """
    where, _, last = name.rpartition(":")
    is_named_by_module = last in PETTINGZOO_FACTORIES and PETTINGZOO_MODULE.search(where)
    return where.rpartition(".")[2] if is_named_by_module else last


def shell_path(path: Path) -> str:
    """`path` as one word of a command, relative if it is below the current folder."""
    text = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return shlex.quote(f"./{text}" if text.startswith(("-", "~")) else text)
