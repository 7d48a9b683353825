"""What test_gpu.py runs under the mock. It writes a line of JSON for each case that it has finished."""

import json
import sys
import traceback
from pathlib import Path

import gymnasium
import mindspore as ms
import numpy as np
from mindspore import ops

import msrl
from msrl import algorithms
from msrl.agent.device import select_device
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.envs.compiled_batch import CompiledBatch
from msrl.doctor.numpy_comparison import Trial, faults
from msrl.doctor.operator_trials import TRIALS
from tests.devices.cases import CASES, settings_of

SMALL = {"net_arch": [8], "eval_episodes": 1, "learning_starts": 0, "buffer_size": 64, "n_steps": 4}
SMALL |= {"batch_size": 4}
RESUMED = ("C51", "PG")  # training on after a load compiles the same graph once more


def predict(agent, env, settings):
    example = gymnasium.make(env) if isinstance(env, str) else env()
    if "frame_stack" in settings:
        example = gymnasium.wrappers.FrameStackObservation(example, settings["frame_stack"])
    size = agent.trainer.msrl.env.observation_spec.mask_size
    mask = {"action_mask": np.ones(size)} if size else {}
    action = agent.begin_episode().predict(example.observation_space.sample(), **mask)
    assert np.shape(action) == (example.action_space.shape or ())


def predict_for_agents(agent, *_):
    seen = {member.name: member.observations.sample() for member in agent.agents.members}
    if agent.agents.takes_turns:
        assert np.shape(agent.predict(seen["north"], [1, 1])) == ()
    else:
        assert list(agent.begin_episode().predict(seen)) == list(seen)


def run(case):
    env, settings = CASES[case][0], settings_of(case, f"data of {case}")
    name = case.split()[0]
    known = algorithms.trainer_class(name).Settings.model_fields
    settings = {key: value for key, value in SMALL.items() if key in known} | settings
    with getattr(msrl, f"{name}Agent")(env, cfg=settings, exp_name=case, device="GPU") as agent:
        first = agent.train(8, eval_every=8, progress=False)
        (predict_for_agents if agent.agents else predict)(agent, env, settings)
        if settings.get("her"):  # nothing is computed, so no update came due
            agent.trainer._draw_goals()
            agent.trainer._update()
        agent.trainer.load_and_eval(max((agent.path / "checkpoints").iterdir()))
    with msrl.load(case, env=env, device="GPU") as agent:
        if case in RESUMED:
            assert agent.train(first.steps + 8, eval_every=0, progress=False).steps > first.steps
    return {"device": ms.get_context("device_target"), "engine": first.engine, "steps": first.steps}


def without_a_kernel():
    """MindSpore has `Eig` for the CPU alone."""
    trial = Trial("eig", ops.Eig(), np.linalg.eig, (np.eye(2, dtype=np.float32),))
    return faults("graph", [trial])


OTHERS = {"operators": lambda: faults("graph", TRIALS), "without a kernel": without_a_kernel}


if __name__ == "__main__":
    select_device("GPU")
    CompiledBatch.playing = EnvBatch.playing  # nothing is computed, so a mask may seem to allow nothing
    for case in sys.argv[1:]:
        try:
            found = OTHERS[case]() if case in OTHERS else run(case)
        except Exception:
            found = {"error": traceback.format_exc()}
        with Path("found").open("a") as file:
            print(json.dumps([case, found]), file=file)
