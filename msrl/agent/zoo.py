"""Settings in the format of RL Baselines3 Zoo: a section for each environment, in Stable-Baselines3's terms.

What a section leaves out gets Stable-Baselines3's default, so that it means here what it meant there.
"""

import ast
import os
import warnings
from collections.abc import Mapping
from typing import Any

from msrl.agent.runs.naming import Environment
from msrl.blocks.envs import atari, sources
from msrl.blocks.yaml_file import Layer, read_yaml
from msrl.errors import UsageError

_COMMON = {"n_envs": 1, "gamma": 0.99, "learning_rate_final": None, "normalize_rewards": False}
_ON_POLICY = _COMMON | {
    "net_arch": [64, 64],
    "activation": "tanh",
    "ent_coef": 0.0,
    "vf_coef": 0.5,
    "max_grad_norm": 0.5,
}
_OFF_POLICY = _COMMON | {"buffer_size": 1_000_000, "learning_starts": 100, "activation": "relu"}
_CRITICS = _OFF_POLICY | {"batch_size": 256, "tau": 0.005, "train_freq": 1, "max_grad_norm": None}
_DETERMINISTIC = _CRITICS | {"learning_rate": 1e-3, "net_arch": [400, 300], "action_noise": 0.0}
#: Those of Stable-Baselines3 2, by our class of settings.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "A2CSettings": _ON_POLICY
    | {
        "learning_rate": 7e-4,
        "n_steps": 5,
        "gae_lambda": 1.0,
        "normalize_advantage": False,
        "optimizer": "rmsprop",
    },
    "PPOSettings": _ON_POLICY
    | {
        "learning_rate": 3e-4,
        "n_steps": 2048,
        "batch_size": 64,
        "n_epochs": 10,
        "gae_lambda": 0.95,
        "clip_range": 0.2,
    },
    "DQNSettings": _OFF_POLICY
    | {
        "learning_rate": 1e-4,
        "net_arch": [64, 64],
        "batch_size": 32,
        "train_freq": 4,
        "target_update_interval": 10_000,
        "exploration_fraction": 0.1,
        "exploration_final_eps": 0.05,
        "max_grad_norm": 10.0,
    },
    "DDPGSettings": _DETERMINISTIC,
    "TD3Settings": _DETERMINISTIC,
    "SACSettings": _CRITICS | {"learning_rate": 3e-4, "net_arch": [256, 256]},
}
_RENAMED = {"n_timesteps": "total_steps", "noise_std": "action_noise"}
# Keys that all or some of our algorithms lack, with the value at which they ask for nothing.
_IDLE = {
    "use_sde": False,
    "use_sde_at_warmup": False,
    "sde_sample_freq": -1,
    "optimize_memory_usage": False,
    "replay_buffer_class": None,
    "replay_buffer_kwargs": None,
    "vec_env_wrapper": None,
    "callback": None,
}
_ACTIVATIONS = {"ReLU": "relu", "Tanh": "tanh", "ELU": "elu", "SiLU": "silu"}
_OPTIMIZERS = {"Adam": "adam", "RMSprop": "rmsprop", "RMSpropTFLike": "rmsprop_tf"}
_ATARI = {"terminal_on_life_loss": True, "fire_on_reset": True, "clip_reward": True}
_FLAGS = {"true": True, "1": True, "false": False, "0": False, "none": False, "": False}
_CNN_FEATURES = 512  # the layer that ends Stable-Baselines3's CNN
_LONGEST_EXPRESSION = 2000


class Section(Layer):
    """One environment's settings, under our names. `defaults` go beneath every other layer."""

    def __init__(self, place: str, defaults: dict[str, Any]) -> None:
        super().__init__()
        self.place, self.defaults, self.policy = place, defaults, "MlpPolicy"

    def warn_of_other_network(self, has_images: bool) -> None:
        """`policy` is the one key that the observation space overrules."""
        if self.policy != "MultiInputPolicy" and has_images != (self.policy == "CnnPolicy"):
            fact = "an image, so it gets a CNN" if has_images else "no image, so it gets no CNN"
            warnings.warn(
                f"{self.place}: policy is {self.policy}, but the observation is {fact}.", stacklevel=3
            )


def read_layers(cfg: Any, table: Any, environment: Environment) -> list[Any]:
    """`cfg` as layers for the class of settings `table`. One in the Zoo's format becomes a Section."""
    return [_translated(each, table, environment) for each in (cfg if isinstance(cfg, list) else [cfg])]


def section_in(layers: list[Any]) -> Section | None:
    return next((each for each in reversed(layers) if isinstance(each, Section)), None)


def _is_section(layer: Mapping[str, Any]) -> bool:
    return "n_timesteps" in layer and "policy" in layer


