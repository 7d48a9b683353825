"""Playing seeded episodes in Gymnasium environments, from Python."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np

from msrl.agent.acting.function_policy import FunctionPolicy
from msrl.agent.acting.predictor import Predictor
from msrl.blocks.envs.errors import EnvError, EnvWarning
from msrl.blocks.envs.host import protocol
from msrl.blocks.envs.host.generators import GlobalGenerators, InnerGenerators, seed_globals
from msrl.blocks.envs.host.slots import slots_of
from msrl.blocks.envs.host.wrappers.returns import RAW_REWARD, hidden_returns
from msrl.blocks.envs.spaces.encoder import Encoder
from msrl.blocks.random import seed_sequence
from msrl.errors import UsageError


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Make environments within this, so that what they draw from global generators follows from `seed`."""
    with GlobalGenerators():
        seed_globals(seed + 1)  # unlike the episode of that seed
        yield


@dataclass
class Episode:
    seed: int
    number: int = 0  # which decides its slot in a vector
    total: float = 0.0
    length: int = 0
    was_cut: bool = False  # by a limit that is not the environment's
    outputs: dict[str, list[Any]] = field(default_factory=dict)  # of the policy, at each step


class _Runner:
    """One environment and the episodes that it has yet to play. `episode` is None once they are done.

    `observations` and `state` have a row for the episode, and then one for each other slot of a vector.
    `seen` is the episode's last observation and info, as the environment gave them.
    """

    def __init__(self, predictor: Any, env: gymnasium.Env, episodes: list[Episode], limit: int | None):
        self.predictor, self.env, self.waiting, self.limit = predictor, env, iter(episodes), limit
        self.slots = slots_of(env)
        self.encoder = Encoder(protocol.name_of(env), predictor.observation_spec, predictor.action_spec)
        self.is_recurrent = getattr(predictor, "state_size", 0) > 0
        self.generators = InnerGenerators()  # so that an episode does not depend on those beside it
        self._begin()

    def _begin(self) -> None:
        self.episode = episode = next(self.waiting, None)
        if self.is_recurrent:
            self.state = np.zeros((1 + self.slots.companions, self.predictor.state_size), np.float32)
        if episode:
            self.slots.deal(episode.number)
            episode.seed = self.slots.usable_seed(episode.seed)
            self.own_limit = protocol.time_limit(self.env)
            self.rng = np.random.default_rng(seed_sequence(episode.seed, "sampled actions"))
            with self.generators:
                seed_globals(episode.seed)
                self.seen = protocol.reset(self.env, seed=episode.seed)
            self._see(self.encoder.first(*self.seen))

    def _see(self, observation: np.ndarray) -> None:
        self.observations = observation[None]
        if self.slots.companions:
            others, first = self.slots.companion_observations(self.predictor.observation_spec)
            self.observations = np.concatenate([self.observations, others])
            if self.is_recurrent:
                self.state[1:][first] = 0.0

    def step(self, episode: Episode, action: Any, *others: Any) -> None:
        self.slots.give_companions(others)
        try:
            with self.generators:
                observation, reward, terminated, truncated, info = self.env.step(action)
        except (TypeError, ValueError) as error:
            protocol.explain_failed_step(self.env, error)
            raise
        reward = info.get(RAW_REWARD, reward) if isinstance(info, Mapping) else reward
        episode.total += float(np.asarray(reward).item())
        episode.length += 1
        if not math.isfinite(episode.total):
            raise EnvError(f"{protocol.name_of(self.env)}: The reward is {reward}.")
        limit = min(self.own_limit or self.predictor.settings.eval_max_steps, self.limit or math.inf)
        episode.was_cut = not (terminated or truncated) and episode.length >= limit
        if terminated or truncated or episode.was_cut:
            self._begin()
        else:
            self.seen = observation, info
            self._see(self.encoder.following(observation, info, ended=False))


def _outputs(predictor: Predictor, runners: list[_Runner], **more: Any) -> dict[str, np.ndarray]:
    if runners[0].is_recurrent:
        more["state"] = np.concatenate([runner.state for runner in runners])
    return predictor.outputs_for(np.concatenate([runner.observations for runner in runners]), **more)


def _play_side_by_side(predictor: Predictor, runners: list[_Runner], deterministic: bool) -> None:
    while any(runner.episode for runner in runners):
        if deterministic:  # a runner that is done keeps its row, since another size would compile again
            results = _outputs(predictor, runners)
        for place, runner in enumerate(runners):
            if episode := runner.episode:
                if not deterministic:  # alone, so that its draws follow from the episode's seed
                    results, place = _outputs(predictor, [runner], rng=runner.rng), 0
                width = len(runner.observations)
                rows = slice(place * width, (place + 1) * width)
                if runner.is_recurrent:
                    runner.state = results["next_state"][rows].copy()
                for name, values in episode.outputs.items():
                    value = results[name][rows.start]
                    values.append(predictor.action_spec.decode(value) if name == "action" else value)
                runner.step(episode, *map(predictor.action_spec.decode, results["action"][rows]))


def _play_in_turn(policy: FunctionPolicy, runners: list[_Runner]) -> None:
    """An episode at a time, since a function may remember what it has seen."""
    for runner in runners:
        while episode := runner.episode:
            if not episode.length:
                policy.begin(episode.seed)
            action = policy.act(*runner.seen)
            for values in episode.outputs.values():
                values.append(action)
            runner.step(episode, *[action] * len(runner.observations))


def play(
    predictor: Predictor | FunctionPolicy,
    envs: Sequence[gymnasium.Env],
    seeds: Sequence[int],
    outputs: Sequence[str] = (),
    limit: int | None = None,
    deterministic: bool = True,
    first: int = 0,
) -> list[Episode]:
    """An episode for each seed, numbered from `first`, keeping the policy's `outputs`.

    One is cut after `limit` steps, and without a time limit after `eval_max_steps`, so that none is endless.
    The episodes are dealt to the environments beforehand. Taking the first to end would favour short ones.
    """
    episodes = [
        Episode(int(seed), number, outputs={name: [] for name in outputs})
        for number, seed in enumerate(seeds, first)
    ]
    with GlobalGenerators():
        runners = [_Runner(predictor, env, episodes[i :: len(envs)], limit) for i, env in enumerate(envs)]
        if isinstance(predictor, FunctionPolicy):
            _play_in_turn(predictor, runners)
        else:
            _play_side_by_side(predictor, runners, deterministic)
    return episodes


def score(
    predictor: Predictor | FunctionPolicy, envs: Sequence[gymnasium.Env], seeds: Sequence[int], **how: Any
) -> list[Episode]:
    """`play`, for returns that will be reported."""
    if predictor.settings.raw_returns and (advice := hidden_returns(envs[0])):
        raise UsageError(advice)
    episodes = play(predictor, envs, seeds, **how)
    if cut := [episode for episode in episodes if episode.was_cut]:
        warnings.warn(
            f"{len(cut)} of {len(episodes)} episodes of {protocol.name_of(envs[0])} had not ended after "
            f"{cut[0].length:,} steps, and count with their return so far. "
            "If they would end, raise eval_max_steps.",
            EnvWarning,
            stacklevel=1,
        )
    return episodes
