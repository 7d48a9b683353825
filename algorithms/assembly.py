"""Puts a run together from the parts that an algorithm names: environments, actor, learner and buffer."""

import contextlib
import copy
from typing import Any

from msrl.algorithms.environments import open_environments, usable_actions
from msrl.algorithms.parts import AlgorithmSettings, Setup
from msrl.blocks import cluster
from msrl.blocks.commander import Commander
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.envs.generators import GlobalGenerators, seed_globals
from msrl.blocks.modes import in_mode
from msrl.blocks.random import seed_sequence
from msrl.blocks.schema import Schema, check_fields, expecting
from msrl.trainer.handler import MSRL, Actor


def assemble(
    algorithm: Any, env: Any, s: AlgorithmSettings, seed: int, model: Any, eval_env: Any = None
) -> MSRL:
    """The handler for `algorithm`, a subclass of Algorithm. After an error, no environment stays open."""
    cluster.join()
    with contextlib.ExitStack() as on_error:
        train_env, eval_env = open_environments(algorithm, env, eval_env, s, seed, on_error)
        if train_env.n_envs != s.n_envs:  # a vector environment's own number
            s = s.resolve(s, {"n_envs": train_env.n_envs})
        setup = Setup(s, train_env, seed, model, algorithm.orthogonal_weights)
        setup.actions = usable_actions(setup.actions, s)
        setup.schema = Schema(train_env, algorithm.step_fields(setup))
        buffer = algorithm.make_buffer(train_env, setup)
        generators = GlobalGenerators()  # MindSpore's own layers draw their first weights from NumPy's
        with generators:
            seed_globals(int(seed_sequence(seed, "layers").generate_state(1)[0]))
            policy = algorithm.make_policy(setup)
        actor = Actor(policy, Commander(**s.schedules()), setup.random("explore"))
        for shape in policy.usual_draws(train_env.n_envs):
            actor.random.draw_ahead(shape)
        _check_policy(algorithm, actor, train_env, setup)
        setup.for_learner = True
        with generators:
            learner = algorithm.learner_class(in_mode(policy, training=True), setup)
        if setup.masks is not None:
            learner.dropout_masks = setup.masks  # so that checkpoints hold it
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
