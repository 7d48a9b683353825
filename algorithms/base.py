"""The Trainer that the built-in algorithms share. It joins their collector, buffer and learner."""

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from mindspore import Tensor, nn

from msrl.algorithms.parts import Setup
from msrl.algorithms.registry import BUILT_IN
from msrl.algorithms.settings import AlgorithmSettings
from msrl.blocks import cluster
from msrl.blocks.bounds import has_bounds
from msrl.blocks.buffers.statistics import EpisodeStatistics
from msrl.blocks.commander import MAX_STEPS
from msrl.blocks.envs.agents.games import RATES
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.host.episode_info import InfoSums
from msrl.blocks.envs.space_record import to_json
from msrl.blocks.envs.spaces.specs import ActionSpec
from msrl.blocks.losses import named
from msrl.blocks.migrations import predates_checks
from msrl.blocks.normalizers import CenteredRewards, Rewards
from msrl.blocks.policy import Fields, Policy
from msrl.blocks.random import seed_sequence
from msrl.blocks.schema import StepField, as_fields
from msrl.blocks.state import CheckpointKeys, borrow, variable, write
from msrl.blocks.storage.meaning import Meaning, give_meaning
from msrl.engine.choice import resolve_engine
from msrl.engine.jit import engine_of, in_graph, jit
from msrl.engine.private import eager
from msrl.engine.private.guards import for_reading
from msrl.errors import UsageError, whole_number
from msrl.trainer import workers
from msrl.trainer.agent_log import AgentLog, NoAgentLog
from msrl.trainer.assembly import assemble
from msrl.trainer.collector import BacklogCollector, EvaluationCollector, Report, TrainingCollector
from msrl.trainer.handler import COLLECT, MSRL
from msrl.trainer.info_log import InfoLog
from msrl.trainer.steering import Steering
from msrl.trainer.trainer import Trainer
from msrl.trainer.turns import NoTurns, Turns
from msrl.trainer.update_log import Totals, UpdateLog, means


