"""From the keys of one section to our settings."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec

from msrl.config.zoo.defaults import DEFAULTS, RECURRENT_PPO
from msrl.config.zoo.expressions import last_name, parsed
from msrl.config.zoo.section import Section
from msrl.errors import UsageError

_RENAMED = {"n_timesteps": "total_steps", "noise_std": "action_noise"}
# Keys that all or some of our algorithms lack, with the value at which they ask for nothing.
_IDLE = {
    "use_sde": False,
    "use_sde_at_warmup": False,
    "sde_sample_freq": -1,
    "optimize_memory_usage": False,
    "replay_buffer_class": None,
    "replay_buffer_kwargs": None,
    "rollout_buffer_class": None,
    "rollout_buffer_kwargs": None,
    "vec_env_wrapper": None,
    "callback": None,
}
_IDLE_IN_POLICY = {
    "normalize_images": True,
    "share_features_extractor": False,
    "use_expln": False,
    "full_std": True,
    "squash_output": False,
    "clip_mean": 2.0,
    "batch_norm_eps": 0.001,
}
_IDLE_IN_LSTM = {"enable_critic_lstm": True, "shared_lstm": False, "n_lstm_layers": 1, "lstm_kwargs": None}
_IDLE_IN_HER = {
    "goal_selection_strategy": "future",
    "copy_info_dict": False,
    "handle_timeout_termination": True,
}
_IDLE_IN_ATARI = {"noop_max": 30, "screen_size": 84, "action_repeat_probability": 0}
_IDLE_IN_NORMALIZE = {"clip_obs": 10, "clip_reward": 10, "epsilon": 1e-8, "training": True}
_ACTIVATIONS = {"ReLU": "relu", "Tanh": "tanh", "ELU": "elu", "SiLU": "silu"}
_OPTIMIZERS = {"Adam": "adam", "AdamW": "adam", "RMSprop": "rmsprop", "RMSpropTFLike": "rmsprop_tf"}
_FRAME_SKIP = 4  # AtariWrapper's, a game's own unless its id has another, and ours
_FLAGS = {"true": True, "1": True, "false": False, "0": False, "none": False, "": False}
_SAME_IN_POLICY = {"log_std_init", "use_expln", "ortho_init", "share_features_extractor", "n_critics"}
_SAME_IN_POLICY |= {"n_quantiles", "batch_norm_momentum", "renorm_warmup_steps"}
_SOFT_ACTORS = ("SAC", "TQC", "CrossQ")
_FOR_CRITICS = {"layer_norm", "dropout_rate"}  # as SBX has them
# The argument for the width of the layer that ends a CNN, and its default.
_CNN_FEATURES = {"CnnPolicy": ("features_dim", 512), "MultiInputPolicy": ("cnn_output_dim", 256)}


class Translation:
    """Each step takes the keys that it knows out of `left`. `game` is the environment, if it is Atari's."""

    def __init__(self, written: Mapping[str, Any], place: str, table: Any, game: EnvSpec | None) -> None:
        kind = next((each.__name__ for each in table.__mro__ if each.__name__ in DEFAULTS), None)
        if kind is None or (defaults := DEFAULTS[kind]) is None:
            names = ", ".join(name.removesuffix("Settings") for name, each in DEFAULTS.items() if each)
            raise UsageError(f"{place}: this is a Zoo file, and those are for {names} alone.")
        self.left, self.known, self.kind = dict(written), table.model_fields, kind.removesuffix("Settings")
        self.on_policy, self.game = "n_steps" in self.known, game
        self.out = Section(place, dict(defaults))

    def section(self) -> Section:
        self.hindsight()
        for key, idle in _IDLE.items():
            if key not in self.known and (value := self.left.pop(key, idle)) != idle:
                raise self.lacking(key, value)
        self.wrappers()
        self.policy()
        self.normalize()
        self.schedules()
        self.updates()
        self.exploration()
        for key, value in self.left.items():  # the settings refuse what they do not know
            self.put(_RENAMED.get(key, key) if _RENAMED.get(key) in self.known else key, value)
        return self.out

    def put(self, key: str, value: Any) -> None:
        if self.out.get(key, value) != value:
            raise UsageError(f"{self.out.place}: two keys set {key}, to {self.out[key]!r} and {value!r}.")
        self.out[key], self.out.origins[key] = value, self.out.place

    def lacking(self, key: str, value: Any, advice: str = "") -> UsageError:
        return UsageError(
            f"{self.out.place}: msrl's {self.kind} lacks {key}: {value!r:.200}. "
            + (advice or "Remove it to train without; the other values were tuned with it.")
        )

    def require_idle(self, owner: str, given: Mapping[str, Any], idle: Mapping[str, Any]) -> None:
        """Refuse each of the arguments `given` that asks for something."""
        for key in (key for key, value in given.items() if idle.get(key, ...) != value):
            raise self.lacking(f"{owner} {key}", given[key])

    def arguments(self, key: str) -> dict[str, Any]:
        """A mapping, which the Zoo writes as Python: dict(net_arch=[64, 64])."""
        value = parsed(self.left.pop(key, None) or {})
        if not isinstance(value, Mapping):
            raise UsageError(
                f"{self.out.place}: {key} is read and never run, so it must be a dict(...) of plain values "
                f"and names of classes, unlike {value!r:.200}."
            )
        return dict(value)

    def hindsight(self) -> None:
        if "her" not in self.known or last_name(self.left.get("replay_buffer_class")) != "HerReplayBuffer":
            return
        del self.left["replay_buffer_class"]
        self.put("her", True)
        given = self.arguments("replay_buffer_kwargs")
        if "n_sampled_goal" in given:
            self.put("n_sampled_goal", given.pop("n_sampled_goal"))
        self.require_idle("replay_buffer_kwargs'", given, _IDLE_IN_HER)

    def wrappers(self) -> None:
        written = self.left.pop("env_wrapper", None) or []
        wrappers = written if isinstance(written, list) else [written]
        for place, wrapper in enumerate(wrappers):
            has_arguments = isinstance(wrapper, Mapping) and len(wrapper) == 1
            name, given = next(iter(wrapper.items())) if has_arguments else (wrapper, {})
            if name == "minigrid.wrappers.FlatObsWrapper" and len(wrappers) == 1:
                continue  # msrl makes one vector of MiniGrid's observation by itself
            if place or last_name(name) != "AtariWrapper" or not isinstance(given, Mapping):
                advice = (
                    "Wrap the environment in a function, name that as the environment, and remove the key."
                )
                raise self.lacking("env_wrapper", wrapper, advice)
            self.atari(dict(given))
        if self.game and not wrappers and self.left.get("policy") == "CnnPolicy":
            raise self.lacking(
                "env_wrapper", None, "An Atari game's screen is always preprocessed: add AtariWrapper."
            )

    def atari(self, given: dict[str, Any]) -> None:
        if self.game is None:
            raise UsageError(
                f"{self.out.place}: env_wrapper is AtariWrapper, which msrl has only for a game that is "
                "named by its id. Name it so, or preprocess it in your function and remove the key."
            )
        if self.left.get("frame_stack", 1) == 1:
            raise self.lacking("frame_stack", 1, "An Atari game's frames are always stacked: write 4.")
        self.out.defaults |= {"terminal_on_life_loss": True, "fire_on_reset": True, "clip_reward": True}
        for key in given.keys() & {"terminal_on_life_loss", "clip_reward"}:
            self.put(key, given.pop(key))
        self.frame_skip(self.game, given.pop("frame_skip", _FRAME_SKIP))
        self.require_idle("AtariWrapper's", given, _IDLE_IN_ATARI)

    def frame_skip(self, game: EnvSpec, skip: Any) -> None:
        """There, `env_kwargs` are for the game inside the wrapper. Ours are for the two together."""
        given = self.arguments("env_kwargs")
        own = given.get("frameskip", game.kwargs.get("frameskip", _FRAME_SKIP))
        advice = "For no skipping beneath AtariWrapper's, write env_kwargs: {frameskip: 1}."
        if type(skip) is not int or skip < 1:
            raise self.lacking("AtariWrapper's frame_skip", skip, "Give a whole number from 1.")
        if type(own) is not int:
            raise self.lacking(f"{game.id}'s frameskip", own, advice)
        if min(own, skip) > 1:
            text = f"{game.id} skips frames too, so a step is {own * skip} frames, as it is in the Zoo."
            warnings.warn(f"{self.out.place}: {text} {advice}", stacklevel=2)
        if "frameskip" in given:
            given["frameskip"] = own * skip
        elif own * skip != _FRAME_SKIP:
            self.out.defaults["env_kwargs"] = {"frameskip": own * skip}
        if type(limit := given.get("max_episode_steps")) is int:
            given["max_episode_steps"] = -(-limit // skip)
        if given.get("obs_type") == "rgb":
            given["obs_type"] = "grayscale"
        if given:
            self.put("env_kwargs", given)

    def policy(self) -> None:
        written, given = self.left.pop("policy", "MlpPolicy"), self.arguments("policy_kwargs")
        policy = self.out.policy = str(written).replace("Lstm", "") if self.kind == "PPO" else written
        if policy not in ("MlpPolicy", "CnnPolicy", "MultiInputPolicy"):
            raise self.lacking("policy", written, "Use MlpPolicy, CnnPolicy or MultiInputPolicy.")
        if policy != written:
            self.memory(given)
        if self.on_policy:
            self.out.defaults["share_features_extractor"] = policy != "MlpPolicy"
        self.layers(policy, given)
        self.optimizer(given)
        for key in given.keys() & self.known.keys() & _SAME_IN_POLICY:
            self.put(key, given.pop(key))
        critics = 1 if self.kind == "DDPG" else 2
        idle = _IDLE_IN_POLICY | {"n_critics": critics, "batch_norm": self.kind == "CrossQ"}
        self.require_idle("policy_kwargs'", given, idle)

    def memory(self, given: dict[str, Any]) -> None:
        """RecurrentPPO. Its minibatch is consecutive steps, and the gradient goes back through them all."""
        self.put("recurrent", "lstm")
        self.out.defaults |= RECURRENT_PPO
        if "lstm_hidden_size" in given:
            self.put("lstm_hidden_size", given.pop("lstm_hidden_size"))
        own = {key: given.pop(key) for key in given.keys() & _IDLE_IN_LSTM.keys()}
        self.require_idle("policy_kwargs'", own, _IDLE_IN_LSTM)
        steps, rows = (self.left.get(key, RECURRENT_PPO[key]) for key in ("n_steps", "batch_size"))
        if type(steps) is type(rows) is int and min(steps, rows) > 0:
            self.out.defaults["sequence_length"] = math.gcd(steps, rows)

    def layers(self, policy: str, given: dict[str, Any]) -> None:
        """There, each CNN ends in a ReLU layer of its own, whatever `activation_fn` is."""
        defaults, written = self.out.defaults, given.pop("net_arch", None)
        has_q_critics = self.kind in ("DDPG", "TD3", *_SOFT_ACTORS)
        if policy == "CnnPolicy":
            defaults["net_arch"] = [256, 256] if has_q_critics else []
            defaults["activation"] = "relu" if written is None else defaults["activation"]
        if last_name(given.get("activation_fn")) in _ACTIVATIONS:
            self.put("activation", _ACTIVATIONS[last_name(given.pop("activation_fn"))])
        key, usual = _CNN_FEATURES.get(policy, (None, None))
        options = given.pop("features_extractor_kwargs", None) or {}
        if not isinstance(options, Mapping) or options.keys() - {key}:
            raise self.lacking("policy_kwargs' features_extractor_kwargs", options)
        features, first = options.get(key, usual), []
        is_relu = (defaults | self.out | self.left)["activation"] == "relu"
        if policy == "CnnPolicy" and is_relu and not has_q_critics and "recurrent" not in self.out:
            # The network of our Atari recipes.
            defaults["net_arch"] = first = [features]
        else:
            defaults["features_dim"] = features
        if written is not None:
            actor, critic = self.widths(written)
            self.put("net_arch", first + actor)
            if critic != actor or "critic_net_arch" in defaults:
                self.put("critic_net_arch", first + critic)
        for key in given.keys() & _FOR_CRITICS:
            if not has_q_critics:
                raise self.lacking(
                    f"policy_kwargs' {key}", given[key], f"Remove it, and use the setting {key}."
                )
            self.put(f"critic_{key}", given.pop(key))
        if self.out.get("critic_dropout_rate") and "target_dropout" in self.known:
            defaults["target_dropout"] = True

    def widths(self, written: Any) -> tuple[list[Any], list[Any]]:
        """The actor's and the critic's."""
        layers = written[0] if isinstance(written, list) and len(written) == 1 else written  # an older form
        if not isinstance(layers, Mapping):
            layers = {"pi": written, "vf": written}
        are_lists = all(isinstance(each, list) for each in layers.values())
        if set(layers) not in ({"pi", "vf"}, {"pi", "qf"}) or not are_lists:
            raise self.lacking(
                "net_arch", written, "Give a list of widths, or one for pi and one for vf or qf."
            )
        return layers["pi"], layers.get("vf", layers.get("qf"))

    def optimizer(self, given: dict[str, Any]) -> None:
        name, options = given.pop("optimizer_class", None), given.pop("optimizer_kwargs", None)
        if "use_rms_prop" in self.left and self.kind == "A2C":
            use = self.left.pop("use_rms_prop")
            if not isinstance(use, bool):
                raise UsageError(f"{self.out.place}: use_rms_prop should be true or false, not {use!r}.")
            self.out.defaults["optimizer"] = "rmsprop" if use else "adam"
        chosen = _OPTIMIZERS.get(last_name(name))
        if chosen and self.kind == "A2C":
            self.put("optimizer", chosen)
        elif name is not None and chosen != "adam":
            raise self.lacking("policy_kwargs' optimizer_class", name)
        if options is not None and not isinstance(options, Mapping):
            raise self.lacking("policy_kwargs' optimizer_kwargs", options)
        if chosen in ("rmsprop", "rmsprop_tf"):
            options = dict(options or {})
            self.put("rms_prop_eps", options.pop("eps", 1e-8 if chosen == "rmsprop" else 1e-10))
            self.require_idle("optimizer_kwargs'", options, {"alpha": 0.99, "weight_decay": 0})
            return
        if last_name(name) == "AdamW":
            options = dict(options or {})
            self.put("weight_decay", options.pop("weight_decay", 0.01))
        if options is not None:  # Adam's epsilon is then PyTorch's, unless they name one
            if isinstance(betas := options.get("betas"), list | tuple) and len(betas) == 2:
                options = {key: value for key, value in options.items() if key != "betas"}
                self.put("adam_beta1", betas[0])
                self.put("adam_beta2", betas[1])
            idle = {"eps": 1e-5 if self.on_policy else 1e-8, "weight_decay": 0}
            if self.on_policy and "eps" not in options:
                raise self.lacking(
                    "optimizer_kwargs", options, "They leave Adam's eps at 1e-8: add eps=1e-5."
                )
            self.require_idle("optimizer_kwargs'", options, idle)

    def normalize(self) -> None:
        if "normalize" not in self.left:
            return
        flag = _FLAGS.get(str(self.left["normalize"]).lower())
        on, given = (True, self.arguments("normalize")) if flag is None else (flag, {})
        self.left.pop("normalize", None)
        self.put("normalize_observations", given.pop("norm_obs", on))
        self.put("normalize_rewards", given.pop("norm_reward", on))
        if "gamma" in self.left:  # the Zoo gives it the section's
            given.pop("gamma", None)
        self.require_idle("normalize's", given, _IDLE_IN_NORMALIZE | {"gamma": 0.99})

    def schedules(self) -> None:
        for key, value in list(self.left.items()):
            if key in self.known and isinstance(value, str) and value.startswith("lin_"):
                if f"{key}_final" not in self.known:
                    raise self.lacking(key, value, "It has no schedule: give a number.")
                self.left[key] = value.removeprefix("lin_")
                self.put(f"{key}_final", 0.0)
        if isinstance(limit := self.left.get("clip_range_vf"), int | float) and limit < 0:
            self.left["clip_range_vf"] = None

    def updates(self) -> None:
        if self.on_policy:
            return
        if "n_steps" in self.left:
            self.put("n_step", self.left.pop("n_steps"))
        every = self.left.get("train_freq", self.out.defaults["train_freq"])
        if isinstance(every, list):
            if every[1:] != ["step"]:
                raise self.lacking("train_freq", every, "It counts steps: give a number.")
            every = self.left["train_freq"] = every[0]
        n_envs = self.left.get("n_envs", 1)
        if self.left.get("gradient_steps") == -1 and {type(every), type(n_envs)} <= {int, float}:
            self.left["gradient_steps"] = every * n_envs  # as many as there were steps
        if self.kind in _SOFT_ACTORS and (interval := self.left.pop("target_update_interval", 1)) != 1:
            raise self.lacking("target_update_interval", interval)
        key = "target_update_interval"
        holder = self.left if key in self.left else self.out.defaults
        if {type(holder.get(key)), type(n_envs)} <= {int, float} and min(holder[key], n_envs) >= 1:
            holder[key] = max(holder[key] // n_envs, 1) * n_envs  # whole steps of all environments

    def exploration(self) -> None:
        period = "n_steps" if self.on_policy else "train_freq"
        held, most = self.left.get("sde_sample_freq"), self.left.get(period, self.out.defaults[period])
        if type(held) is type(most) is int and held > most:  # SB3 also draws anew when it begins to collect
            self.left["sde_sample_freq"] = most
        if self.kind in _SOFT_ACTORS and str(start := self.left.get("ent_coef")).startswith("auto_"):
            self.left["ent_coef"] = "auto"
            self.put("ent_coef_init", str(start).removeprefix("auto_"))
        if "noise_type" in self.known and ("noise_type" in self.left) != ("noise_std" in self.left):
            raise UsageError(f"{self.out.place}: noise_type and noise_std go together. Give both.")
        if "noise_type" in self.known:
            self.out.defaults["noise_at_warmup"] = "noise_type" in self.left
