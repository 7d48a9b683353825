"""Random actions, for trying an environment out."""

from typing import Any

import numpy as np

from msrl.blocks.envs.agents.layout import Agents
from msrl.blocks.envs.spaces.specs import ActionSpec


def random_actions(runner: Any, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One allowed action for each row of `obs`, which a Runner has given."""
    observations, actions = runner.observation_spec, runner.action_spec
    allowed = np.ones((len(obs), sum(actions.choices)))
    if size := observations.mask_size:
        allowed = obs[:, -size:]
    elif agents := Agents.of(observations, actions):
        allowed = agents.masks(obs)
    return allowed_actions(actions, allowed, rng)


def allowed_actions(spec: ActionSpec, allowed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An action for each row of flags, which has one for each discrete choice."""
    actions = np.zeros((len(allowed), len(spec.low)))
    if not spec.is_choice.all():
        low, high = (np.where(np.abs(bound) < 1e6, bound, np.nan) for bound in (spec.low, spec.high))
        within = low + (high - low) * rng.random(actions.shape)
        anywhere = np.clip(rng.standard_normal(actions.shape), spec.low, spec.high)
        actions = np.where(np.isnan(within), anywhere, within)
    if spec.choices:
        actions[:, spec.is_choice] = spec.best((rng.random(allowed.shape) + 1) * allowed)
    return actions.reshape(len(allowed), *spec.shape).astype(spec.dtype)
