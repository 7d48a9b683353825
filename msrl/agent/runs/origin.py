"""The moment of a run that a fork begins from, and putting a new trainer there."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from mindspore import Parameter

from msrl.agent.runs.run_envs import RunEnvs, env_changes
from msrl.blocks.buffers.replay import ReplayBuffer
from msrl.blocks.buffers.rollout import RolloutBuffer
from msrl.blocks.buffers.transfer import refill
from msrl.blocks.random import RandomStream
from msrl.blocks.state import named_state, write, write_rows
from msrl.blocks.storage.checkpoints import Checkpoint
from msrl.blocks.storage.meaning import Meaning
from msrl.blocks.storage.run_folder import RunFolder
from msrl.blocks.storage.run_record import BUFFER_PREFIX, added_fields, saved_environments, state_parts
from msrl.errors import UsageError

Arrays = dict[str, np.ndarray]

_FIRST_WEIGHTS = ("log_std_init", "ortho_init")
_ENVIRONMENTS = ("n_envs", "env_backend", "env_kwargs", "exclusive", "terminal_on_life_loss", "raw_returns")
# Keys of the state of episodes under way, and of state that a setting adds and that can start afresh.
_EPISODES = (
    "msrl.env.",
    "statistics.",
    "msrl.statistics.",
    "rewards.discounted",
    "drift.",
    "memory.",
    "held_draws.",
    "agent_log.",
    "credit.seats",
    "assessment.returns",
    "assessment.counts",
    "msrl.learner.rnd.rewards.discounted",
)
_OPTIONAL = (
    "rewards.",
    "credit.",
    "drift.",
    "msrl.learner.actor_age",
    "msrl.learner.dropout_masks.",
    "msrl.learner.rnd.",
    "msrl.actor.policy.value_zero",
    "msrl.actor.policy.value_unit",
)
_ROWS = (f"{BUFFER_PREFIX}table.", f"{BUFFER_PREFIX}frames.")


@dataclass
class Origin:
    """`buffer` is empty if the run kept none. `env_changes` is what was set on its environments."""

    run: RunFolder
    state: Arrays
    buffer: Arrays
    episode: int
    steps: int
    fields: list[str] | None
    seconds: float
    env_changes: Mapping[str, Any]
    env_state: bytes | None

    @classmethod
    def of_checkpoint(cls, run: RunFolder, checkpoint: Checkpoint) -> "Origin":
        buffer = checkpoint.arrays("buffer") if "buffer" in checkpoint.parts else {}
        state, extras = checkpoint.arrays("state"), checkpoint.extras
        fields, seconds = extras.get("fields"), extras.get("seconds", 0.0)
        envs = env_changes(checkpoint), saved_environments(checkpoint)
        return cls(run, state, buffer, checkpoint.episode, extras["steps"], fields, seconds, *envs)

    @classmethod
    def of_trainer(cls, run: RunFolder, trainer: Any, holds_buffer: bool, envs: RunEnvs) -> "Origin":
        """A buffer that is not in memory comes from the checkpoint that the trainer is at."""
        parts = state_parts(trainer, holds_buffer)
        state, buffer = (
            {k: p.asnumpy() for k, p in parts.get(name, {}).items()} for name in ("state", "buffer")
        )
        saved = run.checkpoints.newest(skip_parts=["buffer"])
        if saved and not holds_buffer and "buffer" in saved.parts:
            if saved.episode != trainer.episodes_done:
                raise UsageError(
                    f"{run.path} has trained on since this agent was made. Open it again with msrl.load."
                )
            buffer = saved.arrays("buffer")
        seconds = saved.extras.get("seconds", 0.0) if saved else 0.0
        moment = trainer.episodes_done, trainer.steps
        return cls(
            run,
            state,
            buffer,
            *moment,
            added_fields(trainer),
            seconds,
            envs.record(),
            trainer.msrl.env.saved_state(),
        )

    def give_to(self, trainer: Any, before: Mapping[str, Any], same_env: bool) -> None:
        """Put a new trainer at this moment. `before` are the old run's settings."""
        now = trainer.settings.model_dump()
        changed = [key for key in now if now[key] != before[key]]
        spaces = self.run.info["extras"].get("spaces")
        if fault := Meaning.of(before, spaces).difference(Meaning.of(now)):
            raise UsageError(f"A fork cannot change what the weights of {self.run.path} mean: {fault}.")
        if idle := [key for key in changed if key in _FIRST_WEIGHTS]:
            _warn(f"A fork has the old run's weights, so changing {' and '.join(idle)} does nothing.")
        same_seed = trainer.seed == self.run.info["seed"]
        afresh = trainer.evaluation_keys
        keeps_episodes = same_env and same_seed and set(changed).isdisjoint(_ENVIRONMENTS)
        if not keeps_episodes:
            afresh += _EPISODES
        if not same_env or "env_kwargs" in changed:  # a record of another task might never be beaten
            afresh += ("assessment.",)
        if not same_seed:
            afresh += _random_keys(trainer)
        parts = state_parts(trainer, buffer=True)
        self._copy(self.state, parts["state"], afresh, changed)
        self._fill_buffer(trainer, parts.get("buffer", {}), afresh, before, changed)
        trainer.episodes_done = self.episode
        if keeps_episodes:
            trainer.msrl.env.restore_state(self.env_state, has_trained=False)
        trainer.state_loaded()
        trainer.settings_changed(changed)

    def _fill_buffer(
        self,
        trainer: Any,
        new: Mapping[str, Parameter],
        afresh: tuple[str, ...],
        before: Mapping[str, Any],
        changed: list[str],
    ) -> None:
        buffer = trainer.msrl.buffer
        if not self.buffer:
            if self.steps and not isinstance(buffer, RolloutBuffer) and not hasattr(buffer, "is_unstored"):
                _warn(f"{self.run.path} kept no buffer at step {self.steps:,}, so the fork's is empty.")
            return
        if self.fields not in (None, added_fields(trainer)):
            raise UsageError(f"The steps of {self.run.path} have other fields than the fork's would have.")
        layout = {"buffer_size", "n_envs", "prioritized_replay", "prioritized_replay_alpha"}
        if isinstance(buffer, RolloutBuffer):  # between two calls it is empty
            afresh += (f"{BUFFER_PREFIX}table.",)
        elif isinstance(buffer, ReplayBuffer) and layout & set(changed):
            old = {key.removeprefix(BUFFER_PREFIX): array for key, array in self.buffer.items()}
            refill(buffer, old, before["n_envs"], before["prioritized_replay_alpha"])
            refilled = ("table.", "frames.", "cursor", "size", "priorities.", "max_priority")
            afresh += tuple(BUFFER_PREFIX + key for key in refilled)
        self._copy(self.buffer, new, afresh, changed)

    def _copy(
        self, old: Arrays, new: Mapping[str, Parameter], afresh: tuple[str, ...], changed: list[str]
    ) -> None:
        # State that the fork adds as a whole begins as in a new run, not with the zeros of an older file.
        afresh += tuple(prefix for prefix in _OPTIONAL if not any(key.startswith(prefix) for key in old))
        for key in (key for key in {**old, **new} if not key.startswith(afresh)):
            there, here = (tuple(side[key].shape) if key in side else "absent" for side in (old, new))
            if there == here:
                (_write_used_rows if key.startswith(_ROWS) and old[key].ndim > 1 else write)(
                    new[key], old[key]
                )
            elif key not in old and getattr(new[key], "zero_if_absent", False):
                write(new[key], np.zeros(new[key].shape))
            elif not key.startswith(_OPTIONAL):
                raise UsageError(
                    f"The state of {self.run.path} does not fit the fork: {key} is {there} there and {here} "
                    f"here. Keep the networks as they are. Changed: {', '.join(changed) or 'no setting'}."
                )


def _write_used_rows(parameter: Parameter, array: np.ndarray) -> None:
    """Rows of a buffer that were never used take no memory, and should take none in the fork."""
    used = np.flatnonzero(array.reshape(len(array), -1).any(1))
    write_rows(parameter, array, np.arange(used.max(initial=-1) + 1))


def _random_keys(trainer: Any) -> tuple[str, ...]:
    streams = [cell for _, cell in trainer.cells_and_names() if isinstance(cell, RandomStream)]
    theirs = {id(parameter) for stream in streams for parameter in named_state(stream).values()}
    return tuple(key for key, parameter in named_state(trainer).items() if id(parameter) in theirs)


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=5)
