"""The comparisons as a picture: a panel of bars for each workload."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.speed.libraries import TITLES
from benchmarks.speed.results import Record, describe, figure, typical_times

OURS, THEIRS, INK, FAINT = "#0b6bcb", "#b9c0c9", "#1f2328", "#59636e"
# In inches. A panel is as tall as its bars, so that every bar is equally thick.
WIDTH, BAR, TITLE, HEADER, FOOTER = 10.0, 0.27, 0.48, 0.72, 0.4


def panel(axes: Axes, record: Record, slots: int) -> None:
    times = dict(sorted(typical_times(record).items(), key=lambda item: item[1]))
    longest = max(filter(math.isfinite, times.values()), default=1.0)
    unit, ours = "s" if record["kind"] == "solve" else "µs", times.get("msrl", math.inf)
    for place, (library, time) in enumerate(times.items()):
        is_ours, length = library.startswith("msrl"), time / longest if math.isfinite(time) else 0
        label = f"{figure(time)} {unit}" if length else "not solved"
        if length and not is_ours and math.isfinite(ours):
            label += f"  ({time / ours:.1f}×)"
        style = {"va": "center", "size": 9.5, "weight": "bold" if is_ours else "normal"}
        axes.barh(place, length, height=0.68, color=OURS if is_ours else THEIRS)
        axes.text(-0.03, place, TITLES[library], style, ha="right", color=INK)
        axes.text(length + 0.03, place, label, style, color=OURS if is_ours else FAINT)
    axes.text(-0.62, -1.0, record["title"], va="center", size=10.5, weight="bold", color=INK)
    axes.set(xlim=(-0.62, 1.66), ylim=(slots - 0.5, -0.5))
    axes.set_axis_off()


def draw(records: list[Record], path: Path) -> None:
    rows = [records[start : start + 2] for start in range(0, len(records), 2)]
    slots = [max(len(record["sides"]) for record in row) for row in rows]
    height = HEADER + len(rows) * TITLE + sum(slots) * BAR + FOOTER
    picture = Figure(figsize=(WIDTH, height), facecolor="white")
    top = height - HEADER
    for row, bars in zip(rows, slots, strict=True):
        top -= TITLE + bars * BAR
        for column, record in enumerate(row):
            box = (0.025 + 0.49 * column, top / height, 0.47, bars * BAR / height)
            panel(picture.add_axes(box), record, bars)
    machines = "; ".join(dict.fromkeys(describe(record["machine"]) for record in records))
    heading = "Time for one environment step with its learning"
    picture.text(0.025, 1 - 0.36 / height, heading, size=14, weight="bold", color=INK)
    note = "Shorter is better. In brackets: how many times as long as msrl. Each panel has its own scale."
    picture.text(0.025, 1 - 0.61 / height, note, size=9.5, color=FAINT)
    picture.text(
        0.025, 0.14 / height, f"Medians of interleaved runs, float32, on {machines}.", size=8.5, color=FAINT
    )
    picture.savefig(path, dpi=160)
