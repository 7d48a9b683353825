"""The options that several commands have."""

from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

import typer


def _count(text: Any) -> int:
    try:
        number = Decimal(text)
        if 0 <= number < 2**63 and number == int(number):
            return int(number)
    except InvalidOperation:
        pass
    raise typer.BadParameter(f"{text!r} is not a whole number from 0, such as 50000, 50_000 or 5e4.")


def count(*names: str, help: str, **more: Any) -> Any:
    """An option for a whole number, written in any of the ways that settings accept."""
    return typer.Option(*names, parser=_count, metavar="N", help=help, **more)


Engine = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="auto, native, graph, eager or cuda. [default: $MSRL_ENGINE, or auto]"),
]
Device = Annotated[str, typer.Option(metavar="NAME", help="CPU, GPU or Ascend.")]
DeviceId = Annotated[int | None, count(help="Which card.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object; all else goes to stderr.")]
Recipe = Annotated[bool, typer.Option(help="Apply the environment's recipe, if there is one.")]
Trust = Annotated[
    bool,
    typer.Option("--trust", help="Import the code that the run names, though you have never given it here."),
]
Best = Annotated[bool, typer.Option("--best", help="Take the best checkpoint, not the newest.")]
Env = Annotated[
    str | None, typer.Option(metavar="ID", help="An id or file.py:Class, in place of the run's environment.")
]
Model = Annotated[
    str | None, typer.Option(metavar="FILE.py:FACTORY", help="A function or class that makes your own model.")
]
