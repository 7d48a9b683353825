"""Networks that value an actor's actions, as DDPG, SAC, their relatives, IQL and CQL have them."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import mindspore as ms
from mindspore import Tensor, nn, ops
from pydantic import Field

from msrl.algorithms.off_policy import OffPolicyLearner, OffPolicyTrainer, ReplaySettings
from msrl.algorithms.parts import Setup
from msrl.algorithms.settings import CriticLayerSettings
from msrl.blocks.distributions import pick
from msrl.blocks.modes import in_mode
from msrl.blocks.optimizers import Target
from msrl.blocks.policy import Fields
from msrl.blocks.settings import Count, Real, Widths
from msrl.blocks.state import borrow


class ActionValueSettings(CriticLayerSettings, ReplaySettings):
    batch_size: Count = Field(256, ge=1, le=1 << 20, description="Transitions in an update")
    net_arch: Widths = Field((128, 128), description="Widths of the hidden layers")


class CriticSettings(ActionValueSettings):
    tau: Real = Field(0.005, gt=0, le=1, description="Share of the way that a target network moves")


def critic_roles(count: int) -> list[str]:
    return ["critic", *(f"critic{k}" for k in range(2, count + 1))]


class Critics(nn.Cell):
    """Networks from an observation and a continuous action to a value."""

    def __init__(self, setup: Setup, count: int) -> None:
        super().__init__()
        self.nets = nn.CellList([self._network(setup, role) for role in critic_roles(count)])

    def _network(self, setup: Setup, role: str) -> nn.Cell:
        return setup.network(role, 1, action_size=setup.actions.shape[0])

    def construct(self, obs: Tensor, action: Tensor) -> tuple[Tensor, ...]:
        """The values [B] of each."""
        return tuple(net(obs, action).reshape(-1) for net in self.nets)

    def lowest(self, obs: Tensor, action: Tensor) -> Tensor:
        """The most cautious of their values [B]."""
        return functools.reduce(ops.minimum, self(obs, action))


class DiscreteCritics(Critics):
    """Each network values all actions at once."""

    def _network(self, setup: Setup, role: str) -> nn.Cell:
        return setup.network(role, setup.actions.choices[0])

    def construct(self, obs: Tensor, action: Tensor) -> tuple[Tensor, ...]:
        return tuple(pick(net(obs), action) for net in self.nets)

    def lowest(self, obs: Tensor, probabilities: Tensor) -> Tensor:
        """The most cautious value of each action, averaged by the actions' `probabilities` [B, A]."""
        return (functools.reduce(ops.minimum, [net(obs) for net in self.nets]) * probabilities).sum(1)


class CriticLearner(OffPolicyLearner):
    """Holds a policy, its critics and their target, and an optimiser for each side."""

    n_critics = 2

    def __init__(self, policy: Any, setup: Setup) -> None:
        super().__init__()
        self.keep_policy(policy)
        self.critics = self.make_critics(setup)
        # For the actor's loss. With a batch's own statistics, BatchNorm would hide a shift of all actions.
        borrow(self, steady_critics=in_mode(self.critics, training=False))
        self.critic_target = self.make_target(setup)
        self.critic_optimizer = setup.adam(self.critics.trainable_params())
        self.actor_optimizer = setup.adam(policy.trainable_params())
        self.random = setup.random("learn")

    def make_critics(self, setup: Setup) -> Any:
        return (DiscreteCritics if setup.actions.choices else Critics)(setup, self.n_critics)

    def make_target(self, setup: Setup) -> Any:
        return Target(self.critics, setup.settings.tau)

    def match_targets(self) -> None:
        self.critic_target.match()


def critic_values(loss: Tensor, q: Tensor, targets: Tensor) -> Fields:
    """What a loss of the critics returns. `q` are the first one's values."""
    errors = q - targets
    return {"q_value": q, "td_error": ops.abs(errors), "critic_loss": loss, "loss": loss, "errors": errors}


def actor_values(step: Fields) -> Fields:
    """What is logged of an optimiser's step on the actor."""
    return {"actor_loss": step["loss"], "actor_grad_norm": step["grad_norm"]}


def when_due(is_due: Tensor | bool, learn_actor: Callable[[], Fields], *others: str) -> Fields:
    """A delayed update of the actor. Its `actor_values` and `others` are logged only when it is made."""
    if is_due is True:
        return learn_actor()
    values = dict.fromkeys(("actor_loss", "actor_grad_norm", *others), ops.zeros((), ms.float32))
    if is_due:
        values |= learn_actor()
    return {name: (value, is_due) for name, value in values.items()}


class CriticTrainer(OffPolicyTrainer):
    """The reported loss is the critics'."""

    action_kinds: ClassVar[tuple[str, ...]] = ("continuous",)
    needs_bounds = True

    def trainable_variables(self) -> dict[str, nn.Cell]:
        return {"actor": self.policy, "critic": self.msrl.learner.critics}
