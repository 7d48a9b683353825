"""REDQ (Chen et al., 2021), written outside the package as a change to SAC.

It has many critics. A target takes the lower of two that are drawn at random, and the actor climbs the mean
of all. That keeps the values sound through many updates for each step.

    python examples/redq.py    # three seeds on Pendulum
    msrl train examples/redq.py:REDQTrainer Pendulum-v1 --check
"""

from statistics import median
from typing import Any

from mindspore import Tensor, ops
from pydantic import Field

from msrl.algorithms.critics import Critics, critic_values
from msrl.algorithms.parts import Setup
from msrl.algorithms.sac import SACLearner, SACSettings, SACTrainer
from msrl.blocks.policy import Fields


class REDQSettings(SACSettings):
    """The paper has 10 critics and 20 updates a step. These values suit Pendulum."""

    n_critics: int = Field(5, ge=2, description="Critics in the ensemble")
    gradient_steps: int = 5
    policy_delay: int = 5
    total_steps: int = 4000
    learning_starts: int = 400
    net_arch: tuple[int, ...] = (64, 64)
    batch_size: int = 128
    gamma: float = 0.98
    learning_rate: float = 3e-3


class REDQLearner(SACLearner):
    def make_critics(self, setup: Setup) -> Critics:
        return Critics(setup, setup.settings.n_critics)

    def next_value(self, obs: Tensor, noise: Tensor, temperature: Tensor) -> Tensor:
        action, log_prob = self.acting.sample(obs, noise)
        values = ops.stack(self.critic_target.net(obs, action))  # [critics, B]
        two = ops.gather(values, self.random.permutation(values.shape[0])[:2], 0)
        return ops.amin(two, 0) - temperature * log_prob

    def critic_loss(self, batch: Fields, targets: Tensor) -> Fields:
        values = ops.stack(self.critics(batch["obs"], batch["action"]))
        return critic_values(((values - targets) ** 2 * batch["weight"]).mean(), values[0], targets)

    def value_for_actor(self, obs: Tensor, action: Tensor) -> Tensor:
        return ops.stack(self.steady_critics(obs, action)).mean(0)


class REDQTrainer(SACTrainer):
    Settings = REDQSettings
    learner_class = REDQLearner
    action_kinds = ("continuous",)


def score(seed: int, **settings: Any) -> float:
    """The greedy policy's mean return over 100 episodes of Pendulum, after training."""
    trainer = REDQTrainer.build("Pendulum-v1", {"eval_episodes": 100, **settings}, seed=seed, engine="native")
    while trainer.steps < trainer.settings.total_steps:
        trainer.train_one_episode()
    return float(trainer.evaluate())


if __name__ == "__main__":
    scores = [score(seed) for seed in range(3)]
    print(f"Returns {', '.join(f'{x:.0f}' for x in scores)}; median {median(scores):.0f}")