class Algorithm(Trainer):
    """An algorithm names its Settings, policy and learner; its family (off- or on-policy) gives the loop.

    `policy_class(setup)` is a Policy. `learner_class(policy, setup)` is a Learner.
    """

    Settings: ClassVar[type[AlgorithmSettings]]
    policy_class: ClassVar[Any]
    learner_class: ClassVar[Any]
    action_kinds: ClassVar[tuple[str, ...]]
    setup_class: ClassVar[type[Setup]] = Setup
    remembered: ClassVar[tuple[str, ...]] = ()  # short for `step_fields` that are the policy's scalars
    needs_bounds: ClassVar[bool] = False
    orthogonal_weights: ClassVar[bool] = False
    value_spread: ClassVar[float] = 1.0  # of the values that it learns from centered rewards
    phases: ClassVar[tuple[int, ...]] = (COLLECT,)  # in which it acts to collect steps
    stops_at_any_step: ClassVar[bool] = True  # and not only at a rollout's end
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
            trainer.steering.check_schedules()
            on_error.pop_all()
        if engine:
            trainer.engine = chosen
        return trainer

    @classmethod
    def handler(
        cls, env: Any, settings: Any = None, *, seed: int = 0, model: Any = None, eval_env: Any = None
    ) -> MSRL:
        """The environments, actor, learner and buffer that `cls(msrl)` takes. `build` does both steps."""
        if type(settings) is cls.Settings:  # so that it is still known which of them the user has chosen
            settings = settings.model_dump(exclude_unset=True)
        settings, seed = cls.Settings.resolve(settings), whole_number("seed", seed)
        return assemble(cls, env, settings, seed, model, eval_env)

    def __init__(self, msrl: MSRL, engine: str | None = None) -> None:
        if not isinstance(msrl, MSRL) or not isinstance(msrl.settings, self.Settings):
            name = type(self).__name__
            raise UsageError(f"{name} takes what {name}.handler(env) gives. Or call {name}.build(env).")
        super().__init__(msrl, engine)
        self.settings: Any = msrl.settings
        s, spaces = self.settings, map(to_json, msrl.env.policy_spaces())
        named_spaces = dict(zip(("observation", "action"), spaces, strict=True))
        give_meaning(self.policy, Meaning.of(s.model_dump(), named_spaces, self.needs_bounds))
        self.seed, self.predates_checks, self.matmul_precision = msrl.seed, predates_checks(), s.precision
        self.n_envs, self.n_workers = msrl.env.n_envs, cluster.size()
        self._stop, self.step_limit = MAX_STEPS, variable(MAX_STEPS, np.int32)
        self.call_steps = variable(0, np.int32)
        self.update_log, self._info = UpdateLog(), InfoLog(s.info_keys)
        self.agent_log = AgentLog(msrl) if msrl.env.agents else NoAgentLog()
        borrow(self, _pooled_totals={}, steering=Steering(self))
        self.learning_rewards = self._make_rewards()
        self.collector = (BacklogCollector if msrl.env.resets_late else TrainingCollector)(msrl)
        self.eval_collector = EvaluationCollector(msrl)
        self.shares_environment = msrl.eval_env.takes_turns_with(msrl.env)
        # Several environments, or workers, never all end an episode at once.
        self.turns = Turns() if self.shares_environment and self.n_envs == self.n_workers == 1 else NoTurns()

    def _make_rewards(self) -> Rewards:
        s, shape = self.settings, self.reward_shape()
        # Agents come and go, and hindsight learns from other rewards than it sees: those are only scaled.
        if s.normalize_rewards == "centered" and not shape and not s.her:
            return CenteredRewards(self.n_envs, s.gamma, self.policy, self.value_spread, clip=s.clip_reward)
        return Rewards(self.n_envs, s.gamma, clip=s.clip_reward, normalize=s.normalize_rewards, shape=shape)

    def checkpoint_keys(self) -> CheckpointKeys:
        return {
            "": self.update_log,
            "rewards": self.learning_rewards,
            "scores": self.eval_collector,
            self.collector.state.key: self.collector,
        }

    @classmethod
    def serves(cls, actions: ActionSpec) -> bool:
        is_bounded = bool(has_bounds(actions.low, actions.high).all())
        return actions.kind in cls.action_kinds and (is_bounded or not cls.needs_bounds)

    @staticmethod
    def alternatives(actions: ActionSpec, offline: bool = False, several_agents: bool = False) -> list[str]:
        """The built-in algorithms that serve these actions."""
        kind = offline, several_agents
        family = [entry for entry in BUILT_IN.values() if (entry.is_offline, entry.several_agents) == kind]
        return [entry.name for entry in family if entry.trainer_class().serves(actions)]

    @classmethod
    def policy_for(cls, settings: Any) -> Any:
        """`policy_class`, or its variant for a setting such as `recurrent` or `use_sde`."""
        return cls.policy_class

    @classmethod
    def learner_for(cls, settings: Any) -> Any:
        """`learner_class`, or its variant for a setting such as `munchausen`."""
        return cls.learner_class

    @classmethod
    def make_policy(cls, setup: Setup) -> Policy:
        return cls.policy_for(setup.settings)(setup)

    @classmethod
    def step_fields(cls, setup: Setup) -> tuple[StepField, ...]:
        """What a step holds beside the environment's fields and the action. Batches then have it too."""
        return as_fields(cls.remembered)

    # What a family of algorithms gives. The collector calls these.

    @classmethod
    def make_buffer(cls, env: EnvBatch, setup: Setup) -> nn.Cell:
        raise NotImplementedError

    def episode_statistics(self) -> EpisodeStatistics:
        raise NotImplementedError

    def reward_shape(self) -> tuple[int, ...]:
        """Of what it learns from in one step of one environment."""
        return ()

    def begin_call(self) -> Tensor:
        """Returns whether this call takes a step."""
        return self.msrl.actor.commander.steps < self.step_limit

    def choose(self, obs: Tensor, *state: Tensor) -> Fields:
        return self.msrl.agent_act(COLLECT, obs, *state)

    def observe(self, transition: Fields) -> Tensor:
        """Store a step, and learn if that is due. Returns whether this call takes another."""
        raise NotImplementedError

    def between_steps(self) -> None:
        """Follows each `observe`. Where Python drives the loop, this is Python too."""

    def finish(self) -> Tensor:
        """Runs after the last step of a call. Returns the call's mean loss."""
        return self.update_log.mean_loss()

    def draw_batch(self, scheduled: Fields) -> Fields:
        """A batch for the learner, from what the buffer holds."""
        raise UsageError(f"{type(self).__name__} has a loop of its own: check its methods with msrl.check.")

    def learn_from(self, batch: Fields, scheduled: Fields) -> Fields:
        """Make one update, count it, and log its values."""
        values = named(self.msrl.agent_learn(batch, scheduled))
        self.msrl.actor.commander.count_update()
        self.update_log.add(self.to_log(values, batch))
        return values

    def to_log(self, values: Fields, batch: Fields) -> Fields:
        return values

    # Training.

    def train(self, episodes: int, callbacks: Any = None, ckpt_path: Any = None) -> None:
        if self.settings.env_workers and not self.msrl.env.compiled:
            self.msrl.env.runner.find_dead()
        super().train(episodes, callbacks, ckpt_path)
        if not self.msrl.env.compiled:  # so that any change that the user now makes to an instance is seen
            self.msrl.env.runner.originals.read_fully()

    def train_one_episode(self) -> Report:
        report = self._compiled_episode() if in_graph() else self._steered_episode()
        if self.n_workers == 1:
            return report
        borrow(self, _pooled_totals=workers.pooled_totals(self._totals()))
        return workers.pooled(report)

    def _steered_episode(self) -> Report:
        if self.n_workers > 1:  # only worker 0 reads the run's folder, and it may have callbacks of its own
            self.steering.adopt(cluster.share(self.steering.changes))
        with self.steering.on_schedule() if self.settings.scheduled else contextlib.nullcontext():
            return self._episode_from_python()

    def _episode_from_python(self) -> Report:
        env = self.msrl.env
        if not env.compiled and env.runner.needs_restart():
            self.drop_episodes()
        with self._naming_divergence(), env.playing():
            report = self.collector.run(self) if self.collector.host_loop else self._compiled_episode()
        self._info.read(env)
        return report

    @jit
    def _compiled_episode(self) -> Report:
        return self.collector.run(self)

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
        return self.update_log.first_non_finite

    def logged_values(self) -> dict[str, float | None]:
        values = means(self._totals() if self.n_workers == 1 else self._pooled_totals)
        return values | self._rates(InfoSums()) | self.steering.logged()

    def evaluation_values(self) -> dict[str, float | None]:
        return self._rates(self.msrl.eval_env.take_info())

    def _rates(self, games: InfoSums) -> dict[str, float | None]:
        """Of wins and losses, in a game."""
        keys = RATES if self.msrl.env.is_game else ()
        return means({f"eval/{key}": games.totals.get(key, (0, 0)) for key in keys})

    def _totals(self) -> Totals:
        of_updates = self.update_log.totals(self.msrl.actor.commander.updates)
        return of_updates | self._info.totals | self.agent_log.totals()

    # Evaluation.

    def evaluate(self) -> Tensor:
        """The greedy policy's mean return, over the same episodes each time."""
        if in_graph():
            return self._compiled_evaluation()
        self.msrl.eval_env.require()
        self.turns.evaluation_begins()
        self.msrl.eval_env.take_info()  # of any earlier evaluation
        with self._naming_divergence(), self.msrl.eval_env.playing():
            return (
                self.eval_collector.run(self)
                if self.eval_collector.host_loop
                else self._compiled_evaluation()
            )

    @jit
    def _compiled_evaluation(self) -> Tensor:
        return self.eval_collector.run(self)

    def ready_to_evaluate(self) -> bool:
        return self.turns.ready_to_evaluate(self)

    # From Python.

    @property
    def policy(self) -> Any:
        return self.msrl.actor.policy

    @property
    def engine_used(self) -> str | None:
        """Once an episode has run: "native", "graph" or "eager"."""
        return engine_of(self, self.collector, self.eval_collector)

    @property
    def steps(self) -> int:
        """Environment steps so far."""
        return int(for_reading(self.msrl.actor.commander.steps))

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
        """Call after writing saved state back. An environment in Python has none, and starts over."""
        self.stop_at(self._stop)  # the saved limit was another call's
        self.steering.state_loaded()
        if not self.msrl.env.has_its_state:
            self.drop_episodes()

    def settings_changed(self, names: list[str]) -> None:
        """Called in a fork that has the old run's state, for settings that live in that state."""

    def drop_episodes(self) -> None:
        """Give up the episodes under way in host environments, and begin new ones."""
        entropy = seed_sequence(cluster.worker_seed(self.seed), f"resume {self.steps}")
        self.msrl.env.reseed(int(entropy.generate_state(1)[0]))
        self.episode_statistics().forget_running()
        self.agent_log.forget_running()

    def close(self) -> None:
        self.msrl.close()
