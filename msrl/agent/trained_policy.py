"""A policy in use: being scored, filmed, recorded, saved and exported."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from msrl.agent import policy_file
from msrl.agent.acting.episodes import score, seeded_globals
from msrl.agent.acting.evaluator import EvalResult, Evaluator
from msrl.agent.acting.predictor import Predictor
from msrl.agent.runs.naming import Environment
from msrl.agent.runs.stored import as_path
from msrl.errors import UsageError, flag, whole_number

PathLike = str | os.PathLike[str]
_P = TypeVar("_P", bound="TrainedPolicy")


class TrainedPolicy(Predictor):
    """A policy with its environment. An Agent is one, as are `agent.best` and `load_policy(...)`.

    `policy` is the Cell, `settings` the run's settings, and `path` its folder.
    """

    _release: Callable[[], Any] | None = None

    def __init__(
        self, trainer: Any, policy: Any, environment: Environment, path: Path, steps: int = 0
    ) -> None:
        super().__init__(trainer, policy, environment, path, steps)
        self._lineage: policy_file.Lineage = trainer.lineage

    def close(self) -> None:
        """Release the environment that a policy with `exclusive` holds. It is made again if it is needed."""
        if self._release:
            self._release()

    def __enter__(self: _P) -> _P:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def batch_evaluate(
        self, env_num: int = 4, n_evaluator_episode: int = 10, *, seed: int = 0, deterministic: bool = True
    ) -> EvalResult:
        """Score `n_evaluator_episode` episodes in all, on `env_num` of Gymnasium's own environments."""
        return Evaluator(
            episodes=n_evaluator_episode, n_envs=env_num, seed=seed, deterministic=deterministic
        ).run(self)

    def deploy(
        self,
        enable_save_replay: bool = False,
        replay_save_path: PathLike | None = None,
        seed: int | Iterable[int] = 0,
        *,
        deterministic: bool = True,
    ) -> EvalResult:
        """Play an episode from `reset(seed=...)` for each seed.

        A replay is an MP4 file for each, in `replay_save_path` or the run's `videos/`: see `.videos`.
        """
        several = isinstance(seed, Iterable) and not isinstance(seed, str)
        seeds = [whole_number("seed", each) for each in (seed if several else [seed])]  # type: ignore[union-attr]
        deterministic = flag("deterministic", deterministic)
        if not seeds:
            raise UsageError("deploy needs at least one seed.")
        if not enable_save_replay and replay_save_path is None:
            with seeded_globals(seeds[0]), self._policy_envs.for_scoring(None) as env:
                return Evaluator("deploy").summarize(score(self, [env], seeds, deterministic=deterministic))

        from msrl.agent.acting.video import film

        folder = (
            self._own_folder() / "videos" if replay_save_path is None else Path(replay_save_path).expanduser()
        )
        return Evaluator("deploy").summarize(*film(self, seeds, folder, deterministic))

    def collect_data(
        self,
        n_sample: int | None = None,
        n_episode: int | None = None,
        save_data_path: PathLike | None = None,
        *,
        dataset_id: str | None = None,
        seed: int = 0,
        deterministic: bool = True,
    ) -> Any:
        """Record exactly `n_sample` steps, or `n_episode` episodes, and return them as a MinariDataset.

        It goes to the folder `save_data_path`, to Minari's own store under `dataset_id`, or to the run's
        `datasets/`.
        """
        from msrl.agent.acting.dataset import collect

        return collect(
            self, n_sample, n_episode, save_data_path, dataset_id, seed, flag("deterministic", deterministic)
        )

    def save(self, path: PathLike) -> Path:
        """Write the policy as one `.zip` file, which `msrl.load_policy` opens anywhere. Returns the path."""
        return policy_file.save(self, self._lineage, as_path(path, "A policy's file"))

    def export(self, path: PathLike | None = None, group: str | None = None) -> Any:
        """Write the policy as `.onnx` or `.mindir`, by default to the run's `policy.onnx`. Returns the path.

        A file holds the policy of one `group` of agents. With several and none named, each gets a file such
        as `policy-red.onnx`, and it returns their paths by group.
        """
        from msrl.agent.export import export_all

        file = self._own_folder() / "policy.onnx" if path is None else Path(path).expanduser()
        files = {name: written for name, (_, written) in export_all(self, file, group).items()}
        return files if len(files) > 1 else next(iter(files.values()))
