"""Makes an algorithm's environments, and refuses or warns where it would take them wrongly."""

import contextlib
import dataclasses
import warnings
from typing import Any

import numpy as np

from msrl.blocks import cluster
from msrl.blocks.bounds import may_be_nominal
from msrl.blocks.envs.agents.games import RANDOM, require_opponent
from msrl.blocks.envs.agents.layout import Agents
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.envs.errors import EnvWarning
from msrl.blocks.envs.make import make_envs, make_eval_envs
from msrl.blocks.envs.options import EnvOptions
from msrl.blocks.envs.sources import is_instance
from msrl.blocks.envs.space_record import require_same
from msrl.blocks.envs.spaces.specs import ActionSpec, ObservationSpec
from msrl.blocks.migrations import predates_checks, predates_record, stored_run
from msrl.errors import UsageError

_GAMES = 100  # in an evaluation, since ten would hardly tell two policies apart
BOUNDS_ADVICE = "Set action_limit to the size of the largest useful action, or to null if all are useful."


def open_environments(
    algorithm: Any, env: Any, eval_env: Any, s: Any, seed: int, model: Any, release: contextlib.ExitStack
) -> tuple[EnvBatch, EnvBatch, Any]:
    """The batches for training and for evaluation, and the settings with what follows from those.

    `release` gets the calls that close them.
    """
    run = stored_run.get()
    options = EnvOptions.of(s, run.spaces if run else None, predates_checks=predates_checks())
    how: Any = {"backend": s.env_backend, "frame_stack": s.frame_stack, "env_kwargs": s.env_kwargs}
    train = make_envs(
        env, s.n_envs, cluster.worker_seed(seed), "train", workers=s.env_workers, options=options, **how
    )
    release.callback(train.close)
    check_agents(algorithm, train.agents, s)
    if implied := _implied_settings(train, s, model):
        s = s.resolve(s.model_dump(exclude_unset=True), implied)
    spaces, masked = train.policy_spaces(), train.observation_spec.mask_size > 0
    if run and run.spaces:
        require_same(run.spaces, train.given_spaces(), s, masked)
    _check_statistics(train)
    _check_returns(train)
    if not train.compiled:
        train.runner.needs_final_masks = s.needs_final_masks
    if s.info_keys and not train.has_info:
        raise UsageError("info_keys is set, but this compiled environment has no info. Leave it out.")
    check_actions(algorithm, train.action_spec, s, train.agents)
    if s.float_images and train.observation_spec.images == ObservationSpec.of(spaces[0]).images:
        raise UsageError(f"float_images is set, but {spaces[0]} has no such image, of 8x8 or more.")
    if run is None:
        cautions = image_cautions(train.observation_spec, s)
        for text in cautions + _action_cautions(algorithm, train.action_spec, s):
            warnings.warn(text, EnvWarning, stacklevel=1)

    is_given = eval_env is not None and (is_instance(eval_env) or eval_env != env)
    if is_given:
        how["env_kwargs"] = None  # they may well name the training data
    evaluation = make_eval_envs(
        eval_env if is_given else env,
        train,
        s.eval_episodes,
        seed,
        options,
        is_given=is_given,
        max_steps=s.eval_max_steps,
        **how,
    )
    release.callback(evaluation.close)
    if is_given:
        require_same(spaces, evaluation.given_spaces(), s, masked)
        if evaluation.observation_spec.mask_size != train.observation_spec.mask_size:
            raise UsageError("env and eval_env must both give action masks, or neither.")
        _check_statistics(evaluation)
        _check_returns(evaluation)
    return train, evaluation, s


def _implied_settings(train: EnvBatch, s: Any, model: Any) -> dict[str, Any]:
    defaults = s.defaults_for(train, model) | ({"eval_episodes": _GAMES} if train.is_game else {})
    implied = {key: value for key, value in defaults.items() if key not in s.model_fields_set}
    if train.n_envs != s.n_envs:  # a vector's own number
        implied["n_envs"] = train.n_envs
    return implied


