"""`msrl plot`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from msrl.cli import options
from msrl.cli.output import print_json
from msrl.config.names import shell_path
from msrl.errors import UsageError

if TYPE_CHECKING:
    from msrl.cli.curves import Curve


def command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Runs, or folders that hold runs.")],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A .png, .svg or .pdf. [default: curves.png or overview.png, in a lone RUN]"
        ),
    ] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="From metrics.csv; several with commas. [default: return]"),
    ] = None,
    x: Annotated[str, typer.Option("--x", metavar="COLUMN", help="steps, seconds or episode.")] = "steps",
    json: options.Json = False,
    overview: Annotated[bool, typer.Option("--overview", help="Draw every column, on one page.")] = False,
    statistic: Annotated[
        str,
        typer.Option(metavar="NAME", help="Over seeds: iqm with a bootstrap band, or mean with Student's."),
    ] = "iqm",
) -> None:
    """Draw learning curves. Runs that differ only in their seed make one curve, with a 95% band."""
    from msrl.cli.curves import plot

    if overview and metric:
        raise UsageError("--overview draws every column. Give either that or --metric.")
    given = [metric] if isinstance(metric, str) else metric or []
    names = list(dict.fromkeys(name.strip() for each in given for name in each.split(",") if name.strip()))
    metrics, statistic = None if overview else names or ["return"], statistic.lower()
    file = out or (runs[0] if len(runs) == 1 else Path()) / ("overview.png" if overview else "curves.png")
    file, curves = plot(runs, file, metrics, x, statistic)
    if json:
        print_json({"path": file, "statistic": statistic, "curves": list(map(_report, curves))})
        return
    for curve in curves:
        if curve.interval is not None and not overview:
            low, high = curve.interval[:, -1]
            end = f"{curve.mean[-1]:.4g} [{low:.4g}, {high:.4g}]"
            print(f"{curve.env}, {curve.label}: {curve.metric} ends at {end}")
    print(f"Wrote {shell_path(file)}")


def _report(curve: "Curve") -> dict[str, Any]:
    interval = None if curve.interval is None else curve.interval[:, -1].tolist()
    end = {"x": float(curve.x[-1]), "value": float(curve.mean[-1]), "interval": interval}
    return {"env": curve.env, "label": curve.label, "runs": curve.runs, "metric": curve.metric, "end": end}
