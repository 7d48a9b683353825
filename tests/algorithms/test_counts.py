"""Counts that change no shape are inputs of the graph, so a sweep over them compiles once."""

import pytest

import msrl
from msrl.engine.jit import compiled_methods

SMALL = {"net_arch": [8], "batch_size": 8}
OFF_POLICY = {"learning_starts": (8, 11), "train_freq": (2, 3), "gradient_steps": (2, 5)}


@pytest.mark.parametrize(
    ("name", "env", "fixed", "counts", "updates"),
    [
        ("DQN", "CartPole-v1", {}, OFF_POLICY | {"target_update_interval": (1, 7)}, (24, 35)),
        ("TD3", "Pendulum-v1", {}, OFF_POLICY | {"policy_delay": (1, 3)}, (24, 35)),
        ("PPO", "CartPole-v1", {"n_envs": 2, "n_steps": 8}, {"n_epochs": (1, 3)}, (4, 12)),
    ],
)
def test_other_counts_run_the_same_code_and_take_effect(name, env, fixed, counts, updates, tmp_path):
    sources = set()
    for k in range(2):
        cfg = SMALL | fixed | {key: values[k] for key, values in counts.items()}
        with msrl.supported_algo[name](env, cfg=cfg, exp_name=tmp_path / str(k), recipe=False) as agent:
            agent.train(32, eval_every=0, progress=False)
            sources.add(compiled_methods(agent.trainer)[0].source.text)
            assert int(agent.trainer.msrl.actor.commander.updates) == updates[k]
    assert len(sources) == 1
