"""Two players who take turns: a PettingZoo AECEnv, stepped a move at a time."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from msrl.blocks.envs import sources
from msrl.blocks.envs.agents.joint import JointView, Seat
from msrl.blocks.envs.agents.layout import (
    OBSERVATION,
    PLAYERS,
    REWARD,
    STATUS,
    TRUNCATED,
    joint_spaces,
)
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.host.layers import Slots
from msrl.blocks.envs.host.random_play import allowed_actions
from msrl.blocks.envs.options import EnvOptions
from msrl.blocks.envs.space_record import to_json
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY
from msrl.blocks.envs.spaces.specs import ActionSpec
from msrl.errors import UsageError

#: Keys of a Match's last `info`, whose means are the rates. An episode has only its own seat's.
RATES = tuple(f"{kind}_rate{seat}" for seat in ("", "_first", "_second") for kind in ("win", "loss"))
RANDOM = "random"


class Game(JointView):
    """Only the player to move is active. Its reward is what came since its last move.

    The reward of the whole, which is only reported, is that of the first of `possible_agents`.
    """

    def __init__(self, env: Any, options: EnvOptions) -> None:
        super().__init__(env, options)
        if len(self.names) != 2:
            raise UsageError(
                f"{self.title} has {len(self.names)} players who take turns, and self-play needs two. "
                "For agents that act at once, give a ParallelEnv to IPPO, MAPPO, VDN or QMIX."
            )
        first, second = (list(map(to_json, pair)) for pair in self.spaces.values())
        if first != second:
            raise UsageError(
                f"In self-play one policy takes both seats, so the players of {self.title} need the same "
                f"spaces. They have {' and '.join(map(str, self.spaces.values()))}."
            )
        env.reset(seed=0)
        for name in (
            "agents",
            "agent_selection",
            "terminations",
            "truncations",
            "rewards",
            "_cumulative_rewards",
            "infos",
        ):
            if not hasattr(env, name):
                raise EnvError(f"{self.title}.reset() must set self.{name}, as every AECEnv does.")
        self.seats = self._seats({name: env.infos.get(env.agent_selection) for name in self.names}, options)
        masked = [seat.name for seat in self.seats if seat.masks]
        self.observation_space, self.action_space = joint_spaces(self.spaces, masked, None, takes_turns=True)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        self.env.reset(seed=seed, options=options)
        self.owed = {
            seat.name: seat.number(self.env._cumulative_rewards.get(seat.name, 0)) for seat in self.seats
        }
        entries, is_over = self._look()
        if is_over:
            raise EnvError(f"{self.title} is over before its first move.")
        return {PLAYERS: entries}, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        mover = self.env.agent_selection
        self.env.step(action[mover])
        self.owed[mover] = 0.0
        for seat in self.seats:
            self.owed[seat.name] += seat.number(self.env.rewards.get(seat.name, 0))
        entries, is_over = self._look()
        truncated = is_over and any(entries[name][STATUS][TRUNCATED] > 0 for name in self.names)
        info = self._final_info(self.env.infos) if is_over else {}
        reward = float(entries[self.names[0]][STATUS][REWARD])
        return {PLAYERS: entries}, reward, is_over and not truncated, truncated, info

    def _look(self) -> tuple[dict[Any, Any], bool]:
        """The entries of the player to move and of any who have just ended, and whether both have ended."""
        env, entries, going = self.env, {}, 0
        for seat in self.seats:
            name = seat.name
            is_listed = name in env.agents
            has_ended = is_listed and bool(env.terminations[name] or env.truncations[name])
            entries[name] = self._entry(seat) if has_ended else seat.absent()
            going += is_listed and not has_ended
        if not len(env.agents):
            raise EnvError(
                f"{self.title} emptied self.agents in a move, so no player learns how the game ended. Set "
                "their terminations, and leave the rest to _was_dead_step."
            )
        if going and len(env.agents) > going:
            env.step(None)  # the turn of a player that has ended, which takes it out
            if len(env.agents) > going:
                raise EnvError(
                    f"{self.title}: a player that has ended must be selected next, and leave then."
                )
        if env.agent_selection not in self.names:
            raise EnvError(f"{self.title} selects {env.agent_selection!r}, who is not in possible_agents.")
        for seat in self.seats:
            if going and seat.name == env.agent_selection:
                entries[seat.name] = self._entry(seat)
        return entries, going == 0

    def _entry(self, seat: Seat) -> dict[str, Any]:
        env, name = self.env, seat.name
        flags = bool(env.terminations[name]), bool(env.truncations[name])
        reward = env._cumulative_rewards[name]  # what `last()` gives
        if abs(seat.number(reward) - self.owed[name]) > 1e-4 * (1 + abs(self.owed[name])):
            raise EnvError(
                f"{seat.title} gets {reward} from last(), but self.rewards gave it {self.owed[name]:g} "
                "since its last move. Each step must set self._cumulative_rewards[mover] = 0, then "
                "self.rewards for this step alone, and then call self._accumulate_rewards()."
            )
        return seat.present(env.observe(name), env.infos.get(name), False, reward, flags[0], flags[1])


#: Called with a generator before each game. Its result takes an observation and any mask in `info` to a move.
Opponent = Callable[[np.random.Generator], Callable[..., Any]]


class Match(Game, Slots):
    """A Game against `opponent`, where None moves at random. The policy has the first move in even episodes.

    The last reward is 1 if the policy's return is the higher one, -1 if it is the lower, and 0 for a draw.
    """

    def __init__(self, env: Any, options: EnvOptions) -> None:
        super().__init__(env, options)
        self.opponent: Opponent | None = None
        if (named := options.eval_opponent) != RANDOM:
            self.opponent = lambda rng: function_named(named) if names_a_function(named) else _needs_an_agent
        self._actions, self._goes_second = ActionSpec.of(self.seats[0].actions), False

    def deal(self, episode: int) -> None:
        self._goes_second = episode % 2 == 1

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        if seed is not None:  # unlike the game's own draws from that seed
            self.np_random = np.random.default_rng([seed, 1])
        self._seen, info = super().reset(seed=seed, options=options)
        by_turn = sorted(self.seats, key=lambda seat: seat.name != self.env.agent_selection)
        self._other, self._lead = by_turn[not self._goes_second], 0.0
        self._move = self.opponent and self.opponent(self.np_random)
        self._count()
        return self._seen, info

    def _count(self) -> None:
        for name, entry in self._seen[PLAYERS].items():
            self._lead += entry[STATUS][REWARD] * (-1 if name == self._other.name else 1)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if self.env.agent_selection == self._other.name:
            action = {self._other.name: self._opponents_move()}
        self._seen, _, terminated, truncated, info = super().step(action)
        self._count()
        if not (terminated or truncated):
            return self._seen, 0.0, False, False, info
        outcome = float(np.sign(round(self._lead, 9)))
        for seat in ("", "_second" if self._goes_second else "_first"):
            info |= {f"win_rate{seat}": outcome > 0, f"loss_rate{seat}": outcome < 0}
        return self._seen, outcome, terminated, truncated, info

    def _opponents_move(self) -> Any:
        seat = self._other
        entry = self._seen[PLAYERS][seat.name]
        allowed = entry[MASK_KEY]
        if self._move is None:
            return self._actions.decode(allowed_actions(self._actions, allowed[None], self.np_random)[0])
        seen = [entry[OBSERVATION], *([allowed.astype(np.int8)] if seat.masks == "info" else [])]
        try:
            move = self._move(*seen)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # within the function
                raise
            takes = "the observation and the mask" if seen[1:] else "the observation alone"
            raise UsageError(f"In {self.title}, an opponent must take {takes}: {error}") from None
        if self._actions.kind == "discrete":
            is_member = isinstance(move, int | np.integer) and move in seat.actions
            if not (is_member and allowed[move - seat.actions.start]):  # type: ignore[attr-defined]
                raise UsageError(f"The opponent chose {move!r:.60}, which is no legal move here.")
        return move


def names_a_function(opponent: str) -> bool:
    """Or else it is "random", or a run's folder."""
    where, _, name = opponent.rpartition(":")
    return bool(where) and name.isidentifier()


def function_named(text: str) -> Callable[..., Any]:
    if (where := text.rpartition(":")[0]).endswith(".py") and not os.path.isfile(where):
        raise UsageError(f"The opponent {text!r} is in the file {where}, which does not exist.")
    if not callable(function := sources.attribute(text)):
        raise UsageError(f"The opponent {text} must be a function from an observation to a move.")
    return function


def require_opponent(name: str) -> None:
    if names_a_function(name):
        function_named(name)
    elif name != RANDOM and not os.path.isdir(name):
        raise UsageError(
            f"An opponent is random, file.py:function or a run's folder. There is no folder {name}."
        )


def opponent_name(given: Any) -> Any:
    """The setting `eval_opponent`, with a path that holds in any folder."""
    if not isinstance(given, str | os.PathLike) or (text := os.fspath(given)).lower() in ("", RANDOM):
        return given.lower() if isinstance(given, str) else given
    is_module = names_a_function(text) and not text.rpartition(":")[0].endswith(".py")
    return text if is_module else os.path.abspath(os.path.expanduser(text))


def _needs_an_agent(*_: Any) -> Any:
    raise UsageError("Only an Agent can load a run as its opponent. Give a Trainer file.py:function.")
