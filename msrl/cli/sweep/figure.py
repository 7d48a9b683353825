"""A sweep's plot: the leaders' learning curves, and each configuration's score with its seeds."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from msrl.agent.acting.statistics import half_width
from msrl.blocks.storage.disk import writing
from msrl.config.names import title_of
from msrl.jobs.sweep.halving import Standing, SuccessiveHalving

_CURVES, _ROWS = 4, 20


def draw(halving: SuccessiveHalving, standings: list[Standing], labels: list[str], file: Path) -> None:
    plan = halving.plan
    scored = [(each, text) for each, text in zip(standings, labels, strict=True) if each.status != "failed"]
    shown = [(each, textwrap.fill(_literal(text), 50)) for each, text in scored[:_ROWS]]
    lines = max(text.count("\n") + 1 for _, text in shown)
    figure = Figure(
        figsize=(13, max(4.6, 1.2 + len(shown) * 0.16 * (lines + 1))), dpi=150, layout="constrained"
    )
    curves, scores = figure.subplots(1, 2, width_ratios=[3, 2])
    titles = (title_of(name) for name in (plan.algorithm, plan.environment))
    figure.suptitle(_literal(f"{' on '.join(titles)}, {len(plan.seeds)} seed{'s' * (len(plan.seeds) > 1)}"))
    _draw_curves(curves, halving, [each for each, _ in scored])
    _draw_scores(scores, halving, shown)
    if len(scored) > _ROWS:
        scores.set_title(f"The best {_ROWS} of {len(standings)}", fontsize="medium")
    with writing(file):
        figure.savefig(file)


def _draw_curves(axes: Any, halving: SuccessiveHalving, standings: list[Standing]) -> None:
    every = [np.array(halving.curves(index, length)) for index, length, _ in standings]
    for rank, ((index, length, status), returns) in enumerate(zip(standings, every, strict=True)):
        steps, mean = np.array(halving.plan.marks[:length]), returns.mean(axis=0)
        if rank < _CURVES:
            axes.plot(steps, mean, color=_colour(rank), label=f"#{index}", marker="o" if length < 5 else None)
            # The intervals are in the other panel: with few seeds, they would cover this one.
            low, high = returns.min(axis=0), returns.max(axis=0)
            axes.fill_between(steps, low, high, color=_colour(rank), alpha=0.15, linewidth=0)
        else:
            axes.plot(steps, mean, color="0.7", linewidth=0.8, zorder=1)
        if status == "stopped":
            axes.plot(steps[-1], mean[-1], "x", color=_colour(rank), markersize=9)
    axes.legend(fontsize="small")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel="Environment steps (x: stopped there)", ylabel="Evaluation: mean and range of the seeds")


def _draw_scores(axes: Any, halving: SuccessiveHalving, shown: list[tuple[Standing, str]]) -> None:
    ticks = []
    for rank, ((index, length, status), text) in enumerate(shown):
        scores, colour = halving.scores(index, length), _colour(rank)
        half = half_width(scores) if len(scores) > 1 else None
        face = colour if status == "finished" else "white"
        axes.errorbar(
            np.mean(scores), rank, xerr=half, fmt="o", color=colour, markerfacecolor=face, capsize=3
        )
        axes.plot(scores, [rank] * len(scores), "|", color="black", alpha=0.5, markersize=9)
        ticks.append(
            text if status == "finished" else f"{text}\nstopped at {halving.plan.marks[length - 1]:,}"
        )
        if rank and length != shown[rank - 1][0].length:  # scores compare only within a round
            axes.axhline(rank - 0.5, color="0.6", linewidth=0.8, linestyle=":")
    axes.set_yticks(range(len(shown)), ticks, fontsize="x-small")
    axes.set_ylim(len(shown) - 0.5, -0.5)
    what = "Last evaluation" if halving.plan.score == "last" else "Mean evaluation"
    axes.set_xlabel(f"{what}: mean, 95% interval, | a seed")
    axes.grid(axis="x", alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _colour(rank: int) -> str:
    return f"C{rank}" if rank < _CURVES else "0.5"


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # Matplotlib reads mathematics between dollar signs
