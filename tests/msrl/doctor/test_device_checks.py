import importlib.metadata
import json
import math
import sys

import numpy as np
import pytest
from mindspore import ops

from msrl.cli import doctor, main
from msrl.doctor import device_checks
from msrl.doctor.numpy_comparison import faults
from msrl.doctor.operator_trials import TRIALS

REFERENCE = {"DQN": {"change": [3.0, 4.0], "integers": [[1, 2]]}}


@pytest.mark.slow
def test_it_checks_the_cpus_engines_and_says_what_a_missing_device_needs(capsys):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["versions"]["mindspore"] == importlib.metadata.version("mindspore")
    graph, native, *cards = report["checks"]
    assert (graph["status"], native["status"], native["engine"]) == ("ok", "ok", "native")
    assert "and 15 algorithms pass" in native["detail"]
    assert float(native["detail"].split()[-1]) < 1e-3
    assert [card["device"] for card in cards] == ["GPU", "GPU", "Ascend"]
    assert all(
        card["status"] == "ok" or "Install" in card["detail"] or "needs" in card["detail"] for card in cards
    )


@pytest.mark.parametrize(
    ("outcome", "arguments", "status", "words"),
    [
        ({"trials": {"DQN": {"change": [3.0, 4.05], "integers": [[1, 2]]}}}, [], 0, "by 1.0e-02"),
        ({"trials": {"DQN": {"change": [3.0, 5.0], "integers": [[1, 2]]}}}, [], 1, "differ by 1"),
        ({"trials": {"DQN": {"change": [3.0, math.nan], "integers": [[1, 2]]}}}, [], 1, "differ by nan"),
        ({"trials": {"DQN": {"change": [3.0, 4.0], "integers": [[1, 3]]}}}, [], 1, "other random numbers"),
        ({"trials": REFERENCE, "faults": {"mod int32": "gave 1 for 0"}}, [], 1, "1 went wrong"),
        ({"failed": "no kernel"}, [], 1, "failed: no kernel"),
        ({"missing": "Install it."}, [], 0, "missing: Install it."),
        ({"missing": "Install it."}, ["--device", "gpu"], 1, "missing: Install it."),
    ],
)
def test_a_card_is_judged_against_the_cpu(monkeypatch, capsys, outcome, arguments, status, words):
    monkeypatch.setattr(doctor, "run_check", lambda d, *_: outcome if d == "GPU" else {"trials": REFERENCE})
    assert main(["doctor", *arguments]) == status
    assert words in next(line for line in capsys.readouterr().out.splitlines() if line.startswith("GPU"))


def test_a_crash_is_reported(monkeypatch, tmp_path):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\necho wrong driver >&2\nkill -KILL $$\n")
    python.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(python))
    assert doctor.run_check("GPU", "graph", 0) == {"failed": "its process ended (Killed). wrong driver"}


def test_a_crash_names_its_stage_and_keeps_what_was_found(monkeypatch, tmp_path):
    python = tmp_path / "python"
    python.write_text("""#!/bin/sh\necho '{"stage": "C51", "faults": {"sin": "wrong"}}' >"$4"\nexit 3\n""")
    python.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(python))
    expected = {"failed": "at C51, its process ended (exit status 3).", "faults": {"sin": "wrong"}}
    assert doctor.run_check("GPU", "graph", 0) == expected


def through_float32(x, divisor):
    quotient = ops.floor(x.float() / divisor).int()
    return quotient, x - quotient * divisor


def test_wrong_and_missing_operators_are_named():
    trials = {trial.name: trial for trial in TRIALS}
    assert len(trials) == len(TRIALS)
    trials["division by 3"] = trials["division by 3"]._replace(function=through_float32)
    trials["sin"] = trials["sin"]._replace(arguments=(np.zeros(2), "too many"))
    trials["tanh's gradient"] = trials["tanh's gradient"]._replace(function=ops.sin)
    found = faults("graph", [trials[name] for name in ("cos", "sin", "division by 3", "tanh's gradient")])
    assert list(found) == ["sin", "division by 3", "tanh's gradient"]
    assert found["division by 3"].startswith("gave 333333344 for 333333335")


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ({"trials": REFERENCE, "faults": {}, "tried": "all"}, {"trials": REFERENCE}),
        ({"trials": {}, "faults": {"DQN": "no kernel"}}, {"failed": "DQN: no kernel"}),
        ({"missing": "Install it."}, {"missing": "Install it."}),
    ],
)
def test_a_check_has_one_key(monkeypatch, found, expected):
    monkeypatch.setattr(device_checks, "findings", lambda *_, **__: [found])
    assert device_checks.check("GPU", "graph", 0) == expected


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "install gcc or clang" in doctor.versions()["compiler"]


def test_cards_and_their_driver_are_named(monkeypatch, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'A100, 535.1'\necho 'T4, 535.1'\n")
    (tmp_path / "nvidia-smi").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert doctor.versions()["cards"] == "A100, 535.1; T4, 535.1"
