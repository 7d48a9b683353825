"""A run's metrics: every row in a CSV file, and thinned means as TensorBoard events.

Both only grow. A checkpoint stores their lengths, and a resume cuts them back to those, so that the rows of
the episodes that run again appear once.
"""

import csv
import io
import math
import os
import struct
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msrl.blocks.storage.disk import CheckpointError, DamagedError, sync, warn, writing

_FLUSH_SECONDS = 2.0
_EVENT_GROWTH = 0.02  # an event when the steps have grown by this share: 116 events for each factor of ten
_EVENTS_PREFIX = "events.out.tfevents."

Row = Sequence[float | int | None]


class MetricsLog:
    """Appends rows under `columns`, one of which is "steps". None is an empty cell.

    `position` is an earlier result of `sync`; without it the files start anew. In TensorBoard a point is the
    mean since the last point, and a row with a value in one of `marked` always makes a point.
    """

    def __init__(
        self,
        csv_path: Path,
        events_folder: Path,
        columns: Sequence[str],
        position: Mapping[str, Any] | None = None,
        marked: Sequence[str] = (),
    ) -> None:
        self.logged: tuple[str, ...] = tuple(position.get("logged", ())) if position else ()
        self._fixed = tuple(columns)
        self._path = csv_path
        self._steps = self.columns.index("steps")
        self._marked = [self.columns.index(name) for name in marked]
        self._rows: list[Row] = []
        self._due = time.monotonic() + _FLUSH_SECONDS
        header = _csv([self.columns])
        if position and position["columns"] != list(columns):
            raise CheckpointError(
                f"{csv_path} has the columns {', '.join(position['columns'])}, and cannot go on with "
                f"{', '.join(columns)}."
            )
        with writing(csv_path):
            # With no row yet, the header is written anew: the run may have added columns to it since.
            length = position["csv"] if position and position["csv"] != len(header) else 0
            self._length = _cut_csv(csv_path, length, header)
            self._events = _Events(events_folder, position["events"] if position else {})
        self._event_rows: list[Row] = []  # those since the last event
        self._next_event = 0.0

    @property
    def columns(self) -> tuple[str, ...]:
        return self._fixed + self.logged

    def add_columns(self, names: Sequence[str]) -> None:
        """Make `names` the last columns, `logged`, if there is no row yet."""
        if not self._rows and self._length == len(_csv([self.columns])):
            self.logged = tuple(name for name in names if name not in self._fixed)
            with writing(self._path):
                self._length = _append(self._path, 0, _csv([self.columns]))

    def add(self, row: Row) -> None:
        """Cheap: rows reach the files every two seconds."""
        self._rows.append(row)
        if time.monotonic() > self._due:
            self.flush()

    def flush(self) -> None:
        """Make the rows so far visible to readers."""
        self._due = time.monotonic() + _FLUSH_SECONDS
        with writing(self._path):
            self._length = _append(self._path, self._length, _csv(self._rows))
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
            return {**columns, "csv": self._length, "events": self._events.sync()}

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
        self._event_rows, self._next_event = [], steps * (1 + _EVENT_GROWTH)


def _csv(rows: Sequence[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    cells = ([f"{cell:.9g}" if isinstance(cell, float) else cell for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(cells)  # nine digits hold a float32 exactly
    return text.getvalue().encode()


def _append(path: Path, length: int, data: bytes) -> int:
    """Write after the first `length` bytes, so that a try after a full disk replaces the torn one."""
    if data:
        with path.open("ab") as file:
            if file.tell() > length:
                file.truncate(length)
            file.write(data)
    return length + len(data)


def _cut_csv(path: Path, length: int, header: bytes) -> int:
    with path.open("a+b") as file:
        size = file.tell()
        file.seek(max(length - 1, 0))
        if length and file.read(1) != b"\n":
            warn(f"{path} was cut or edited after the checkpoint was saved, so its rows may be incomplete.")
            if size > length:
                path.with_suffix(".edited.csv").write_bytes(path.read_bytes())
            file.seek(0)
            length = file.read(length).rfind(b"\n") + 1
        file.truncate(length)
        return length or file.write(header)


class _Events:
    """A new event file for each start, since a running TensorBoard does not read a file again."""

    def __init__(self, folder: Path, lengths: Mapping[str, int]) -> None:
        self._lengths: dict[str, int] = {}
        for file in sorted(folder.glob(_EVENTS_PREFIX + "*.msrl")):
            if file.name not in lengths:
                file.unlink()
                continue
            self._lengths[file.name] = min(lengths[file.name], file.stat().st_size)
            os.truncate(file, self._lengths[file.name])
        self._path = folder / f"{_EVENTS_PREFIX}{time.time_ns() // 1000}.msrl"
        self._pending: list[tuple[float, int, dict[str, float]]] = []

    def add(self, steps: int, values: dict[str, float]) -> None:
        self._pending.append((time.time(), steps, values))

    def flush(self) -> None:
        if not self._pending:
            return
        # Imported late, to keep it off the start-up. Its writer class would add a thread and a queue.
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.record_writer import masked_crc32c

        events, length = [], self._lengths.get(self._path.name, 0)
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
        self._lengths[self._path.name] = _append(self._path, length, b"".join(records))
        self._pending = []

    def sync(self) -> dict[str, int]:
        if self._path.name in self._lengths:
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
