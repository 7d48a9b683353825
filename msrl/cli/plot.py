"""`msrl plot`."""

from pathlib import Path
from typing import Annotated

import typer

from msrl.cli import options
from msrl.cli.output import print_json, shell_path


def command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Runs, or folders that hold runs.")],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A .png, .svg or .pdf. [default: curves.png, in RUN if there is one]"
        ),
    ] = None,
    metric: Annotated[
        str, typer.Option(metavar="COLUMN", help="From metrics.csv: return, eval_return, loss, length, ...")
    ] = "return",
    x: Annotated[str, typer.Option("--x", metavar="COLUMN", help="steps, seconds or episode.")] = "steps",
    json: options.Json = False,
) -> None:
    """Draw learning curves. Runs that differ only in their seed make one curve, with a 95% band."""
    from msrl.cli.curves import plot

    file, curves = plot(runs, out or (runs[0] if len(runs) == 1 else Path()) / "curves.png", metric, x)
    if json:
        listed = [{"env": each.env, "label": each.label, "runs": each.runs} for each in curves]
        print_json({"path": file, "curves": listed})
    else:
        print(f"Wrote {shell_path(file)}")
