"""Settings in the format of RL Baselines3 Zoo."""

import textwrap

import pytest

import msrl
from msrl import algorithms
from msrl.agent import zoo
from msrl.agent.runs.naming import Environment
from msrl.errors import UsageError

FILE = """
default:
  n_timesteps: !!float 3e3
  policy: MlpPolicy

Acrobot-v1: &shared
  policy: 'MlpPolicy'
  n_timesteps: !!float 2e4
  n_envs: 2
  learning_rate: lin_5e-4
  clip_range: lin_0.3
  normalize: "{'norm_obs': False}"
  policy_kwargs: "dict(ortho_init=False,
                       activation_fn=nn.ReLU,
                       net_arch=dict(pi=[16], vf=[16]), )"

CartPole-v1:
  <<: *shared
  n_steps: 8
"""


def settings(algo, env="CartPole-v1", name=None, **section):
    table = algorithms.trainer_class(algo).Settings
    cfg = {name or env: {"n_timesteps": 1e4, "policy": "MlpPolicy", **section}}
    (layer,) = zoo.read_layers(cfg, table, Environment.of(env, None))
    return table.resolve(layer.defaults, layer).model_dump()


def test_a_file_gives_its_section_over_the_defaults_of_stable_baselines3(tmp_path):
    (tmp_path / "ppo.yml").write_text(textwrap.dedent(FILE))
    found = msrl.PPOAgent("cartpole-v1", cfg=["ppo.yml", {"gamma": 0.5}]).settings
    expected = {"total_steps": 20_000, "n_envs": 2, "n_steps": 8, "net_arch": [16], "activation": "relu"}
    expected |= {"learning_rate": 5e-4, "learning_rate_final": 0, "clip_range": 0.3, "clip_range_final": 0}
    expected |= {"normalize_rewards": True, "ortho_init": False, "gamma": 0.5}
    assert found == type(found).resolve(expected)  # and so nothing of our recipe
    with pytest.warns(UserWarning, match="no section for MountainCar-v0"):
        found = msrl.PPOAgent("MountainCar-v0", cfg="ppo.yml").settings
    assert (found.total_steps, found.n_envs, found.n_steps, found.activation) == (3000, 1, 2048, "tanh")


@pytest.mark.parametrize(
    ("algo", "section", "expected"),
    [
        ("A2C", {}, {"optimizer": "rmsprop", "n_steps": 5, "gae_lambda": 1, "normalize_rewards": False}),
        ("A2C", {"use_rms_prop": False, "use_sde": False}, {"optimizer": "adam"}),
        (
            "A2C",
            {"policy_kwargs": "dict(optimizer_class=RMSpropTFLike, optimizer_kwargs=dict(eps=1e-3))"},
            {"optimizer": "rmsprop_tf", "rms_prop_eps": 1e-3},
        ),
        ("DQN", {"train_freq": [16, "step"], "n_envs": 2, "gradient_steps": -1}, {"gradient_steps": 32}),
        ("DQN", {"n_steps": 3, "dueling": True}, {"n_step": 3, "dueling": True, "buffer_size": 10**6}),
        *(("PPO", {"normalize": off}, {"normalize_rewards": False}) for off in (None, 0, "False")),
        ("PPO", {"normalize": "True"}, {"normalize_observations": True}),
        (
            "SAC",
            {
                "use_sde": True,
                "sde_sample_freq": 64,
                "train_freq": 8,
                "policy_kwargs": "dict(log_std_init=-2)",
            },
            {"use_sde": True, "sde_sample_freq": 8, "log_std_init": -2},
        ),
        ("PPO", {"use_sde": True, "sde_sample_freq": 4}, {"use_sde": True, "sde_sample_freq": 4}),
        (
            "TD3",
            {"replay_buffer_class": "HerReplayBuffer", "replay_buffer_kwargs": "dict(n_sampled_goal=2)"},
            {"her": True, "n_sampled_goal": 2},
        ),
        ("TD3", {}, {"action_noise": 0, "net_arch": (400, 300), "learning_starts": 100}),
        ("DDPG", {"noise_type": "ornstein-uhlenbeck", "noise_std": 0.5}, {"action_noise": 0.5}),
        (
            "SAC",
            {"ent_coef": "auto_0.1", "normalize": True},
            {"ent_coef_init": 0.1, "normalize_rewards": True},
        ),
        (
            "PPO",
            {"activation": "TANH", "policy_kwargs": {"net_arch": [4]}},
            {"activation": "tanh", "net_arch": (4,)},
        ),
    ],
)
def test_keys_mean_what_they_meant(algo, section, expected):
    found = settings(algo, **section)
    assert {key: found[key] for key in expected} == expected


def test_a_game_takes_the_section_called_atari():
    wrappers = ["stable_baselines3.common.atari_wrappers.AtariWrapper"]
    found = settings(
        "PPO", "PongNoFrameskip-v4", "atari", policy="CnnPolicy", env_wrapper=wrappers, frame_stack=4
    )
    assert found["net_arch"] == (512,) and found["activation"] == "relu"
    assert all(found[key] for key in ("clip_reward", "terminal_on_life_loss", "share_features_extractor"))


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ({"policy_kwargs": "dict(use_expln=True)"}, "use_expln"),
        ({"env_wrapper": "mine.Wrapper"}, "env_wrapper"),
        ({"train_freq": [1, "episode"]}, "train_freq"),
        ({"replay_buffer_class": "MyBuffer"}, "replay_buffer_class"),
        (
            {
                "replay_buffer_class": "HerReplayBuffer",
                "replay_buffer_kwargs": {"goal_selection_strategy": "final"},
            },
            "final",
        ),
        ({"gamma": "lin_0.9"}, "gamma"),
        ({"verbose": 1}, "unknown setting 'verbose'"),
        ({"total_steps": 5}, "two keys set total_steps"),
        ({"normalize": "dict(clip_obs=5)"}, "clip_obs"),
        ({"policy_kwargs": "dict(activation_fn=nn.GELU)"}, "activation_fn"),
        ({"policy_kwargs": "dict(net_arch=dict(pi=[4], qf=[8]))"}, "net_arch"),
        ({"policy_kwargs": "dict(net_arch=open('ran', 'w'))"}, "never run"),
        ({"policy_kwargs": "__import__('pathlib').Path('ran').touch()"}, "never run"),
    ],
)
def test_what_we_lack_is_named_and_nothing_is_run(section, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        settings("SAC", **section)
    assert not (tmp_path / "ran").exists()


def test_a_file_without_the_environment_points_at_another_version():
    with pytest.raises(UsageError, match="It has CartPole-v0"):
        settings("DQN", name="CartPole-v0")


def test_a_policy_that_the_observation_overrules_is_pointed_out():
    with pytest.warns(UserWarning, match="policy is CnnPolicy, but the observation is no image"):
        msrl.DQNAgent("CartPole-v1", cfg={"n_timesteps": 100, "policy": "CnnPolicy"})
