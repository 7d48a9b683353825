"""A CompiledEnv with named state, nested observations, masks, `info` and pictures."""

import csv

import mindspore as ms
import numpy as np
import pytest
from gymnasium.spaces import Dict, MultiBinary
from gymnasium.utils.env_checker import check_env
from mindspore import Tensor

import msrl
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.make import describe, make_envs, make_gymnasium
from msrl.blocks.envs.options import EnvOptions
from msrl.blocks.state import named_state
from msrl.errors import UsageError
from tests.devices.boxes import BIG, Boxes


def variant(**members):
    return type("Odd", (Boxes,), members)


def test_a_batch_plays_and_encodes_as_the_gymnasium_form_does(in_graph):
    loop = in_graph(make_envs(Boxes, 2, 0, options=EnvOptions(info_keys=("paid",))))
    single, spec = make_gymnasium(Boxes, render_mode="rgb_array"), loop.envs.observation_spec
    check_env(single, skip_render_check=True)
    assert describe(single)[0] == spec
    start, info = single.reset()
    for action in (2, 0, 1):
        next_obs = loop.step(Tensor([action, 2], ms.int32))[4].asnumpy()
        obs, _, ended, _, info = single.step(action)
        np.testing.assert_array_equal(next_obs[0], spec.encode(obs, info["action_mask"]), strict=True)
    assert (
        ended
        and (obs["pair"][0], info["paid"]) == (BIG + 3, 3)
        and single.render()[0, 0].tolist() == [255] * 3
    )
    np.testing.assert_array_equal(loop.envs.obs.asnumpy()[1], spec.encode(start, np.ones(3)))
    assert {"state.open", "state.training", "state.paid"} <= named_state(loop.envs).keys()
    sums = loop.envs.take_info()
    assert (sums.episodes, sums.totals) == (2, {"is_success": (1, 2), "paid": (3 + 6 - 200, 2)})
    assert loop.envs.take_info().episodes == 0


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["native", "graph"])
def test_an_agent_obeys_the_mask_logs_info_resumes_exactly_and_is_filmed(engine, tmp_path):
    def state(agent):
        found = named_state(agent.trainer.msrl)
        return {key: value.asnumpy().tobytes() for key, value in found.items() if "eval_env" not in key}

    cfg = {"net_arch": [8], "n_envs": 2, "n_steps": 8, "n_epochs": 1, "info_keys": ["paid"]}
    whole, half = (msrl.PPOAgent(env=Boxes, cfg=cfg, exp_name=tmp_path / x, engine=engine) for x in "ab")
    whole.train(64, progress=False), half.train(32, progress=False)
    resumed = msrl.load(half.path, env=Boxes, engine=engine)
    resumed.train(64, progress=False)
    assert state(resumed) == state(whole)
    rows = list(csv.DictReader((whole.path / "metrics.csv").read_text().splitlines()))
    assert {(row["return"], row["info/paid"], row["success_rate"]) for row in rows} == {("3", "3", "1")}
    played = whole.deploy(enable_save_replay=True)
    assert played.returns == [3] and played.videos[0].stat().st_size


def test_a_mask_that_allows_nothing_stops_the_run():
    kind = variant(action_mask=lambda self, state: state["open"])
    trainer = msrl.algorithms.A2CTrainer.build(kind, {"net_arch": [8], "n_envs": 1})
    with pytest.raises(EnvError, match="Odd allows nothing"):
        trainer.train(1)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"initial_state": lambda self, u: {"paid": u[:, 0]}}, r"the keys \['paid'\]; expected \['open'"),
        ({"initial_state": lambda self, u: Boxes.initial_state(self, u) | {"paid": u}}, r"'paid'.*\(2, 1\)"),
        (
            {"initial_state": lambda self, u: Boxes.initial_state(self, u) | {"training": u[:, 0]}},
            "as floats",
        ),
        ({"observation": lambda self, state: {"open": state["open"]}}, r"observation\['pair'\]\[0\]"),
        ({"action_mask": lambda self, state: state["paid"] > 0}, r"mask of shape \(2,\).*\(2, 3\)"),
    ],
)
def test_a_slip_is_named(members, message):
    with pytest.raises(EnvError, match=message):
        make_envs(variant(**members), 2, 0)


def test_an_evaluation_without_masks_is_refused_and_a_released_run_has_none():
    with pytest.raises(UsageError, match="both give action masks"):
        msrl.algorithms.A2CTrainer.build(Boxes, eval_env=variant(action_mask=None))
    assert not make_envs(Boxes, 1, 0, options=EnvOptions(predates_checks=True)).observation_spec.mask_size


def test_a_mask_that_is_only_observed_is_refused():
    with pytest.raises(UsageError, match="define action_mask"):
        make_envs(variant(observation_space=Dict(action_mask=MultiBinary(3)), action_mask=None), 1, 0)
