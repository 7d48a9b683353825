"""Who a policy plays against in a game."""

import functools
from collections.abc import Callable
from typing import Any

import msrl
from msrl.blocks.envs.agents.games import RANDOM, Match, Opponent, function_named, names_a_function
from msrl.blocks.envs.host.layers import layers
from msrl.blocks.envs.space_record import require_same
from msrl.errors import UsageError


def match_in(env: Any) -> Match | None:
    return next((layer for layer in layers(env) if isinstance(layer, Match)), None)


def opponent_for(given: Any, spaces: Any, deterministic: bool = True) -> Opponent | None:
    """`given` is "random", a function or its name, a policy, or a run's folder, opened when needed."""
    if isinstance(given, str) and given == RANDOM:
        return None
    if isinstance(given, str) and names_a_function(given):
        return lambda rng: function_named(given)
    if callable(given):
        return lambda rng: given

    @functools.cache
    def policy() -> Any:
        found = given if hasattr(given, "outputs_for") else msrl.load_policy(given)
        if found.agents is None or not found.agents.takes_turns:
            raise UsageError(f"The opponent {found!r} was not trained on a game.")
        require_same((found.observation_spec.space, found.action_spec.space), spaces, found.settings)
        return found

    def begin(rng: Any) -> Callable[..., Any]:
        def move(*seen: Any) -> Any:
            return policy().act(policy().whole_row(*seen), None, None if deterministic else rng)[0]

        return move

    return begin
