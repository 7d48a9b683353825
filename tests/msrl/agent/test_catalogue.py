import subprocess
import sys

import pytest

import msrl
from msrl import algorithms
from msrl.agent import catalogue
from msrl.algorithms import DQNTrainer, trainer_class
from msrl.blocks.envs.ids import canonical_id
from msrl.config.names import title_of

PROMISED = [
    ("DQN C51 PPOOffPolicy", "LunarLander-v3 ALE/Pong-v5 ALE/Qbert-v5 ALE/SpaceInvaders-v5"),
    ("DDPG TD3 SAC", "Pendulum-v1 LunarLanderContinuous-v3 BipedalWalker-v3"),
    ("DDPG TD3 SAC", "HalfCheetah-v5 Hopper-v5 Walker2d-v5"),
    ("A2C", "LunarLander-v3 BipedalWalker-v3"),
    ("PPO", "LunarLander-v3 LunarLanderContinuous-v3"),
    ("PG", "Pendulum-v1"),
    ("SQL", "LunarLander-v3"),
    ("DQN PPO", "CartPole-v1 Acrobot-v1 MountainCar-v0"),
    ("SAC", "MountainCarContinuous-v0"),
]

NAMES = (*algorithms.NAMES, *algorithms.MULTI_AGENT, *algorithms.OFFLINE)


@pytest.mark.parametrize(("algorithms", "envs"), PROMISED)
def test_promised_pairs_have_recipes(algorithms, envs):
    assert all(msrl.is_supported(env, algo) for algo in algorithms.split() for env in envs.split())


def test_the_functions_agree_whatever_the_case():
    assert msrl.supported_algo_list == list(msrl.supported_algo) == msrl.algo_supported() == list(NAMES)
    assert msrl.supported_env == msrl.env_supported()
    for env in msrl.supported_env:
        able = msrl.algo_supported(env.upper())
        assert able and msrl.is_supported(env_id=env.lower())
        for algo in NAMES:
            listed = env in msrl.env_supported(algo.lower())
            assert listed == (algo in able) == msrl.is_supported(env.lower(), algo.lower())


def test_every_recipe_is_valid_and_for_a_current_id():
    for algo in NAMES:
        for env in msrl.env_supported(algo):
            assert title_of(canonical_id(env)) == env
            trainer_class(algo).Settings.resolve(catalogue.recipe_file(algo, env))
    assert all(msrl.is_supported(env, algo) for algo, env in catalogue.recipe_results())


def test_each_algorithm_has_its_agent():
    for name in NAMES:
        assert msrl.supported_algo[name.lower()] is getattr(msrl, f"{name}Agent")
        assert msrl.supported_algo[name].algorithm == name
    assert msrl.PPOF is msrl.PPOAgent is msrl.supported_algo["PPOF"]


@pytest.mark.parametrize(
    ("function", "name", "advice"),
    [
        ("env_supported", "DQM", "Did you mean DQN"),
        ("algo_supported", "Pendlum-v1", "Did you mean Pendulum-v1"),
        ("algo_supported", "LunarLander-v2", "Use LunarLander-v3"),
        ("algo_supported", "Hopper-v3", "Use Hopper-v5"),
        ("algo_supported", "PongNoFrameskip-v4", "Use ALE/Pong-v5"),
    ],
)
def test_an_unknown_name_gets_the_nearest(function, name, advice):
    with pytest.raises(ValueError, match=advice):
        getattr(msrl, function)(name)
    assert not msrl.is_supported(name) and not msrl.is_supported(algo=name)
    assert not msrl.is_supported(name, "DQN") and not msrl.is_supported("CartPole-v1", name)


def test_is_supported_needs_an_argument():
    with pytest.raises(ValueError, match="env_id, algo or both"):
        msrl.is_supported()


def test_a_registered_algorithm_has_recipes_and_an_agent(tmp_path, own_catalogue):
    (tmp_path / "FrozenLake-v1.yaml").write_text("gamma: 0.5")

    class Mine(DQNTrainer):
        pass

    msrl.register_algorithm("mine", DQNTrainer)
    agent_class = msrl.register_algorithm("Mine", Mine, tmp_path)
    assert msrl.supported_algo["MINE"] is agent_class and msrl.supported_algo_list == [*NAMES, "Mine"]
    assert msrl.algo_supported("frozenlake-v1") == ["Mine"] and "FrozenLake-v1" in msrl.supported_env
    agent = agent_class("FrozenLake-v1")
    assert type(agent.trainer) is Mine and agent.settings.gamma == 0.5
    for name, trainer, cause in [("dqn", Mine, "built in"), ("a b", Mine, "a word"), ("X", dict, "subclass")]:
        with pytest.raises(ValueError, match=cause):
            msrl.register_algorithm(name, trainer)
    del catalogue.registry.entries["Mine"]
    with pytest.raises(ValueError, match="register_algorithm"):
        msrl.load(agent.path)


def test_a_users_algorithm_keeps_a_name_that_became_built_in(own_catalogue):
    assert msrl.register_algorithm("TQC", DQNTrainer) is msrl.supported_algo["tqc"] is not msrl.TQCAgent
    assert msrl.env_supported("TQC") == []


def test_the_catalogue_and_the_help_import_nothing_heavy():
    code = (
        "import sys, msrl, msrl.cli\n"
        "assert 'DQN' in msrl.supported_algo and msrl.supported_env and msrl.is_supported('CartPole-v1')\n"
        "assert [msrl.cli.main(a) for a in (['--help'], ['train', '--help'], ['list'])] == [0, 0, 0]\n"
        "assert not {'mindspore', 'numpy', 'gymnasium'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.DEVNULL)


def test_a_users_own_offline_algorithm_keeps_its_name(own_catalogue):
    mine = msrl.register_algorithm("iql", DQNTrainer)
    assert msrl.supported_algo["IQL"] is mine and not msrl.env_supported("IQL")
