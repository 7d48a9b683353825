import json

import msrl
from msrl.algorithms import DQNTrainer
from msrl.blocks.envs.tasks.classic_control import CartPole
from msrl.blocks.migrations import StoredRun, building_for, renamed


def test_only_a_module_that_has_moved_is_renamed():
    record = {
        "a": "CartPole-v1",
        "b": None,
        "c": "C:\\my.py:Env",
        "d": "msrl.blocks.envs.classic_control_2:X",
    }
    assert renamed(record, *"abcde") == record


def test_a_run_that_names_a_task_by_its_old_module_opens_and_trains_on(tmp_path):
    cfg = {"net_arch": [8], "n_envs": 2, "n_steps": 8, "eval_episodes": 1}
    with msrl.A2CAgent(env=CartPole, cfg=cfg, exp_name=tmp_path) as agent:
        agent.train(16, progress=False)
    info = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(
        json.dumps(info | {"environment": "msrl.blocks.envs.classic_control:CartPole"})
    )
    with msrl.load(tmp_path) as agent:
        assert agent.train(32, progress=False).steps == 32


def test_a_setting_that_was_the_users_own_changes_no_built_in_network():
    info = {"id": "1", "extras": {}, "settings": {"layer_norm": True, "gamma": 0.9}}
    forked = {
        "id": "2",
        "extras": StoredRun.of(info, None).for_a_fork(),
        "settings": DQNTrainer.Settings().model_dump(),
    }
    counts = []
    for each in (info, forked, forked | {"extras": {}}):
        with building_for(StoredRun.of(each, None)):
            trainer = DQNTrainer.build("CartPole-v1", {"net_arch": [8], "layer_norm": True})
        counts.append(len(trainer.policy.trainable_params()))
    assert counts == [4, 4, 6]
