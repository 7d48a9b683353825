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
from mindspore import Tensor, mint, nn, ops

from msrl.blocks.migrations import predates_checks
from msrl.blocks.random import RandomStream
from msrl.blocks.state import borrow, named_state, variable, write
from msrl.errors import UsageError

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
_PROBES = 64  # rows, so that a rare dropout shows too
_UNREPEATABLE = (
    "The model draws from MindSpore's random operators, as ops.dropout does, so a run could be neither "
    "repeated nor resumed. Use an nn.Dropout layer, or draw from an msrl.blocks.random.RandomStream. Or set "
    "train_mode: false, which keeps the model in evaluation mode."
)


class _Dropout(nn.Cell):
    """Dropout with masks from a RandomStream. MindSpore's own could be neither repeated nor resumed."""

    def __init__(self, chance: float, shared_axes: int, random: RandomStream) -> None:
        super().__init__()
        self.chance = float(chance)
        self.scale = 1 / (1 - self.chance) if self.chance < 1 else 0.0
        self.shared_axes = shared_axes
        borrow(self, random=random)

    def construct(self, x: Tensor) -> Tensor:
        shape = x.shape[: x.ndim - self.shared_axes] + (1,) * self.shared_axes
        return x * ((self.random.uniform(shape) >= self.chance).astype(x.dtype) * self.scale)


class HiddenDropout(nn.Cell):
    """For the built-in networks. Like a user's model, it is at work only where `in_mode` says so."""

    def __init__(self, chance: float, random: RandomStream, training: bool) -> None:
        super().__init__()
        twin = _Dropout(chance, 0, random)
        twin.__deepcopy__ = lambda memo: None  # a copy of a network, such as a target, never learns
        borrow(self, model=None, training_twin=twin, uses_twin=training)

    def construct(self, x: Tensor) -> Tensor:
        return self.training_twin(x) if self.uses_twin and self.training_twin is not None else x


def keep_dropout(source: nn.Cell, duplicate: nn.Cell) -> None:
    """Put the built-in Dropout layers to work in a `duplicate` of `source`, such as a target network."""
    for (_, theirs), (_, own) in zip(source.cells_and_names(), duplicate.cells_and_names(), strict=True):
        if isinstance(own, HiddenDropout):
            borrow(own, training_twin=theirs.training_twin, uses_twin=True)


class _Attention(nn.MultiheadAttention):
    """Attention whose weights go through a `_Dropout`, where MindSpore's layer calls its own operator."""

    @classmethod
    def convert(cls, layer: Any, random: RandomStream) -> None:
        if not hasattr(random, "drops_attention"):
            # It is 0 in a run that was stored with this dropout off. That run may have had no stream either.
            random.drops_attention = variable(1.0)
            for parameter in named_state(random).values():
                parameter.zero_if_absent = True
        layer.__class__ = cls
        layer.weights_dropout, layer.dropout = _Dropout(layer.dropout, 0, random), 0.0
        borrow(layer, is_on=random.drops_attention)

    def construct(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
    ) -> tuple[Tensor, ...]:
        plain = nn.MultiheadAttention.construct(
            self, query, key, value, key_padding_mask, True, attn_mask, False
        )[1]
        weights = plain + self.is_on * (self.weights_dropout(plain) - plain)  # [batch, heads, queries, keys]
        time_first = query.ndim == 3 and not self.batch_first
        heads = ops.matmul(weights, self._values(value.swapaxes(0, 1) if time_first else value))
        output = self.out_proj(heads.swapaxes(-3, -2).reshape(heads.shape[:-3] + (-1, self.embed_dim)))
        output = output.swapaxes(0, 1) if time_first else output
        if not need_weights:
            return (output,)
        return output, weights.mean(-3) if average_attn_weights else weights

    def _values(self, x: Tensor) -> Tensor:
        """From [batch, keys, width] to [batch, heads, keys, head_dim]. The batch axis may be missing."""
        start, one_more = 2 * self.embed_dim, x.shape[:-2] + (1, self.embed_dim)
        x = ops.matmul(
            x, (self.v_proj_weight if self.in_proj_weight is None else self.in_proj_weight[start:]).T
        )
        if self.in_proj_bias is not None:
            x = x + self.in_proj_bias[start:]
        if self.bias_v is not None:
            x = ops.concat((x, ops.zeros(one_more) + self.bias_v[0]), -2)
        if self.add_zero_attn:
            x = ops.concat((x, ops.zeros(one_more)), -2)
        return x.reshape(x.shape[:-1] + (self.num_heads, self.head_dim)).swapaxes(-3, -2)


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
    dropouts = {
        id(cell): _Dropout(chance, axes, random())
        for _, cell in model.cells_and_names()
        for kind, axes in _DROPOUTS.items()
        if isinstance(cell, kind) and (chance := 1 - cell.keep_prob if cell.p is None else cell.p)
    }
    twin = _sharing(model, (), dropouts)
    attentions = [
        cell for _, cell in twin.cells_and_names() if type(cell) is nn.MultiheadAttention and cell.dropout
    ]
    for attention in attentions:
        _Attention.convert(attention, random())
    twin.set_train(True)
    _keep_frozen_statistics(twin)
    draws = bool(dropouts or attentions)
    state = [*named_state(model).values(), *(named_state(random()).values() if draws else ())]
    inputs = [Tensor(np.random.default_rng(0).random((_PROBES, *shape)), ms.float32) for shape in shapes]
    if not _alike(_outcome(twin, inputs, state), _outcome(twin, inputs, state)):
        if not predates_checks():
            raise UsageError(_UNREPEATABLE)
        warnings.warn(
            f"{_UNREPEATABLE} This run goes on as it began: those operators stay off in updates.",
            stacklevel=1,
        )
        for _, cell in twin.cells_and_names():
            cell.set_train(False)
        for _, cell in twin.cells_and_names():
            if _has_mode(cell):
                cell.set_train(True)
        _keep_frozen_statistics(twin)
    if not draws and _alike(_outcome(twin, inputs, state), _outcome(model, inputs, state)):
        return None
    twin.__deepcopy__ = lambda memo: None  # a copy of a network, such as a target, never learns
    return twin


def _outcome(cell: nn.Cell, inputs: list[Tensor], state: list[Any]) -> list[np.ndarray]:
    """The output of an eager call, and what it made of `state`, which is then put back."""
    before = [parameter.asnumpy().copy() for parameter in state]
    for parameter, value in zip(state, before, strict=True):
        if parameter.requires_grad and not value.any():  # a layer that begins at zero would hide the others
            write(parameter, np.random.default_rng(0).normal(0, 0.1, value.shape))
    outcome = [cell(*inputs).asnumpy().copy(), *(parameter.asnumpy().copy() for parameter in state)]
    for parameter, value in zip(state, before, strict=True):
        write(parameter, value)
    return outcome


def _alike(one: list[np.ndarray], other: list[np.ndarray]) -> bool:
    return all(np.allclose(a, b, 1e-5, 1e-6, equal_nan=True) for a, b in zip(one, other, strict=True))


def in_mode(cell: _C, training: bool) -> _C:
    """`cell`, or a copy with the same Parameters whose models and Dropout layers run in this mode."""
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
