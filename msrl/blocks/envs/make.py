"""Make environments from whatever names one: an id, a class, a factory or an instance."""

import itertools
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from msrl.blocks.envs import sources
from msrl.blocks.envs.absent_batch import AbsentBatch
from msrl.blocks.envs.adapter import GymnasiumAdapter
from msrl.blocks.envs.agents.compiled import as_joint
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.envs.compiled import CompiledEnv, has_method, users_rules
from msrl.blocks.envs.compiled_batch import CompiledBatch
from msrl.blocks.envs.host import vector
from msrl.blocks.envs.host.batch import HostBatch, env_seeds
from msrl.blocks.envs.host.copying.originals import Originals
from msrl.blocks.envs.host.evaluation import EvaluationBatch, EvaluationRunner
from msrl.blocks.envs.host.generators import GlobalGenerators, seed_globals
from msrl.blocks.envs.host.instance_batch import InstanceBatch
from msrl.blocks.envs.host.prepare import open_runner
from msrl.blocks.envs.host.protocol import describe, time_limit
from msrl.blocks.envs.host.sharing import SingleEnv, unshared, using
from msrl.blocks.envs.host.slots import as_one
from msrl.blocks.envs.host.workers.pool import WorkerPool
from msrl.blocks.envs.host.wrappers import atari
from msrl.blocks.envs.options import PLAIN, EnvOptions
from msrl.blocks.envs.spaces_only import SpacesOnly, refuse_to_play
from msrl.blocks.envs.tasks import classic_control
from msrl.blocks.migrations import predates_record, stored_run
from msrl.errors import UsageError, suggestion

__all__ = ["describe", "make_envs", "make_gymnasium"]

_BACKENDS = ("auto", "compiled", "gymnasium")


@dataclass
class _Plan:
    """What to make. `host_only` names whatever rules a compiled environment out."""

    source: Any
    factory: sources.Factory
    host_only: list[str]
    frame_stack: int

    @classmethod
    def of(
        cls, env: Any, backend: str, workers: int, frame_stack: int, env_kwargs: Any, exclusive: bool
    ) -> "_Plan":
        if backend not in _BACKENDS:
            raise UsageError(f"There is no env_backend {backend!r}. {suggestion(str(backend), _BACKENDS)}")
        asked = {"env_backend='gymnasium'": backend == "gymnasium", "env_workers": workers}
        asked |= {"frame_stack": frame_stack > 1, "exclusive": exclusive}
        host_only = [setting for setting, given in asked.items() if given]
        source = _without_adapter(sources.resolve(env))
        if has_compiled_form(source):
            host_only += ["env_kwargs"] if env_kwargs else []
            source = source if host_only else classic_control.BY_ID[source.id]
        frames = atari.frames_to_stack(source, frame_stack, env_kwargs)
        return cls(source, factory_for(source, env_kwargs), host_only, frames)

    def compiled(
        self, env: CompiledEnv, n_envs: int, seed: int, purpose: str, options: EnvOptions
    ) -> EnvBatch:
        if asked := self.host_only + atari.rules_asked(options):
            raise UsageError(
                f"{type(env).__name__} is a compiled environment, and {' and '.join(asked)} "
                "can only be used with Gymnasium's."
            )
        return CompiledBatch(as_joint(env, options), int(n_envs), seed, purpose, options)


