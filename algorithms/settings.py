"""The settings that every algorithm has, and those that several families share."""

import contextlib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from msrl.algorithms.registry import BUILT_IN
from msrl.blocks.commander import MAX_STEPS, Schedule
from msrl.blocks.settings import Count, Names, Real, Settings, Widths
from msrl.config import foreign_names

#: The shared code reads these of every algorithm. One that lacks the setting behaves as with this value.
_UNLESS_OFFERED: dict[str, Any] = {
    "agent_groups": None,
    "clip_range_vf": None,
    "critic_dropout_rate": None,
    "critic_layer_norm": None,
    "critic_net_arch": None,
    "double_q": False,
    "dueling": False,
    "eval_opponent": "random",
    "gae_lambda": 1.0,
    "global_state": False,
    "her": False,
    "n_epochs": 1,
    "n_step": 1,
    "noise_at_warmup": False,
    "noise_floor": True,
    "noise_type": "normal",
    "normalize_observations": False,
    "normalize_rewards": False,
    "optimizer": "adam",
    "ortho_init": True,
    "partial_minibatch": False,
    "policy_delay": 1,
    "reported_return": "mean",
    "target_dropout": False,
    "target_kl": None,
    "use_expln": False,
    "use_sde": False,
}
#: With one of these switches on, the defaults that would not go with it give way.
_GIVING_WAY: dict[str, dict[str, Any]] = {
    "scale_observations": {"normalize_observations": False},
    "her": {"normalize_rewards": False, "n_step": 1},
}
_MOST_LAYERS, _WIDEST_LAYER = 32, 16_384

RewardScaling = Annotated[
    bool | Literal["centered"],
    Field(description="Scale rewards by the spread of running returns; centered also takes out their offset"),
]


