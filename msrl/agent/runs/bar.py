"""The live progress bar. MindSpore is not imported here."""

import sys
from typing import Any


def live_bar() -> Any:
    """A bar that its user redraws, or None if the output is not a terminal that can show one."""
    from rich import progress
    from rich.console import Console

    console = Console(file=sys.stdout, highlight=False, soft_wrap=True)
    if console.is_dumb_terminal or console.is_jupyter:
        return None
    columns = (progress.BarColumn(20), progress.TaskProgressColumn(), "{task.description}")
    return progress.Progress(*columns, console=console, auto_refresh=False)
