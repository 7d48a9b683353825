"""Action-value networks for continuous actions, and how DDPG, TD3 and SAC train them."""

from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops
from pydantic import Field

from msrl.algorithms.learner import grad_norm, inherits
from msrl.algorithms.off_policy import OffPolicyLearner, OffPolicyTrainer, ReplaySettings
from msrl.algorithms.parts import Setup
from msrl.blocks.losses import squared_error, td_target
from msrl.blocks.modes import in_mode
from msrl.blocks.optimizers import Adam, Target
from msrl.blocks.policy import Fields
from msrl.blocks.settings import Count, Real, Widths
from msrl.blocks.state import borrow

_ROLES = ("critic", "critic2")


class CriticSettings(ReplaySettings):
    batch_size: Count = Field(256, ge=1, le=1 << 20, description="Transitions in an update")
    net_arch: Widths = Field((128, 128), description="Widths of the hidden layers")
    tau: Real = Field(0.005, gt=0, le=1, description="Share of the way that a target network moves")


class Critics(nn.Cell):
    """One or two networks from an observation and an action to a value."""

    def __init__(self, setup: Setup, count: int) -> None:
        super().__init__()
        self.twin = count == 2
        size = setup.actions.shape[0]
        self.nets = nn.CellList([setup.network(role, 1, action_size=size) for role in _ROLES[:count]])

    def construct(self, obs: Tensor, action: Tensor) -> tuple[Tensor, ...]:
        first = self.nets[0](obs, action).reshape(-1)
        return (first, self.nets[1](obs, action).reshape(-1)) if self.twin else (first,)

    def lowest(self, obs: Tensor, action: Tensor) -> Tensor:
        """The most cautious of their values [B]."""
        values = self.construct(obs, action)
        return values[0] if len(values) == 1 else ops.minimum(values[0], values[1])


class CriticLearner(OffPolicyLearner):
    """Holds the optimisers of a policy and its critics."""

    n_critics = 2

    def __init__(self, policy: Any, setup: Setup) -> None:
        super().__init__()
        s = setup.settings
        self.keep_policy(policy)
        self.critics = Critics(setup, self.n_critics)
        # For the actor's loss. With a batch's own statistics, BatchNorm would hide a shift of all actions.
        borrow(self, judges=in_mode(self.critics, training=False))
        self._knows_values = inherits(self, "critic_loss", "update_critics")
        self.critic_target = Target(self.critics, s.tau)
        self.critic_optimizer = Adam(self.critics.trainable_params(), s.max_grad_norm).keeping_norm()
        self.actor_optimizer = Adam(policy.trainable_params(), s.max_grad_norm).keeping_norm()
        self.critic_gradients = ms.value_and_grad(
            self.critic_loss, None, self.critic_optimizer.weights, has_aux=True
        )
        self.random = setup.random("learn")

    def critic_loss(self, batch: Fields, targets: Tensor) -> tuple[Tensor, Tensor]:
        values = self.critics(batch["obs"], batch["action"])
        losses = squared_error(values[0], targets)
        if len(values) == 2:
            losses = losses + squared_error(values[1], targets)
        return ops.mean(losses * batch["weight"]), values[0] - targets

    def update_critics(self, batch: Fields, next_value: Tensor, scheduled: Fields) -> tuple[Tensor, Tensor]:
        """One step towards the targets that `next_value` gives. Returns the loss and each row's error."""
        targets = td_target(batch["reward"], batch["discount"], next_value)
        (loss, errors), gradients = self.critic_gradients(batch, targets)
        self.critic_optimizer(gradients, scheduled["learning_rate"])
        return loss, errors

    def _train_critics(self, batch: Fields, next_value: Tensor, scheduled: Fields) -> Fields:
        """`update_critics`, with what there is to log of it."""
        loss, errors = self.update_critics(batch, next_value, scheduled)
        values = {}
        if self._knows_values:
            values["q_value"] = errors + td_target(batch["reward"], batch["discount"], next_value)
            values["td_error"] = ops.abs(errors)
        values["critic_loss"], values["loss"], values["errors"] = loss, loss, errors
        values["grad_norm"] = grad_norm(self.critic_optimizer)
        return values

    def match_targets(self) -> None:
        self.critic_target.match()


class CriticTrainer(OffPolicyTrainer):
    """The reported loss is the critics'."""

    action_kinds = ("continuous",)
    needs_bounds = True

    def trainable_variables(self) -> dict[str, nn.Cell]:
        return {"actor": self.policy, "critic": self.msrl.learner.critics}
