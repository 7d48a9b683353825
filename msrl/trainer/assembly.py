"""Puts a run together from the parts that an algorithm names: environments, actor, learner and buffer."""

import contextlib
from typing import Any

from msrl.blocks import cluster
from msrl.blocks.commander import Commander
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.envs.host.generators import GlobalGenerators, seed_globals
from msrl.blocks.modes import in_mode
from msrl.blocks.policy import PolicyState
from msrl.blocks.random import seed_sequence
from msrl.blocks.schema import FieldError, Schema
from msrl.engine.jit import dry_run
from msrl.trainer.environments import open_environments, usable_actions
from msrl.trainer.handler import MSRL, Actor


def assemble(algorithm: Any, env: Any, s: Any, seed: int, model: Any, eval_env: Any) -> MSRL:
    """The handler for `algorithm`, a subclass of Algorithm. After an error, no environment stays open."""
    cluster.join()
    with contextlib.ExitStack() as on_error:
        train_env, eval_env, s = open_environments(algorithm, env, eval_env, s, seed, model, on_error)
        setup = algorithm.setup_class(s, train_env, seed, model, algorithm.orthogonal_weights)
        setup.actions = usable_actions(setup.actions, s)
        setup.schema = Schema(train_env, algorithm.step_fields(setup))
        buffer = algorithm.make_buffer(train_env, setup)
        generators = GlobalGenerators()  # MindSpore's own layers draw their first weights from NumPy's
        with generators:
            seed_globals(int(seed_sequence(seed, "layers").generate_state(1)[0]))
            policy = algorithm.make_policy(setup)
        actor = Actor(policy, Commander(**s.schedules()), setup.random("explore"), setup.schema)
        for shape in policy.usual_draws(train_env.n_envs):
            actor.random.draw_ahead(shape)
        state = policy.exploring_state(setup)
        _check_added_fields(algorithm, actor, state, train_env)
        setup.for_learner = True
        with generators:
            learner = algorithm.learner_for(s)(in_mode(policy, training=True), setup)
        if setup.masks is not None:
            learner.dropout_masks = setup.masks  # so that checkpoints hold it
        setup.check_models_used()
        setup.check_layers()
        setup.check_optimizers(learner)
        on_error.pop_all()
    parts: Any = {"env": train_env, "eval_env": eval_env, "actor": actor, "learner": learner}
    return MSRL(**parts, buffer=buffer, settings=s, seed=seed, schema=setup.schema, policy_state=state)


def _check_added_fields(algorithm: Any, actor: Actor, state: PolicyState, env: EnvBatch) -> None:
    """Refuse a policy now if it does not fill the fields that were declared for it. Nothing is computed."""
    for phase in algorithm.phases if len(actor.fields) > 1 else ():
        try:
            dry_run(lambda phase: actor(phase, env.obs, *state(env.first)), phase)
        except FieldError:
            raise
        except Exception:
            return  # the eager engine may run it yet, and the others report it at the first call
