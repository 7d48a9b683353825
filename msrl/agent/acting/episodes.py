"""Playing seeded episodes in Gymnasium environments, from Python."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np

from msrl.agent.acting.predictor import Predictor
from msrl.blocks.envs import protocol
from msrl.blocks.envs.errors import EnvError, EnvWarning
from msrl.blocks.envs.generators import GlobalGenerators, InnerGenerators, seed_globals
from msrl.blocks.envs.returns import RAW_REWARD
from msrl.blocks.random import seed_sequence


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Make environments within this, so that what they draw from global generators follows from `seed`."""
    with GlobalGenerators():
        seed_globals(seed + 1)  # unlike the episode of that seed
        yield


@dataclass
class Episode:
    seed: int
    total: float = 0.0
    length: int = 0
    outputs: dict[str, list[Any]] = field(default_factory=dict)  # of the policy, at each step


class _Runner:
    """One environment and the episodes that it has yet to play. `episode` is None once they are done."""

    def __init__(self, player: Predictor, env: gymnasium.Env, episodes: list[Episode], limit: int | None):
        self.player, self.env, self.waiting = player, env, iter(episodes)
        self.limit = limit or step_limit(player, env)
        self.is_recurrent = getattr(player, "state_size", 0) > 0
        self.generators = InnerGenerators()  # so that an episode does not depend on those beside it
        self._begin()

    def _begin(self) -> None:
        self.episode = next(self.waiting, None)
        self.state: Any = self.player.begin_episode().state if self.is_recurrent else None
        if self.episode:
            self.rng = np.random.default_rng(seed_sequence(self.episode.seed, "sampled actions"))
            with self.generators:
                seed_globals(self.episode.seed)
                self._see(*protocol.reset(self.env, seed=self.episode.seed))

    def _see(self, observation: Any, info: Any) -> None:
        mask = info.get(protocol.MASK_KEY) if isinstance(info, Mapping) else None
        if (
            mask is not None
            and self.player.action_spec.choices
            and not self.player.observation_spec.mask_size
        ):
            text = (
                f"{protocol.name_of(self.env)} gives action masks, but this policy was trained to take none."
            )
            warnings.warn(text, EnvWarning, stacklevel=1)
        try:
            self.observation = self.player.observation_spec.encode(observation, mask)
        except EnvError as error:
            raise EnvError(f"{protocol.name_of(self.env)}: {error}") from None

    def step(self, episode: Episode, action: Any) -> None:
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
        if terminated or truncated or episode.length >= self.limit:
            self._begin()
        else:
            self._see(observation, info)


def _outputs(player: Predictor, runners: list[_Runner], **more: Any) -> dict[str, np.ndarray]:
    if runners[0].is_recurrent:
        more["state"] = np.concatenate([runner.state for runner in runners])
    return player.outputs_for(np.stack([runner.observation for runner in runners]), **more)


def step_limit(player: Predictor, env: gymnasium.Env) -> int:
    """The steps after which an episode is cut, so that an endless environment is no hang."""
    return protocol.time_limit(env) or int(player.settings.eval_max_steps)


def play(
    player: Predictor,
    envs: Sequence[gymnasium.Env],
    seeds: Sequence[int],
    outputs: Sequence[str] = (),
    limit: int | None = None,
    deterministic: bool = True,
) -> list[Episode]:
    """An episode for each seed, keeping the policy's `outputs`.

    The episodes are dealt to the environments beforehand. Taking the first to end would favour short ones.
    """
    episodes = [Episode(int(seed), outputs={name: [] for name in outputs}) for seed in seeds]
    with GlobalGenerators():
        runners = [_Runner(player, env, episodes[i :: len(envs)], limit) for i, env in enumerate(envs)]
        while any(runner.episode for runner in runners):
            if deterministic:  # a runner that is done keeps its row, since another size would compile again
                results = _outputs(player, runners)
            for row, runner in enumerate(runners):
                if episode := runner.episode:
                    if not deterministic:  # alone, so that its draws follow from the episode's seed
                        results, row = _outputs(player, [runner], rng=runner.rng), 0
                    if runner.is_recurrent:
                        runner.state = results["next_state"][row : row + 1]
                    for name, values in episode.outputs.items():
                        value = results[name][row]
                        values.append(player.action_spec.decode(value) if name == "action" else value)
                    runner.step(episode, player.action_spec.decode(results["action"][row]))
    return episodes
