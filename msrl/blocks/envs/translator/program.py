"""A function and all that it calls, translated for the objects that it has been shown."""

import importlib
import pkgutil
from collections.abc import Iterable, Sequence
from typing import Any

from msrl.blocks.envs.translator import library, operations
from msrl.blocks.envs.translator.code import Block, Source
from msrl.blocks.envs.translator.errors import Refusal
from msrl.blocks.envs.translator.machine.layout import ARGUMENT, ARRAYS
from msrl.blocks.envs.translator.statements import Statements
from msrl.blocks.envs.translator.types import Slot
from msrl.blocks.envs.translator.values import literal

_MOST_PASSES = 40

for _package in (operations, library):  # importing a module enters its rules
    for _module in pkgutil.iter_modules(_package.__path__):
        importlib.import_module(f"{_package.__name__}.{_module.name}")


class Program:
    """Calls `function(argument, arrays, *constants)`, where `arrays` is a tuple of any like these.

    Errors name a line in one of the user's `packages`.
    """

    source: Source

    def __init__(self, function: Any, arrays: Any, constants: Sequence[Any], packages: Iterable[str]) -> None:
        self._function, self._constants = function, list(map(literal, constants))
        self.translation, self.argument = Statements(packages), Slot()
        self.arrays = self.translation.survey.type_of(arrays)

    def cover(self, argument: Any) -> None:
        """Translate it so that it holds for this argument too, and for the globals as they now are."""
        t = self.translation
        t.survey.forget()
        t.survey.show(self.argument, argument)
        t.survey.type_of(t.outside, t.outside_type)
        for _ in range(_MOST_PASSES):
            revision, main = t.revision.count, Block()
            t.start()
            with t.into(main):
                places = (ARGUMENT, self.argument.type), (ARRAYS, self.arrays)
                given = [t.read(t.let(f"get_i8(h + {place})"), held) for place, held in places]
                t.just_made.update(given[1].words)
                ends = t.follow(t.call, literal(self._function), [*given, *self._constants], {})
                t.line("return 1")
            if t.revision.count == revision:
                break
        else:
            raise Refusal(
                "the types of its values keep growing", "Keep each attribute to one shape of value."
            )
        if t.refusals:
            raise t.refusals[0]
        if ends is None:
            raise Refusal("it would raise an exception at every step", place=t.last_failure)
        self.source = t.source(main)
