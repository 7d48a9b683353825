"""Notices when a Cell is no longer the one that a graph was compiled from."""

import operator
from collections.abc import Iterable

from mindspore import Parameter, nn

from msrl.engine import private


class Structure:
    """The children and the Parameters of some Cells and, for code that asks for them, their modes."""

    def __init__(self, roots: Iterable[nn.Cell], with_modes: bool) -> None:
        cells = {id(cell): cell for root in roots for _, cell in root.cells_and_names()}.values()
        places = [(members, name) for cell in cells for members in private.members(cell) for name in members]
        places += [(vars(cell), "training") for cell in cells if with_modes]
        self._dicts, self._keys = [members for members, _ in places], [name for _, name in places]
        self._values = list(map(dict.get, self._dicts, self._keys))
        self.parameters = [value for value in self._values if isinstance(value, Parameter)]

    def is_unchanged(self) -> bool:
        """Every call passes here, so the loops are `map`s, which run in C."""
        return all(map(operator.is_, map(dict.get, self._dicts, self._keys), self._values))
