"""What commands print: JSON, tables, and paths to paste into a shell."""

import contextlib
import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def only_json(active: bool) -> Iterator[None]:
    """Send whatever the work prints, a user's environment included, to stderr."""
    with contextlib.redirect_stdout(sys.stderr) if active else contextlib.nullcontext():
        yield


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None  # JSON has no NaN
    return os.fspath(value) if isinstance(value, Path) else value


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(_plain(content)))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> None:
    """The first `text_columns` are flush left, and the others flush right."""
    from rich.cells import cell_len

    widths = [max(map(cell_len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [cell + gaps[i] if i < text_columns else gaps[i] + cell for i, cell in enumerate(row)]
        print("  ".join(cells).rstrip())
