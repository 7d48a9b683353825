"""What a policy's weights mean beyond their shapes, so that they go only where they mean the same.

A fork, a warm start and every load of a `.ckpt` file are checked by this one account.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from mindspore import nn

from msrl.blocks.envs.space_record import difference, from_json, in_order_of, to_json
from msrl.blocks.envs.spaces.specs import ActionSpec
from msrl.blocks.networks import Network
from msrl.blocks.state import borrow, named_state

#: Under other values of these settings, the same weights would be another policy. By the layers concerned.
SETTINGS = {
    "input": ("scale_observations", "normalize_observations", "float_images", "frame_stack", "agent_groups"),
    "hidden": (
        "activation",
        "recurrent",
        "layer_norm",
        "cnn_arch",
        "critic_activation",
        "policy_checkpoints",
    ),
    "output": ("action_limit", "use_sde", "v_min", "v_max"),
}
LAYERS = tuple(SETTINGS)
ALL_SETTINGS = tuple(key for keys in SETTINGS.values() for key in keys)


@dataclass(frozen=True)
class Meaning:
    """`spaces` is JSON, as in run.json. It and `squashes` are None where that is not known.

    A policy that `squashes` takes its outputs through tanh, to make continuous actions of them.
    """

    settings: dict[str, Any]
    spaces: dict[str, Any] | None = None
    squashes: bool | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any], spaces: Any = None, squashes: bool | None = None) -> "Meaning":
        return cls({key: settings.get(key) for key in ALL_SETTINGS}, spaces, squashes)

    def difference(self, here: "Meaning", layers: Collection[str] = LAYERS) -> str | None:
        """How weights with this meaning would be misread `here`, in these `layers`."""
        for key in (key for layer in layers for key in SETTINGS[layer]):
            if self._in_effect(key, here) != here._in_effect(key, self):
                return f"{key} is {self.settings.get(key)!r} there and {here.settings.get(key)!r} here"
        if not (self.spaces and here.spaces):
            return None
        old, new = (
            [from_json(each[key]) for key in ("observation", "action")] for each in (self.spaces, here.spaces)
        )
        new = [new[i] if layer in layers else old[i] for i, layer in enumerate(("input", "output"))]
        settings = SimpleNamespace(**(self.settings if "input" in layers else here.settings))
        if fault := difference((old[0], old[1]), (new[0], new[1]), settings):
            return f"the spaces are {old[0]} and {old[1]} there, and {fault} here: {new[0]} and {new[1]}"
        for there, space in zip(old, new, strict=True):
            if to_json(in_order_of(space, there)) != to_json(space):
                return f"the keys of {there} come in another order here: {space}"
        is_continuous = "output" in layers and not ActionSpec.of(old[1]).is_choice.all()
        if is_continuous and {self.squashes, here.squashes} == {True, False}:
            return f"actions go through tanh only {'there' if self.squashes else 'here'}"
        return None

    def _in_effect(self, key: str, other: "Meaning") -> Any:
        value = self.settings.get(key)
        if key != "action_limit":
            return json.loads(json.dumps(value, default=str)) or None  # as a file's note has it
        # `auto` and null need no check: where they differ, the weights say which they were trained with.
        spaces = self.spaces or other.spaces
        if not isinstance(value, int | float) or spaces is None:
            return None if value == "auto" else value
        actions = ActionSpec.of(from_json(spaces["action"]))
        return value if value < np.maximum(-actions.low, actions.high).max() else None


def give_meaning(policy: nn.Cell, meaning: Meaning) -> None:
    """From now on, the policy's files have a note of it, and it takes only weights that mean the same."""
    borrow(policy, _weights_mean=meaning)


def meaning_of(network: Any) -> Meaning | None:
    return getattr(network, "_weights_mean", None)


def layers_among(policy: nn.Cell, keys: Collection[str]) -> list[str]:
    """Which of LAYERS have weights among these keys of `policy`. Leaving one out frees it to differ."""
    taken = {id(parameter) for key, parameter in named_state(policy).items() if key in keys}
    networks = [cell for _, cell in policy.cells_and_names() if isinstance(cell, Network)]
    weights = [[id(each) in taken for each in network.trainable_params()] for network in networks]
    is_whole = all(id(each) in taken for each in policy.trainable_params())
    # A user's model has activations of its own.
    has_own_layers = bool(networks) and all(network.model is not None for network in networks)
    found = {
        "input": is_whole or any(each[0] for each in weights if each),
        "hidden": not has_own_layers or bool(getattr(policy, "recurrent_state_size", 0)),
        "output": is_whole or any(each[-1] for each in weights[:1] if each),
    }
    return [layer for layer in LAYERS if found[layer]]
