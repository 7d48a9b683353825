"""A run's metrics: every row in a CSV file, and thinned means as TensorBoard events.

Both only grow. A checkpoint stores their lengths, and a resume cuts them back to those, so that the rows of
the episodes that run again appear once.
"""

import csv
import io
import itertools
import math
import os
import shutil
import struct
import time
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msrl.blocks.storage.disk import (
    CheckpointError,
    DamagedError,
    remove_if_empty,
    sync,
    unshare,
    warn,
    writing,
)
from msrl.blocks.storage.folder import Folder

CSV_FILE, EVENTS_FOLDER = "metrics.csv", "tensorboard"
_FLUSH_SECONDS = 2.0
_EVENT_GROWTH = 0.02  # an event when the steps have grown by this share: 116 events for each factor of ten
_EVENTS_PREFIX = "events.out.tfevents."

Row = Sequence[float | int | None]


class MetricsLog:
    """Appends rows under `columns`, one of which is "steps", in the folder of a run. None is an empty cell.

    `position` is an earlier result of `sync`; without it the files start anew. In TensorBoard a point is the
    mean since the last point, and a row with a value in one of `marked` always makes a point.
    """

    def __init__(
        self,
        folder: Folder,
        run_id: str,
        columns: Sequence[str],
        position: Mapping[str, Any] | None = None,
        marked: Sequence[str] = (),
    ) -> None:
        self.logged: tuple[str, ...] = tuple(position.get("logged", ())) if position else ()
        self._fixed = tuple(columns)
        self._folder = folder
        self._steps = self.columns.index("steps")
        self._marked = [self.columns.index(name) for name in marked]
        self._rows: list[Row] = []
        self.awaits_columns = False  # rows then wait for a checkpoint
        self._due = time.monotonic() + _FLUSH_SECONDS
        header = _csv([self.columns])
        if position and position["columns"] != list(columns):
            raise CheckpointError(
                f"{folder.path / CSV_FILE} has the columns {', '.join(position['columns'])}, and cannot "
                f"go on with {', '.join(columns)}."
            )
        with writing(self._path):
            # With no row yet, the header is written anew: the run may have added columns to it since.
            length = position["csv"] if position and position["csv"] != len(header) else 0
            kept = _cut_csv(self._path, length, position.get("crc32") if position else None, header)
            self._length, self._crc = len(kept), zlib.crc32(kept)
            self._events = _Events(folder, run_id, position["events"] if position else {})
        self._event_rows: list[Row] = []  # those since the last event
        self._next_event = 0.0
        self.listener: Callable[[int, dict[str, float]], None] | None = None  # gets each point too

    @property
    def _path(self) -> Path:
        return self._folder.anchor / CSV_FILE

    @property
    def columns(self) -> tuple[str, ...]:
        return self._fixed + self.logged

    def add_columns(self, names: Sequence[str]) -> None:
        """Add these to the last columns, `logged`, if no row has reached the file yet."""
        if self._length == len(_csv([self.columns])):
            new = [name for name in names if name not in self.columns]
            self.logged, self._rows = (*self.logged, *new), [(*row, *[None] * len(new)) for row in self._rows]
            self._length = self._crc = 0
            self._write([self.columns])

    def _write(self, rows: Sequence[Sequence[Any]]) -> None:
        data = _csv(rows)
        with writing(self._path):
            self._length, self._crc = _append(self._path, self._length, data), zlib.crc32(data, self._crc)

    def add(self, row: Row) -> None:
        """Cheap: rows reach the files every two seconds."""
        self._rows.append(row)
        if time.monotonic() > self._due and not self.awaits_columns:
            self.flush()

    def flush(self) -> None:
        """Make the rows so far visible to readers."""
        self._due = time.monotonic() + _FLUSH_SECONDS
        self._write(self._rows)
        with writing(self._path):
            rows, self._rows = self._rows, []
            for row in rows:
                self._event_rows.append(row)
                if (row[self._steps] or 0) >= self._next_event or any(
                    row[i] is not None for i in self._marked
                ):
                    self._make_event()
            self._events.flush()

    def sync(self) -> dict[str, Any]:
        """Put every row on the disk. Returns the position, as JSON, for a checkpoint to keep."""
        self.flush()
        with writing(self._path):
            self._make_event()
            self._events.flush()
            sync(self._path)
            columns = {"columns": list(self._fixed), "logged": list(self.logged)}
            return {**columns, "csv": self._length, "crc32": self._crc, "events": self._events.sync()}

    def _make_event(self) -> None:
        if not self._event_rows:
            return
        steps = int(self._event_rows[-1][self._steps] or 0)
        means = {}
        for name, cells in zip(self.columns, zip(*self._event_rows, strict=True), strict=True):
            values = [cell for cell in cells if cell is not None]
            if values and name != "steps":
                means[name] = sum(values) / len(values)
        self._events.add(steps, means)
        if self.listener:
            self.listener(steps, means)
        self._event_rows, self._next_event = [], steps * (1 + _EVENT_GROWTH)


