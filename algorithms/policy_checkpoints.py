"""TD7's policy checkpoints: the greedy policy is the version whose worst training episode was the best.

A frozen candidate explores while the actor learns on. It is replaced at its first episode below the
checkpoint's worst. If it has none such in enough episodes, it becomes the checkpoint first.
"""

from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops
from pydantic import Field

from msrl.algorithms.ddpg import DeterministicPolicy
from msrl.algorithms.parts import Setup
from msrl.blocks.commander import MAX_STEPS
from msrl.blocks.optimizers import Target
from msrl.blocks.policy import Fields
from msrl.blocks.settings import Count, Settings
from msrl.blocks.state import clear, set_counts, set_hyperparameters, variable, zeros

_FAR = 1e30  # beyond any return
_ALLOWANCE = 0.1  # of a record that one episode set, when candidates begin to need several


class PolicyCheckpointSettings(Settings):
    policy_checkpoints: bool = Field(False, description="Act with the version whose worst episode was best")
    checkpoint_episodes: Count = Field(20, ge=1, le=1 << 20, description="Episodes that assess a version")
    checkpoint_episodes_from: Count = Field(
        750_000, ge=0, le=MAX_STEPS, description="Before this step, one episode does"
    )


class CheckpointedPolicy(DeterministicPolicy):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.candidate = Target(self.net, 1.0)
        self.checkpoint = Target(self.candidate.net, 1.0)

    def exploit(self, obs: Tensor) -> Tensor:
        return ops.tanh(self.candidate.net(obs))

    def greedy(self, obs: Tensor) -> Tensor:
        return ops.tanh(self.checkpoint.net(obs))


class Assessment(nn.Cell):
    """Follows the candidate's episodes. One counts only if the candidate has played all of it."""

    def __init__(self, settings: Any) -> None:
        super().__init__()
        set_counts(self, first_step=settings.learning_starts, strict_from=settings.checkpoint_episodes_from)
        set_hyperparameters(self, needed=settings.checkpoint_episodes)
        self.returns, self.counts = zeros((settings.n_envs,)), zeros((settings.n_envs,))
        self.episodes, self.worst = variable(0.0), variable(_FAR)
        self.record, self.record_is_strict = variable(-_FAR), variable(0.0)  # the checkpoint's worst

    def construct(self, policy: CheckpointedPolicy, step: Fields, steps: Tensor) -> None:
        if self.record <= -_FAR:  # no episode has counted, and perhaps none ever ends
            policy.candidate.follow()
            policy.checkpoint.follow()
        returns = ops.where(step["first"], 0.0, self.returns) + step["reward"]
        counts = ops.where(step["first"], (steps > self.first_step).astype(ms.float32), self.counts)
        ops.assign(self.returns, returns)
        ops.assign(self.counts, counts)
        ended = counts * ops.logical_or(step["terminated"], step["truncated"]).astype(ms.float32)
        if ended.sum() > 0.0:
            ops.assign(self.episodes, self.episodes + ended.sum())
            ops.assign(self.worst, ops.minimum(self.worst, ops.amin(ops.where(ended > 0.0, returns, _FAR))))
            self._judge(policy, (steps >= self.strict_from).astype(ms.float32))

    def _judge(self, policy: CheckpointedPolicy, is_strict: Tensor) -> None:
        allowance = _ALLOWANCE * is_strict * (1.0 - self.record_is_strict)
        has_failed = self.worst < self.record - allowance * ops.abs(self.record)
        has_passed = ops.logical_and(ops.logical_not(has_failed), self.episodes >= is_strict * self.needed)
        if has_passed:
            policy.checkpoint.follow()
            ops.assign(self.record, self.worst)
            ops.assign(self.record_is_strict, is_strict)
        if ops.logical_or(has_passed, has_failed):
            policy.candidate.follow()
            clear(self.episodes, self.counts)
            ops.assign(self.worst, Tensor(_FAR, ms.float32))
