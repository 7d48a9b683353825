"""What test_runs.py does with each stored run, in another process."""

import json
import shutil
import warnings

import numpy as np
import pytest

from msrl.blocks.state import named_state, write
from msrl.blocks.storage.disk import StorageWarning
from msrl.blocks.storage.metrics import read_metrics
from tests.released import cases

EXPECTED = json.loads((cases.RELEASE / "expected.json").read_text())


def assert_close(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=tolerance, atol=tolerance, err_msg=key)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def act_and_train_on(name, tmp_path):
    warnings.simplefilter("error", StorageWarning)
    case, expected = cases.CASES[name], EXPECTED[name]
    folder = shutil.copytree(cases.RELEASE / name, tmp_path / name)
    before = contents(folder)
    with case.load(folder) as agent:
        assert_close(cases.behaviour(agent), expected["outputs"], 1e-5)
        assert float(agent.trainer.evaluate()) == pytest.approx(expected["score"], rel=1e-3)
        assert contents(folder) == before
        agent.train(case.later, **cases.QUIET)
        assert_close(cases.weights(agent), expected["weights"], 1e-3)
        assert (folder / "metrics.csv").read_bytes().startswith(before[folder / "metrics.csv"])
        assert read_metrics(folder / "metrics.csv")["steps"][-1] == case.later
        if isinstance(case.env, str):  # the same from the start, on the graph that is compiled by now
            with case.new(tmp_path / "new") as new:
                for key, parameter in named_state(new.trainer).items():
                    write(named_state(agent.trainer)[key], parameter.asnumpy())
            agent.trainer.stop_at(case.later)
            while agent.steps < case.later:
                agent.trainer.train_one_episode()
            assert_close(cases.weights(agent), expected["weights"], 1e-3)
