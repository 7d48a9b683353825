"""`msrl list`."""

from typing import Annotated, Any

import typer

from msrl.agent import catalogue
from msrl.cli import options
from msrl.cli.output import print_json, print_table
from msrl.errors import UsageError, suggestion


def command(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[ALGO] [ENV]", help="Show only these.", show_default=False)
    ] = None,
    settings: Annotated[
        bool, typer.Option("--settings", help="Show ALGO's settings, with the values of ENV's recipe.")
    ] = False,
    json: options.Json = False,
) -> None:
    """List the recipes, and what those that were run to the end reached."""
    algorithms, environments = _sorted_out(names or [])
    if settings:
        _show_settings(algorithms, environments, json)
        return
    results = catalogue.recipe_results()
    pairs = [
        (algorithm, env)
        for algorithm in algorithms or catalogue.algo_supported()
        for env in catalogue.env_supported(algorithm)
        if env in environments or not environments
    ]
    if json:
        recipes = [{"algorithm": a, "env": env, "result": results.get((a, env))} for a, env in pairs]
        print_json({"algorithms": catalogue.algo_supported(), "recipes": recipes})
        return
    header = ["algorithm", "environment", "status", "median return", "target", "seeds", "steps", "seconds"]
    print_table(header, [[*pair, *_cells(results.get(pair))] for pair in pairs], text_columns=3)
    done = sum(pair in results for pair in pairs)
    print(f"\n{done} of {len(pairs)} were run to the end. Any other environment trains on default settings.")


def _sorted_out(names: list[str]) -> tuple[list[str], list[str]]:
    algorithms, environments = [], []
    for name in names:
        if name in catalogue.supported_algo:
            algorithms.append(catalogue.algorithm_name(name))
            continue
        nearest = suggestion(name, catalogue.supported_algo)
        if nearest.startswith("Did") and not catalogue.is_supported(name):
            raise UsageError(f"There is no algorithm {name!r}. {nearest}")
        environments.append(catalogue.environment_name(name))
    return algorithms, environments


def _cells(result: dict[str, Any] | None) -> list[str]:
    if result is None:
        return ["not run", "", "", "", "", ""]
    median, target, seconds = result["median"], result["target"], result["seconds"]
    return [
        "run" if target is None else "reached" if median >= target else "below target",
        f"{median:,.1f}" if abs(median) >= 10 else f"{median:.2f}",
        "" if target is None else f"{target:,g}",
        str(len(result["seeds"])),
        f"{result['steps']:,}",
        "" if seconds is None else f"{seconds:,.0f}",
    ]


def _show_settings(algorithms: list[str], environments: list[str], json: bool) -> None:
    if len(algorithms) != 1 or len(environments) > 1:
        raise UsageError(
            "--settings needs one algorithm, and at most one environment: msrl list DQN --settings"
        )

    from msrl.algorithms import trainer_class

    table = trainer_class(algorithms[0]).Settings
    settings = table.resolve(catalogue.recipe_file(algorithms[0], next(iter(environments), None)))
    if json:
        print_json(settings.model_dump())
        return
    from msrl.config.yaml_file import to_yaml

    for key, value in settings.model_dump().items():  # as YAML, so that it can start a --config file
        first, *rest = to_yaml({key: value}).splitlines()
        print(f"{first:<36}  # {table.model_fields[key].description}", *rest, sep="\n")
