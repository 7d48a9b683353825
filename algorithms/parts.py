"""What an algorithm is built from: its settings, the environment's spaces, a seed and the user's models."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from mindspore import Parameter
from pydantic import Field, field_validator, model_validator

from msrl.algorithms.registry import BUILT_IN
from msrl.blocks.cluster import worker_seed
from msrl.blocks.commander import MAX_STEPS, Schedule
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.memory import require_memory
from msrl.blocks.migrations import BEFORE_THEY_EXISTED, built_in_value
from msrl.blocks.modes import HiddenDropout
from msrl.blocks.networks import Architecture, Network
from msrl.blocks.noise import HeldDraws, SdeNetwork
from msrl.blocks.normalizers import ObservationNormalizer
from msrl.blocks.optimizers import Adam, Optimizer
from msrl.blocks.random import RandomStream, seed_sequence
from msrl.blocks.recurrent import GATES, RecurrentNetwork
from msrl.blocks.schema import Schema
from msrl.blocks.settings import Count, Names, Real, Settings, Widths
from msrl.config import foreign_names
from msrl.errors import UsageError, suggestion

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
_MOST_LAYERS, _WIDEST_LAYER = 32, 16_384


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

    def rows_in_update(self) -> int:
        """The size of the batch that an update takes."""
        raise NotImplementedError

    def schedules(self) -> dict[str, Schedule]:
        """The values that the Commander gives to the policy and the learner, by name."""
        return {"learning_rate": Schedule(self.learning_rate, self.learning_rate_final, self.total_steps)}


# These two are mixins. Deriving from AlgorithmSettings would bring back its defaults over an algorithm's own.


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


class Setup:
    """Hands a policy and a learner their settings, schema, networks and random streams.

    `model` is None, a Cell for the policy, or a dict of Cells by role: "policy", "critic", "critic2".
    """

    def __init__(self, settings: Any, env: EnvBatch, seed: int, model: Any, orthogonal: bool) -> None:
        self.settings = settings
        self.seed = seed
        self.n_envs, self.resets_late = env.n_envs, env.resets_late
        self.observations = env.observation_spec
        self.actions = env.action_spec
        self.agents = env.agents
        self.schema = Schema(env)
        self._models = (
            dict(model) if isinstance(model, Mapping) else {} if model is None else {"policy": model}
        )
        self._roles: set[str] = set()
        self._taken: set[str] = set()  # the keys of `_models` that were looked for
        self._with_hidden_layers: set[str] = set()  # the roles whose network has built-in ones
        self._bytes = 0
        self.for_learner = False  # networks that a learner makes begin in training mode
        self.masks: RandomStream | None = None  # for the Dropout layers of models, if there are any
        if (critic := self._models.get("critic")) is not None and critic is self._models.get("critic2"):
            raise UsageError("critic and critic2 must be two Cells: the same one twice is only one opinion.")
        self._rng = np.random.default_rng(seed_sequence(seed, "weights"))
        self._orthogonal = orthogonal and settings.ortho_init

    def _values(self, *names: str) -> tuple[Any, ...]:
        return tuple(built_in_value(self.settings, name) for name in names)

    def _hidden_layers(self, role: str) -> tuple[tuple[int, ...], bool, float]:
        """The widths, LayerNorm and dropout. Every network but the policy counts as a critic."""
        actor = self.settings.net_arch, *self._values("layer_norm", "dropout_rate")
        critic = self._values("critic_net_arch", "critic_layer_norm", "critic_dropout_rate")
        own: Any = tuple(a if c is None else c for a, c in zip(actor, critic, strict=True))
        return actor if role == "policy" else own

    def architecture(self, role: str) -> Architecture:
        """How the built-in layers of `role` are made. An algorithm's `setup_class` can make others."""
        s, (widths, layer_norm, rate) = self.settings, self._hidden_layers(role)
        first_layers = {(each[:1], *rest) for each, *rest in map(self._hidden_layers, ("policy", "critic"))}
        return Architecture(
            widths,
            s.activation,
            self._rng,
            self._orthogonal,
            s.scale_observations,
            s.features_dim,
            layer_norm,
            dropout=(lambda: HiddenDropout(rate, self._masks(), self.for_learner)) if rate else None,
            first_layers_agree=len(first_layers) == 1,
            convolutions=built_in_value(s, "cnn_arch"),
        )

    def normalizer(self) -> ObservationNormalizer | None:
        """A new one, if `normalize_observations` asks for it and the observation is no lone image."""
        is_wanted = self.settings.normalize_observations and len(self.observations.input_shape) == 1
        return ObservationNormalizer(self.observations) if is_wanted else None

    def network(
        self,
        role: str,
        outputs: int,
        *,
        action_size: int = 0,
        gain: float = 1.0,
        normalize: bool = True,
        shared: Any = None,
        always_head: bool = False,
        hidden: bool = True,
    ) -> Network:
        """A network for `role`: the user's model for it, or else built-in layers.

        Off-policy, it has a `normalizer` of its own, unless the caller passes `normalize=False` and has one.
        Without `hidden`, it leaves out the layers of `net_arch`.
        """
        self._roles.add(role)
        model = self._model_for(role)
        if shared is not None and model is not None:
            raise UsageError(f"share_features_extractor is for the built-in CNN, but {role} has a model.")
        architecture = self.architecture(role)
        if model is None:
            self._require_room(architecture.widths, outputs)
        if architecture.widths and (model is None or not hidden):
            self._with_hidden_layers.add(role)
        normalizer = self.normalizer() if normalize and self.settings.replays else None
        more: Any = {"action_size": action_size, "gain": gain, "normalizer": normalizer, "shared": shared}
        masks = self._masks if self.settings.train_mode else None
        architecture = architecture if hidden else dataclasses.replace(architecture, widths=())
        network = Network(
            self.observations, outputs, architecture, model, masks=masks, always_head=always_head, **more
        )
        network.uses_twin = self.for_learner
        return network

    def _model_for(self, role: str) -> Any:
        self._taken.add(role)
        return self._models.get(role)

    def recurrent_network(
        self, role: str, outputs: int, *, gain: float = 1.0, shared: Any = None
    ) -> RecurrentNetwork:
        """The user's model for `role` or else the CNNs, then the recurrent layer, then `net_arch`."""
        kind, width = self.settings.recurrent, self.settings.lstm_hidden_size
        gates = GATES[kind] * width
        encoder = self.network(role, gates, normalize=False, shared=shared, always_head=True, hidden=False)
        return RecurrentNetwork(kind, width, encoder, self.architecture(role), outputs, gain)

    def _masks(self) -> RandomStream:
        if self.masks is None:
            self.masks = self.random("dropout")
        return self.masks

    def _require_room(self, hidden: tuple[int, ...], outputs: int) -> None:
        """A weight comes with a gradient and two moments, and a unit with a value and a gradient a row."""
        rows, widths = self.settings.rows_in_update(), (math.prod(self.observations.shape), *hidden, outputs)
        weights = sum(inputs * outputs for inputs, outputs in itertools.pairwise(widths))
        self._bytes += 4 * (4 * weights + 2 * rows * sum(widths))
        require_memory(
            self._bytes, f"Training networks with net_arch={list(hidden)} on {rows:,} rows at once"
        )

    def random(self, purpose: str) -> RandomStream:
        return RandomStream(worker_seed(self.seed), purpose)

    def adam(self, weights: Iterable[Parameter], epsilon: float = 1e-8) -> Adam:
        """With the settings' clipping, betas and weight decay."""
        beta1, beta2, decay = self._values("adam_beta1", "adam_beta2", "weight_decay")
        return Adam(weights, self.settings.max_grad_norm, epsilon, betas=(beta1, beta2), weight_decay=decay)

    def check_optimizers(self, learner: Any) -> None:
        """Refuse betas or a weight decay that none of msrl's optimisers in `learner` has taken."""
        optimizers = [cell for _, cell in learner.cells_and_names() if isinstance(cell, Optimizer)]
        for name in filter(self._is_changed, ("adam_beta1", "adam_beta2", "weight_decay")):
            taken = [getattr(each, name.removeprefix("adam_"), None) for each in optimizers]
            is_taken = any(x is not None and np.isclose(float(x), *self._values(name)) for x in taken)
            if optimizers and not is_taken:
                raise UsageError(
                    f"{name} is set, but no optimiser of {type(learner).__name__} takes it. "
                    "Make them with setup.adam(weights)."
                )

    def sde_network(self, means: Network, *, trains_features: bool, limit: float | None) -> SdeNetwork:
        s = self.settings
        how = {"floor": s.noise_floor, "use_expln": s.use_expln}
        return SdeNetwork(means, s.log_std_init, trains_features=trains_features, limit=limit, **how)

    def held_draws(self, net: SdeNetwork, usual_period: int) -> HeldDraws:
        """The state of a policy under `use_sde`."""
        period = self.settings.sde_sample_freq
        return HeldDraws(self.n_envs, net, period if period > 0 else usual_period, self.random("sde"))

    def check_models_used(self) -> None:
        """Refuse a model for a role that no network has."""
        for role in sorted(self._models.keys() - self._taken):
            raise UsageError(f"This algorithm has no {role!r} model. {suggestion(role, sorted(self._taken))}")

    def check_layers(self) -> None:
        """Refuse a setting for hidden layers if none of the networks that it is for has any."""
        critics = self._roles - {"policy"}
        concerned = dict.fromkeys(("layer_norm", "dropout_rate"), self._roles)
        concerned |= dict.fromkeys(CriticLayerSettings.model_fields, critics)
        for name, roles in concerned.items():
            if roles and not roles & self._with_hidden_layers and self._is_changed(name):
                raise UsageError(
                    f"{name} is for the built-in hidden layers, and {' and '.join(sorted(roles))} would have "
                    "none. Leave it out, or put such layers into your model."
                )

    def _is_changed(self, name: str) -> bool:
        field, (value,) = type(self.settings).model_fields.get(name), self._values(name)
        is_off = value == BEFORE_THEY_EXISTED[name] or (
            name not in ("adam_beta1", "adam_beta2") and not value
        )
        return not is_off and field is not None and value != field.default


def variant_of(usual: type, variant: type) -> type:
    """A policy or a learner with the methods of `variant`, and otherwise `usual`, which may be a user's."""
    if issubclass(usual, variant):
        return usual
    if issubclass(variant, usual):
        return variant
    return type(usual.__name__, (variant, usual), {})
