"""The command line takes every flag that it has been released with."""

import json

import typer

from msrl.cli import app
from tests.released.cases import FIXTURES


def test_no_flag_has_gone():
    commands = typer.main.get_command(app).commands
    for name, released in json.loads((FIXTURES / "flags.json").read_text()).items():
        present = {flag for each in commands[name].params for flag in (*each.opts, *each.secondary_opts)}
        assert [flag for flag in released if flag not in present] == [], name
