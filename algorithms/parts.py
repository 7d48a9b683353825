"""What an algorithm is built from: its settings, the environment's spaces, a seed and the user's models."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from mindspore import Parameter

from msrl.algorithms.settings import CriticLayerSettings
from msrl.blocks.cluster import worker_seed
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
from msrl.errors import UsageError, suggestion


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
        is_optional = "normalize_observations" not in self.settings.model_fields_set
        return ObservationNormalizer(self.observations, is_optional) if is_wanted else None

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
