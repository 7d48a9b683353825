"""Lists the names, signatures and flags of the msrl that is imported."""

import ast
import importlib
import inspect
import pkgutil

import typer

import msrl
from msrl.cli import app

PRIVATE = ("msrl.engine", "msrl.__main__")


def parameters(function):
    """As in a `def`, with `=` for any default: "self, a, b=, *, c="."""
    plain = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else ...)
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(plain))[1:-1].replace("=Ellipsis", "=")


def describe(name, value):
    """A function with its parameters, a class with those of its methods, and anything else by name."""
    yield name, parameters(value) if inspect.isfunction(value) else None
    for key, member in list(vars(value).items()) if inspect.isclass(value) else ():
        function = getattr(member, "__func__", member)
        if not key.startswith("_") or key == "__init__":
            if inspect.isfunction(function):
                yield f"{name}.{key}", parameters(function)
            elif isinstance(member, property):
                yield f"{name}.{key}", None


def defined_in(module):
    for node in ast.parse(inspect.getsource(module)).body:
        targets = getattr(node, "targets", [getattr(node, "target", node)])
        yield from filter(None, (getattr(each, "name", getattr(each, "id", None)) for each in targets))


def names():
    modules = ["msrl", *(found.name for found in pkgutil.walk_packages(msrl.__path__, "msrl."))]
    found = {}
    for module in (importlib.import_module(name) for name in modules if not name.startswith(PRIVATE)):
        public = [name for name in defined_in(module) if not name.startswith("_")]
        listed = dict.fromkeys([*getattr(module, "__all__", ()), *public])
        found[module.__name__] = dict(x for name in listed for x in describe(name, getattr(module, name)))
    return found


def flags():
    commands = typer.main.get_command(app).commands
    return {
        name: sorted(flag for each in command.params for flag in (*each.opts, *each.secondary_opts))
        for name, command in commands.items()
    }
