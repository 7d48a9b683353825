"""Make environments from whatever names one: an id, a class, a factory or an instance."""

import itertools
from numbers import Integral
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from msrl.blocks.envs import atari, classic_control, sources
from msrl.blocks.envs.adapter import GymnasiumAdapter
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.envs.compiled import CompiledBatch, CompiledEnv
from msrl.blocks.envs.host import HostBatch
from msrl.blocks.envs.prepare import open_runner, prepare, unshared
from msrl.blocks.envs.protocol import describe, time_limit
from msrl.blocks.envs.workers import WorkerPool
from msrl.errors import UsageError, suggestion

__all__ = ["describe", "make_envs", "make_gymnasium"]

_BACKENDS = ("auto", "compiled", "gymnasium")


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
) -> EnvBatch:
    """A batch of `n_envs` environments, whose episodes follow from `seed` and `purpose`.

    An id picks the compiled environment where there is one, unless `backend`, `workers`, `frame_stack` or
    `env_kwargs` asks for Gymnasium's. An instance is itself the first environment of the purpose "train",
    and is left open; every other one is a copy.
    """
    _check_counts(n_envs=(n_envs, 1), seed=(seed, 0), env_workers=(workers, 0), frame_stack=(frame_stack, 1))
    if backend not in _BACKENDS:
        raise UsageError(f"There is no env_backend {backend!r}. {suggestion(str(backend), _BACKENDS)}")
    asked = {"env_backend='gymnasium'": backend == "gymnasium", "env_workers": workers}
    asked["frame_stack"] = frame_stack > 1
    host_only = [setting for setting, given in asked.items() if given]
    source = _without_adapter(sources.resolve(env))
    if _has_compiled_form(source):
        host_only += ["env_kwargs"] if env_kwargs else []
        source = source if host_only else classic_control.BY_ID[source.id]
    factory = _factory(source, env_kwargs)

    # What a factory makes shows only once it has been called, which is left to the workers if there are any.
    borrowed = source if purpose == "train" and sources.is_instance(source) else None
    first = None
    if _is_compiled(source) or (not workers and not isinstance(source, EnvSpec)):
        first = _without_adapter(factory()) if borrowed is None else borrowed
    if isinstance(first, CompiledEnv):
        if host_only:
            raise UsageError(
                f"{type(first).__name__} is a compiled environment, and {' and '.join(host_only)} "
                "can only be used with Gymnasium's."
            )
        return CompiledBatch(first, int(n_envs), seed, purpose)
    if backend == "compiled":
        reason = f"it rules out {' and '.join(host_only)}" if host_only else f"{env!r:.80} is not compiled"
        raise UsageError(
            f"env_backend is 'compiled', but {reason}. The compiled environments are "
            f"{', '.join(classic_control.BY_ID)} and subclasses of CompiledEnv."
        )

    frame_stack = atari.frames_to_stack(source, frame_stack, env_kwargs)
    runner: Any
    if workers:
        runner = WorkerPool(factory, n_envs, workers, frame_stack)
    else:
        made = itertools.chain([] if first is None else [first], (factory() for _ in itertools.count()))
        runner = open_runner(itertools.islice(made, n_envs), frame_stack, borrowed)
    try:
        return HostBatch(runner, int(n_envs), seed, purpose)
    except BaseException:
        runner.close()
        raise


def make_gymnasium(
    env: Any,
    *,
    frame_stack: int = 1,
    env_kwargs: dict[str, Any] | None = None,
    render_mode: str | None = None,
    training: bool = False,
) -> gymnasium.Env:
    """One environment, preprocessed as a batch would have it. For an id, it is Gymnasium's own.

    An instance is copied, unless it is wanted for `training`.
    """
    _check_counts(frame_stack=(frame_stack, 1))
    source = sources.resolve(env)
    factory = _factory(source, env_kwargs, render_mode)
    made = unshared(source if training and sources.is_instance(source) else factory())
    if isinstance(made, CompiledEnv):
        if render_mode:
            raise UsageError(f"{type(made).__name__} is a compiled environment, which cannot be rendered.")
        adapter, limit = GymnasiumAdapter(made), made.max_episode_steps
        made = gymnasium.wrappers.TimeLimit(adapter, int(limit)) if limit else adapter
    return prepare(made, atari.frames_to_stack(source, frame_stack, env_kwargs), render_mode)


def _check_counts(**counts: tuple[Any, int]) -> None:
    for name, (value, least) in counts.items():
        if not isinstance(value, Integral) or value < least:
            raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def _has_compiled_form(source: Any) -> bool:
    """An id that a user has registered anew is theirs, and has none."""
    return (
        isinstance(source, EnvSpec)
        and source.id in classic_control.BY_ID
        and str(source.entry_point).startswith("gymnasium.envs.classic_control")
        and not source.kwargs
    )


def _without_adapter(env: Any) -> Any:
    """The CompiledEnv behind a result of `make_gymnasium`: a graph cannot call a graph through Python."""
    adapter = getattr(env, "unwrapped", None)
    if not isinstance(adapter, GymnasiumAdapter):
        return env
    compiled = adapter.rules.env
    inner = env.env if isinstance(env, gymnasium.wrappers.TimeLimit) else env
    if inner is not adapter or time_limit(env) != compiled.max_episode_steps:
        raise UsageError(
            f"Gymnasium's wrappers cannot be trained on top of the compiled {type(compiled).__name__}. "
            "Pass the CompiledEnv itself, and make the change in a subclass."
        )
    return compiled


def _is_compiled(source: Any) -> bool:
    return issubclass(source if isinstance(source, type) else type(source), CompiledEnv)


def _factory(
    source: Any, env_kwargs: dict[str, Any] | None, render_mode: str | None = None
) -> sources.Factory:
    if not isinstance(source, CompiledEnv):
        return sources.factory_of(source, dict(env_kwargs or {}), render_mode)
    if env_kwargs:
        raise UsageError("env_kwargs cannot change an environment that is already made. Pass its class.")
    return lambda: source  # It has no state, so batches can share it.
