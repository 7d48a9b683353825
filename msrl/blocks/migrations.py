"""What keeps a run of an earlier release as it was. MindSpore is not imported here.

| Since the run began | It gets |
|---|---|
| A setting was added | The value in BEFORE_THEY_EXISTED, and not today's default |
| msrl took a name of the user's settings | It stays the user's alone: see `built_in_value` |
| A module that it names has moved | The new name, from `renamed` |
| A check was added that it would fail | A warning in place of the error, where `predates_checks()` holds |
| A Parameter was added | Zeros, if it is marked `zero_if_absent`. So 0 must stand for the old behaviour. |
"""

import contextlib
import contextvars
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

#: Settings that format 1 began without, each with the value that does what was done then.
BEFORE_THEY_EXISTED: dict[str, Any] = {
    "exclusive": False,
    "terminal_on_life_loss": False,
    "fire_on_reset": False,
    "action_masks": "info",
    "action_limit": None,
    "float_images": False,
    "raw_returns": False,
    "normalize_observations": False,
    "share_features_extractor": False,
    "info_keys": [],
    "train_mode": False,
    "target_kl": None,
    "clip_range_vf": None,
    "optimizer": "adam",
    "rms_prop_eps": 1e-5,
    "ortho_init": True,
    "normalize_rewards": False,
    "noise_type": "normal",
    "precision": "float32",
    "recurrent": None,
    "lstm_hidden_size": 64,
    "sequence_length": None,
    "use_sde": False,
    "sde_sample_freq": -1,
    "use_sde_at_warmup": False,
    "log_std_init": -3.0,  # SAC's; the others always had it
    "her": False,
    "n_sampled_goal": 4,
    "dataset": None,
    "noise_floor": False,
    "noise_at_warmup": False,
    "scale_actions": True,
    "partial_minibatch": False,
    "features_dim": None,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "weight_decay": 0.0,
    "layer_norm": False,
    "dropout_rate": 0.0,
    "critic_net_arch": None,
    "critic_layer_norm": None,
    "critic_dropout_rate": None,
    "opponent_pool": 20,
    "opponent_interval": None,
    "opponent_share": 0.5,
    "eval_opponent": "random",
    "burn_in": 8,
    "cnn_arch": None,
    "cloning_weight": 0.0,
    "bounded_penalty": False,
    "penalty_temperature": 1.0,
    "use_expln": False,
    "policy_delay": 1,  # SAC's; TD3 always had it
    "target_dropout": False,
    "munchausen": False,
    "munchausen_alpha": 0.9,
    "munchausen_temperature": 0.03,
    "munchausen_clip": 1.0,
    "exploration_bonus": None,
    "bonus_coef": 0.5,
    "bonus_gamma": 0.99,
    "normalize_advantage": False,  # IQL's; the others always had it
    "tracker": None,
    "held_out": 0.0,
}
# Of those, the ones that a user's algorithm may well have had already.
_ADDED_TO_ALL = ("adam_beta1", "adam_beta2", "weight_decay", "layer_norm", "dropout_rate")
_ADDED_FOR_CRITICS = ("critic_net_arch", "critic_layer_norm", "critic_dropout_rate")
_ADDED_FOR_SOME = ("cnn_arch", "policy_delay", "munchausen", "exploration_bonus")
_MOVED = {"msrl.blocks.envs.classic_control": "msrl.blocks.envs.tasks.classic_control"}


def predated_settings(fields: Collection[str], recorded: Collection[str]) -> dict[str, Any]:
    """Those of an algorithm's `fields` that a run has not `recorded`, with the values that it behaves by."""
    newer = {
        key: value for key, value in BEFORE_THEY_EXISTED.items() if key in fields and key not in recorded
    }
    if "n_steps" in fields:  # on-policy algorithms always had these
        newer = {key: value for key, value in newer.items() if not key.startswith("normalize_")}
    if "vf_coef" in fields:  # and those with a value network this
        newer.pop("log_std_init", None)
    return newer


def renamed(record: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    """`record`, with today's "module:Name" under each of these keys."""
    names = {key: record[key].rpartition(":") for key in keys if isinstance(record.get(key), str)}
    return {
        **record,
        **{key: _MOVED.get(old, old) + colon + name for key, (old, colon, name) in names.items()},
    }


@dataclass(frozen=True)
class StoredRun:
    """The run that a trainer is being built for. `spaces` is None for one that has no record of them.

    One that `predates_checks` may have begun with what a new run is refused, such as an unusable mask.
    """

    spaces: Any
    predates_checks: bool = True
    own_settings: tuple[str, ...] = ()  # its algorithm had these before msrl gave the names a meaning

    @classmethod
    def of(cls, info: Mapping[str, Any], spaces: Any) -> "StoredRun":
        """`info` is its run.json. Runs got ids along with the checks, and a fork notes its origin's age."""
        extras, recorded = info["extras"], info.get("settings", {})
        is_older = any(name not in recorded for name in _ADDED_TO_ALL)
        added = _ADDED_TO_ALL + _ADDED_FOR_CRITICS + _ADDED_FOR_SOME
        own = [name for name in added if name in recorded and is_older]
        predates_checks = "id" not in info or extras.get("predates_checks", False)
        return cls(spaces, predates_checks, tuple(extras.get("own_settings", own)))

    def for_a_fork(self) -> dict[str, Any]:
        """What its `extras` must note, since its own run.json will be new."""
        return {key: value for key in ("predates_checks", "own_settings") if (value := getattr(self, key))}


# A context variable, since users override `build` and `handler`, whose arguments therefore cannot change.
stored_run: contextvars.ContextVar[StoredRun | None] = contextvars.ContextVar("stored_run", default=None)


@contextlib.contextmanager
def building_for(run: StoredRun | None) -> Iterator[None]:
    token = stored_run.set(run)
    try:
        yield
    finally:
        stored_run.reset(token)


def predates_record() -> bool:
    """Whether a trainer is being built for a run from before spaces were stored."""
    return (run := stored_run.get()) is not None and run.spaces is None


def predates_checks() -> bool:
    return (run := stored_run.get()) is not None and run.predates_checks


def built_in_value(settings: Any, name: str) -> Any:
    """A setting, as msrl's own networks and optimisers are to take it."""
    is_own = (run := stored_run.get()) is not None and name in run.own_settings
    return BEFORE_THEY_EXISTED[name] if is_own else getattr(settings, name)
