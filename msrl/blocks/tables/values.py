"""A table's cells as numbers, flags and labels. A number with two readings is refused."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from msrl.blocks.tables.cells import Table

_FLAGS = {"true": "1", "yes": "1", "on": "1", "false": "0", "no": "0", "off": "0"}
_OTHER_MARK = {".": ",", ",": "."}
_SPACERS = " '\u00a0\u202f\u2019"  # which, like the other mark, may set thousands apart
_LARGEST = float(np.finfo(np.float32).max)


def _matches(cells: Any, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, f"^(?:{pattern})$"))


def _is_number(cells: Any, mark: str) -> np.ndarray:
    """With `mark` before the decimals."""
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{_OTHER_MARK[mark]}{_SPACERS}]\d{{3}})+"
    return _matches(cells, rf"[-+]?(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?")


def _text(table: Table, name: str) -> Any:
    """In lower case, with a plain minus sign, and flags as 0 or 1."""
    cells = pc.replace_substring(pc.utf8_lower(table.columns[name]), "\u2212", "-")
    for word, digit in _FLAGS.items():
        cells = pc.if_else(pc.equal(cells, word), digit, cells)
    return cells


def numbers(table: Table, names: Sequence[str], decimal: str | None) -> dict[str, np.ndarray]:
    """Each column as float64."""
    texts = {name: _text(table, name) for name in names if pa.types.is_string(table.columns[name].type)}
    fits = {name: {mark: _is_number(cells, mark) for mark in ".,"} for name, cells in texts.items()}
    for name, by_mark in fits.items():
        table.refuse(name, ~(by_mark["."] | by_mark[","]), "is not a number.")
    marks = _marks(table, texts, fits) if decimal is None else dict.fromkeys(texts, decimal)
    found = {}
    for name in names:
        cells = table.columns[name]
        if name in texts:
            table.refuse(
                name, ~fits[name][marks[name]], f"is no number with {marks[name]!r} before its decimals."
            )
            cells = pc.replace_substring_regex(
                texts[name], f"^[+]|[{_OTHER_MARK[marks[name]]}{_SPACERS}]", ""
            )
            cells = pc.replace_substring(cells, ",", ".")
        elif not any(kind(cells.type) for kind in _NUMERIC):
            raise table.fault(name, 0, f"it holds {cells.type}, and not numbers.")
        found[name] = np.asarray(cells.cast(pa.float64(), safe=False))
        table.refuse(name, ~(np.abs(found[name]) <= _LARGEST), "is too large.")
    return found


_NUMERIC = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)


def _marks(table: Table, texts: dict[str, Any], fits: dict[str, dict[str, np.ndarray]]) -> dict[str, str]:
    """Each column's decimal mark. Most show it themselves, since a cell such as 0,5 has only one reading."""
    own = {name: [m for m in ".," if not by_mark[_OTHER_MARK[m]].all()] for name, by_mark in fits.items()}
    shown = {mark for marks in own.values() for mark in marks} or ({"."} if table.delimiter == "," else set())
    for name in (name for name, marks in own.items() if not marks):
        # Its cells are whole numbers, or like 1.250. That is read only by the other columns' decimal mark.
        doubtful = _OTHER_MARK[next(iter(shown))] if len(shown) == 1 else ".,"
        table.refuse(
            name,
            _matches(texts[name], f".*[{doubtful}].*"),
            "may have decimals or thousands. Say which mark stands before decimals: decimal= or --decimal.",
        )
    return {name: next(iter(marks or shown), ".") for name, marks in own.items()}


def labels(table: Table, name: str) -> np.ndarray:
    """Equal for cells that differ only in letter case, or as 7 and 7.0 do."""
    cells = pc.utf8_lower(table.columns[name].cast(pa.string()))
    if _matches(cells, r"\d+(?:[.,]0)?").all():
        cells = pc.replace_substring_regex(cells, r"[.,]0$", "")
    return np.asarray(cells.dictionary_encode().indices)