def make_envs(
    env: Any,
    n_envs: int,
    seed: int,
    purpose: str = "train",
    *,
    backend: str = "auto",
    workers: int = 0,
    frame_stack: int = 1,
    env_kwargs: dict[str, Any] | None = None,
    options: EnvOptions = PLAIN,
) -> EnvBatch:
    """A batch of `n_envs` environments, whose episodes follow from `seed` and `purpose`.

    An id picks the compiled environment where there is one, unless `backend`, `workers`, `frame_stack` or
    `env_kwargs` asks for Gymnasium's. An instance is itself the first environment of the purpose "train",
    and is left open; every other one is a copy. A vector environment brings its own number.
    """
    _check_counts(n_envs=(n_envs, 1), seed=(seed, 0), env_workers=(workers, 0), frame_stack=(frame_stack, 1))
    if isinstance(env, SpacesOnly):
        if stored_run.get() is None and (env_kwargs or frame_stack > 1):
            raise UsageError("env_kwargs and frame_stack are for an environment, and this run has none.")
        return AbsentBatch(env, options)
    plan = _Plan.of(env, backend, workers, frame_stack, env_kwargs, options.exclusive)
    source, seeds = plan.source, env_seeds(seed, f"making {purpose}", n_envs)
    if workers and (options.exclusive or isinstance(source, VectorEnv)):
        cause = "exclusive keeps the one environment" if options.exclusive else "A vector environment steps"
        raise UsageError(f"{cause} in this process. Set env_workers=0.")
    is_users = sources.is_instance(source) and (purpose == "train" or isinstance(source, VectorEnv))
    with (generators := GlobalGenerators()):
        # What a factory makes shows only once it has been called, which is left to any workers.
        first = None
        if _is_compiled(source) or not workers:
            seed_globals(seeds[0])
            first = unshared(source if is_users else _without_adapter(plan.factory()), options.exclusive)
        if isinstance(first, CompiledEnv):
            return plan.compiled(first, n_envs, seed, purpose, options)
        single = SingleEnv(None if is_users and first is source else plan.factory, first)
        runner: Any
        try:
            if workers:
                runner = WorkerPool(plan.factory, n_envs, workers, plan.frame_stack, options, seeds)
            elif isinstance(first, VectorEnv):
                runner, n_envs = open_vector(first, plan.frame_stack, options), first.num_envs
            elif options.exclusive and n_envs > 1:
                raise UsageError(f"exclusive allows one environment, but n_envs is {n_envs}. Set it to 1.")
            else:
                made = itertools.chain([first], sources.seeded(plan.factory, seeds[1:], is_first=False))
                runner = open_runner(made, plan.frame_stack, first, options)
        except BaseException:
            single.close()
            raise
        if not workers:
            runner.release.callback(single.close)
        try:
            is_followed = is_users and (workers or first is source) and not options.exclusive
            if is_followed:
                _follow(source, runner)
            batch = (InstanceBatch if is_followed else HostBatch)(
                runner, int(n_envs), seed, purpose, generators
            )
            obstacle = _obstacle(runner, workers, options)
            batch.steps.choose(backend, obstacle, at_once=stored_run.get() is None)
        except BaseException:
            runner.close()
            raise
    # Such a vector may hold processes, or a handle that a copy would share.
    is_only_vector = isinstance(source, VectorEnv) and vector.copyable_part(source) is None
    batch.single = single if options.exclusive or is_only_vector else None
    return batch


def _follow(instance: Any, runner: Any) -> None:
    """Have the copies of `instance` keep up with what its user does to it."""
    if not isinstance(instance, VectorEnv):
        runner.originals = Originals([instance])
        runner.originals.followers.append(runner.follow)
    elif (part := vector.copyable_part(instance)) is not None:
        runner.originals = Originals(part.envs)


def _obstacle(runner: Any, workers: int, options: EnvOptions) -> str | None:
    """What keeps host environments in Python, whatever their code."""
    if workers or options.exclusive:
        return f"{'env_workers' if workers else 'exclusive'} rules compiling out"
    return "a vector steps its own environments" if isinstance(runner, vector.VectorRunner) else None


def open_vector(env: VectorEnv, frame_stack: int, options: EnvOptions) -> Any:
    if (members := vector.members(env)) is not None:
        runner = open_runner(members, frame_stack, members, options)
        runner.release.enter_context(using(env, runner.use))
        return runner
    if asked := ["frame_stack"] * (frame_stack > 1) + atari.rules_asked(options):
        raise UsageError(
            f"{type(env).__name__} is a vector, which is taken as it is. Leave out {' and '.join(asked)}, "
            "and let its own environments or wrappers do that."
        )
    return vector.VectorRunner(env, options)


def make_eval_envs(
    env: Any,
    train: EnvBatch,
    episodes: int,
    seed: int,
    options: EnvOptions,
    *,
    is_given: bool,
    max_steps: int,
    **how: Any,
) -> EnvBatch:
    """The batch to evaluate in. `env` is what `train` was made from, unless it `is_given` for evaluation.

    `how` has the `backend`, `frame_stack` and `env_kwargs` of `make_envs`.
    """
    if train.compiled and not is_given:
        return make_envs(env, episodes, seed, "eval", options=options, **how)
    has_host_masks = train.observation_spec.mask_size and not train.compiled
    on_host = not is_given or how["backend"] == "gymnasium" or has_host_masks
    plan = _Plan.of(env, "gymnasium" if on_host else "auto", 0, how["frame_stack"], how["env_kwargs"], False)
    with (generators := GlobalGenerators()):
        seed_globals(env_seeds(seed, "making eval", 1)[0])
        if not is_given:
            single = train.single or _spare(plan, train)
        elif sources.is_instance(plan.source):
            single = SingleEnv(None, plan.source)
        else:
            single = SingleEnv(lambda: unshared(_without_adapter(plan.factory()), options.exclusive))
        if is_given and isinstance(made := single.get(), CompiledEnv):
            return plan.compiled(made, episodes, seed, "eval", options)
        counted = episodes if is_given or train.single else None
        try:
            runner = EvaluationRunner(single, train, plan.frame_stack, options, counted, max_steps)
        except BaseException:
            single.close()
            raise
    if not is_given and not train.single:
        train.runner.originals.followers.append(runner.follow)
    return EvaluationBatch(runner, train, seed, generators)


