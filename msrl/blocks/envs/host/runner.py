"""Step Gymnasium environments of this process, from arrays to arrays."""

import contextlib
import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.host import attributes, protocol
from msrl.blocks.envs.host.copying.originals import Change, Originals
from msrl.blocks.envs.host.episode_info import InfoSums
from msrl.blocks.envs.host.generators import seed_globals
from msrl.blocks.envs.host.layers import layers
from msrl.blocks.envs.host.sharing import Use
from msrl.blocks.envs.host.wrappers import returns
from msrl.blocks.envs.host.wrappers.returns import GAME_OVER, RAW_REWARD
from msrl.blocks.envs.options import PLAIN, EnvOptions
from msrl.blocks.envs.spaces.encoder import Encoder
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY
from msrl.blocks.envs.spaces.specs import ActionSpec

Arrays = tuple[np.ndarray, ...]


def _decoder(spec: ActionSpec) -> Callable[[np.ndarray], Any]:
    """A function from a batch of actions to a sequence of them, as the environments take them."""
    space = spec.space
    if isinstance(space, Discrete) and space.start == 0:
        return np.ndarray.tolist
    if isinstance(space, Box) and space.dtype == np.float32 and len(space.shape) == 1:
        return np.ndarray.copy  # The engine reuses its array, and an environment may keep or change it.
    return lambda actions: [spec.decode(action) for action in actions]


def _with_divergence(message: str, action: Any) -> EnvError:
    if not np.isfinite(action).all():
        message += f" The action was {action}, so the policy has diverged: try a lower learning_rate."
    return EnvError(message)


