"""Settings in the format of RL Baselines3 Zoo."""

import collections
import textwrap

import numpy as np
import pytest
import yaml
from gymnasium.spaces import Box, Dict, Discrete
from mindspore import Tensor, nn

import msrl
from msrl import algorithms
from msrl.agent.runs.naming import Environment
from msrl.config import zoo
from msrl.errors import UsageError
from tests.msrl.blocks.envs.host import kit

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
ATARI = "stable_baselines3.common.atari_wrappers.AtariWrapper"
GAME = {"policy": "CnnPolicy", "env_wrapper": [ATARI], "frame_stack": 4}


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
    expected |= {"scale_actions": False, "partial_minibatch": True, "normalize_observations": False}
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
        ("CrossQ", {}, {"net_arch": (256, 256), "critic_net_arch": (1024, 1024), "adam_beta1": 0.5}),
        (
            "CrossQ",
            {"use_sde": True, "policy_kwargs": "dict(use_expln=True, net_arch=[64])", "ent_coef": "auto_0.1"},
            {"critic_net_arch": (64,), "use_expln": True, "ent_coef_init": 0.1},
        ),
        (
            "TQC",
            {"top_quantiles_to_drop_per_net": 5, "policy_kwargs": "dict(n_critics=1, n_quantiles=9)"},
            {"top_quantiles_to_drop_per_net": 5, "n_critics": 1, "n_quantiles": 9, "learning_rate": 3e-4},
        ),
        (
            "SAC",
            {"policy_delay": 20, "policy_kwargs": "dict(dropout_rate=0.01, layer_norm=True)"},
            {"policy_delay": 20, "critic_dropout_rate": 0.01, "target_dropout": True},
        ),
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
        (
            "DDPG",
            {"noise_type": "ornstein-uhlenbeck", "noise_std": 0.5},
            {"action_noise": 0.5, "noise_floor": False, "noise_at_warmup": True},
        ),
        ("DQN", {"n_envs": 8, "target_update_interval": 30}, {"target_update_interval": 24}),
        ("DQN", {"n_envs": 8, "target_update_interval": 3}, {"target_update_interval": 8}),
        ("DQN", {"n_envs": 3}, {"target_update_interval": 9999}),
        ("PPO", {"gamma": 0.9, "normalize": "dict(gamma=0.5)"}, {"gamma": 0.9, "normalize_rewards": True}),
        ("SAC", {"policy_kwargs": "dict(use_expln=False, optimizer_kwargs=dict(eps=1e-8))"}, {"tau": 0.005}),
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


def test_td3s_file_is_not_taken_for_td7s():
    with pytest.raises(UsageError, match=r"those are for .*TD3, SAC, TQC, CrossQ alone"):
        settings("TD7")


def test_a_game_takes_the_section_called_atari():
    found = settings("PPO", "PongNoFrameskip-v4", "atari", **GAME)
    assert found["net_arch"] == (512,) and found["activation"] == "relu"
    assert all(found[key] for key in ("clip_reward", "terminal_on_life_loss", "share_features_extractor"))


@pytest.mark.filterwarnings("error:.*skips frames")
@pytest.mark.parametrize(
    ("env", "section", "expected"),
    [
        ("BreakoutNoFrameskip-v4", {}, {"env_kwargs": {}}),
        ("ALE/Breakout-v5", {"env_kwargs": {"frameskip": 1}}, {"env_kwargs": {"frameskip": 4}}),
        (
            "BreakoutNoFrameskip-v4",
            {"env_kwargs": {"max_episode_steps": 401, "obs_type": "rgb"}},
            {"env_kwargs": {"max_episode_steps": 101, "obs_type": "grayscale"}},
        ),
        (
            "BreakoutNoFrameskip-v4",
            {"env_wrapper": [{ATARI: {"frame_skip": 3, "clip_reward": False, "noop_max": 30}}]},
            {"env_kwargs": {"frameskip": 3}, "clip_reward": False, "terminal_on_life_loss": True},
        ),
    ],
)
def test_the_wrapper_of_a_game_is_outside_its_arguments(env, section, expected):
    found = settings("DQN", env, **GAME | section)
    assert {key: found[key] for key in expected} == expected


