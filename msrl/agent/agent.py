"""The Agent: an algorithm, an environment and a run's folder. It is a thin layer over `Trainer.train`."""

import builtins
import contextlib
import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import mindspore as ms

from msrl import algorithms
from msrl.agent import forking, models
from msrl.agent.device import engine_on
from msrl.agent.policy_file import Lineage
from msrl.agent.runs import no_simulator
from msrl.agent.runs import trust as consent
from msrl.agent.runs.distributed import manager_class
from msrl.agent.runs.manager import Metrics
from msrl.agent.runs.naming import Environment, default_folder
from msrl.agent.runs.pacing import Evaluation, Goal, check_plan
from msrl.agent.runs.progress import Progress
from msrl.agent.runs.stored import (
    as_path,
    find_checkpoint,
    refuse_newer_settings,
    same_source,
    stored_settings,
)
from msrl.agent.runs.stored_environment import environment_record, stored_spaces, with_stored_eval_env
from msrl.agent.runs.trackers import Tracking
from msrl.agent.trained_policy import PathLike, TrainedPolicy
from msrl.agent.warm_start import warm_start
from msrl.algorithms.registry import recipe_file
from msrl.blocks import cluster
from msrl.blocks.memory import give_back_freed_memory
from msrl.blocks.migrations import StoredRun, building_for, stored_run
from msrl.blocks.state import borrow
from msrl.blocks.storage.network_file import LoadReport, load_model
from msrl.blocks.storage.run_folder import RunFolder
from msrl.callbacks.callback import Callback
from msrl.callbacks.manager import CallbackManager
from msrl.callbacks.run import SaveCallback
from msrl.config import zoo
from msrl.config.names import title_of
from msrl.config.settings_warnings import settings_warnings
from msrl.engine.choice import resolve_engine
from msrl.engine.jit import forget_compiled
from msrl.errors import UsageError, whole_number

_A = TypeVar("_A", bound="Agent")
_EVALUATIONS = 20  # in a run of total_steps


@dataclass(frozen=True)
class TrainResult:
    """Where a run stands after `Agent.train`. Steps, episodes and seconds count from the run's start."""

    path: Path
    steps: int
    episodes: int  # calls of `train_one_episode`
    seconds: float
    steps_per_second: float | None  # of this call, without compiling; None if it was too short
    eval_return: float | None  # of the last evaluation
    best_return: float | None
    engine: str | None  # "native", "graph" or "eager"; None if nothing has run
    stop_reason: str  # "steps", "target_return", "patience", or what a callback gave
    eval_steps: int | None = None  # where the last evaluation was
    held_out_loss: float | None = None  # the last, where a dataset has held-out episodes


