"""`msrl dataset`."""

import csv
from pathlib import Path
from typing import Annotated, Any

import typer

from msrl.cli import options
from msrl.cli.output import print_json
from msrl.config.names import shell_path


def _columns(text: str) -> Any:
    return typer.Option(metavar="COLUMNS", help=f"{text} Several go between commas, as in a CSV row.")


def _column(text: str) -> Any:
    return typer.Option(metavar="COLUMN", help=text)


def _names(given: list[str] | None) -> list[str]:
    return [name.strip() for row in csv.reader(given or (), skipinitialspace=True) for name in row]


def command(
    table: Annotated[Path, typer.Argument(metavar="FILE", help="CSV or Parquet, with a row for each step.")],
    episode: Annotated[str, _column("What is the same throughout an episode; or none.")],
    observation: Annotated[list[str], _columns("What was seen.")],
    action: Annotated[list[str], _columns("What was done then.")],
    reward: Annotated[str, _column("The reward for that; or none.")],
    terminated: Annotated[
        str | None, _column("True where nothing follows a step; or always, or never.")
    ] = None,
    next_observation: Annotated[list[str] | None, _columns("What was seen after the step.")] = None,
    action_kind: Annotated[str, typer.Option(metavar="KIND", help="discrete, continuous or auto.")] = "auto",
    decimal: Annotated[
        str | None, typer.Option(metavar="MARK", help="The mark before decimals, if the file leaves it open.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The dataset's folder. [default: in ./datasets]")
    ] = None,
    json: options.Json = False,
) -> None:
    """Make a dataset from a table of logs."""
    from msrl.blocks.tables.episodes import read_table

    data = read_table(
        table,
        episode=None if episode == "none" else episode,
        observation=_names(observation),
        action=_names(action),
        reward=None if reward == "none" else reward,
        terminated={"always": True, "never": False}.get(terminated or "", terminated),
        next_observation=_names(next_observation),
        action_kind=action_kind,
        decimal=decimal,
        out=out,
    )
    folder, episodes, steps = data.storage.data_path.parent, int(data.total_episodes), int(data.total_steps)
    if json:
        print_json({"path": folder, "episodes": episodes, "steps": steps, "actions": str(data.action_space)})
        return
    print(f"{episodes:,} episodes, {steps:,} steps. The actions are {data.action_space}.")
    print(f"Learn from it with: msrl train BC --dataset {shell_path(folder)}")
