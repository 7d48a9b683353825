"""QMIX (Rashid et al., 2018): VDN whose sum is a network that rises with each agent's value.

A second network makes that one's weights from the state, so the mix can differ from state to state.
"""

from collections.abc import Callable
from typing import Any

from mindspore import Tensor, ops
from pydantic import Field

from msrl.algorithms.group_setup import PartSetup
from msrl.algorithms.groups import central_view
from msrl.algorithms.parts import Setup
from msrl.algorithms.settings import CriticLayerSettings
from msrl.algorithms.vdn import VDNPolicy, VDNSettings, VDNTrainer
from msrl.blocks.settings import Count
from msrl.blocks.state import borrow


class QMIXSettings(CriticLayerSettings, VDNSettings):
    global_state: bool = Field(True, description="false: the mixer sees all observations, and not state()")
    mixing_embed_dim: Count = Field(32, ge=1, le=4096, description="Hidden units of the mixing network")


class QMIXPolicy(VDNPolicy):
    def __init__(self, setup: Setup, member_class: Callable[[Setup], Any]) -> None:
        super().__init__(setup, member_class)
        borrow(self, central=central_view(self.agents, setup.settings))
        units = setup.settings.mixing_embed_dim
        self.sizes = (self.agents.count * units, units, units, 1)  # of two layers' weights and biases
        self.mixer = PartSetup(setup, self.central.spec).network("mixer", sum(self.sizes))

    def mix(self, values: Tensor, present: Tensor, obs: Tensor) -> Tensor:
        w1, b1, w2, b2 = ops.split(self.mixer(self.central(obs)), self.sizes, 1)
        weighted = (values * present).expand_dims(2) * ops.abs(w1).reshape(*values.shape, -1)
        return (ops.elu(weighted.sum(1) + b1) * ops.abs(w2)).sum(1) + b2.reshape(-1)

    def update_normalizer(self, obs: Tensor) -> None:
        super().update_normalizer(obs)
        if self.mixer.normalizer is not None:
            self.mixer.normalizer.add(self.central(obs))


class QMIXTrainer(VDNTrainer):
    Settings = QMIXSettings
    team_class = QMIXPolicy
