"""Asking a policy for actions from Python."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from mindspore import Tensor, nn

from msrl.agent.acting.venue import Venue
from msrl.agent.runs.naming import Environment
from msrl.blocks.envs.errors import EnvError, EnvWarning
from msrl.blocks.envs.masks import MASK_KEY
from msrl.blocks.envs.spaces import ActionSpec, ObservationSpec
from msrl.callbacks.interrupts import Interrupts
from msrl.engine.jit import compiled_methods, jit
from msrl.errors import UsageError


class _Outputs(nn.Cell):
    def __init__(self, policy: nn.Cell, engine: str) -> None:
        super().__init__(auto_prefix=False)
        self.policy = policy
        self.engine = engine

    @jit
    def run(self, obs: Tensor) -> tuple[Tensor, ...]:
        return self.policy.outputs(obs)


class Predictor:
    """Gives a policy's outputs for observations as an environment gives them, and makes that environment."""

    def __init__(
        self, trainer: Any, policy: Any, environment: Environment, path: Path, steps: int = 0
    ) -> None:
        self.policy, self.path = policy, path
        self.settings = trainer.settings
        self.observation_spec: ObservationSpec = trainer.msrl.env.observation_spec
        self.action_spec: ActionSpec = trainer.msrl.env.action_spec
        self.output_names: tuple[str, ...] = tuple(policy.output_names)
        self._environment, self._venue, self._steps = environment, Venue(trainer, environment), steps
        self._outputs, self._native = _Outputs(policy, trainer.engine), False

    @property
    def steps(self) -> int:
        """The environment steps that the policy was trained for."""
        return self._steps

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {self._environment.title}, {self.steps:,} steps, in {self.path}>"

    def predict(self, observation: Any, action_mask: Any = None) -> Any:
        """The greedy action for one observation, as the environment takes it.

        `action_mask` is the environment's present mask, unless the observation holds that. Without one, a
        policy that was trained with masks warns, and allows every action.
        """
        return self.action_spec.decode(
            self.outputs_for(self.encode(observation, action_mask)[None])["action"][0]
        )

    def encode(self, observation: Any, action_mask: Any = None) -> np.ndarray:
        """One observation as the array that the policy, and an exported model, takes a batch of."""
        spec = self.observation_spec
        if action_mask is not None and not spec.mask_size:
            raise UsageError("This policy takes no action_mask: its environment gave none in training.")
        if action_mask is None and spec.mask_size:
            action_mask = self._mask_in(observation)
        try:
            encoded = spec.encode(observation, action_mask)
        except EnvError as error:
            hint = " Pass the observation alone, without the info of reset()." * _is_reset_result(observation)
            raise UsageError(f"{error}{hint}") from None
        if spec.mask_size:
            starts = np.cumsum((0, *self.action_spec.choices[:-1]))
            if not np.maximum.reduceat(encoded[-spec.mask_size :], starts).all():
                raise UsageError(f"The action mask {action_mask!r:.120} allows no action.")
        return encoded

    def _mask_in(self, observation: Any) -> Any:
        spec = self.observation_spec
        if spec.mask_source == "observation" and isinstance(observation, Mapping) and MASK_KEY in observation:
            return np.ravel(observation[MASK_KEY])[-spec.mask_size :]  # of a stack, the newest
        given = "env.action_masks()" if spec.mask_source == "method" else f"info[{MASK_KEY!r}]"
        warnings.warn(
            "This policy was trained with action masks and got none, so it may choose a forbidden action. "
            f"Pass action_mask={given}.",
            EnvWarning,
            stacklevel=4,
        )
        return None

    def outputs_for(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        """Each of `output_names` for a batch of encoded observations. A new batch size compiles."""
        if self._native:
            results = self._outputs.run(Tensor.from_numpy(np.ascontiguousarray(batch)))
        else:
            with Interrupts():  # a call on the graph engine takes Ctrl-C away
                results = self._outputs.run(Tensor(batch))
            self._native = all(each.engine == "native" for each in compiled_methods(self._outputs))
        return {name: result.asnumpy() for name, result in zip(self.output_names, results, strict=True)}

    def make_env(self, env: Any = None, *, render_mode: str | None = None) -> gymnasium.Env:
        """A new Gymnasium environment, preprocessed as in training: the policy's own, or else `env`.

        With `exclusive` it is the only one, on loan. Closing it ends the loan.
        """
        is_own = env is None or self._venue.is_own(env)
        return self._venue.own(render_mode) if is_own else self._venue.other(env, render_mode)

    def make_eval_env(self, *, render_mode: str | None = None) -> gymnasium.Env:
        """Like `make_env`, but the environment that the policy is scored in."""
        return self._venue.for_scoring(render_mode)


def _is_reset_result(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], dict)
