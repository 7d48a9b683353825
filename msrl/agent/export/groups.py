"""One group's policy, as an agent of that group would carry it."""

import copy
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.agent.acting.predictor import Predictor
from msrl.errors import UsageError, suggestion


class _ActorAlone(nn.Cell):
    """A policy with a central critic, which gets zeros in place of what that alone would see."""

    def __init__(self, policy: Any, group: Any) -> None:
        super().__init__(auto_prefix=False)
        self.policy, self.output_names = policy, policy.output_names
        self.recurrent_state_size, self.width = policy.recurrent_state_size, len(group.own_columns())
        columns = np.full(group.seen.shape, self.width)
        columns[group.own_columns()] = range(self.width)
        self.columns = Tensor(columns, ms.int32)

    def _widened(self, obs: Tensor) -> Tensor:
        own = obs.reshape(-1, self.width).astype(ms.float32)
        return ops.gather(ops.concat((own, own[:, :1] * 0.0), 1), self.columns, 1)

    def outputs(self, obs: Tensor, *state: Tensor) -> Any:
        return self.policy.outputs(self._widened(obs), *state)

    def construct(self, obs: Tensor, state: Tensor | None = None) -> Any:
        return self.policy(self._widened(obs)) if state is None else self.policy(self._widened(obs), state)


def predictors_by_group(whole: Predictor, only: str | None = None) -> dict[str, Predictor]:
    """For every group, or `only` that one. Each takes one agent's rows."""
    if whole.agents is None:
        raise UsageError("group is for a policy of several agents, and this one has one.")
    found = {}
    for group, member in whole.policy.by_group():
        part = found[group.name] = copy.copy(whole)
        part.use(member if group.own is group.seen else _ActorAlone(member, group), group.own, group.actions)
        part.members = [each.name for each in group.members]
    if only is not None and only not in found:
        raise UsageError(f"There is no group {only!r}. {suggestion(str(only), found)}")
    return found if only is None else {only: found[only]}
