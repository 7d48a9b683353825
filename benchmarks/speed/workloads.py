"""The work to be timed. Every side reads it from here, under Stable-Baselines3's names, in float32."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Workload:
    title: str
    algorithm: str
    env: str
    settings: dict[str, Any]
    unit: int  # the fewest steps that are run at a time: a whole rollout, if on-policy
    options: dict[str, dict[str, Any]]  # the libraries that can run it, each with its best settings

    def but(self, **settings: Any) -> "Workload":
        return replace(self, settings={**self.settings, **settings})


def as_the_peers(algorithm: str) -> dict[str, Any]:
    """msrl's settings for where its defaults would do other work than the peers do."""
    from msrl.algorithms import trainer_class

    plain = {"normalize_observations": False, "normalize_rewards": False, "ent_coef_init": 1.0, "n_step": 1}
    known = trainer_class(algorithm).Settings.model_fields
    return {name: value for name, value in plain.items() if name in known}


OFF_POLICY = {"gamma": 0.99, "n_envs": 1, "buffer_size": 100_000, "train_freq": 1, "gradient_steps": 1}
DQN = {
    **OFF_POLICY,
    "net_arch": [64, 64],
    "activation": "relu",
    "batch_size": 64,
    "learning_rate": 1e-3,
    "learning_starts": 200,
    "target_update_interval": 250,
    "tau": 1.0,
    "double_q": False,
    "max_grad_norm": 10.0,
    # Constant, because a random action may skip the network.
    "exploration_initial_eps": 0.05,
    "exploration_final_eps": 0.05,
}
# Two critics and a learned temperature, with the actor and the targets updated at every step. No clipping.
SAC = {
    **OFF_POLICY,
    "net_arch": [64, 64],
    "activation": "relu",
    "batch_size": 256,
    "learning_rate": 3e-4,
    "learning_starts": 300,
    "tau": 0.005,
    "ent_coef": "auto",
}
WIDE_SAC = {**SAC, "net_arch": [256, 256], "critic_net_arch": [256, 256]}
TQC = {**WIDE_SAC, "n_quantiles": 25, "top_quantiles_to_drop_per_net": 2}
CROSSQ = {name: value for name, value in WIDE_SAC.items() if name != "tau"} | {"policy_delay": 3}
# The policy and the value have a network each.
PPO = {
    "gamma": 0.99,
    "net_arch": [64, 64],
    "activation": "tanh",
    "n_envs": 16,
    "n_steps": 128,
    "n_epochs": 4,
    "batch_size": 256,
    "learning_rate": 3e-4,
    "gae_lambda": 0.95,
    "clip_range": 0.2,
    "ent_coef": 0.01,
    "vf_coef": 0.5,
    "max_grad_norm": 0.5,
    "normalize_advantage": True,
    "normalize_observations": False,
    "normalize_rewards": False,
}

# A step is an update. The data is RANDOM_STEPS.
IQL = {
    "gamma": 0.99,
    "net_arch": [256, 256],
    "activation": "relu",
    "batch_size": 256,
    "learning_rate": 3e-4,
    "tau": 0.005,
    "expectile": 0.7,
    "weight_temp": 3.0,
    "max_weight": 100.0,
    "normalize_observations": False,
    "normalize_rewards": False,
    "normalize_advantage": False,
}
RANDOM_STEPS = {"episodes": 100, "length": 1000, "observation": 17, "action": 6}

# The Nature CNN with its layer of 512, on four stacked 84x84 frames.
PONG = {"net_arch": [512], "activation": "relu", "gamma": 0.99}
PONG_PPO = {
    **PPO,
    **PONG,
    "n_envs": 8,
    "learning_rate": 2.5e-4,
    "clip_range": 0.1,
    "share_features_extractor": True,
}
PONG_DQN = {**DQN, **PONG, "batch_size": 32, "train_freq": 4, "buffer_size": 10_000, "learning_rate": 1e-4}

# Each peer's best settings, found on two AMD EPYC cores.
# - A second thread pays at 256x256: rejax on C goes from 8000 us to 4900, RLtools from 9000 to 5200.
#   With smaller networks it costs rejax 10 to 20%, though it would compile in a third less time.
#   Stable-Baselines3 gains from it in SAC (5% on B, 20% on C) and nowhere else.
# - rejax slows down with its buffer's size (on A, 170 us at 2,000 rows and 130 at 512; no gain below that),
#   so it gets a tiny one, while the others keep 100,000 rows.
# - RLtools is as fast with OpenBLAS as with MKL on B, and faster on C.
# - Neither JaxMARL nor BenchMARL gains from a second thread, nor BenchMARL from its parallel collection.
NATIVE = {"engine": "native"}
ONE_THREAD, TWO_THREADS = {"threads": 1}, {"threads": 2}
TWO_WORKERS = {"env_workers": 2}
TINY_BUFFER = {"buffer_size": 512}