class Agent(TrainedPolicy):
    """Trains an algorithm on `env_id`, or on `env`: an environment, its class or a function that makes one.

    Settings are the algorithm's defaults, then the environment's recipe unless `recipe` is False, then
    `cfg`: a dict, a YAML file's path or a list of those. `exp_name` is the run's folder, by default a new one
    in ./runs. One that holds a run needs `resume` or `overwrite`. `model` is a Cell for the policy, a dict of
    Cells by role, or "file.py:factory". Without `save_buffer`, checkpoints are small, and a resumed run fills
    its buffer again. Evaluations play in `eval_env`, if there is one. `dataset` is short for that setting.
    `trust` lets a resumed run import what it names, though the user has never given that on this machine.
    """

    algorithm: ClassVar[str]
    trainer_class: ClassVar[Any] = None  # None for a built-in algorithm, which is imported when it is needed

    def __init__(
        self,
        env_id: str | None = None,
        env: Any = None,
        seed: int = 0,
        exp_name: PathLike | None = None,
        cfg: Any = None,
        model: Any = None,
        engine: str | None = None,
        device: str = "CPU",
        device_id: int | None = None,
        *,
        resume: bool = False,
        overwrite: bool = False,
        save_buffer: bool = True,
        recipe: bool = True,
        eval_env: Any = None,
        dataset: Any = None,
        trust: bool = False,
    ) -> None:
        if not hasattr(self, "algorithm"):
            raise UsageError("Agent is the base class. Use an algorithm's own, such as msrl.DQNAgent.")
        if resume and overwrite:
            raise UsageError("Choose between resuming a run and overwriting it.")
        seed, path = whole_number("seed", seed), None if exp_name is None else as_path(exp_name, "exp_name")
        stand_in = None
        if env_id is None and not self._trainer_class().phases:  # offline, an environment only evaluates
            env, eval_env = (eval_env, None) if env is None else (env, eval_env)
            stand_in = no_simulator.stand_in(env, self._dataset_in(cfg, dataset), path if resume else None)
        environment = stand_in or Environment.of(env_id, env)
        if path is None and resume:
            path = default_folder(self.algorithm, environment.title, seed, resume=True).absolute()
        identity: dict[str, Any] = {
            "algorithm": self.algorithm,
            "environment": environment.name,
            "seed": seed,
        }
        layers, run = zoo.read_layers(cfg, self._trainer_class().Settings, environment), None
        layers += [] if dataset is None else [{"dataset": dataset}]
        section = zoo.section_in(layers)
        base: Any = recipe_file(self.algorithm, environment.title) if recipe else None
        base = section.defaults if section else base
        environment = environment.evaluated_in(eval_env)
        if path and resume and RunFolder.is_at(path):
            stored = RunFolder.open(path)
            consent.remember(consent.names_in(layers))
            consent.require_for_run(
                stored, trust, algorithm=True, environment=True, eval_env=eval_env, model=model
            )
            for key in ("algorithm", "environment"):  # a project's files may have moved with the run
                if same_source(stored.info[key], identity[key]):
                    identity[key] = stored.info[key]
            if identity["algorithm"] == stored.info["algorithm"]:
                base = stored_settings(stored, self._trainer_class())
                refuse_newer_settings(stored, self._trainer_class(), [base, *layers])
            if all(identity[key] == stored.info[key] for key in ("algorithm", "environment")):
                run, environment = stored_spaces(stored), with_stored_eval_env(stored, environment)
                model = stored.info["extras"].get("model") if model is None else model
        with building_for(run):
            trainer = self._build(environment, [base, *layers], seed, model, engine, device, device_id)
        try:
            if section and run is None and model is None:
                section.check_images(trainer)
            identity["extras"] = environment_record(trainer, environment) | trainer.given_model.record()
            if path is None:  # worker 0 chooses for all
                new = cluster.rank() or default_folder(self.algorithm, environment.title, seed, resume=False)
                path = Path(cluster.share(str(new))).absolute()
            self._attach(trainer, environment, path, identity, save_buffer)
            self._manager.claim(resume, overwrite)
            if resume:
                self._manager.read()
        except BaseException:
            trainer.close()
            raise

    @classmethod
    def _trainer_class(cls) -> Any:
        return cls.trainer_class or algorithms.trainer_class(cls.algorithm)

    @classmethod
    def _dataset_in(cls, cfg: Any, dataset: Any) -> str | None:
        layers, given = (
            cfg if isinstance(cfg, list) else [cfg],
            {} if dataset is None else {"dataset": dataset},
        )
        return cls._trainer_class().Settings.resolve(*layers, given).dataset

    @classmethod
    def _build(
        cls,
        environment: Environment,
        layers: list[Any],
        seed: int,
        model: Any,
        engine: str | None,
        device: str,
        device_id: int | None,
    ) -> Any:
        trainer_class = cls._trainer_class()
        settings, engine = trainer_class.Settings.resolve(*layers), resolve_engine(engine)
        settings.to_yaml()  # what config.yaml cannot keep is refused before there is a folder
        engine = engine_on(device, device_id, engine)
        given = environment.for_evaluation or Environment(None, None, "")
        names = [cls.algorithm, environment.name, given.name, models.model_name(model)]
        consent.remember([*names, *consent.names_in(settings.model_dump())])
        more = (
            {} if given.source is None else {"eval_env": given.source}
        )  # a subclass's `build` may not take it
        cells = models.made(model, seed)
        trainer = trainer_class.build(
            environment.source, settings, seed=seed, model=cells, engine=engine, **more
        )
        borrow(trainer, given_model=models.Given(cells, models.model_name(model)))
        roles, built_for = trainer.given_model.record()["models"], stored_run.get() or StoredRun(None, False)
        borrow(trainer, lineage=Lineage(cls.algorithm, roles, built_for))
        return trainer

    def _attach(
        self, trainer: Any, environment: Environment, path: Path, identity: dict[str, Any], save_buffer: bool
    ) -> None:
        self.trainer, self.seed = trainer, trainer.seed
        super().__init__(trainer, trainer.policy, environment, path)
        envs = self._policy_envs.envs
        self.envs, self.eval_envs = envs.training, envs.evaluation
        self._manager = manager_class()(path, trainer, envs, identity, save_buffer)
        self._best: TrainedPolicy | None = None
        self._warned: builtins.set[str] = set()
        self._closed = False

    def _own_folder(self) -> Path:
        self.path, self._run_id = self._manager.run.path, self._manager.run.id
        return super()._own_folder()

    @property
    def steps(self) -> int:
        """Environment steps so far."""
        return int(self.trainer.steps)

    @property
    def settings(self) -> Any:
        """The run's table of settings, with what `set` has changed."""
        return self.trainer.settings

    @settings.setter
    def settings(self, settings: Any) -> None:
        self.trainer.settings = settings

    def set(self, **settings: Any) -> None:
        """Change rates, coefficients and discounts, between calls of `train` or from a callback.

        Each takes a number or a schedule, which replaces any that it had. Nothing compiles, and the change
        lasts through a resume. For other settings, `fork`.
        """
        if checked := self.trainer.steering.checked(settings):
            self._manager.change_settings(checked)

    @property
    def env_backend(self) -> str:
        """How the training environments are stepped: "compiled", or "gymnasium" for in Python."""
        return str(self.trainer.msrl.env.backend)

    def train(
        self,
        step: int | None = None,
        callbacks: Callback | Iterable[Callback] | None = None,
        target_return: float | None = None,
        eval_every: int | None = None,
        *,
        save_every: int | None = None,
        patience: int | None = None,
        progress: bool = True,
    ) -> TrainResult:
        """Train until `step` environment steps in all, by default the setting `total_steps`.

        `step` only says where to stop: schedules follow `total_steps`, so stopping and going on changes
        nothing. It stops sooner at an evaluation of `target_return` or more, or after `patience` evaluations
        in a row with no gain. `eval_every` (0: never) and `save_every` count steps, and change nothing that
        is learnt.
        """
        listed, total = CallbackManager(callbacks).callbacks, self.settings.total_steps
        check_plan(step, target_return, eval_every, save_every, patience, own_evaluation=bool(listed))
        step = int(total if step is None else step)
        is_asked = any(each is not None for each in (eval_every, target_return, patience))
        usual = max(total // _EVALUATIONS, 1) if is_asked or self.trainer.msrl.eval_env.can_play else 0
        every = usual if eval_every is None else int(eval_every)
        if self._closed:
            raise UsageError(
                f"This agent was closed. To train on, open it again: msrl.load({str(self.path)!r})."
            )
        self._manager.require_same_task()
        if every:
            self.trainer.msrl.eval_env.require()
        self.trainer.msrl.env.expect((step - self.steps) * bool(self.trainer.phases))
        with self.trainer.stopping_at(step), self._following_the_folder():
            if cluster.rank():
                return TrainResult(self.path, **self._manager.follow(listed))
            # Episodes in a host environment can cost as much as training does.
            skip_if_costly = not is_asked and not self.trainer.msrl.eval_env.compiled
            with self._manager.training() as record:
                title = f"{title_of(self.algorithm)} on {self._environment.title}, seed {self.seed},"
                goal = Goal(record, step, target_return, patience)
                shown = Progress(record, step, title, progress)
                if goal.reason is None:
                    self._warn(settings_warnings(self.settings, step))
                    evaluation = [Evaluation(record, every, total, skip_if_costly)] if every else []
                    metrics = Metrics(record, resolve_engine(self.trainer.engine) == "eager")
                    saving = [metrics, SaveCallback(record, every_steps=save_every)]
                    tracking = [Tracking(record, self.settings.tracker)] if self.settings.tracker else []
                    self._manager.train([*tracking, *evaluation, *listed, goal, *saving, shown])
                elif progress:
                    print(
                        f"Nothing to train: the run in {self.path} is at step {record.steps:,}. "
                        f"To go on, ask for more {'patience' if goal.reason == 'patience' else 'steps'}.",
                        flush=True,
                    )
        result = TrainResult(
            self.path,
            record.steps,
            record.episode,
            record.seconds,
            shown.steps_per_second,
            record.extras.get("evaluation", {}).get("return"),
            record.best_score,
            self.trainer.engine_used,
            goal.reason or "callback",
            record.extras.get("evaluation", {}).get("steps"),
            record.extras.get("held_out_loss"),
        )
        self._manager.announce({key: value for key, value in vars(result).items() if key != "path"})
        return result

    @contextlib.contextmanager
    def _following_the_folder(self) -> Iterator[None]:
        """A run that is moved while it trains goes on where it is."""
        try:
            yield
        finally:
            self.path = self._manager.run.path

    def _warn(self, texts: dict[str, str]) -> None:
        for setting in texts.keys() - self._warned:
            self._warned.add(setting)
            warnings.warn(texts[setting], stacklevel=3)

    @property
    def best(self) -> TrainedPolicy:
        """The policy of the best evaluation, or the newest saved before any. The agent stays as it is."""
        _, found = find_checkpoint(self._manager.opened().path, best=True)
        if self._best is None or self._best.steps != found.extras["steps"]:
            policy = copy.deepcopy(self.policy)
            load_model(policy, found.network_file())
            self._best = TrainedPolicy(
                self.trainer, policy, self._environment, self.path, found.extras["steps"]
            )
            self._best._policy_envs, self._best._run_id = self._policy_envs, self._manager.run.id
        return self._best

    def fork(
        self: _A,
        path: PathLike,
        cfg: Any = None,
        env: Any = None,
        *,
        seed: int | None = None,
        eval_env: Any = None,
        overwrite: bool = False,
    ) -> _A:
        """A new run in `path`, which goes on from all of this one's state. This run stays as it is.

        `cfg` changes settings, and `env` the environment. Steps go on counting, and schedules follow them.
        """
        if self.settings.exclusive and not self._closed and env in (None, self._environment.source):
            raise UsageError(
                "With exclusive, two agents cannot have the environment. Close this one, then fork it."
            )
        origin, given = self._manager.origin(buffer_was_freed=self._closed), self.trainer.given_model
        changes = forking.Changes(cfg, env, eval_env, seed, given.name or copy.deepcopy(given.cells))
        placement = self.trainer.engine, ms.get_context("device_target"), None
        return forking.start(
            type(self),
            origin,
            self._environment,
            path,
            changes,
            placement,
            overwrite,
            self._manager.save_buffer,
        )

    def load_weights(
        self,
        path: PathLike,
        *,
        omit_keys: str | Iterable[str] = (),
        replace_prefix: Mapping[str, str] | None = None,
    ) -> LoadReport:
        """Warm-start the policy from a run, its `best/`, a `.ckpt` or a `.zip`. See `load_model`."""
        report, source = warm_start(self.trainer, as_path(path, "path"), omit_keys, replace_prefix)
        self._manager.weights_loaded(source)
        return report

    def close(self) -> None:
        """Release the training environments, their workers and the buffer. The policy can still be used."""
        self._closed = True
        self.trainer.close()
        if self._manager.run.locked:  # by a callback, while training: the buffer is still to be saved
            return
        # MindSpore keeps every Cell that it has compiled, so dropping the agent would free neither.
        forget_compiled(self.trainer)
        if hasattr(buffer := self.trainer.msrl.buffer, "free_memory"):
            buffer.free_memory()
        give_back_freed_memory()
