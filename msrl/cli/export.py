"""`msrl export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from msrl.cli import options
from msrl.cli.output import only_json, print_json
from msrl.config.names import shell_path
from msrl.errors import UsageError, suggestion

_FORMATS = ("onnx", "mindir", "zip")


def command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, RUN/best, or one checkpoint.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Ends in .onnx, .mindir or .zip. [default: RUN/policy.onnx]"),
    ] = None,
    file_format: Annotated[
        str | None,
        typer.Option("--format", metavar="NAME", help="onnx, mindir or zip. [default: as --out ends]"),
    ] = None,
    group: Annotated[
        str | None, typer.Option(metavar="NAME", help="One group of agents. [default: a file for each]")
    ] = None,
    best: options.Best = False,
    env: options.Env = None,
    json: options.Json = False,
    model: options.Model = None,
    trust: options.Trust = False,
) -> None:
    """Write a run's policy as ONNX, as MindIR, or as a .zip for msrl.load_policy.

    Normalisation and action scaling are inside: observations go in, and greedy actions come out.
    """
    from msrl.agent.runs.stored import as_path, find_checkpoint

    suffix = f".{(file_format or 'onnx').lower()}"
    if suffix[1:] not in _FORMATS:
        raise UsageError(f"There is no format {file_format!r}. {suggestion(suffix[1:], _FORMATS)}")
    folder, checkpoint = find_checkpoint(as_path(run, "RUN"), best)
    if out is None or out.is_dir():
        out = (out or folder.path) / f"policy{suffix}"
    elif not out.suffix:
        out = out.with_suffix(suffix)
    elif file_format and out.suffix.lower() != suffix:
        raise UsageError(f"--format {file_format} needs a file that ends in {suffix}, not {out}.")

    from msrl.agent.export import export_all
    from msrl.agent.loading import load_policy

    with only_json(json):
        trained = load_policy(checkpoint.path, env, model, trust=trust)
        if out.suffix.lower() == ".zip" and group is not None:
            raise UsageError("A .zip holds the policies of all groups. Leave --group out.")
        if out.suffix.lower() == ".zip":
            written: Any = {"": (trained, trained.save(out))}
        else:
            written = export_all(trained, out.expanduser(), group)
    reports = {
        name: {"path": file, "steps": trained.steps, **_ports(part)} for name, (part, file) in written.items()
    }
    if json:
        print_json({"groups": reports} if len(reports) > 1 else next(iter(reports.values())))
        return
    for part, file in written.values():
        texts = [
            f"{name} {p['dtype']}[{', '.join(map(str, p['shape']))}]" for name, p in _ports(part).items()
        ]
        print(f"Wrote {shell_path(file)}: {', '.join(texts[::2])} -> {', '.join(texts[1::2])}")


def _ports(trained: Any) -> dict[str, Any]:
    specs: dict[str, Any] = {"observation": trained.observation_spec, "action": trained.action_spec}
    ports = {
        name: {"dtype": str(spec.dtype), "shape": ["batch", *spec.shape]} for name, spec in specs.items()
    }
    if trained.state_size:
        state = {"dtype": "float32", "shape": ["batch", trained.state_size]}
        ports |= {"state": state, "next_state": state}
    return ports
