"""A policy in use: acting, being scored, filmed, recorded and exported."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from mindspore import Tensor, nn

from msrl.agent.episodes import play
from msrl.agent.evaluator import EvalResult, Evaluator
from msrl.agent.naming import Environment
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.make import make_gymnasium
from msrl.blocks.envs.protocol import stacked_frames
from msrl.blocks.envs.spaces import ActionSpec, ObservationSpec
from msrl.callbacks.interrupts import Interrupts
from msrl.engine.jit import compiled_methods, jit
from msrl.errors import UsageError, whole_number

PathLike = str | os.PathLike[str]


class _Outputs(nn.Cell):
    def __init__(self, policy: nn.Cell, engine: str) -> None:
        super().__init__(auto_prefix=False)
        self.policy = policy
        self.engine = engine

    @jit
    def run(self, obs: Tensor) -> tuple[Tensor, ...]:
        return self.policy.outputs(obs)


class Player:
    """A greedy policy with its environment. An Agent is one, as are `agent.best` and `load_policy(...)`.

    `policy` is the Cell, `settings` the run's settings, and `path` its folder.
    """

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

    def batch_evaluate(self, env_num: int = 4, n_evaluator_episode: int = 10, *, seed: int = 0) -> EvalResult:
        """Score `n_evaluator_episode` episodes in all, on `env_num` of Gymnasium's own environments."""
        return Evaluator(episodes=n_evaluator_episode, n_envs=env_num, seed=seed).run(self)

    def deploy(
        self,
        enable_save_replay: bool = False,
        replay_save_path: PathLike | None = None,
        seed: int | Iterable[int] = 0,
    ) -> EvalResult:
        """Play an episode from `reset(seed=...)` for each seed.

        A replay is an MP4 file for each, in `replay_save_path` or the run's `videos/`: see `.videos`.
        """
        several = isinstance(seed, Iterable) and not isinstance(seed, str)
        seeds = [whole_number("seed", each) for each in (seed if several else [seed])]  # type: ignore[union-attr]
        if not seeds:
            raise UsageError("deploy needs at least one seed.")
        if not enable_save_replay and replay_save_path is None:
            with self.make_env() as env:
                return Evaluator("deploy").summarize(play(self, [env], seeds))

        from msrl.agent.video import film

        folder = self.path / "videos" if replay_save_path is None else Path(replay_save_path).expanduser()
        return Evaluator("deploy").summarize(*film(self, seeds, folder))

    def collect_data(
        self,
        n_sample: int | None = None,
        n_episode: int | None = None,
        save_data_path: PathLike | None = None,
        *,
        dataset_id: str | None = None,
        seed: int = 0,
    ) -> Any:
        """Record exactly `n_sample` steps, or `n_episode` episodes, and return them as a MinariDataset.

        It goes to the folder `save_data_path`, to Minari's own store under `dataset_id`, or to the run's
        `datasets/`.
        """
        from msrl.agent.dataset import collect

        return collect(self, n_sample, n_episode, save_data_path, dataset_id, seed)

    def export(self, path: PathLike | None = None) -> Path:
        """Write the policy as `.onnx` or `.mindir`, by default to the run's `policy.onnx`."""
        from msrl.agent.export import export

        return export(self, self.path / "policy.onnx" if path is None else Path(path).expanduser())


def _is_reset_result(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], dict)