WORKLOADS = {
    "A": Workload(
        "A. DQN, CartPole, 64x64",
        "DQN",
        "CartPole-v1",
        DQN,
        unit=200,
        options={"msrl": NATIVE, "rejax": ONE_THREAD | TINY_BUFFER, "sb3": ONE_THREAD},
    ),
    "B": Workload(
        "B. SAC, Pendulum, 64x64",
        "SAC",
        "Pendulum-v1",
        SAC,
        unit=50,
        options={
            "msrl": NATIVE,
            "rejax": ONE_THREAD | TINY_BUFFER,
            "rltools": ONE_THREAD,
            "sb3": TWO_THREADS,
        },
    ),
    "C": Workload(
        "C. SAC, Pendulum, 256x256",
        "SAC",
        "Pendulum-v1",
        {**SAC, "net_arch": [256, 256]},
        unit=25,
        options={
            "msrl": NATIVE,
            "rejax": TWO_THREADS | TINY_BUFFER,
            "rltools": TWO_THREADS,
            "sb3": TWO_THREADS,
        },
    ),
    "D": Workload(
        "D. PPO, CartPole, 16 environments",
        "PPO",
        "CartPole-v1",
        PPO,
        unit=16 * 128,
        options={"msrl": NATIVE, "rejax": ONE_THREAD, "pufferlib": ONE_THREAD, "sb3": ONE_THREAD},
    ),
    "A-gymnasium": Workload(
        "A with Gymnasium's Python CartPole",
        "DQN",
        "CartPole-v1",
        {**DQN, "env_backend": "gymnasium"},
        unit=200,
        options={"msrl": NATIVE, "sb3": ONE_THREAD},
    ),
    # The RL Zoo's minibatches and epochs, so its updates for each step, in a rollout an eighth as long.
    "lunar-lander": Workload(
        "PPO, LunarLander (Box2D)",
        "PPO",
        "LunarLander-v3",
        {**PPO, "batch_size": 64, "gamma": 0.999, "gae_lambda": 0.98},
        unit=16 * 128,
        options={"msrl": NATIVE | TWO_WORKERS, "sb3": ONE_THREAD},
    ),
    "half-cheetah": Workload(
        "SAC, HalfCheetah (MuJoCo), 256x256",
        "SAC",
        "HalfCheetah-v5",
        {**SAC, "net_arch": [256, 256]},
        unit=25,
        options={"msrl": NATIVE, "sb3": TWO_THREADS},
    ),
    "tqc": Workload(
        "TQC, Pendulum, 256x256",
        "TQC",
        "Pendulum-v1",
        TQC | {"env_backend": "gymnasium"},
        unit=25,
        options={"msrl": NATIVE, "sbx": TWO_THREADS},
    ),
    "crossq": Workload(
        "CrossQ, Pendulum, 256x256",
        "CrossQ",
        "Pendulum-v1",
        CROSSQ | {"env_backend": "gymnasium"},
        unit=24,
        options={"msrl": NATIVE, "sbx": TWO_THREADS},
    ),
    "pong-ppo": Workload(
        "PPO, Pong (Atari)",
        "PPO",
        "PongNoFrameskip-v4",
        PONG_PPO,
        unit=8 * 128,
        options={"msrl": NATIVE | TWO_WORKERS, "sb3": TWO_THREADS},
    ),
    "pong-dqn": Workload(
        "DQN, Pong (Atari)",
        "DQN",
        "PongNoFrameskip-v4",
        PONG_DQN,
        unit=40,
        options={"msrl": NATIVE, "sb3": TWO_THREADS},
    ),
    # sb3-contrib's minibatch is two whole rollouts of one environment, cut at the ends of episodes.
    "recurrent": Workload(
        "Recurrent PPO, CartPole, LSTM of 64",
        "PPO",
        "CartPole-v1",
        {**PPO, "net_arch": [64], "recurrent": "lstm", "lstm_hidden_size": 64, "sequence_length": 128},
        unit=16 * 128,
        options={"msrl": NATIVE, "sb3": ONE_THREAD},
    ),
    # A step moves all three agents, and a minibatch counts such steps. They share an actor and a critic.
    "mappo-mpe2": Workload(
        "MAPPO, mpe2's simple_spread",
        "MAPPO",
        "simple_spread_v4",
        PPO,
        unit=16 * 128,
        options={"msrl": NATIVE | TWO_WORKERS, "benchmarl": ONE_THREAD},
    ),
    "mappo": Workload(
        "MAPPO, a compiled spread task",
        "MAPPO",
        "msrl.blocks.envs.tasks.spread:Spread",
        PPO,
        unit=16 * 128,
        options={"msrl": NATIVE, "benchmarl": ONE_THREAD, "jaxmarl": ONE_THREAD},
    ),
    "iql": Workload(
        "IQL, HalfCheetah's sizes, 256x256",
        "IQL",
        "HalfCheetah-v5",
        IQL,
        unit=25,
        options={"msrl": NATIVE, "d3rlpy": TWO_THREADS},
    ),
}

# Here alone the work differs. Stable-Baselines3 takes these, the RL Zoo's settings; msrl its own recipe.
SOLVE = Workload(
    "Process start to a solved CartPole, DQN",
    "DQN",
    "CartPole-v1",
    {
        "n_envs": 1,
        "net_arch": [256, 256],
        "activation": "relu",
        "learning_rate": 2.3e-3,
        "gamma": 0.99,
        "batch_size": 64,
        "buffer_size": 100_000,
        "learning_starts": 1000,
        "train_freq": 256,
        "gradient_steps": 128,
        "target_update_interval": 10,
        "exploration_fraction": 0.16,
        "exploration_final_eps": 0.04,
        "eval_episodes": 10,  # on both sides
    },
    unit=1,
    options={"msrl": NATIVE | {"recipe": True}, "sb3": ONE_THREAD},
)
# Solved is a mean return of `target` in a greedy evaluation. One is made `every` so many steps, to `limit`.
SOLVED = {"target": 475, "every": 2560, "limit": 50_000}