def is_zoo(layer: Any) -> bool:
    """Whether a layer is a whole file in the Zoo's format, or the keys of one section."""
    if not isinstance(layer, Mapping):
        return False
    inner = [value for key, value in layer.items() if isinstance(value, Mapping) and key != "env_kwargs"]
    return _is_section(layer) or any({"n_timesteps", "policy"} & each.keys() for each in inner)


def _translated(layer: Any, table: Any, environment: Environment) -> Any:
    layer = read_yaml(layer) if isinstance(layer, str | os.PathLike) else layer
    if not is_zoo(layer):
        return layer
    origins = getattr(layer, "origins", {})
    if _is_section(layer):
        return _Translation(layer, origins.get("policy", "cfg"), table).section()
    sections = [key for key, value in layer.items() if isinstance(value, Mapping) and key != "env_kwargs"]
    source = origins.get(sections[0], "cfg").rpartition(", line")[0] or "cfg"
    for key in (key for key in layer if key not in sections and layer[key] is not None):
        raise UsageError(
            f"{origins.get(key, source)}: {key} stands outside the sections of this Zoo file. Indent it."
        )
    env_id, is_atari = environment.title, atari.is_game(sources.resolve(environment.source))
    name = next((each for each in (env_id, *["atari"] * is_atari, "default") if each in sections), None)
    stem = env_id.rpartition("-v")[0].lower() or env_id.lower()
    alike = [key for key in sections if stem in (str(key).rpartition("-v")[0].lower(), str(key).lower())]
    near = f" It has {' and '.join(alike)}: rename that to use it." if alike else ""
    if name is None:
        raise UsageError(f"{source} has no section for {env_id}, and none called default.{near}")
    if name == "default":
        warnings.warn(f"{source} has no section for {env_id}, so it gets `default`.{near}", stacklevel=3)
    return _Translation(layer[name], f"{origins.get(name, source)} ({name})", table).section()


