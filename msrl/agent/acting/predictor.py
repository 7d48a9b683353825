"""Asking a policy for actions from Python."""

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from mindspore import Tensor, nn

from msrl.agent.runs.naming import Environment
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.make import make_gymnasium
from msrl.blocks.envs.protocol import stacked_frames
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
        self._environment, self._steps = environment, steps
        self._outputs, self._native = _Outputs(policy, trainer.engine), False

    @property
    def steps(self) -> int:
        """The environment steps that the policy was trained for."""
        return self._steps

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {self._environment.title}, {self.steps:,} steps, in {self.path}>"

    def predict(self, observation: Any, action_mask: Any = None) -> Any:
        """The greedy action for one observation, as the environment takes it.

        `action_mask` is the environment's `info["action_mask"]`. Without it, every action is allowed.
        """
        return self.action_spec.decode(
            self.outputs_for(self.encode(observation, action_mask)[None])["action"][0]
        )

    def encode(self, observation: Any, action_mask: Any = None) -> np.ndarray:
        """One observation as the array that the policy, and an exported model, takes a batch of."""
        spec = self.observation_spec
        if action_mask is not None and not spec.mask_size:
            raise UsageError("This policy takes no action_mask: its environment gave none in training.")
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
        """A new Gymnasium environment, preprocessed as in training: the policy's own, or else `env`."""
        own = env is None or (
            isinstance(env, str) and Environment.of(env, None).name == self._environment.name
        )
        made = make_gymnasium(
            self._environment.source if own else env,
            frame_stack=self.settings.frame_stack,
            env_kwargs=self.settings.env_kwargs if own else None,
            render_mode=render_mode,
        )
        mine = self.observation_spec
        seen = ObservationSpec.of(made.observation_space, mine.mask_size, stacked_frames(made))
        actions = ActionSpec.of(made.action_space)
        shapes = [(spec.shape, spec.choices) for spec in (actions, self.action_spec)]
        if seen.shape != mine.shape or shapes[0] != shapes[1]:
            made.close()
            raise UsageError(
                f"The policy sees {mine.space} and acts in {self.action_spec.space}, but this "
                f"environment has {made.observation_space} and {made.action_space}."
            )
        return made


def _is_reset_result(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], dict)
