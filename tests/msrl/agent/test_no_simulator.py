"""Learning from logs where there is nothing to play."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import msrl
from msrl.blocks.storage.metrics import read_metrics
from msrl.cli import main
from msrl.errors import UsageError
from tests.msrl.blocks.envs.host import kit

pytest.importorskip("minari")
CFG = {"total_steps": 750, "net_arch": [16], "batch_size": 32, "learning_rate": 0.01}


def logs(rule, days=20, odd_days=()):
    """On the `odd_days`, the rule is turned round."""
    prices = np.random.default_rng(0).uniform(0, 200, (days, 11))
    rows = (
        f"{day},{price},{rule(200 - price if day in odd_days else price)},{price / 50}\n"
        for (day, _), price in np.ndenumerate(prices)
    )
    Path("logs.csv").write_text("day,price,u,r\n" + "".join(rows))
    return msrl.read_table("logs.csv", episode="day", observation="price", action="u", reward="r")


def test_cloning_needs_only_the_dataset_and_its_policy_not_even_that():
    data = logs(lambda price: 4 + int(price > 100))
    result = msrl.BCAgent(dataset=data, cfg=CFG, exp_name="run").train(500, progress=False)
    assert result.eval_return is None and 0 < result.held_out_loss < 0.2
    agent = msrl.BCAgent(dataset=data, cfg=CFG, exp_name="run", resume=True)
    assert agent.train(progress=False).steps == 750 and agent.fork("fork").steps == 750
    with pytest.raises(UsageError, match="no environment to play in"):
        agent.train(1000, target_return=1)
    agent.save("policy.zip")
    shutil.rmtree("datasets")
    for policy in (msrl.load("run"), msrl.load_policy("run"), msrl.load_policy("policy.zip")):
        assert policy.predict_batch([[20], [180]]).tolist() == [4, 5]
        assert policy.columns == ("price",) and policy.predict({"hour": 3, "price": 180}) == 5
    wider, other = (kit.with_spaces(Box(0, 200, (1,)), Discrete(n)) for n in (9, 5))
    assert msrl.load_policy("run", env=wider).batch_evaluate().lengths == [1] * 10
    with pytest.raises(UsageError, match="the action has other values"):
        msrl.Evaluator(env=other).run(agent)


def test_held_out_episodes_are_not_learnt_from():
    agent = msrl.BCAgent(dataset=logs(lambda price: int(price > 100), odd_days=(5, 15)), cfg=CFG)
    agent.train(progress=False)
    last = {key: values[-1] for key, values in read_metrics(agent.path / "metrics.csv").items()}
    assert last["loss"] < 0.1 and last["held_out_loss"] > 3 and last["held_out_action_error"] > 0.9
    assert int(agent.trainer.msrl.buffer.size) == 180


def test_of_one_episode_the_last_steps_are_held_out():
    buffer = msrl.BCAgent(dataset=logs(lambda price: price, days=1)).trainer.msrl.buffer
    assert (buffer.dataset.steps, buffer.held_out.dataset.steps) == (9, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [("IQL", float), ("CQL", float), ("CQL", int)])
def test_the_critics_loss_is_reported(name, kind):
    cfg = CFG | {"gamma": 0, "normalize_rewards": False}
    agent = msrl.supported_algo[name](dataset=logs(lambda price: kind(price / 100)), cfg=cfg)
    assert 0 < agent.train(progress=False).held_out_loss < 0.1  # the rewards' variance is 1.3


def test_an_environment_gives_a_table_its_bounds():
    class Spaces(gymnasium.Env):
        observation_space, action_space = Box(0, 200, (1,)), Box(-5, 5, (1,))

    data, playable = (
        logs(lambda price: int(price > 100)),
        kit.with_spaces(Box(0, 200, (1,)), Box(-5, 5, (1,))),
    )
    for env, held_out in ((Spaces, 0.1), (playable, 0)):
        agent = msrl.IQLAgent(env=env, dataset=data)
        assert (agent.action_spec.space, agent.settings.held_out) == (Box(-5, 5, (1,)), held_out)
    with pytest.raises(UsageError, match="an entry for each of the table's columns"):
        msrl.BCAgent("Pendulum-v1", dataset=data)


def test_the_command_line_goes_from_a_table_to_one_file(capsys):
    logs(lambda price: 4 + int(price > 100))
    columns = ["--episode=day", "--observation=price", "--action=u", "--reward=r"]
    assert main(["dataset", "logs.csv", *columns, "--out=data", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == 200
    settings = [f"--set={key}={value}" for key, value in CFG.items()]
    assert main(["train", "BC", "--dataset=data", "--out=run", *settings]) == 0
    assert "Loss on the held-out episodes" in capsys.readouterr().out
    assert main(["plot", "run"]) == 0
    assert main(["export", "run", "--out=policy.zip"]) == 0
    assert msrl.load_policy("policy.zip").predict([180]) == 5


def test_columns_fill_the_keys_of_a_dict():
    logs(lambda price: int(price > 100))
    columns = {"episode": "day", "observation": {"z": "price", "a": ["day", "day"]}, "action": "u"}
    data = msrl.read_table("logs.csv", **columns, reward=None)
    env = kit.with_spaces(Dict(a=Box(0, 20, (2,)), z=Box(0, 200, (1,))), Discrete(2))
    for agent in (msrl.BCAgent(env=env, dataset=data, cfg=CFG), msrl.BCAgent(dataset=data, cfg=CFG)):
        agent.train(**kit.QUIET)
        assert [agent.predict({"a": [3, 3], "z": [price]}) for price in (20, 180)] == [0, 1]
        assert msrl.Evaluator(env=env).run(agent).lengths == [1] * 10
    with pytest.raises(UsageError, match="without a column of rewards"):
        msrl.CQLAgent(dataset=data)
