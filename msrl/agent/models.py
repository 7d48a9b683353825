"""A user's model, as a Cell, a dict of Cells by role, or the name of a function that makes either."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mindspore as ms

from msrl.blocks.envs import ids, sources
from msrl.blocks.envs.host.generators import GlobalGenerators, seed_globals
from msrl.errors import UsageError


def model_name(model: Any) -> str | None:
    """The one spelling of file.py:factory or module:factory. None for a model that is no name."""
    if not isinstance(model, str):
        return None
    where, _, name = model.rpartition(":")
    if not (where and name.isidentifier()):
        raise UsageError(f"A model is named file.py:factory or module:factory, unlike {model!r}.")
    if where.endswith(".py") and not Path(where).expanduser().is_file():
        raise UsageError(f"The model {model!r} is in the file {where}, which does not exist.")
    return ids.canonical_id(model)


def made(model: Any, seed: int) -> Any:
    """`model`, or what the function of that name makes, with first weights that follow from `seed`."""
    if (name := model_name(model)) is None:
        return model
    factory = sources.attribute(name)
    if isinstance(factory, ms.nn.Cell) or not callable(factory):
        raise UsageError(f"{name} must be a function or a class that makes the model, not {factory!r:.60}.")
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise UsageError(f"{name} is called with no arguments, but it is {error}.") from None
    with GlobalGenerators():
        seed_globals(seed)
        result = factory()
    if not isinstance(result, ms.nn.Cell | Mapping):
        raise UsageError(f"{name} must return a Cell, or a dict of Cells by role, not {result!r:.60}.")
    return result


@dataclass(frozen=True)
class Given:
    """The user's Cells in a trainer, if it has any, and the name that makes them again, if they have one."""

    cells: Any
    name: str | None

    def record(self) -> dict[str, Any]:
        """For run.json's `extras`."""
        roles = (
            sorted(self.cells) if isinstance(self.cells, Mapping) else ["policy"] * (self.cells is not None)
        )
        return {"models": roles} | ({"model": self.name} if self.name else {})
