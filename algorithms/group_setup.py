"""Builds the networks of a group of agents, which see a part of the joint observation."""

import copy
from typing import Any

from mindspore import Tensor, nn

from msrl.algorithms.groups import Group, take
from msrl.algorithms.parts import Setup
from msrl.blocks.envs.spaces.specs import ObservationSpec
from msrl.blocks.networks import Network
from msrl.errors import UsageError


class _OwnPart(nn.Cell):
    """An actor's inputs, from rows that a central critic takes too."""

    def __init__(self, group: Group, inputs: nn.Cell) -> None:
        super().__init__()
        self.columns, self.shape, self.inputs = tuple(group.own_columns()), group.own.shape, inputs

    def construct(self, obs: Tensor) -> Tensor:
        return self.inputs(take(obs, self.columns).reshape(-1, *self.shape))


class PartSetup(Setup):
    """The Setup for networks that see a part of the joint observation. It shares `whole`'s random numbers."""

    def __init__(self, whole: Setup, observations: ObservationSpec) -> None:
        vars(self).update(vars(whole), observations=observations, _masks=whole._masks)


class GroupSetup(PartSetup):
    """A group's policy gets the models "NAME/role", or else a copy of those for every group."""

    def __init__(self, whole: Setup, group: Group, is_only: bool) -> None:
        super().__init__(whole, group.seen)
        self._group, self.actions, self.n_envs = group, group.actions, whole.n_envs * group.size
        self._is_only = is_only

    def _model_for(self, role: str) -> Any:
        self._taken.add(name := f"{self._group.name}/{role}")
        if name in self._models:
            return self._models[name]
        model = super()._model_for(role)
        return model if self._is_only else copy.deepcopy(model)

    def network(self, role: str, outputs: int, **how: Any) -> Network:
        group = self._group
        if group.own is group.seen:
            return super().network(role, outputs, **how)
        if how.get("shared") is not None:
            raise UsageError("share_features_extractor is not for a central critic, which sees other images.")
        self.observations = group.own if role == "policy" else group.seen
        network = super().network(role, outputs, **how)
        network.inputs = _OwnPart(group, network.inputs) if role == "policy" else network.inputs
        self.observations = group.seen
        return network
