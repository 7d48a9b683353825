"""Which algorithm to start with. docs/algorithms.md has the same table, and says what it rests on."""

import math
from typing import NamedTuple

from msrl import algorithms
from msrl.blocks.envs.spaces.specs import ActionSpec
from msrl.doctor.finding import Finding


class Advice(NamedTuple):
    algorithm: str
    below: float  # the seconds that a step of the environment may take
    settings: str = ""


#: The first that serves the actions, and whose limit the step is below.
ADVICE = (
    Advice("PPO", 1e-5),
    Advice("TD7", 0.1),
    Advice("PPO", 1e-3),
    Advice("DQN", math.inf, "dueling=true"),
    Advice(
        "SAC",
        math.inf,
        "gradient_steps=20 policy_delay=20 "
        "critic_layer_norm=true critic_dropout_rate=0.01 target_dropout=true",
    ),
    Advice("PPO", math.inf),
)


def advice_for(actions: ActionSpec, seconds: float) -> Advice:
    fitting = (each for each in ADVICE if seconds < each.below)
    return next(each for each in fitting if algorithms.trainer_class(each.algorithm).serves(actions))


def start_with(actions: ActionSpec, seconds: float) -> Finding:
    """`seconds` is the cost of a step, compiled if it can be."""
    found = advice_for(actions, seconds)
    options = "".join(f" --set {each}" for each in found.settings.split())
    return Finding("start with", "ok", f"{found.algorithm}{options}")