def _spare(plan: _Plan, train: EnvBatch) -> SingleEnv:
    """One more environment, beside those that are training. A vector that has no copy is lent instead."""
    spare = SingleEnv(lambda: unshared(sources.another(plan.factory)))
    if isinstance(plan.source, VectorEnv):
        try:
            spare.get()
        except UsageError:
            spare = train.single = SingleEnv(None, plan.source)
    return spare


def make_gymnasium(
    env: Any,
    *,
    frame_stack: int = 1,
    env_kwargs: dict[str, Any] | None = None,
    render_mode: str | None = None,
    training: bool = False,
    options: EnvOptions = PLAIN,
) -> gymnasium.Env:
    """One environment, preprocessed as a batch would have it. For an id, it is Gymnasium's own.

    An instance is copied, unless it is wanted for `training`. Of a vector, it is the first environment.
    """
    _check_counts(frame_stack=(frame_stack, 1))
    if isinstance(source := sources.resolve(env), SpacesOnly):
        refuse_to_play()
    frames = atari.frames_to_stack(source, frame_stack, env_kwargs)
    if isinstance(source, VectorEnv) and vector.copyable_part(source) is None:
        return lend(SingleEnv(None, source), frames, render_mode, options)
    factory = factory_for(source, env_kwargs, render_mode)
    made = unshared(source if training and sources.is_instance(source) else factory(), options.exclusive)
    if isinstance(made, VectorEnv):
        return lend(SingleEnv(lambda: made), frames, render_mode, options)
    return _playable(made, frames, render_mode, options)


def lend(single: SingleEnv, frame_stack: int, render_mode: str | None, options: EnvOptions) -> gymnasium.Env:
    """Like `make_gymnasium`, but it is the very environment that `single` holds."""
    return single.lend(lambda env: _playable(env, frame_stack, render_mode, options))


def _playable(env: Any, frame_stack: int, render_mode: str | None, options: EnvOptions) -> gymnasium.Env:
    if isinstance(env, CompiledEnv):
        if render_mode and not has_method(env, "render"):
            raise UsageError(
                f"The compiled {type(env).__name__} cannot be rendered: it has no render(state)."
            )
        adapter, limit = (
            GymnasiumAdapter(as_joint(env, options), options.predates_checks),
            env.max_episode_steps,
        )
        env = gymnasium.wrappers.TimeLimit(adapter, int(limit)) if limit else adapter
    return as_one(env, frame_stack, render_mode, options)


def _check_counts(**counts: tuple[Any, int]) -> None:
    for name, (value, least) in counts.items():
        if not isinstance(value, Integral) or value < least:
            raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def has_compiled_form(source: Any) -> bool:
    """Only the task as Gymnasium registers it has one. A spec that was changed in any way is the user's."""
    if not (isinstance(source, EnvSpec) and source.id in classic_control.BY_ID) or source.kwargs:
        return False
    if predates_record():  # it began with the stand-in, and its checkpoints hold that state
        return str(source.entry_point).startswith("gymnasium.envs.classic_control")
    name, limit = classic_control.REGISTERED[source.id]
    found = source.entry_point, source.max_episode_steps, len(source.additional_wrappers)
    return found == (f"gymnasium.envs.classic_control.{name}", limit, 0)


def _without_adapter(env: Any) -> Any:
    """The CompiledEnv behind a result of `make_gymnasium`: a graph cannot call a graph through Python."""
    adapter = getattr(env, "unwrapped", None)
    if not isinstance(adapter, GymnasiumAdapter):
        return env
    compiled = users_rules(adapter.rules.env)
    inner = env.env if isinstance(env, gymnasium.wrappers.TimeLimit) else env
    if inner is not adapter or time_limit(env) != compiled.max_episode_steps:
        raise UsageError(
            f"Gymnasium's wrappers cannot be trained on top of the compiled {type(compiled).__name__}. "
            "Pass the CompiledEnv itself, and make the change in a subclass."
        )
    return compiled


def _is_compiled(source: Any) -> bool:
    return issubclass(source if isinstance(source, type) else type(source), CompiledEnv)


def factory_for(
    source: Any, env_kwargs: dict[str, Any] | None, render_mode: str | None = None
) -> sources.Factory:
    if not isinstance(source, CompiledEnv):
        source = vector.copyable_part(source) or source
        return sources.factory_of(source, dict(env_kwargs or {}), render_mode)
    if env_kwargs:
        raise UsageError("env_kwargs cannot change an environment that is already made. Pass its class.")
    return lambda: source  # It has no state, so batches can share it.
