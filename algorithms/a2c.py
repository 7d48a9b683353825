"""A2C (Mnih et al., 2016): one policy-gradient update on each short rollout, with GAE."""

from typing import Any, Literal

from mindspore import Parameter, Tensor, ops
from pydantic import Field, model_validator

from msrl.algorithms.actor_critic import ActorCriticPolicy
from msrl.algorithms.on_policy import OnPolicySettings, OnPolicyTrainer
from msrl.algorithms.parts import Setup
from msrl.algorithms.recurrent import RecurrentSettings
from msrl.algorithms.settings import SdeSettings
from msrl.blocks.losses import squared_error, standardize
from msrl.blocks.optimizers import USUAL_BETAS, Optimizer, RMSprop
from msrl.blocks.policy import Fields
from msrl.blocks.settings import Count, Real
from msrl.blocks.state import set_hyperparameters
from msrl.trainer.learner import Learner


class A2CSettings(RecurrentSettings, SdeSettings, OnPolicySettings):
    n_envs: Count = Field(8, ge=1, le=65_536, description="Environments stepped at once")
    n_steps: Count = Field(16, ge=1, le=1 << 20, description="Steps of each environment in a rollout")
    gae_lambda: Real = Field(0.95, ge=0, le=1, description="From one-step (0) to Monte Carlo (1) advantages")
    normalize_advantage: bool = Field(False, description="Standardise the advantages of each batch")
    normalize_rewards: bool = Field(True, description="Scale rewards by the spread of running returns")
    optimizer: Literal["adam", "rmsprop", "rmsprop_tf"] = Field(
        "adam", description="adam, rmsprop as in PyTorch, or rmsprop_tf as in TensorFlow"
    )
    rms_prop_eps: Real = Field(1e-5, gt=0, description="RMSprop's epsilon")

    @model_validator(mode="after")
    def _betas_are_for_adam(self) -> Any:
        if self.optimizer != "adam" and (self.adam_beta1, self.adam_beta2) != USUAL_BETAS:
            raise ValueError(f"adam_beta1 and adam_beta2 are for adam, and optimizer is {self.optimizer}")
        return self


def _optimizer(weights: list[Parameter], setup: Setup) -> Optimizer:
    s = setup.settings
    if s.optimizer == "adam":
        return setup.adam(weights, epsilon=1e-5)
    like_tensorflow = s.optimizer == "rmsprop_tf"
    return RMSprop(weights, s.max_grad_norm, s.rms_prop_eps, like_tensorflow, weight_decay=s.weight_decay)


class A2CLearner(Learner):
    """A batch has a rollout's steps, with their "advantage" and "return"."""

    def __init__(self, policy: ActorCriticPolicy, setup: Setup) -> None:
        super().__init__()
        s = setup.settings
        self.keep_policy(policy)
        self.optimizer = _optimizer(policy.trainable_params(), setup)
        self.normalize_advantage = s.normalize_advantage
        set_hyperparameters(self, ent_coef=s.ent_coef, vf_coef=s.vf_coef)

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        advantage = standardize(batch["advantage"]) if self.normalize_advantage else batch["advantage"]
        rate = scheduled["learning_rate"]
        return self.optimizer.minimize(self.loss, batch, advantage, scheduled, learning_rate=rate)

    def loss(self, batch: Fields, advantage: Tensor, scheduled: Fields) -> Fields:
        now = self.policy.evaluate_actions(batch)
        policy_loss = -now.log_prob * advantage
        value_loss = squared_error(now.value, batch["return"])
        losses = policy_loss + self.vf_coef * value_loss - self.ent_coef * now.entropy
        return {
            "entropy": now.entropy,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "action_std": now.action_std,
            "loss": ops.mean(losses * batch["weight"]),
        }


class A2CTrainer(OnPolicyTrainer):
    Settings = A2CSettings
    learner_class = A2CLearner
    action_kinds = ("discrete", "multi-discrete", "continuous", "mixed")