class _Translation:
    """Each step takes the keys that it knows out of `left`."""

    def __init__(self, written: Mapping[str, Any], place: str, table: Any) -> None:
        kind = next((each.__name__ for each in table.__mro__ if each.__name__ in _DEFAULTS), None)
        if kind is None:
            names = ", ".join(name.removesuffix("Settings") for name in _DEFAULTS)
            raise UsageError(f"{place}: this is a Zoo file, and those are for {names} alone.")
        self.left, self.known, self.kind = dict(written), table.model_fields, kind.removesuffix("Settings")
        self.on_policy = "n_steps" in self.known
        self.out = Section(place, dict(_DEFAULTS[kind]))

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

    def arguments(self, key: str) -> dict[str, Any]:
        """A mapping, which the Zoo writes as Python: dict(net_arch=[64, 64])."""
        value = self.left.pop(key, None) or {}
        try:
            if isinstance(value, str) and len(value) <= _LONGEST_EXPRESSION:
                value = _literal(ast.parse(value.strip(), mode="eval").body)
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            pass
        if not isinstance(value, Mapping):
            raise UsageError(
                f"{self.out.place}: {key} is read and never run, so it must be a dict(...) of plain values "
                f"and names of classes, unlike {value!r:.200}."
            )
        return dict(value)

    def hindsight(self) -> None:
        if "her" not in self.known or _last_name(self.left.get("replay_buffer_class")) != "HerReplayBuffer":
            return
        del self.left["replay_buffer_class"]
        self.put("her", True)
        for key, value in self.arguments("replay_buffer_kwargs").items():
            if key == "n_sampled_goal":
                self.put(key, value)
            elif (key, value) not in (("goal_selection_strategy", "future"), ("copy_info_dict", False)):
                raise self.lacking(f"replay_buffer_kwargs' {key}", value)

    def wrappers(self) -> None:
        wrappers = self.left.pop("env_wrapper", None) or []
        for wrapper in wrappers if isinstance(wrappers, list) else [wrappers]:
            if _last_name(wrapper) != "AtariWrapper":
                advice = (
                    "Wrap the environment in a function, name that as the environment, and remove the key."
                )
                raise self.lacking("env_wrapper", wrapper, advice)
            if self.left.get("frame_stack", 1) == 1:
                raise self.lacking("frame_stack", 1, "An Atari game's frames are always stacked: write 4.")
            for key, value in _ATARI.items():
                self.out.defaults[key] = value

    def policy(self) -> None:
        policy = self.out.policy = self.left.pop("policy", "MlpPolicy")
        if policy not in ("MlpPolicy", "CnnPolicy", "MultiInputPolicy"):
            raise self.lacking("policy", policy, "Use MlpPolicy, CnnPolicy or MultiInputPolicy.")
        given = self.arguments("policy_kwargs")
        first_layers = [_CNN_FEATURES] * (policy == "CnnPolicy")
        if policy == "CnnPolicy":
            self.out.defaults["net_arch"] = first_layers + [256, 256] * (self.kind in ("DDPG", "TD3", "SAC"))
            if not {"net_arch", "activation_fn"} & given.keys():
                self.out.defaults["activation"] = "relu"
        if self.on_policy:
            self.out.defaults["share_features_extractor"] = policy != "MlpPolicy"
        if (layers := given.pop("net_arch", None)) is not None:
            self.put("net_arch", first_layers + self.widths(layers))
        self.optimizer(given)
        for key, value in given.items():
            if key == "activation_fn" and _last_name(value) in _ACTIVATIONS:
                self.put("activation", _ACTIVATIONS[_last_name(value)])
            elif key in ("log_std_init", "ortho_init", "share_features_extractor") and key in self.known:
                self.put(key, value)
            elif (key, value) not in (
                ("n_critics", {"DDPG": 1}.get(self.kind, 2)),
                ("normalize_images", True),
            ):
                raise self.lacking(f"policy_kwargs' {key}", value)

    def widths(self, written: Any) -> list[Any]:
        layers = written[0] if isinstance(written, list) and len(written) == 1 else written  # an older form
        if not isinstance(layers, Mapping):
            layers = {"pi": written, "vf": written}
        each = list(layers.values())
        if (
            set(layers) not in ({"pi", "vf"}, {"pi", "qf"})
            or each[0] != each[1]
            or not isinstance(each[0], list)
        ):
            raise self.lacking("net_arch", written, "The actor and the critic take one list of widths.")
        return each[0]

    def optimizer(self, given: dict[str, Any]) -> None:
        name, options = given.pop("optimizer_class", None), given.pop("optimizer_kwargs", None) or {}
        if "use_rms_prop" in self.left and self.kind == "A2C":
            use = self.left.pop("use_rms_prop")
            if not isinstance(use, bool):
                raise UsageError(f"{self.out.place}: use_rms_prop should be true or false, not {use!r}.")
            self.out.defaults["optimizer"] = "rmsprop" if use else "adam"
        chosen = _OPTIMIZERS.get(_last_name(name))
        if chosen and self.kind == "A2C":
            self.put("optimizer", chosen)
        elif name is not None and chosen != "adam":
            raise self.lacking("policy_kwargs' optimizer_class", name)
        if chosen in ("rmsprop", "rmsprop_tf") and isinstance(options, Mapping) and set(options) <= {"eps"}:
            self.put("rms_prop_eps", options.get("eps", 1e-8 if chosen == "rmsprop" else 1e-10))
        elif options:
            raise self.lacking("policy_kwargs' optimizer_kwargs", options)

    def normalize(self) -> None:
        if "normalize" not in self.left:
            return
        flag = _FLAGS.get(str(self.left["normalize"]).lower())
        on, given = (True, self.arguments("normalize")) if flag is None else (flag, {})
        self.left.pop("normalize", None)
        self.put("normalize_observations", given.pop("norm_obs", on))
        self.put("normalize_rewards", given.pop("norm_reward", on))
        usual = {"clip_obs": 10, "clip_reward": 10, "epsilon": 1e-8, "gamma": self.left.get("gamma", 0.99)}
        for key in (key for key, value in given.items() if usual.get(key, ...) != value):
            raise self.lacking(f"normalize's {key}", given[key])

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
        if self.kind == "SAC" and (interval := self.left.pop("target_update_interval", 1)) != 1:
            raise self.lacking("target_update_interval", interval)

    def exploration(self) -> None:
        period = "n_steps" if self.on_policy else "train_freq"
        held, most = self.left.get("sde_sample_freq"), self.left.get(period, self.out.defaults[period])
        if type(held) is type(most) is int and held > most:  # SB3 also draws anew when it begins to collect
            self.left["sde_sample_freq"] = most
        if self.kind == "SAC" and str(start := self.left.get("ent_coef")).startswith("auto_"):
            self.left["ent_coef"] = "auto"
            self.put("ent_coef_init", str(start).removeprefix("auto_"))
        if "noise_type" in self.known and ("noise_type" in self.left) != ("noise_std" in self.left):
            raise UsageError(f"{self.out.place}: noise_type and noise_std go together. Give both.")


def _last_name(value: Any) -> str:
    return value.rpartition(".")[2] if isinstance(value, str) else ""


def _literal(node: ast.expr) -> Any:
    """Like `ast.literal_eval`, which also reads dict(...), and a name such as nn.ReLU as its text."""
    if isinstance(node, ast.Name | ast.Attribute):
        if not all(map(str.isidentifier, (name := ast.unparse(node)).split("."))):
            raise ValueError(name)
        return name
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(item) for item in node.elts]
    if isinstance(node, ast.Dict) and None not in node.keys:
        return {
            ast.literal_eval(key or ""): _literal(value)
            for key, value in zip(node.keys, node.values, strict=True)
        }
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
        return {each.arg: _literal(each.value) for each in node.keywords}
    return ast.literal_eval(node)