def check_agents(algorithm: Any, agents: Agents | None, s: Any) -> None:
    """Refuse an algorithm that is for another number of agents."""
    name = algorithm.__name__.removesuffix("Trainer")
    if s.eval_opponent != RANDOM and stored_run.get() is None:  # a stored run may never need it again
        if not (agents and agents.takes_turns):
            raise UsageError(
                "eval_opponent is for a game of two who take turns, and this environment is none."
            )
        require_opponent(s.eval_opponent)
    if agents is None:
        if s.several_agents:
            raise UsageError(
                f"{name} is for several agents, and this environment has one. Use PPO or DQN, or give it a "
                "PettingZoo ParallelEnv."
            )
    elif not agents.takes_turns:
        if not s.several_agents:
            raise UsageError(
                f"{name} is for one agent, and this environment has {agents.count} that act at once. "
                "Use IPPO, MAPPO, VDN or QMIX."
            )
    elif not s.plays_games:
        raise UsageError(
            f"{name} does not serve players who take turns. PPO learns such a game by self-play."
        )
    elif s.recurrent or s.use_sde:
        raise UsageError("Self-play takes neither recurrent nor use_sde. Leave them out.")


def statistics_advice(wrapper: str) -> str:
    return (
        f"{wrapper} keeps its statistics in each copy of the environment, so evaluation, a resumed run and "
        "an exported policy would see other numbers than training did. Remove the wrapper, and set "
        "normalize_observations: true, which keeps them in the policy."
    )


def _check_statistics(batch: EnvBatch) -> None:
    if batch.compiled or not (wrapper := batch.runner.running_statistics):
        return
    if not predates_record():
        raise UsageError(statistics_advice(wrapper))
    warnings.warn(f"{statistics_advice(wrapper)} This run goes on as it began.", EnvWarning, stacklevel=1)


def _check_returns(batch: EnvBatch) -> None:
    if batch.compiled or not (advice := batch.runner.hidden_returns):
        return
    if not predates_checks():
        raise UsageError(advice)
    warnings.warn(
        f"{advice} This run's training goes on reporting them as it began.", EnvWarning, stacklevel=1
    )


def usable_actions(actions: ActionSpec, s: Any) -> ActionSpec:
    """`actions`, within `action_limit` if that is a number."""
    limit = s.action_limit
    if not isinstance(limit, float):
        return actions
    if actions.is_choice.all():
        raise UsageError(f"action_limit is for continuous actions, and these are {actions.space}.")
    limits = np.where(actions.is_choice, np.inf, limit).astype(np.float32)
    low, high = np.maximum(actions.low, -limits), np.minimum(actions.high, limits)
    if ((low >= high) & (actions.low < actions.high)).any():
        raise UsageError(f"action_limit={limit:g} leaves no room in {actions.space}. It counts from 0.")
    return dataclasses.replace(actions, low=low, high=high)


def check_actions(algorithm: Any, given: ActionSpec, s: Any, agents: Agents | None = None) -> None:
    owners = {"this environment's": usable_actions(given, s)}
    if agents:
        owners = {f"{member.name}'s": member.actions for member in agents.members}
    for owner, actions in owners.items():
        if algorithm.serves(actions):
            continue
        unbounded = actions.kind in algorithm.action_kinds
        others = algorithm.alternatives(actions, not algorithm.phases, s.several_agents)
        raise UsageError(
            f"{algorithm.__name__.removesuffix('Trainer')} cannot serve {owner} "
            f"{'unbounded' if unbounded else actions.kind} actions. "
            f"These can: {', '.join(others)}."
            + " Or set action_limit to the size of the largest useful action."
            * unbounded
        )


def image_cautions(observations: ObservationSpec, s: Any) -> list[str]:
    grids = observations.flattened_images() if s.float_images is None else []
    return [
        f"msrl flattens {grid} which is shaped like an image but is not uint8 from 0 to 255. "
        "Set float_images: true to give it a CNN, or false if it is no image."
        for grid in grids[:1]
    ]


def _action_cautions(algorithm: Any, actions: ActionSpec, s: Any) -> list[str]:
    if not algorithm.phases or not may_be_nominal(actions, s.action_limit):
        return []
    name = algorithm.__name__.removesuffix("Trainer")
    stretches = hasattr(s, "log_std_init") and not algorithm.needs_bounds
    way = (
        f"begins with actions of about 1, within {actions.space}"
        if stretches
        else f"explores all of {actions.space}"
    )
    return [f"{name} {way}. {BOUNDS_ADVICE}"]
