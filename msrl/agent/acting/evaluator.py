"""Scoring policies on episodes of their own, apart from training."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from msrl.agent.acting.episodes import Episode, score, seeded_globals
from msrl.agent.acting.function_policy import FunctionPolicy, plain_env
from msrl.agent.acting.opponents import match_in, opponent_for
from msrl.agent.acting.predictor import Predictor
from msrl.agent.acting.statistics import STATISTICS, game_statistics, interval
from msrl.blocks.envs.adapter import GymnasiumAdapter
from msrl.blocks.envs.host.layers import Slots, innermost, layers
from msrl.blocks.envs.host.protocol import name_of
from msrl.blocks.envs.sources import another
from msrl.blocks.random import seed_sequence
from msrl.errors import UsageError, flag, suggestion, whole_number


@dataclass(frozen=True)
class EvalResult:
    """The lists have an entry for each episode. `outputs[i][name]` has a row for each step of episode i."""

    name: str
    eval_value: float  # the mean return
    eval_value_std: float  # the standard deviation of the returns
    stats: dict[str, Any]
    returns: list[float] = field(repr=False)
    lengths: list[int] = field(repr=False)
    seeds: list[int] = field(repr=False)  # what `reset` was given
    outputs: list[dict[str, np.ndarray]] = field(repr=False)
    videos: list[Path] = field(default_factory=list)
    env: str = ""  # its name, with any env_kwargs

    def __sub__(self, baseline: "EvalResult") -> "Comparison":
        """The paired difference, for two results of one evaluator."""
        if self.seeds != baseline.seeds:
            raise UsageError("These results are of other episodes. Score both with one Evaluator.")
        if self.env != baseline.env:
            raise UsageError(
                f"These results are from {self.env} and from {baseline.env}. To play both in one, "
                "call evaluator.compare(agent, baseline)."
            )
        differences = np.subtract(self.returns, baseline.returns)
        return Comparison(float(differences.mean()), interval(differences), self, baseline)


@dataclass(frozen=True)
class Comparison:
    """By how much a policy's return exceeds a baseline's, episode by episode. It prints as one line."""

    difference: float  # the mean
    ci95: list[float] | None  # Student's interval for it; None for a single episode
    result: EvalResult = field(repr=False)
    baseline: EvalResult = field(repr=False)

    def __str__(self) -> str:
        within = f" (95%: {self.ci95[0]:+.4g} to {self.ci95[1]:+.4g})" if self.ci95 else ""
        return (
            f"{self.result.eval_value:.4g} against {self.baseline.eval_value:.4g} "
            f"over {len(self.result.seeds)} episodes: {self.difference:+.4g}{within}"
        )


def _names(given: str | Iterable[str] | None) -> list[str]:
    return (
        [str(name) for name in given] if isinstance(given, list | tuple | set) else [str(given)] * bool(given)
    )


def episode_seeds(seed: int, stream: str, count: int) -> list[int]:
    """The seeds of the first `count` episodes of a named stream."""
    return seed_sequence(seed, f"evaluator {stream}").generate_state(count).tolist()


class Evaluator:
    """Plays the same `episodes` with each policy that it is given. They follow from `name` and `seed`.

    `env` replaces the policy's evaluation environment. `stats` is "rewards", "winrate", a list of them or
    None. `outputs` names what to keep of each step, out of the policy's `output_names`; a function
    has only "action". Unless `deterministic`, actions are sampled, with draws that follow from the
    episode's seed.

    In a game, the policy moves first in every other episode, and a return is 1, 0 or -1 for a win, a draw or
    a loss. `opponent` replaces the run's `eval_opponent`; it may also be a function or a policy.
    """

    def __init__(
        self,
        name: str = "eval",
        env: Any = None,
        *,
        episodes: int = 10,
        n_envs: int = 4,
        seed: int = 0,
        stats: str | Iterable[str] | None = "rewards",
        outputs: str | Iterable[str] | None = None,
        deterministic: bool = True,
        opponent: Any = None,
    ) -> None:
        self.name, self.env, self.opponent = str(name), env, opponent
        self.episodes = whole_number("The number of episodes", episodes, least=1)
        self.n_envs = min(whole_number("The number of environments", n_envs, least=1), self.episodes)
        self.seed = whole_number("seed", seed)
        self.outputs, self.deterministic = _names(outputs), flag("deterministic", deterministic)
        chosen = [each.lower() for each in _names(stats) if each.lower() != "none"]
        for unknown in (each for each in chosen if each not in STATISTICS):
            raise UsageError(
                f"There is no statistic {unknown!r}. {suggestion(unknown, [*STATISTICS, 'none'])}"
            )
        self._statistics = [STATISTICS[each]() for each in dict.fromkeys(chosen)]

    def run(self, policy: Predictor | Callable[..., Any], env: Any = None) -> EvalResult:
        """Score an agent, its `best`, what `load_policy` gave, or a function from observation to action.

        `env` replaces the evaluator's. A function needs one of the two. Nothing changes in an agent.
        """
        return self._run(policy, self.env if env is None else env, policy)

    def compare(self, policy: Any, baseline: Any, env: Any = None) -> "Comparison":
        """Score both on the same episodes. A function plays where the other does, and sees what that sees."""
        host = policy if _is_trained(policy) else baseline
        env = self.env if env is None else env
        result = self._run(policy, env, host)
        return result - self._run(baseline, env, baseline if _is_trained(baseline) else host)

    def _run(self, policy: Any, env: Any, host: Any) -> EvalResult:
        """The environment is made as `host` has it, if that is a trained policy."""
        if not (_is_trained(policy) or callable(policy)):
            raise UsageError(
                f"An evaluator runs an agent, a loaded policy or a function, not {policy!r:.60}."
            )
        seeds = episode_seeds(self.seed, self.name, self.episodes)
        with ExitStack() as stack:
            with seeded_globals(seeds[0]):
                envs = self._open(env, host, stack)
            predictor = policy if _is_trained(policy) else FunctionPolicy(policy, envs[0], host)
            arguments = host._policy_envs.arguments_in(env) if _is_trained(host) else None
            return replace(self._score(predictor, envs, seeds), env=f"{name_of(envs[0])}{arguments or ''}")

    def _open(self, given: Any, host: Any, stack: ExitStack) -> list[Any]:
        n_envs = self.n_envs
        if given is not None:
            make = partial(host._policy_envs.named, given, None) if _is_trained(host) else plain_env(given)
        elif _is_trained(host):
            make = partial(host._policy_envs.for_scoring, None)
            # A test set may move on at each reset, and several would all begin with its first episode.
            n_envs = 1 if host._environment.for_evaluation else n_envs
        else:
            raise UsageError("A function has no environment of its own. Give one: run(function, env=...).")
        envs = [stack.enter_context(make())]
        while len(envs) < n_envs and _may_have_company(envs[0]):
            env = stack.enter_context(another(make))
            if innermost(env) is innermost(envs[0]):  # there is only that one
                break
            envs.append(env)
        return envs

    def _score(self, predictor: Any, envs: list[Any], seeds: list[int]) -> EvalResult:
        outputs = [name for name in self.outputs if name == "action" or _is_trained(predictor)]
        for unknown in (name for name in outputs if name not in predictor.output_names):
            raise UsageError(
                f"This policy has no output {unknown!r}. {suggestion(unknown, predictor.output_names)}"
            )
        if self.opponent is not None:
            self._seat_opponent(predictor, envs[0])
        result = self.summarize(
            score(predictor, envs, seeds, outputs=outputs, deterministic=self.deterministic)
        )
        if predictor.agents and self._statistics:
            is_game = predictor.agents.takes_turns
            result.stats.update(
                game_statistics(result.returns)
                if is_game
                else {"return_of": predictor.settings.reported_return}
            )
        return result

    def _seat_opponent(self, predictor: Predictor, env: Any) -> None:
        if (match := match_in(env)) is None:
            raise UsageError("An opponent is for a game of two who take turns, and this policy plays none.")
        spaces = predictor.observation_spec.space, predictor.action_spec.space
        match.opponent = opponent_for(self.opponent, spaces, self.deterministic)

    def summarize(self, episodes: list[Episode], videos: Iterable[Path] = ()) -> EvalResult:
        returns, lengths = [each.total for each in episodes], [each.length for each in episodes]
        stats = {key: value for each in self._statistics for key, value in each(returns, lengths).items()}
        outputs = [{name: _rows(values) for name, values in each.outputs.items()} for each in episodes]
        mean, spread = float(np.mean(returns)), float(np.std(returns))
        seeds = [each.seed for each in episodes]
        return EvalResult(self.name, mean, spread, stats, returns, lengths, seeds, outputs, list(videos))


def _is_trained(policy: Any) -> bool:
    return hasattr(policy, "outputs_for")


def _may_have_company(env: Any) -> bool:
    """Each adapter would compile anew, and each slot of a vector would bring a whole vector."""
    return not any(isinstance(layer, GymnasiumAdapter | Slots) for layer in layers(env))


def _rows(values: list[Any]) -> np.ndarray:
    nested = isinstance(values[0], tuple | dict)
    return np.fromiter(values, object) if nested else np.array(values)