class AlgorithmSettings(Settings):
    """The settings that every algorithm has."""

    replays: ClassVar[bool] = False  # whether it learns from a replay buffer
    needs_final_masks: ClassVar[bool] = True  # to value the best action after an episode's last step
    several_agents: ClassVar[bool] = False  # whether it is for agents that act at once
    plays_games: ClassVar[bool] = False  # whether it also serves two players who take turns

    total_steps: Count = Field(
        100_000, ge=1, le=MAX_STEPS, description="Default length of a run, and the horizon of its schedules"
    )
    n_envs: Count = Field(1, ge=1, le=65_536, description="Environments stepped at once")
    env_backend: Literal["auto", "compiled", "gymnasium"] = Field(
        "auto", description="auto compiles the environment if that is safe and repays its time"
    )
    env_workers: Count = Field(0, ge=0, le=1024, description="Subprocesses for host environments")
    env_kwargs: dict[str, Any] = Field({}, description="Arguments for making the environment")
    exclusive: bool = Field(False, description="There is one environment: never make another, or copy it")
    frame_stack: Count = Field(1, ge=1, le=64, description="Observations stacked; Atari has its own 4")
    terminal_on_life_loss: bool = Field(False, description="Atari: a lost life ends a training episode")
    fire_on_reset: bool = Field(False, description="Atari: press FIRE when a training episode would begin")
    action_masks: Literal["auto", "info"] = Field(
        "auto", description="info takes masks from there alone, and not from a method or the observation"
    )
    action_limit: Literal["auto"] | Annotated[Real, Field(gt=0)] | None = Field(
        "auto", description="The largest useful continuous action; none if the space's bounds are real"
    )
    float_images: bool | None = Field(None, description="Give a CNN to images that are not uint8, 0 to 255")
    raw_returns: bool = Field(True, description="Report returns as they are before reward wrappers")
    info_keys: Names = Field((), description="Keys of `info` to log at an episode's end, as info/KEY")
    tracker: Literal["wandb", "mlflow"] | None = Field(None, description="Also log there: wandb or mlflow")
    eval_episodes: Count = Field(10, ge=1, le=10_000, description="Episodes of one `evaluate()`")
    eval_max_steps: Count = Field(
        27_000, ge=1, le=MAX_STEPS, description="Steps allowed to an evaluation episode without a time limit"
    )
    gamma: Real = Field(0.99, ge=0, le=1, description="Discount")
    clip_reward: bool = Field(False, description="Learn from the sign of the reward; reports keep its value")
    learning_rate: Real = Field(1e-3, ge=0, description="Adam's step size")
    learning_rate_final: Real | None = Field(None, ge=0, description="Reached linearly at total_steps")
    adam_beta1: Real = Field(0.9, ge=0, lt=1, description="Decay of a network's mean gradient, in Adam")
    adam_beta2: Real = Field(0.999, ge=0, lt=1, description="Decay of its mean squared gradient")
    weight_decay: Real = Field(0.0, ge=0, description="Shrinks the weights apart from the gradient, as AdamW")
    max_grad_norm: Real | None = Field(None, gt=0, description="Limit of the gradients' joint norm")
    net_arch: Widths = Field((64, 64), description="Widths of the hidden layers")
    activation: Literal["relu", "tanh", "elu", "silu"] = Field(
        "relu", description="Of the hidden layers: relu, tanh, elu or silu"
    )
    layer_norm: bool = Field(False, description="LayerNorm before the activation of each hidden layer")
    dropout_rate: Real = Field(0.0, ge=0, lt=1, description="Share of hidden units dropped in updates")
    cnn_arch: tuple[Widths, ...] | None = Field(
        None, description="[filters, kernel, stride] of each convolution; none: by the image's size"
    )
    features_dim: Count | None = Field(
        None, ge=1, le=_WIDEST_LAYER, description="Units of a ReLU layer that ends each CNN, before net_arch"
    )
    precision: Literal["float32", "bfloat16"] = Field(
        "float32", description="bfloat16 rounds the sides of large matrix products; sums stay float32"
    )
    train_mode: bool = Field(True, description="Your model's Dropout and BatchNorm are at work in updates")
    scale_observations: bool = Field(
        False, description="Take a Box's bounded entries to the range from -1 to 1"
    )

    @model_validator(mode="before")
    @classmethod
    def _defaults_give_way(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        switches = [each for switch, each in _GIVING_WAY.items() if values.get(switch) in (True, "true")]
        defaults = {key: x for each in switches for key, x in each.items() if key in cls.model_fields}
        return {**defaults, **values}

    @field_validator("net_arch", "critic_net_arch", check_fields=False)
    @classmethod
    def _network_is_in_reach(cls, widths: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if widths and (len(widths) > _MOST_LAYERS or max(widths) > _WIDEST_LAYER):
            raise ValueError(f"should have at most {_MOST_LAYERS} layers, of at most {_WIDEST_LAYER:,} units")
        return widths

    @field_validator("cnn_arch", mode="wrap")
    @classmethod
    def _convolutions_are_whole(cls, written: Any, validate: Any) -> Any:
        with contextlib.suppress(ValueError):
            layers = validate(written)
            if layers is None or (layers and all(len(x) == 3 and max(x) <= _WIDEST_LAYER for x in layers)):
                return layers
        raise ValueError("should list [filters, kernel, stride] for each layer, as [[32, 8, 4], [64, 4, 2]]")

    @model_validator(mode="after")
    def _observations_are_scaled_once(self) -> Any:
        if self.normalize_observations and self.scale_observations:
            raise ValueError("normalize_observations and scale_observations do one job: turn one off")
        return self

    def __getattr__(self, name: str) -> Any:
        return _UNLESS_OFFERED[name] if name in _UNLESS_OFFERED else super().__getattr__(name)  # type: ignore[misc]

    @classmethod
    def _implied(cls, layer: Mapping[str, Any]) -> dict[str, Any]:
        return {"n_envs": 1} if layer.get("exclusive") in (True, "true") else {}

    @classmethod
    def _advice(cls, unknown: str) -> str:
        if foreign := foreign_names.advice(unknown, cls.model_fields):
            return foreign
        owners = [
            name for name, each in BUILT_IN.items() if unknown in each.trainer_class().Settings.model_fields
        ]
        if not owners:
            return super()._advice(unknown)
        return f"It is a setting of {' and '.join(', '.join(owners).rsplit(', ', 1))}."

    def defaults_for(self, env: Any, model: Any) -> dict[str, Any]:
        """Those that differ for this batch of environments, or for the user's `model`."""
        return {}

    def rows_in_update(self) -> int:
        """The size of the batch that an update takes."""
        raise NotImplementedError

    def schedules(self) -> dict[str, Schedule]:
        """The values that the Commander gives to the policy and the learner, by name."""
        return {"learning_rate": Schedule(self.learning_rate, self.learning_rate_final, self.total_steps)}


# These are mixins. Deriving from AlgorithmSettings would bring back its defaults over an algorithm's own.


class UnitFreeSettings(Settings):
    """Defaults under which the units of observations and rewards make no difference."""

    normalize_observations: bool = Field(True, description="Standardise observations by running statistics")
    normalize_rewards: RewardScaling = "centered"

    def defaults_for(self: Any, env: Any, model: Any) -> dict[str, Any]:
        """Pixels, categories, a game and a reward's sign have no units. A model sees what it was made for."""
        has_units = env.observation_spec.has_units and not env.is_game
        needless = {
            "normalize_observations": model is not None or not has_units,
            "normalize_rewards": self.clip_reward or env.is_game,
        }
        return {name: False for name, is_so in needless.items() if is_so}


class CriticLayerSettings(Settings):
    critic_net_arch: Widths | None = Field(None, description="A critic's own widths; none: net_arch")
    critic_layer_norm: bool | None = Field(None, description="A critic's own layer_norm")
    critic_dropout_rate: Real | None = Field(None, ge=0, lt=1, description="A critic's own dropout_rate")


class SdeSettings(Settings):
    use_sde: bool = Field(
        False, description="Explore with noise that is a smooth function of the state (gSDE)"
    )
    sde_sample_freq: Count = Field(
        -1,
        ge=-1,
        le=MAX_STEPS,
        description="Steps until that function is drawn anew; -1: n_steps or train_freq",
    )
    noise_floor: bool = Field(True, description="The noise keeps its size where it would vanish")
    use_expln: bool = Field(False, description="With use_sde, spreads above 1 grow only logarithmically")
