"""Puts a run together from the parts that an algorithm names: environments, actor, learner and buffer."""

import contextlib
import copy
from typing import Any

from msrl import algorithms
from msrl.algorithms.parts import AlgorithmSettings, Setup
from msrl.blocks import cluster
from msrl.blocks.bounds import has_bounds
from msrl.blocks.commander import Commander
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.envs.make import make_envs
from msrl.blocks.envs.spaces import ActionSpec
from msrl.blocks.schema import Schema, check_fields, expecting
from msrl.errors import UsageError
from msrl.trainer.handler import MSRL, Actor


def assemble(algorithm: Any, env: Any, s: AlgorithmSettings, seed: int, model: Any) -> MSRL:
    """The handler for `algorithm`, a subclass of Algorithm. After an error, no environment stays open."""
    cluster.join()
    how: Any = {"backend": s.env_backend, "frame_stack": s.frame_stack, "env_kwargs": s.env_kwargs}
    with contextlib.ExitStack() as on_error:
        train_env = make_envs(env, s.n_envs, cluster.worker_seed(seed), "train", workers=s.env_workers, **how)
        on_error.callback(train_env.close)
        _check_actions(algorithm, train_env.action_spec)
        eval_env = make_envs(env, s.eval_episodes if train_env.compiled else 1, seed, "eval", **how)
        on_error.callback(eval_env.close)
        setup = Setup(s, train_env, seed, model, algorithm.orthogonal_weights)
        setup.schema = Schema(train_env, algorithm.step_fields(setup))
        buffer = algorithm.make_buffer(train_env, setup)
        policy = algorithm.policy_class(setup)
        actor = Actor(policy, Commander(**s.schedules()), setup.random("explore"))
        for shape in policy.usual_draws(train_env.n_envs):
            actor.random.draw_ahead(shape)
        _check_policy(algorithm, actor, train_env, setup)
        learner = algorithm.learner_class(policy, setup)
        setup.check_models_used()
        on_error.pop_all()
    parts: Any = {"env": train_env, "eval_env": eval_env, "actor": actor, "learner": learner}
    return MSRL(**parts, buffer=buffer, settings=s, seed=seed, schema=setup.schema)


def _check_policy(algorithm: Any, actor: Actor, env: EnvBatch, setup: Setup) -> None:
    """Let a copy of a user's policy act once, eagerly, and compare its fields with the schema."""
    is_built_in = all(kind.__module__.startswith("msrl.") for kind in (algorithm, type(actor.policy)))
    if is_built_in or not algorithm.choose.__module__.startswith("msrl."):  # its own `choose` may add fields
        return
    actor, expected = copy.deepcopy(actor), expecting(setup.schema.filled_by("policy"))
    for method in ["explore"] + ["warm_up"] * hasattr(setup.settings, "learning_starts"):
        try:
            given = getattr(actor.policy, method)(env.obs, actor.random, actor.commander())
        except Exception:
            return  # some code runs only in a graph, and the compiler says best what is wrong with the rest
        check_fields(given, expected, env.n_envs, f"{type(actor.policy).__name__}.{method}")


def _serves(algorithm: Any, actions: ActionSpec) -> bool:
    if actions.kind not in algorithm.action_kinds:
        return False
    return not algorithm.needs_bounds or bool(has_bounds(actions.low, actions.high).all())


def _check_actions(algorithm: Any, actions: ActionSpec) -> None:
    if not _serves(algorithm, actions):
        able = [name for name in algorithms.NAMES if _serves(algorithms.trainer_class(name), actions)]
        kind = "unbounded" if actions.kind in algorithm.action_kinds else actions.kind
        raise UsageError(
            f"{algorithm.__name__.removesuffix('Trainer')} cannot serve this environment's {kind} actions. "
            f"These can: {', '.join(able)}."
        )