class Runner:
    """Environments that step one after another. Each result is overwritten by the next call.

    `release` closes them. MindSpore never lets go of a function that it has called from a graph, and so
    of this object: `close` drops whatever is large.
    """

    resets_late = False  # see VectorRunner
    hidden_returns: str | None = None  # see `returns.hidden_returns`
    catch_up: Callable[[], None] | None = None  # brings `envs` up to date, if compiled code has stepped them
    needs_final_masks = False  # whether the learner looks at the actions that follow a truncation

    def __init__(self, envs: Sequence[gymnasium.Env], options: EnvOptions = PLAIN) -> None:
        self.envs = list(envs)
        self.use, self.release, self.originals = Use(), contextlib.ExitStack(), Originals()
        self.name = protocol.name_of(envs[0])
        self.observation_spec, self.action_spec = protocol.describe(envs[0], options)
        self.spaces = envs[0].observation_space, envs[0].action_space  # the specs may have another order
        self.max_episode_steps = protocol.time_limit(envs[0])
        self.running_statistics = returns.running_statistics(envs[0])
        # Whether the reward or the episode that is reported differs from the one that is learnt from.
        self.reports = any(isinstance(layer, returns.Reporting) for env in envs for layer in layers(env))
        for env in envs[1:]:
            check_same_spaces(self, env.observation_space, env.action_space)
        self._allocate(len(envs), options.info_keys)

    def _allocate(self, n: int, info_keys: tuple[str, ...] = ()) -> None:
        self.info_keys, self.info_sums = info_keys, InfoSums()
        spec = self.observation_spec
        self.decode = _decoder(self.action_spec)
        self.encoder = Encoder(self.name, spec, self.action_spec)
        # A vector is copied as it is and checked afterwards; anything else goes through `encode`.
        vector = isinstance(spec.space, Box) and spec.space.shape == spec.shape and not spec.images
        self.vector_shape = spec.shape if vector else None
        # Rewards and vectors share one array, so that one product with zeros finds any NaN or infinity.
        self.floats = np.zeros(n + n * spec.shape[0] * vector, np.float32)
        self.zeros = np.zeros_like(self.floats)
        shape = (n, *spec.shape)
        next_obs = self.floats[n:].reshape(shape) if vector else np.zeros(shape, spec.dtype)
        self.following_obs = np.zeros_like(next_obs)
        flags = (np.zeros(n, np.bool_), np.zeros(n, np.bool_))
        self.raw_rewards, self.games_over = np.zeros(n, np.float32), np.zeros(n, np.float32)
        report = (self.raw_rewards, self.games_over) if self.reports else ()
        self.results: Arrays = (next_obs, self.floats[:n], *flags, next_obs, *report)

    def of_one(self, env: gymnasium.Env) -> "Runner":
        """One that steps `env` as this one would, and owns nothing."""
        other = copy.copy(self)
        other.envs, other.release, other.originals, other.catch_up = (
            [env],
            contextlib.ExitStack(),
            Originals(),
            None,
        )
        other._allocate(1, self.info_keys)
        return other

    def restart(self, seeds: Sequence[int]) -> np.ndarray:
        """Reset each environment with its seed, and give the observations. It seeds the global generators."""
        self._check_open()
        for index, (env, seed) in enumerate(zip(self.envs, seeds, strict=True)):
            seed_globals(seed)
            self.following_obs[index] = self.encoder.first(*protocol.reset(env, seed=seed))
        self.use.disturbed = False
        return self.following_obs

    def step(self, actions: np.ndarray) -> Arrays:
        """The arrays of `EnvBatch.advance`, and if it `reports` the raw rewards and where a game is over.

        This runs at every step of training: keep it lean.
        """
        results, reports = self.results, self.reports
        next_obs, rewards, terminations, truncations = results[:4]
        decoded = self.decode(actions)
        any_ended, self.originals.stepped = False, True
        index = -1
        for index, env in enumerate(self.envs):
            try:
                obs, reward, terminated, truncated, info = env.step(decoded[index])
            except (TypeError, ValueError) as error:
                protocol.explain_failed_step(env, error)
                raise
            try:
                rewards[index] = reward
                terminations[index] = terminated
                truncations[index] = truncated
                ended = terminated or truncated
                plain = type(obs) is np.ndarray and obs.shape == self.vector_shape and MASK_KEY not in info
                if plain:
                    next_obs[index] = obs
                if reports:
                    self.raw_rewards[index] = info.get(RAW_REWARD, reward)
                    self.games_over[index] = info.get(GAME_OVER, ended)
            except (TypeError, ValueError, AttributeError) as error:
                raise EnvError(
                    f"{self.name}.step() must return an observation of numbers, one number as the reward, "
                    f"two booleans and a dict, but returned ({obs!r:.60}, {reward!r:.60}, "
                    f"{terminated!r:.60}, {truncated!r:.60}, {info!r:.60})."
                ) from error
            if not plain:
                next_obs[index] = self._encode(obs, info, ended, actions[index])
            if ended:
                any_ended = True
                if not reports or self.games_over[index]:
                    self.info_sums.add(info, self.info_keys, self.name)
        if self.floats.dot(self.zeros) or index < 0:
            self._explain_floats(actions)
        return self._reset_ended() if any_ended else results

    def _reset_ended(self) -> Arrays:
        next_obs, rewards, terminations, truncations, _, *report = self.results
        self.following_obs[:] = next_obs
        for index in np.flatnonzero(terminations | truncations).tolist():
            self.following_obs[index] = self.encoder.first(*protocol.reset(self.envs[index]))
        return next_obs, rewards, terminations, truncations, self.following_obs, *report

    def apply(self, operation: str, name: str, arguments: Any, keywords: Any) -> list[Any]:
        """The result of `attributes.apply` for each environment."""
        self._check_open()
        return [
            each for env in self.envs for each in attributes.apply(env, operation, name, arguments, keywords)
        ]

    def remember(self, name: str, value: Any) -> None:
        """These environments are never made again, unlike a WorkerPool's."""

    def restarts(self) -> int:
        return 0

    def take_info(self, _: Any = None) -> InfoSums:
        """Of the episodes that have ended since the last call of this."""
        sums, self.info_sums = self.info_sums, InfoSums()
        return sums

    def follow(self, change: Change) -> None:
        """Do to the copies of an instance what its user has done to it."""
        for env in self.envs:
            change.apply(env)
        self.use.disturbed |= change.ends_episodes

    def needs_restart(self) -> bool:
        """Whether the episodes under way are lost."""
        self.originals.pass_on_changes()
        return self.use.disturbed

    def _encode(self, obs: Any, info: Any, ended: bool, action: Any = 0) -> np.ndarray:
        try:
            return self.encoder.following(obs, info, ended)
        except EnvError as error:
            raise _with_divergence(str(error), action) from None

    def _explain_floats(self, actions: np.ndarray) -> None:
        self._check_open()
        next_obs, rewards = self.results[:2]
        for obs, reward, action in zip(next_obs, rewards, actions, strict=True):
            if self.vector_shape:
                self._encode(obs, {}, True, action)
            if not math.isfinite(reward):
                fault = f"{self.name}: The reward is {'NaN' if math.isnan(reward) else 'infinite'}."
                raise _with_divergence(fault, action)

    def _check_open(self) -> None:
        if self.catch_up:
            self.catch_up()
        if not self.envs:
            raise EnvError(f"The {self.name} environments have been closed.")

    def close(self) -> None:
        self.envs, self.originals = [], Originals()
        self.release.close()


def check_same_spaces(first: Any, observation_space: gymnasium.Space, action_space: gymnasium.Space) -> None:
    """Refuse an environment whose spaces are not those of the specs that `first` has."""
    wanted = (first.observation_spec.space, first.action_spec.space)
    if (observation_space, action_space) != wanted:
        raise EnvError(
            f"The environments of a batch must have the same spaces, but one has {wanted} and another "
            f"{(observation_space, action_space)}."
        )