def test_a_game_that_skips_frames_itself_skips_them_twice():
    with pytest.warns(UserWarning, match="a step is 16 frames"):
        assert settings("A2C", "ALE/Breakout-v5", **GAME)["env_kwargs"] == {"frameskip": 16}


@pytest.mark.parametrize(
    ("env", "section", "cause"),
    [
        ("Breakout-v4", {}, r"frameskip: \(2, 5\)"),
        ("CartPole-v1", {}, "only for a game"),
        ("BreakoutNoFrameskip-v4", {"env_wrapper": None}, "add AtariWrapper"),
        ("BreakoutNoFrameskip-v4", {"env_wrapper": [ATARI, ATARI]}, "env_wrapper"),
        ("BreakoutNoFrameskip-v4", {"env_wrapper": {ATARI: {"screen_size": 64}}}, "screen_size"),
    ],
)
def test_other_preprocessing_of_a_game_is_refused(env, section, cause):
    with pytest.raises(UsageError, match=cause):
        settings("PPO", env, **GAME | section)


@pytest.mark.parametrize(
    ("algo", "section", "spread"),
    [
        ("PPO", {}, 1),
        ("A2C", {"policy_kwargs": "dict(log_std_init=-1.5)"}, np.exp(-1.5)),
        ("PPO", {"use_sde": True, "policy_kwargs": "dict(log_std_init=-3, net_arch=[])"}, 2 * np.exp(-3)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*action_limit")
def test_a_gaussian_counts_in_the_actions_own_units(algo, section, spread):
    low, high = np.float32([[-4.5, -4, -900, 20, -np.inf], [4.5, 30, 900, 40, np.inf]])
    env = kit.with_spaces(Box(0, 2, (1,)), Box(low, high))
    with msrl.supported_algo[algo](
        env=env, cfg={"n_timesteps": 1, "policy": "MlpPolicy", **section}
    ) as agent:
        chosen = agent.policy.explore(
            Tensor(np.full((4000, 1), 2, np.float32)), agent.trainer.msrl.actor.random, {}
        )
        actions = agent.policy.to_env(chosen["action"]).asnumpy()
    np.testing.assert_allclose(actions.mean(0), [0, 0, 0, 30, 0], atol=0.1)
    np.testing.assert_allclose(actions.std(0), spread, rtol=0.06)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(("more", "updates"), [({}, 3 * 3), ({"target_kl": 1e-12}, 1)])
def test_ppo_learns_from_the_rows_that_fill_no_minibatch(more, updates):
    section = {"n_timesteps": 20, "policy": "MlpPolicy", "n_steps": 20, "batch_size": 8, "n_epochs": 3}
    with msrl.PPOAgent("CartPole-v1", cfg=section | more | {"learning_rate": 0.1}) as agent:
        agent.train(**kit.QUIET)
        assert agent.trainer.msrl.actor.commander.updates == updates


def test_a_silent_section_undoes_the_recipe_that_a_fork_would_inherit():
    table = algorithms.DQNTrainer.Settings
    section = {"n_timesteps": 1e4, "policy": "MlpPolicy"}
    (layer,) = zoo.read_layers(section, table, Environment.of("CartPole-v1", None))
    old = {"n_step": 3, "gradient_steps": 8, "double_q": True, "tau": 0.5, "prioritized_replay": True}
    assert table.resolve(old, layer.defaults, layer) == table.resolve(layer.defaults, layer)


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ({"policy_kwargs": "dict(full_std=False)"}, "full_std"),
        ({"policy_kwargs": "dict(optimizer_kwargs=dict(eps=1e-5))"}, "eps"),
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
        ({"policy_kwargs": "dict(net_arch=dict(pi=[4], qf=8))"}, "net_arch"),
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


SCREEN = Box(0, 255, (36, 36, 1), np.uint8)  # its CNN gives 64 numbers


def agent_for(algo, observations, actions, **section):
    cfg = {"n_timesteps": 1, **section} | ({"buffer_size": 10} if algo == "SAC" else {})
    return msrl.supported_algo[algo](env=kit.with_spaces(observations, actions), cfg=cfg)


@pytest.mark.parametrize(
    ("observations", "section", "cause"),
    [
        (Box(0, 1, (3,)), {"policy": "CnnPolicy"}, "Write MlpPolicy"),
        (SCREEN, {"policy": "MlpPolicy"}, "Write CnnPolicy"),
        (SCREEN, {"policy": "CnnPolicy", "normalize": True}, "norm_obs=False"),
    ],
)
def test_a_key_that_the_observation_would_overrule_is_refused(observations, section, cause):
    with pytest.raises(UsageError, match=cause):
        agent_for("A2C", observations, Discrete(2), **section)


def layers_of(network):
    """After the convolutions: the inputs and outputs of each linear layer, and each activation."""
    cells = [*list(network.images.cnns[0])[7:], *network.layers]
    return [each.weight.shape[::-1] if isinstance(each, nn.Dense) else type(each).__name__ for each in cells]


def test_a_cnn_ends_in_a_relu_layer_that_is_all_the_networks_share():
    both = Dict(screen=SCREEN, speed=Box(0, 1, (3,)))
    with agent_for("PPO", both, Discrete(2), policy="MultiInputPolicy") as agent:
        actor, critic = agent.policy.actor, agent.policy.critic
        assert layers_of(actor) == [(64, 256), "ReLU", (259, 64), "Tanh", (64, 64), "Tanh", (64, 2)]
        assert actor.images is critic.images and actor.layers[0] is not critic.layers[0]
        obs = Tensor(agent.encode(both.sample())[None])
        assert agent.policy.head_and_value(obs)[1].item() == pytest.approx(agent.policy.value(obs).item())
    with agent_for(
        "A2C", SCREEN, Discrete(2), policy="CnnPolicy", policy_kwargs="dict(net_arch=[7])"
    ) as agent:
        assert layers_of(agent.policy.critic) == [(64, 512), "ReLU", (512, 7), "Tanh", (7, 1)]


def test_a_critic_takes_the_action_after_that_layer():
    narrow = "dict(net_arch=[7], features_extractor_kwargs=dict(features_dim=20))"
    with agent_for("SAC", SCREEN, Box(-1, 1, (2,)), policy="CnnPolicy", policy_kwargs=narrow) as agent:
        critic = agent.trainer.msrl.learner.critics.nets[0]
        assert layers_of(critic) == [(64, 20), "ReLU", (22, 7), "ReLU", (7, 1)]


def test_the_config_that_the_zoo_saves(tmp_path):
    values = {"n_timesteps": 3e3, "policy": "MlpPolicy", "train_freq": (8, "step"), "gamma": 0.9}
    values["policy_kwargs"] = {
        "net_arch": [24],
        "activation_fn": type("Tanh", (), {"__module__": "no_such.nn"}),
    }
    (file := tmp_path / "config.yml").write_text(yaml.dump(collections.OrderedDict(sorted(values.items()))))
    s = msrl.DQNAgent("CartPole-v1", cfg=file, exp_name=tmp_path / "run").settings
    assert (s.total_steps, s.train_freq, s.net_arch, s.activation, s.gamma) == (3000, 8, (24,), "tanh", 0.9)
    assert (s.n_step, s.double_q, s.normalize_observations, s.normalize_rewards) == (1, False, False, False)
    file.write_text(file.read_text().replace("0.9", "!!python/object/apply:os.getpid []"))
    with pytest.raises(UsageError, match=r"os\.getpid is not read"):
        msrl.DQNAgent("CartPole-v1", cfg=file)


def test_recurrent_ppo(tmp_path):
    section = {"n_timesteps": 9, "policy": "MlpLstmPolicy", "n_steps": 32}
    s = msrl.PPOAgent("CartPole-v1", cfg=section, exp_name=tmp_path).settings
    assert (s.recurrent, s.lstm_hidden_size, s.batch_size, s.sequence_length) == ("lstm", 256, 128, 32)
    with pytest.raises(UsageError, match="lacks policy_kwargs' n_lstm_layers: 2"):
        msrl.PPOAgent("CartPole-v1", cfg=section | {"policy_kwargs": "dict(n_lstm_layers=2)"})
