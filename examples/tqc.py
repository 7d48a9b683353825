"""Truncated Quantile Critics (Kuznetsov et al., 2020), written outside the package, from the paper.

Each critic predicts quantiles of the return. The target pools the quantiles of all critics, sorts them and
drops the highest few, which curbs overestimation. The actor and its temperature are SAC's.
This shows a whole learner on the bare off-policy loop. To use the algorithm, take the built-in TQC.

    python examples/tqc.py    # three seeds on Pendulum
    msrl train examples/tqc.py:TQCTrainer Pendulum-v1 --check
"""

from statistics import median
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops
from pydantic import Field

from msrl.algorithms.off_policy import OffPolicyLearner, OffPolicySettings, OffPolicyTrainer
from msrl.algorithms.parts import Setup
from msrl.algorithms.sac import SquashedPolicy
from msrl.blocks.optimizers import Adam, Target
from msrl.blocks.policy import Fields


class TQCSettings(OffPolicySettings):
    """The critics are the paper's. The other values suit Pendulum."""

    n_critics: int = Field(5, ge=1, description="N: quantile networks")
    n_quantiles: int = Field(25, ge=1, description="M: quantiles of each")
    n_dropped: int = Field(2, ge=0, description="d: highest quantiles dropped, for each critic")
    tau: float = Field(0.01, gt=0, le=1, description="Share of the way that the target critics move")
    total_steps: int = 15_000
    batch_size: int = 128
    gamma: float = 0.98
    learning_rate: float = 2e-3


class QuantileCritics(nn.Cell):
    """From observations [B, ...] and actions [B, A] to quantiles [B, N, M]."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        s, size = setup.settings, setup.actions.shape[0]
        self.nets = nn.CellList(
            [setup.network(f"critic{k}", s.n_quantiles, action_size=size) for k in range(s.n_critics)]
        )

    def construct(self, obs: Tensor, action: Tensor) -> Tensor:
        return ops.stack([net(obs, action) for net in self.nets], axis=1)


def quantile_huber_loss(quantiles: Tensor, targets: Tensor) -> Tensor:
    """Every quantile [B, N, M] against every target atom [B, K]."""
    count = quantiles.shape[2]
    levels = (ops.arange(count, dtype=ms.float32) + 0.5) / count
    errors = targets[:, None, None, :] - quantiles[:, :, :, None]
    huber = ops.where(errors.abs() > 1, errors.abs() - 0.5, 0.5 * errors**2)
    return (ops.abs(levels[None, None, :, None] - (errors < 0).astype(ms.float32)) * huber).mean()


class TQCLearner(OffPolicyLearner):
    def __init__(self, policy: SquashedPolicy, setup: Setup) -> None:
        super().__init__()
        s = setup.settings
        self.policy, self.critics = policy, QuantileCritics(setup)
        self.target = Target(self.critics, s.tau)
        self.log_alpha = Parameter(ops.zeros(1))
        self.n_kept = s.n_critics * (s.n_quantiles - s.n_dropped)
        self.target_entropy = -float(policy.action_size)
        self.random = setup.random("learn")
        self.critic_optimizer = setup.adam(self.critics.trainable_params())
        self.actor_optimizer = setup.adam(policy.trainable_params())
        self.alpha_optimizer = Adam([self.log_alpha])

    def critic_loss(self, batch: Fields, targets: Tensor) -> Tensor:
        return quantile_huber_loss(self.critics(batch["obs"], batch["action"]), targets)

    def actor_loss(self, obs: Tensor, noise: Tensor, alpha: Tensor) -> Fields:
        action, log_prob = self.policy.sample(obs, noise)
        loss = (alpha * log_prob - self.critics(obs, action).mean(2).mean(1)).mean()
        return {"loss": loss, "entropy": -log_prob}

    def alpha_loss(self, entropy: Tensor) -> Tensor:
        return (self.log_alpha * (entropy - self.target_entropy)).mean()

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        alpha, rate = ops.exp(self.log_alpha), scheduled["learning_rate"]
        next_noise, noise = self.random.normal((2, *batch["action"].shape))

        next_action, next_log_prob = self.policy.sample(batch["next_obs"], next_noise)
        pooled = self.target.net(batch["next_obs"], next_action).reshape(next_action.shape[0], -1)
        atoms = ops.sort(pooled, axis=1)[0][:, : self.n_kept] - alpha * next_log_prob[:, None]
        targets = batch["reward"][:, None] + batch["discount"][:, None] * atoms
        critic = self.critic_optimizer.minimize(self.critic_loss, batch, targets, learning_rate=rate)

        actor = self.actor_optimizer.minimize(self.actor_loss, batch["obs"], noise, alpha, learning_rate=rate)
        self.alpha_optimizer.minimize(self.alpha_loss, actor["entropy"], learning_rate=rate)
        self.target.follow()
        return {
            "loss": critic["loss"],
            "actor_loss": actor["loss"],
            "alpha": alpha,
            "entropy": actor["entropy"],
        }

    def match_targets(self) -> None:
        self.target.match()


class TQCTrainer(OffPolicyTrainer):
    Settings = TQCSettings
    policy_class = SquashedPolicy
    learner_class = TQCLearner
    action_kinds = ("continuous",)
    needs_bounds = True


def score(seed: int, **settings: Any) -> float:
    """The greedy policy's mean return over 100 episodes of Pendulum, after training."""
    trainer = TQCTrainer.build("Pendulum-v1", {"eval_episodes": 100, **settings}, seed=seed, engine="native")
    while trainer.steps < trainer.settings.total_steps:
        trainer.train_one_episode()
    return float(trainer.evaluate())


if __name__ == "__main__":
    scores = [score(seed) for seed in range(3)]
    print(f"Returns {', '.join(f'{x:.0f}' for x in scores)}; median {median(scores):.0f}")
