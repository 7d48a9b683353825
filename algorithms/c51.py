"""C51 (Bellemare et al., 2017): DQN that learns a distribution of returns over fixed atoms."""

from typing import Any, ClassVar

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops
from pydantic import Field, model_validator

from msrl.algorithms.dqn import DoubleQSettings, DQNLearner, QPolicy
from msrl.algorithms.off_policy import OffPolicyTrainer
from msrl.algorithms.parts import Setup
from msrl.blocks.bounds import clip
from msrl.blocks.distributions import apply_mask, one_hot
from msrl.blocks.losses import same_shape
from msrl.blocks.memory import require_memory
from msrl.blocks.policy import Fields
from msrl.blocks.settings import Count, Real


class C51Settings(DoubleQSettings):
    n_atoms: Count = Field(51, ge=2, le=1024, description="Atoms: the returns that the distribution can take")
    v_min: Real = Field(-100.0, description="The lowest atom's return")
    v_max: Real = Field(100.0, description="The highest atom's return")

    @model_validator(mode="after")
    def _atoms_rise(self) -> Any:
        if self.v_min >= self.v_max:
            raise ValueError("v_min should be below v_max")
        return self


def project(probabilities: Tensor, returns: Tensor, v_min: Tensor | float, v_max: Tensor | float) -> Tensor:
    """Move `probabilities` [B, N], which lie at `returns` [B, N], onto N even atoms from v_min to v_max.

    An atom takes mass by its nearness, so a return that lands on one gives it everything.
    """
    same_shape(probabilities.shape, returns.shape)
    size = returns.shape[1]
    position = clip((returns - v_min) * ((size - 1) / (v_max - v_min)), 0.0, size - 1.0)
    distance = ops.abs(position.expand_dims(1) - ops.arange(size).astype(ms.float32).reshape(-1, 1))
    return (ops.maximum(1.0 - distance, 0.0) * probabilities.expand_dims(1)).sum(2)


def of_action(logits: Tensor, action: Tensor) -> Tensor:
    """[B, A, N] and [B] to [B, N]."""
    return (logits * one_hot(action, logits.shape[1]).expand_dims(2)).sum(1)


class C51Policy(QPolicy):
    def __init__(self, setup: Setup) -> None:
        s = setup.settings
        projection = f"Projecting n_atoms={s.n_atoms} for batch_size={s.batch_size:,}"
        require_memory(4 * s.batch_size * s.n_atoms**2, projection)
        super().__init__(setup, s.n_atoms)
        self.v_min, self.v_max = s.v_min, s.v_max
        self.atoms = Tensor(np.linspace(s.v_min, s.v_max, s.n_atoms), ms.float32)

    def q_values(self, obs: Tensor) -> Tensor:
        return self.means(self.per_action(obs), obs)

    def means(self, logits: Tensor, obs: Tensor) -> Tensor:
        """The action values [B, A] that the distributions' `logits` [B, A, N] have."""
        return apply_mask((ops.softmax(logits, 2) * self.atoms).sum(2), obs, self.mask_size)

    def logits(self, obs: Tensor, action: Tensor) -> Tensor:
        """The logits [B, N] of the return of one action for each observation."""
        return of_action(self.per_action(obs), action)


class C51Learner(DQNLearner):
    def targets(self, batch: Fields) -> Tensor:
        obs, policy = batch["next_obs"], self.acting
        action = policy.greedy(obs) if self.double_q else self.target.net.greedy(obs)
        returns = batch["reward"].reshape(-1, 1) + batch["discount"].reshape(-1, 1) * policy.atoms
        probabilities = ops.softmax(self.logits(self.target.net, obs, action), 1)
        return project(probabilities, returns, policy.v_min, policy.v_max)

    def logits(self, policy: Any, obs: Tensor, action: Tensor) -> Tensor:
        """Those that are learnt, or learnt from. `policy` is the online network or the target."""
        return policy.logits(obs, action)

    def loss(self, batch: Fields, targets: Tensor) -> Fields:
        logits = self.logits(self.policy, batch["obs"], batch["action"])
        cross_entropy = -(targets * ops.log_softmax(logits, 1)).sum(1)
        q, target_q = ((each * self.policy.atoms).sum(1) for each in (ops.softmax(logits, 1), targets))
        loss = ops.mean(cross_entropy * batch["weight"])
        return {"q_value": q, "td_error": ops.abs(q - target_q), "loss": loss, "errors": cross_entropy}


class C51Trainer(OffPolicyTrainer):
    Settings: ClassVar[type[C51Settings]] = C51Settings
    policy_class = C51Policy
    learner_class = C51Learner
    action_kinds = ("discrete",)
