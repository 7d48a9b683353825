"""`agent.save` and `load_policy` of one file."""

import json
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from mindspore import nn

import msrl
from msrl.blocks.storage.disk import CheckpointError, DamagedError
from msrl.errors import UsageError
from tests.msrl.blocks.envs.host import kit

STORED = Path(__file__).parents[2] / "fixtures" / "policy-format-1"
NESTED = kit.with_spaces(Dict({7: Box(-9, 9, (2,)), 3: Discrete(3, start=1)}), MultiDiscrete([2, 3]))
PIXELS = kit.with_spaces(Box(0, 255, (12, 12, 3), np.uint8), Discrete(4))


@pytest.fixture(scope="module")
def saved(doorman, tmp_path_factory):
    return doorman.save(tmp_path_factory.mktemp("saved") / "门 policy.zip")


def repacked(file, change, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    description = json.loads(members["policy.json"])
    change(members, description)
    with zipfile.ZipFile("changed.zip", "w", compression) as archive:
        for name, content in (members | {"policy.json": json.dumps(description)}).items():
            archive.writestr(name, content)
    return "changed.zip"


def test_it_predicts_with_masks_and_plays_where_it_is_told(saved, doorman, doors):
    policy = msrl.load_policy(saved)
    assert [policy.predict(row, [1, 1, 1]) for row in np.eye(3)] == [10, 11, 12]
    assert policy.predict([1, 0, 0], [0, 1, 0]) == 11 and policy.steps == doorman.steps
    with pytest.raises(UsageError, match="trained with action masks"):
        policy.predict([1, 0, 0])
    with pytest.raises(UsageError, match="no environment to play in"):
        policy.batch_evaluate()
    assert msrl.load_policy(saved, env=doors).batch_evaluate().returns == doorman.batch_evaluate().returns
    with pytest.raises(UsageError, match="The policy sees"):
        msrl.load_policy(saved, env="CartPole-v1").batch_evaluate()


def test_it_warm_starts_an_agent_whose_weights_mean_the_same(saved, doors):
    with msrl.DQNAgent(env=doors) as student:
        student.load_weights(saved)
        assert [student.predict(row, [1, 1, 1]) for row in np.eye(3)] == [10, 11, 12]
    other = msrl.DQNAgent(env=doors, cfg={"activation": "tanh"})
    with other, pytest.raises(CheckpointError, match=r"policy\.zip.*activation"):
        other.load_weights(saved)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("algorithm", "env", "cfg"),
    [
        ("PPO", NESTED, {}),
        ("PPO", PIXELS, {"frame_stack": 2}),
        ("PPO", "Pendulum-v1", {"recurrent": "gru", "n_steps": 16}),
        ("SAC", "Pendulum-v1", {"learning_rate": {"cosine": [1, 0]}, "env_kwargs": {"g": 9.123}}),
        ("TD7", "Pendulum-v1", {}),
    ],
)
def test_it_acts_as_the_agent_without_its_folder(algorithm, env, cfg):
    agent = msrl.supported_algo[algorithm](env=env, cfg=cfg | {"net_arch": [8]}, exp_name="run")
    seen = [agent.observation_spec.space.sample() for _ in range(20)]
    agent.save("a/policy.zip")
    shutil.rmtree("run")
    ours, theirs = agent.begin_episode(), msrl.load_policy("a/policy.zip").begin_episode()
    assert all(np.array_equal(ours.predict(x), theirs.predict(x)) for x in seen)
    with zipfile.ZipFile("a/policy.zip") as archive:
        assert archive.namelist() == ["policy.json", "policy.ckpt"]
        assert b"9.123" not in archive.read("policy.json")


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "env"), [("MAPPO", "simple_spread_v4"), ("PPO", "tictactoe_v3")])
def test_several_agents(algorithm, env):
    pytest.importorskip("mpe2")
    agent = msrl.supported_algo[algorithm](env)
    policy, evaluator = msrl.load_policy(agent.save("policy.zip")), msrl.Evaluator(env=env, episodes=3)
    assert evaluator.run(policy).returns == evaluator.run(agent).returns


def test_an_own_model_is_asked_for():
    msrl.DQNAgent("CartPole-v1", model=nn.Dense(4, 2), cfg={"dueling": False}).save("policy.zip")
    with pytest.raises(UsageError, match=r"policy\.zip was trained with your own model"):
        msrl.load_policy("policy.zip")
    assert msrl.load_policy("policy.zip", model=nn.Dense(4, 2)).predict(np.zeros(4)) in (0, 1)


def test_format_1_opens():
    expected = json.loads((STORED / "expected.json").read_text())
    actions = msrl.load_policy(STORED / "policy.zip").predict_batch(np.float32(expected["observations"]))
    assert actions == pytest.approx(np.array(expected["actions"]), abs=1e-5)


def test_damage_is_named(saved):
    content = saved.read_bytes()
    flipped = bytes([content[-2000] ^ 1])
    for damaged in (b"", b"text", content[:-300], content[:-2000] + flipped + content[-1999:]):
        Path("broken.zip").write_bytes(damaged)
        with pytest.raises(DamagedError, match=r"broken\.zip is damaged"):
            msrl.load_policy("broken.zip")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda members, about: about.update(format=2), "has format 2, from a newer msrl"),
        (lambda members, about: about.pop("spaces"), "policy.json cannot be read"),
        (lambda members, about: members.pop("policy.ckpt"), "lacks policy.ckpt"),
        (lambda members, about: members.update({"policy.ckpt": b"0" * 99}), "is damaged"),
        (lambda members, about: about["settings"].update(net_arch=[9]), "does not fit the network"),
        (lambda members, about: about.update(algorithm="this:s"), "names code that you have not given"),
    ],
)
def test_an_edited_file_is_refused(saved, change, message):
    with pytest.raises(UsageError, match=rf"changed\.zip.*{message}"):
        msrl.load_policy(repacked(saved, change))


def test_a_file_that_would_unpack_too_far_is_refused(saved):
    content = bytearray(saved.read_bytes())
    struct.pack_into("<I", content, content.rindex(b"PK\1\2") + 24, 3 << 30)  # the last member's stated size
    Path("large.zip").write_bytes(content)
    with pytest.raises(CheckpointError, match=r"to 3,072 MiB\. The limit is 1,024 MiB"):
        msrl.load_policy("large.zip")
    with pytest.raises(CheckpointError, match="not with deflate"):
        msrl.load_policy(repacked(saved, lambda *_: None, zipfile.ZIP_BZIP2))


def test_only_a_policys_file_is_replaced(doorman):
    assert doorman.save("policy.zip") == doorman.best.save("policy.zip")
    Path("photos.zip").write_bytes(b"mine")
    with pytest.raises(UsageError, match="is no policy's file, so it stays"):
        doorman.save("photos.zip")
    with pytest.raises(UsageError, match="For ONNX or MindIR, call export"):
        doorman.save("policy.onnx")
    assert Path("photos.zip").read_bytes() == b"mine"
