"""The `msrl` command. Each subcommand is a module, which imports MindSpore only when it runs."""

import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import msrl
from msrl.cli import catalogue, dataset, doctor, evaluate, export, plot, sweep, train
from msrl.errors import MsrlError

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command("train")(train.command)
app.command("eval")(evaluate.command)
app.command("list")(catalogue.command)
app.command("plot")(plot.command)
app.command("export")(export.command)
app.command("dataset")(dataset.command)
app.command("sweep")(sweep.command)
app.command("doctor")(doctor.command)

# The class of all mistakes in the arguments. Typer exports only this subclass of it.
_ArgumentError: Any = typer.BadParameter.__base__


@app.callback(invoke_without_command=True)
def _options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Reinforcement learning on MindSpore. Start with: msrl train DQN CartPole-v1"""
    if version or context.invoked_subcommand is None:
        print(f"msrl {msrl.__version__}" if version else context.get_help())
        raise typer.Exit


def _one_line(kind: str, message: object) -> None:
    print(f"{kind}: {message}", file=sys.stderr, flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. Only an error in code keeps its traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _one_line("warning", message)
        try:
            return int(app(arguments, prog_name="msrl", standalone_mode=False) or 0)
        except _ArgumentError as error:
            command = error.ctx.command_path if error.ctx else "msrl"
            _one_line("error", f"{error.format_message()} (See `{command} --help`.)")
            return 2
        except MsrlError as error:
            _one_line("error", error)
            return 1
        except (KeyboardInterrupt, typer.Abort):
            return 130
