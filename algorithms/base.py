"""The Trainer that the built-in algorithms share. It joins their collector, buffer and learner."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, ClassVar

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.algorithms import workers
from msrl.algorithms.assembly import assemble
from msrl.algorithms.info_log import InfoLog
from msrl.algorithms.learner import named
from msrl.algorithms.parts import MAX_STEPS, AlgorithmSettings, Setup
from msrl.algorithms.scores import Scores
from msrl.blocks import cluster
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.space_record import predates_checks, to_json
from msrl.blocks.policy import Fields
from msrl.blocks.random import seed_sequence
from msrl.blocks.schema import Schema, StepField, as_fields
from msrl.blocks.state import CheckpointKeys, borrow, unstored, variable, write
from msrl.blocks.storage.meaning import Meaning, give_meaning
from msrl.engine.choice import resolve_engine
from msrl.engine.jit import engine_of, in_graph, jit
from msrl.engine.private import eager
from msrl.errors import UsageError, whole_number
from msrl.trainer.collector import BacklogCollector, EvaluationCollector, Tensors, TrainingCollector
from msrl.trainer.handler import EVAL, MSRL
from msrl.trainer.trainer import Trainer
from msrl.trainer.update_log import Totals, UpdateLog, means


class Algorithm(Trainer):
    """An algorithm names its Settings, policy and learner; its family (off- or on-policy) gives the loop.

    `policy_class(setup)` is a Policy. `learner_class(policy, setup)` is a Learner.
    """

    Settings: ClassVar[type[AlgorithmSettings]]
    policy_class: ClassVar[Any]
    learner_class: ClassVar[Any]
    action_kinds: ClassVar[tuple[str, ...]]
    remembered: ClassVar[tuple[str, ...]] = ()  # short for `step_fields` that are the policy's scalars
    needs_bounds: ClassVar[bool] = False
    orthogonal_weights: ClassVar[bool] = False
    explores: ClassVar[bool] = True
    may_change: ClassVar[tuple[str, ...]] = ()  # settings that a resumed run can have other values for
    evaluation_keys: ClassVar[tuple[str, ...]] = ("msrl.eval_env.", "scores.")  # in a checkpoint

    @classmethod
    def build(
        cls,
        env: Any,
        settings: Any = None,
        *,
        seed: int = 0,
        model: Any = None,
        engine: str | None = None,
        eval_env: Any = None,
    ) -> "Algorithm":
        """A trainer for `env`: an id, an environment or a function that makes one.

        `settings` is a dict, the path of a YAML file or an instance of `cls.Settings`. `evaluate` plays in
        `eval_env`, if there is one.
        """
        chosen = resolve_engine(engine)
        if chosen == "eager":
            eager.without_queues()
        more = {} if eval_env is None else {"eval_env": eval_env}  # a subclass's `handler` may not take it
        msrl = cls.handler(env, settings, seed=seed, model=model, **more)
        with contextlib.ExitStack() as on_error:
            on_error.callback(msrl.close)
            trainer = cls(msrl)
            on_error.pop_all()
        if engine:
            trainer.engine = chosen
        return trainer

    @classmethod
    def handler(
        cls, env: Any, settings: Any = None, *, seed: int = 0, model: Any = None, eval_env: Any = None
    ) -> MSRL:
        """The environments, actor, learner and buffer that `cls(msrl)` takes. `build` does both steps."""
        return assemble(cls, env, cls.Settings.resolve(settings), whole_number("seed", seed), model, eval_env)

    def __init__(self, msrl: MSRL, engine: str | None = None) -> None:
        if not isinstance(msrl, MSRL) or not isinstance(msrl.settings, self.Settings):
            name = type(self).__name__
            raise UsageError(f"{name} takes what {name}.handler(env) gives. Or call {name}.build(env).")
        super().__init__(msrl, engine)
        self.settings: Any = msrl.settings
        spaces = dict(zip(("observation", "action"), map(to_json, msrl.env.policy_spaces()), strict=True))
        give_meaning(self.policy, Meaning.of(self.settings.model_dump(), spaces, self.needs_bounds))
        self.seed, self.predates_checks = msrl.seed, predates_checks()
        self.n_envs, self.n_workers = msrl.env.n_envs, cluster.size()
        self.clip_reward, self.matmul_precision = self.settings.clip_reward, self.settings.precision
        self._stop, self.step_limit = MAX_STEPS, variable(MAX_STEPS, np.int32)
        self.call_steps = variable(0, np.int32)
        self._log, self._info = UpdateLog(), InfoLog(self.settings.info_keys)
        borrow(self, call_loss=self._log.loss, call_updates=self._log.updates, _pooled_totals={})
        self.scores = Scores(msrl.eval_env, self.settings)
        collector = BacklogCollector if getattr(msrl.env, "resets_late", False) else TrainingCollector
        self._training = collector(msrl.schema or Schema(msrl.env, self.remembered))
        self._evaluation = EvaluationCollector()
        self.choice_fields = self._training.names
        # MindSpore calls Python from a graph on the CPU alone. Elsewhere Python drives the loop.
        on_device = ms.get_context("device_target") != "CPU" or os.environ.get("MSRL_HOST_LOOP") == "1"
        self.host_loop = (on_device and not msrl.env.compiled) or collector is BacklogCollector
        self.host_evaluation = on_device and not msrl.eval_env.compiled
        self.shares_environment = msrl.eval_env.takes_turns_with(msrl.env)
        # Several environments, or workers, never all end an episode at once.
        self.takes_turns = self.shares_environment and self.n_envs == self.n_workers == 1
        self._waiting_since: int | None = None  # the step at which an evaluation was put off
        borrow(self, evaluation_waits=unstored(0.0))

    def checkpoint_keys(self) -> CheckpointKeys:
        return {"": self._log}

    @classmethod
    def step_fields(cls, setup: Setup) -> tuple[StepField, ...]:
        """What a step holds beside the environment's fields and the action. Batches then have it too."""
        return as_fields(cls.remembered)

    @classmethod
    def make_policy(cls, setup: Setup) -> Any:
        return cls.policy_class(setup)

    def choose_greedily(self, obs: Tensor) -> Tensor:
        """The policy's action in an evaluation."""
        return self.msrl.agent_act(EVAL, obs)["action"]

    # What a family of algorithms gives.

    @classmethod
    def make_buffer(cls, env: EnvBatch, setup: Setup) -> nn.Cell:
        raise NotImplementedError

    def episode_statistics(self) -> Any:
        raise NotImplementedError

    def choose(self, obs: Tensor) -> Fields:
        raise NotImplementedError

    def observe(self, transition: Fields) -> Tensor:
        """Store a step, and learn if that is due. Returns whether this call takes another."""
        raise NotImplementedError

    def between_steps(self) -> None:
        """Where Python drives the loop, it calls this after each `observe`."""

    def _batch(self, scheduled: Fields) -> Fields:
        """A batch for the learner, from what the buffer holds."""
        raise UsageError(f"{type(self).__name__} has a loop of its own: check its methods with msrl.check.")

    def _begin_call(self) -> Tensor:
        """Returns whether this call takes a step."""
        return self.msrl.actor.commander.steps < self.step_limit

    def finish(self) -> Tensor:
        """Runs after the last step of a call. Returns the call's mean loss."""
        return self.mean_loss()

    # Training and evaluation.

    def train_one_episode(self) -> tuple[Tensor, Tensor, Tensor, Tensors]:
        """Mean loss, mean return, steps taken, and (episodes ended, their mean length, updates so far)."""
        report = self._compiled_episode() if in_graph() else self._episode_from_python()
        if self.n_workers == 1:
            return report
        borrow(self, _pooled_totals=workers.pooled_totals(self._totals()))
        return workers.pooled(report)

    def _episode_from_python(self) -> tuple[Tensor, Tensor, Tensor, Tensors]:
        env = self.msrl.env
        if env.compiled:
            return self._compiled_episode()
        if env.runner.needs_restart():
            self.drop_episodes()
        with self._naming_divergence(), env.playing():
            report = self._training.run_from_python(self) if self.host_loop else self._compiled_episode()
        self._info.read(env)
        return report

    @contextlib.contextmanager
    def _naming_divergence(self) -> Iterator[None]:
        """A policy that has diverged may upset its environment before any callback sees the loss."""
        try:
            yield
        except EnvError as error:
            if found := self._first_non_finite():
                error.args = (f"{error} {found}",)
            raise

    def _first_non_finite(self) -> str:
        self._totals()
        return self._log.first_non_finite

    @jit
    def _compiled_episode(self) -> tuple[Tensor, Tensor, Tensor, Tensors]:
        return self._training.run(self)

    def logged_values(self) -> dict[str, float | None]:
        return means(self._totals() if self.n_workers == 1 else self._pooled_totals)

    def _totals(self) -> Totals:
        return self._log.totals(self.msrl.actor.commander.updates) | self._info.totals

    def evaluate(self) -> Tensor:
        """The greedy policy's mean return, over the same episodes each time."""
        return self._compiled_evaluation() if in_graph() else self._evaluation_from_python()

    def _evaluation_from_python(self) -> Tensor:
        env = self.msrl.eval_env
        env.require()
        if self.takes_turns:
            write(self.evaluation_waits, 0)
            self._waiting_since = None
        with self._naming_divergence(), env.playing():
            if not self.host_evaluation:
                return self._compiled_evaluation()
            env.restart_from_python()
            return self._evaluation.run_from_python(self)

    def ready_to_evaluate(self) -> bool:
        """Where both use one environment, an evaluation waits for the training episode to end.

        It does not wait past the end of training, nor for over `eval_max_steps`.
        """
        if not self.takes_turns or self.msrl.env.first.asnumpy().all() or self.steps >= self._stop:
            return True
        if self._waiting_since is None:
            write(self.evaluation_waits, 1)
            self._waiting_since = self.steps
        return bool(self.steps - self._waiting_since >= self.settings.eval_max_steps)

    def train(self, episodes: int, callbacks: Any = None, ckpt_path: Any = None) -> None:
        if self.settings.env_workers and not self.msrl.env.compiled:
            self.msrl.env.runner.find_dead()
        super().train(episodes, callbacks, ckpt_path)
        if not self.msrl.env.compiled:  # so that any change that the user now makes to an instance is seen
            self.msrl.env.runner.originals.read_fully()

    @jit
    def _compiled_evaluation(self) -> Tensor:
        self.msrl.eval_env.restart()
        return self._evaluation.run(self)

    # For a family's loop.

    def evaluation_has_its_turn(self, transition: Fields) -> Tensor:
        """If the trainer `takes_turns`: whether the call should end now, for an evaluation that waits."""
        waits = ops.logical_and(
            self.evaluation_waits > 0.0, self.msrl.actor.commander.steps < self.step_limit
        )
        return ops.logical_and(waits, ops.logical_or(transition["terminated"], transition["truncated"])[0])

    def learning_reward(self, reward: Tensor) -> Tensor:
        return ops.sign(reward) if self.clip_reward else reward

    def count_update(self, loss: Fields | Tensor) -> None:
        """Count an update, and log what the learner returned: its loss, or its values by name."""
        self.msrl.actor.commander.count_update()
        self._log.add(named(loss))

    def mean_loss(self) -> Tensor:
        return self._log.mean_loss()

    # From Python.

    @property
    def policy(self) -> Any:
        return self.msrl.actor.policy

    @property
    def engine_used(self) -> str | None:
        """ "native", "graph" or "eager", once an episode has run."""
        return engine_of(self, self._training, self._evaluation)

    @property
    def steps(self) -> int:
        """Environment steps so far."""
        return int(self.msrl.actor.commander.steps)

    def stop_at(self, steps: int) -> None:
        """Collect no further than `steps` in all. An on-policy algorithm still finishes its rollout."""
        if steps > MAX_STEPS:
            raise UsageError(f"A run can take at most {MAX_STEPS:,} steps, not {steps:,}.")
        self._stop = steps
        write(self.step_limit, steps)

    @contextlib.contextmanager
    def stopping_at(self, steps: int) -> Iterator[None]:
        """`stop_at`, for the length of a `with` block."""
        self.stop_at(steps)
        try:
            yield
        finally:
            self.stop_at(MAX_STEPS)

    def trainable_variables(self) -> dict[str, nn.Cell]:
        return {"policy_net": self.policy}

    def align_workers(self) -> None:
        workers.check_alike(self)
        cluster.copy_from_first(workers.shared_state(self))

    def state_loaded(self) -> None:
        """Call after writing saved state back. A host environment's cannot be saved, so it starts over."""
        self.stop_at(self._stop)  # the saved limit was another call's
        if not self.msrl.env.compiled:
            self.drop_episodes()

    def settings_changed(self, names: list[str]) -> None:
        """Called in a fork that has the old run's state, for settings that live in that state."""

    def drop_episodes(self) -> None:
        """Give up the episodes under way in host environments, and begin new ones."""
        entropy = seed_sequence(cluster.worker_seed(self.seed), f"resume {self.steps}")
        self.msrl.env.reseed(int(entropy.generate_state(1)[0]))
        self.episode_statistics().forget_running()

    def close(self) -> None:
        self.msrl.close()
