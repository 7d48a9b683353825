"""Training mode for a user's model, which also acts.

A graph reads a Cell's mode when it is compiled. So the model itself stays in evaluation mode, and updates go
through a twin of it in training mode, which has the very same Parameters.
"""

import copy
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, nn

from msrl.blocks.random import RandomStream
from msrl.blocks.state import borrow, named_state, write

_C = TypeVar("_C", bound=nn.Cell)
# For each kind of layer, how many trailing axes share one flag of the mask.
_DROPOUTS = {
    nn.Dropout: 0,
    nn.Dropout1d: 1,
    nn.Dropout2d: 2,
    nn.Dropout3d: 3,
    mint.nn.Dropout: 0,
    mint.nn.Dropout2d: 2,
}


class _Dropout(nn.Cell):
    """Dropout with masks from a RandomStream. MindSpore's own could be neither repeated nor resumed."""

    def __init__(self, layer: Any, shared_axes: int, random: RandomStream) -> None:
        super().__init__()
        self.chance = float(1 - layer.keep_prob if layer.p is None else layer.p)
        self.scale = 1 / (1 - self.chance) if self.chance < 1 else 0.0
        self.shared_axes = shared_axes
        borrow(self, random=random)

    def construct(self, x: Tensor) -> Tensor:
        if self.chance == 0:
            return x
        shape = x.shape[: x.ndim - self.shared_axes] + (1,) * self.shared_axes
        return x * ((self.random.uniform(shape) >= self.chance).astype(x.dtype) * self.scale)


def _sharing(cell: _C, shared: Iterable[Any], replaced: dict[int, Any]) -> _C:
    """A copy of `cell` that has its very Parameters, and the very objects in `shared`."""
    return copy.deepcopy(cell, {id(each): each for each in (*cell.get_parameters(), *shared)} | replaced)


def _has_mode(cell: nn.Cell) -> bool:
    return isinstance(cell, tuple(_DROPOUTS)) or hasattr(cell, "use_batch_statistics")


def _keep_frozen_statistics(model: nn.Cell) -> None:
    """BatchNorm stays as it is in a part whose weights are all frozen, such as a pretrained encoder."""
    for _, part in model.cells_and_names():
        norms = [cell for _, cell in part.cells_and_names() if hasattr(cell, "use_batch_statistics")]
        # A BatchNorm without a scale and a shift has nothing to train either, and is not frozen for that.
        has_weights = len(named_state(part)) > sum(len(named_state(norm)) for norm in norms)
        for norm in norms if has_weights and not part.trainable_params() else ():
            norm.set_train(False)


def training_twin(
    model: nn.Cell, shapes: Iterable[tuple[int, ...]], random: Callable[[], RandomStream]
) -> nn.Cell | None:
    """`model` in training mode, or None where the mode changes nothing. `shapes` are those of its inputs."""
    cells = [cell for _, cell in model.cells_and_names()]
    dropouts = {
        id(cell): _Dropout(cell, axes, random())
        for cell in cells
        for kind, axes in _DROPOUTS.items()
        if isinstance(cell, kind) and (cell.p != 0 if cell.p is not None else cell.keep_prob != 1)
    }
    twin = _sharing(model, (), dropouts)
    twin.set_train(True)
    _keep_frozen_statistics(twin)
    state = [*named_state(model).values(), *(named_state(random()).values() if dropouts else ())]
    inputs = [Tensor(np.random.default_rng(0).random((8, *shape)), ms.float32) for shape in shapes]
    if not _alike(_outcome(twin, inputs, state), _outcome(twin, inputs, state)):
        warnings.warn(
            "The model draws random numbers outside an nn.Dropout layer in training mode, as ops.dropout and "
            "the dropout of attention weights do. Those could not be repeated, so they stay off: only its "
            "Dropout and BatchNorm layers get training mode.",
            stacklevel=1,
        )
        for _, cell in twin.cells_and_names():
            cell.set_train(False)
        for _, cell in twin.cells_and_names():
            if _has_mode(cell):
                cell.set_train(True)
        _keep_frozen_statistics(twin)
    if not dropouts and _alike(_outcome(twin, inputs, state), _outcome(model, inputs, state)):
        return None
    twin.__deepcopy__ = lambda memo: None  # a copy of a network, such as a target, never learns
    return twin


def _outcome(cell: nn.Cell, inputs: list[Tensor], state: list[Any]) -> list[np.ndarray]:
    """The output of an eager call, and what it made of `state`, which is then put back."""
    before = [parameter.asnumpy().copy() for parameter in state]
    outcome = [cell(*inputs).asnumpy().copy(), *(parameter.asnumpy().copy() for parameter in state)]
    for parameter, value in zip(state, before, strict=True):
        write(parameter, value)
    return outcome


def _alike(one: list[np.ndarray], other: list[np.ndarray]) -> bool:
    return all(np.allclose(a, b, 1e-5, 1e-6, equal_nan=True) for a, b in zip(one, other, strict=True))


def in_mode(cell: _C, training: bool) -> _C:
    """`cell`, or a copy with the same Parameters whose Networks run their models in this mode."""
    networks: list[Any] = [
        each for _, each in cell.cells_and_names() if vars(each).get("training_twin") is not None
    ]
    if all(network.uses_twin == training for network in networks):
        return cell
    other = _sharing(cell, (part for each in networks for part in (each.model, each.training_twin)), {})
    for _, each in other.cells_and_names():
        if vars(each).get("training_twin") is not None:
            each.uses_twin = training
    return other
