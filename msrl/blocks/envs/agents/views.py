"""Recognising an environment with several agents, without importing PettingZoo."""

from typing import Any

from gymnasium.spaces import Tuple

from msrl.blocks.envs.agents.games import Game, Match
from msrl.blocks.envs.agents.joint import JointView
from msrl.blocks.envs.agents.parallel import ParallelView, TupleAgents
from msrl.blocks.envs.host.layers import class_names
from msrl.blocks.envs.options import EnvOptions


def takes_turns(env: Any) -> bool:
    return "pettingzoo.utils.env.AECEnv" in class_names(env)


def is_parallel(env: Any) -> bool:
    """Also of a class that keeps the API without deriving from ParallelEnv."""
    if "pettingzoo.utils.env.ParallelEnv" in class_names(env):
        return True
    return not takes_turns(env) and callable(getattr(env, "action_space", None))


def can_be_parallel(env: Any) -> bool:
    """Whether its agents only seem to take turns."""
    return takes_turns(env) and bool(getattr(env, "metadata", {}).get("is_parallelizable"))


def has_tuple_spaces(env: Any) -> bool:
    spaces: list[Any] = [getattr(env, key, None) for key in ("observation_space", "action_space")]
    return all(isinstance(space, Tuple) for space in spaces) and len(spaces[0]) == len(spaces[1]) > 1


def joint_view(env: Any, options: EnvOptions, training: bool) -> JointView | None:
    """`env` as one environment with joint spaces, or None if it has a single agent."""
    if options.several_agents and can_be_parallel(env):
        from pettingzoo.utils.conversions import aec_to_parallel

        env = aec_to_parallel(env)
    elif options.several_agents and has_tuple_spaces(env):
        env = TupleAgents(env)
    if takes_turns(env):
        return (Game if training else Match)(env, options)
    return ParallelView(env, options) if is_parallel(env) else None
