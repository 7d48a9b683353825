"""Finding the named columns of a table, and reading their cells as they are written."""

import csv
import io
import itertools
import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from msrl.errors import UsageError, first_line, suggestion

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 100


@dataclass(frozen=True)
class Table:
    """`rows` has the number of each row that is not empty: in a CSV file, as a spreadsheet shows it."""

    path: Path
    columns: dict[str, Any]  # a pyarrow array for each name that was asked for
    rows: np.ndarray
    delimiter: str = ""

    def fault(self, name: str, index: Any, problem: str) -> UsageError:
        return UsageError(f"{self.path}, row {self.rows[int(index)]}, column {name}: {problem}")

    def refuse(self, name: str, is_wrong: Any, problem: str) -> None:
        """Names the first of the cells where `is_wrong` holds, if there is one."""
        for index in np.flatnonzero(is_wrong)[:1]:
            raise self.fault(name, index, f"{self.columns[name][int(index)].as_py()!r:.60} {problem}")


def read_columns(source: Any, names: Sequence[str]) -> Table:
    """Of a file or a DataFrame. No cell of these columns is empty, and text has no spaces around it."""
    is_file = isinstance(source, str | os.PathLike)
    if not (is_file or hasattr(source, "__arrow_c_stream__")):
        raise UsageError(f"A table is one file's path or a DataFrame, and not {source!r:.60}.")
    path = Path(source if is_file else "table").expanduser()
    try:
        if not is_file:
            table = _of_columns(path, pa.table(source), names)
        elif (content := path.read_bytes())[:4] == b"PAR1":
            table = _of_columns(path, pa.parquet.read_table(pa.BufferReader(content)), names)
        else:
            table = _of_csv(path, content, names)
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({error.strerror or first_line(error)}).") from None
    except UnicodeDecodeError:
        raise UsageError(f'{path} is neither Parquet nor UTF-8 text. Save it as "CSV UTF-8".') from None
    except (pa.ArrowException, csv.Error) as error:
        raise UsageError(f"{path} is damaged: {first_line(error)}") from None
    if not len(table.rows):
        raise UsageError(f"{path} has no rows below its header.")
    gaps = [(i, name) for name, cells in table.columns.items() for i in np.flatnonzero(_is_empty(cells))[:1]]
    if gaps:
        index, name = min(gaps)
        raise table.fault(name, index, "the cell is empty. Fill it in, or take its episode out.")
    return table


def _is_empty(cells: Any) -> np.ndarray:
    is_empty = pc.equal(cells, "") if pa.types.is_string(cells.type) else pc.is_null(cells, nan_is_null=True)
    return np.asarray(is_empty.fill_null(True))


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _places(path: Path, header: Sequence[str], names: Sequence[str]) -> list[int]:
    """Letter case counts only where it tells two columns apart."""
    places = []
    for name in names:
        alike = [place for place, each in enumerate(header) if _plain(each) == _plain(name)]
        found = [place for place in alike if header[place].strip() == name] or alike
        if not found:
            raise UsageError(f"{path} has no column {name!r}. {suggestion(name, filter(None, header)):.300}")
        if len(found) > 1:
            raise UsageError(f"{path} has {len(found)} columns named {name!r}. Rename all but one.")
        places.append(found[0])
    return places


def _tidied(cells: Any) -> Any:
    cells = cells.combine_chunks()
    cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
    is_text = pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)
    return pc.utf8_trim_whitespace(cells.cast(pa.string())) if is_text else cells


def _without_empty_rows(
    path: Path, whole: Any, header: Sequence[str], names: Sequence[str], rows: Any
) -> Any:
    columns = list(map(_tidied, whole.columns))
    is_kept = ~np.all(list(map(_is_empty, columns)), 0)
    places = _places(path, header, names)
    return {name: columns[i].filter(is_kept) for name, i in zip(names, places, strict=True)}, rows[is_kept]


def _of_columns(path: Path, whole: Any, names: Sequence[str]) -> Table:
    rows = np.arange(1, whole.num_rows + 1)
    return Table(path, *_without_empty_rows(path, whole, whole.column_names, names, rows))


def _header(text: str, names: Sequence[str]) -> tuple[str, int, int, list[str]]:
    """The first row with the most of these names: its delimiter, its number, its last line and its cells."""
    wanted, found = set(map(_plain, names)), []
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        for number, cells in enumerate(itertools.islice(reader, _MOST_TITLE_ROWS), 1):
            likeness = len(wanted.intersection(map(_plain, cells))), len(cells) > 1, -number, len(cells)
            found.append((likeness, (delimiter, number, reader.line_num, cells)))
    return max(found)[1]


def _of_csv(path: Path, content: bytes, names: Sequence[str]) -> Table:
    if not (text := content.decode("utf-8-sig")).strip():
        raise UsageError(f"{path} is empty.")
    delimiter, number, lines, header = _header(text, names)
    _places(path, header, names)
    odd_rows: list[Any] = []  # with another number of cells than the header

    def set_aside(row: Any) -> str:
        odd_rows.append(row)
        return "skip"

    body, keys = (
        "".join(io.StringIO(text, newline="").readlines()[lines:]),
        list(map(str, range(len(header)))),
    )
    whole = pa.csv.read_csv(
        pa.BufferReader(body.encode() or b"\n"),
        pa.csv.ReadOptions(use_threads=False, column_names=keys),
        pa.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pa.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
    )
    for row in (row for row in odd_rows if row.text.replace(delimiter, "").strip()):
        raise UsageError(
            f"{path}, row {number + row.number}: it has {row.actual_columns} cells, and the header has "
            f"{len(header)}. It reads {row.text!r:.80}."
        )
    rows = np.delete(np.arange(1, whole.num_rows + len(odd_rows) + 1), [x.number - 1 for x in odd_rows])
    columns, rows = _without_empty_rows(path, whole, header, names, number + rows)
    return Table(path, columns, rows, delimiter)
