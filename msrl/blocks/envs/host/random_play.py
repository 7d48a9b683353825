"""Random actions, for trying an environment out."""

import numpy as np

from msrl.blocks.envs.host.runner import Runner
from msrl.blocks.envs.spaces.specs import ActionSpec


def random_actions(runner: Runner, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One allowed action for each row of `obs`."""
    spec: ActionSpec = runner.action_spec
    actions = np.zeros((len(obs), len(spec.low)))
    if not spec.is_choice.all():
        low, high = (np.where(np.abs(bound) < 1e6, bound, np.nan) for bound in (spec.low, spec.high))
        within = low + (high - low) * rng.random(actions.shape)
        anywhere = np.clip(rng.standard_normal(actions.shape), spec.low, spec.high)
        actions = np.where(np.isnan(within), anywhere, within)
    if spec.choices:
        scores = rng.random((len(obs), sum(spec.choices))) + 1
        if size := runner.observation_spec.mask_size:
            scores *= obs[:, -size:]
        actions[:, spec.is_choice] = spec.best(scores)
    return actions.reshape(len(obs), *spec.shape).astype(spec.dtype)