def _csv(rows: Sequence[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    cells = ([f"{cell:.9g}" if isinstance(cell, float) else cell for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(cells)  # nine digits hold a float32 exactly
    return text.getvalue().encode()


def _append(path: Path, length: int, data: bytes) -> int:
    """Write after the first `length` bytes, so that a try after a full disk replaces the torn one."""
    if data:
        unshare(path)
        with path.open("ab") as file:
            if file.tell() > length:
                file.truncate(length)
            file.write(data)
    return length + len(data)


def _cut_csv(path: Path, length: int, crc: int | None, header: bytes) -> bytes:
    """Keep the first `length` bytes, and return them. A file that someone has edited is copied first."""
    unshare(path)
    found = path.read_bytes() if path.exists() else b""
    kept, later = found[:length], found[length:].split(b"\n")[:-1]
    is_whole = len(kept) == length and kept.endswith(b"\n") and crc in (None, zlib.crc32(kept))
    if length and not (is_whole and all(row.count(b",") == header.count(b",") for row in later)):
        text = f"{path.resolve()} was cut or edited after the checkpoint was saved, so rows may be missing."
        if len(found) > length:
            names = (path.with_suffix(f".edited{number or ''}.csv") for number in itertools.count())
            copy = shutil.copyfile(path, next(name for name in names if not os.path.lexists(name)))
            text += f" It is kept as {copy.name}."
        warn(text)
        kept = kept[: kept.rfind(b"\n") + 1]
    with path.open("ab") as file:
        file.truncate(len(kept))
        file.write(b"" if kept else header)
    return kept or header


def _event_files(folder: Path, run_id: str, lengths: Iterable[str]) -> list[Path]:
    """The run's own, among those that people copy in to compare. Older ones are known by `lengths` alone."""
    files = sorted((folder / EVENTS_FOLDER).glob(f"{_EVENTS_PREFIX}*.msrl"))
    return [file for file in files if file.name.endswith(f".{run_id}.msrl") or file.name in lengths]


def delete_events(folder: Path, run_id: str, positions: Iterable[Mapping[str, Any]]) -> None:
    """`positions` are those that the run's checkpoints hold."""
    for file in _event_files(folder, run_id, [name for each in positions for name in each["events"]]):
        file.unlink()
    remove_if_empty(folder / EVENTS_FOLDER)


class _Events:
    """A new event file for each start, since a running TensorBoard does not read a file again."""

    def __init__(self, folder: Folder, run_id: str, lengths: Mapping[str, int]) -> None:
        self._lengths: dict[str, int] = {}
        for file in _event_files(folder.anchor, run_id, lengths):
            if file.name not in lengths:
                file.unlink()
                continue
            self._lengths[file.name] = min(lengths[file.name], file.stat().st_size)
            unshare(file)
            os.truncate(file, self._lengths[file.name])
        self._folder, self._name = folder, f"{_EVENTS_PREFIX}{time.time_ns() // 1000}.{run_id}.msrl"
        self._pending: list[tuple[float, int, dict[str, float]]] = []

    @property
    def _path(self) -> Path:
        return self._folder.anchor / EVENTS_FOLDER / self._name

    def add(self, steps: int, values: dict[str, float]) -> None:
        self._pending.append((time.time(), steps, values))

    def flush(self) -> None:
        if not self._pending:
            return
        # Imported late, to keep it off the start-up. Its writer class would add a thread and a queue.
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.record_writer import masked_crc32c

        events, length = [], self._lengths.get(self._name, 0)
        if not length:
            self._path.parent.mkdir(exist_ok=True)
            now, steps, _ = self._pending[0]
            events.append(Event(wall_time=now, file_version="brain.Event:2"))
            # Tells a running TensorBoard to drop the points that it holds from this step on.
            events.append(Event(wall_time=now, step=steps, session_log=SessionLog(status=SessionLog.START)))
        for now, steps, values in self._pending:
            scalars = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
            events.append(Event(wall_time=now, step=steps, summary={"value": scalars}))
        records = []
        for event in events:
            data = event.SerializeToString()
            for field in (struct.pack("<Q", len(data)), data):
                records += [field, struct.pack("<I", masked_crc32c(field))]
        self._lengths[self._name] = _append(self._path, length, b"".join(records))
        self._pending = []

    def sync(self) -> dict[str, int]:
        if self._name in self._lengths:
            sync(self._path)
        return dict(self._lengths)


def read_metrics(path: str | os.PathLike[str]) -> dict[str, list[float]]:
    """The columns of a metrics file, with NaN for empty cells. A row that is being written is left out."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        header, *rows = [*csv.reader(io.StringIO(text[: text.rfind("\n") + 1]))] or [[]]
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read ({error.strerror}).") from None
    except (ValueError, csv.Error) as error:
        raise DamagedError(f"{path} is damaged: {error}.") from None
    columns: dict[str, list[float]] = {name: [] for name in header}
    for line, row in enumerate(rows, start=2):
        try:
            for name, cell in zip(header if row else (), row, strict=True):
                columns[name].append(float(cell) if cell else math.nan)
        except ValueError:
            raise DamagedError(
                f"{path}, line {line}: expected {len(header)} numbers between commas."
            ) from None
    return columns
