"""Observations with a text field, as MiniGrid's."""

import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, Text

import msrl
from msrl.blocks.envs.spaces.specs import ObservationSpec
from tests.msrl.blocks.envs.host import kit


def test_text_is_told_apart_by_its_words_and_their_order():
    spec = ObservationSpec.of(Dict(order=Text(50), side=Discrete(2)))
    orders = ["put the red ball near the blue key", "put the blue ball near the red key", "", "go"]
    rows = [spec.encode({"order": each, "side": 1}) for each in orders]
    assert len({row.tobytes() for row in rows}) == 4 and [row.sum() for row in rows] == [16, 16, 1, 2]
    assert np.array_equal(rows[3], spec.encode({"order": "Go!", "side": 1}))


def test_minigrid_by_its_id(tmp_path):
    pytest.importorskip("minigrid")
    import gymnasium

    name = "MiniGrid-GoToDoor-5x5-v0"
    agent = msrl.PPOAgent(name.lower(), cfg=kit.PPO, exp_name=tmp_path / "run")
    agent.train(64, **kit.QUIET)
    assert agent.observation_spec.shape == (4 + 49 * 21 + 256,) and not agent.observation_spec.images
    seen, _ = gymnasium.make(name).reset(seed=0)
    assert not np.array_equal(agent.encode(seen), agent.encode(seen | {"mission": "go to the other door"}))
    assert msrl.load_policy(agent.save(tmp_path / "policy.zip")).predict(seen) == agent.predict(seen)
    data = agent.collect_data(n_sample=20)
    student = msrl.BCAgent(name, dataset=data, cfg={"net_arch": [4]}, exp_name=tmp_path / "student")
    assert student.train(1, **kit.QUIET).steps == 1
