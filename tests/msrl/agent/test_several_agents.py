"""Several agents and games through the Agent and the command line: all that a single agent has."""

import json

import numpy as np
import onnxruntime
import pytest
from mpe2 import simple_spread_v4
from pettingzoo.classic import tictactoe_v3

import msrl
from examples.teams import Couriers
from msrl.blocks.state import named_state
from msrl.blocks.storage.metrics import read_metrics
from msrl.cli import main
from msrl.doctor.env_checks import examine, settings_for
from msrl.errors import UsageError
from tests.teams import Crew, Duel, Nim, Shifts, perfect_nim

SMALL = {"net_arch": [8], "n_envs": 2, "n_steps": 16, "batch_size": 16, "n_epochs": 1, "total_steps": 128}
MEMORY = {"recurrent": "gru", "lstm_hidden_size": 4, "sequence_length": 4, "normalize_observations": True}


def trained(agent_class, env, folder, **cfg):
    agent = agent_class(env=env, exp_name=folder, cfg=SMALL | cfg)
    agent.train(progress=False, eval_every=64)
    return agent


@pytest.fixture(scope="module")
def crew(tmp_path_factory):
    settings = {
        "reported_return": "sum",
        "agent_groups": {"signaller": "s*", "pilot": ["pilot_0", "pilot_1"]},
    }
    return trained(msrl.MAPPOAgent, Crew, tmp_path_factory.mktemp("crew"), **settings)


@pytest.fixture(scope="module")
def nim(tmp_path_factory):
    return trained(msrl.PPOAgent, Nim, tmp_path_factory.mktemp("nim"), opponent_pool=2)


def command(capsys, *words):
    capsys.readouterr()
    assert not main([str(word) for word in words])
    return capsys.readouterr().out


def test_predict_plays_the_episode_that_is_scored(crew):
    env, total = crew.make_env(), 0.0
    observations, _ = env.reset(seed=5)
    assert type(env) is Crew and str(crew.predict_batch([observations])) == str([crew.predict(observations)])
    while env.agents:
        observations, rewards, *_ = env.step(crew.predict(observations))
        total += sum(rewards.values())
    assert crew.deploy(seed=5).eval_value == pytest.approx(total)
    assert crew.best.batch_evaluate().stats["return_of"] == "sum"
    with pytest.raises(
        UsageError, match=r"is for pilot_0, pilot_1 \(Box.* but this environment has guard, runner"
    ):
        crew.make_env(Duel)
    metrics = read_metrics(crew.path / "metrics.csv")
    assert metrics["team_return"] == pytest.approx(metrics["return"], abs=1e-5) and "return/pilot" in metrics


def test_predict_names_the_agent_that_is_missing_unknown_or_misshapen(crew):
    observations, _ = crew.make_env().reset(seed=0)
    for given, cause in [
        ({"pilot_0": [0.0], "pilot_1": [0.0]}, "'signaller' is missing"),
        (observations | {"pilot1": [0.0]}, "no agent 'pilot1'. Did you mean pilot_1"),
        (observations | {"pilot_1": [0.0, 1.0]}, r"shape of the observation\['pilot_1'\] is \(2,\)"),
        (observations | {"signaller": {"flag": 0}}, "'signaller' was trained with action masks"),
        ((observations, {}), "as a dict"),
    ]:
        with pytest.raises(UsageError, match=cause):
            crew.predict(given)
    assert list(crew.predict(observations | {"signaller": None})) == ["pilot_0", "pilot_1"]


@pytest.mark.slow
def test_each_groups_file_acts_on_one_agents_observation(crew, tmp_path, capsys):
    files = crew.export(tmp_path / "crew.onnx")
    assert {name: file.name for name, file in files.items()} == {
        x: f"crew-{x}.onnx" for x in ("pilot", "signaller")
    }
    pilot, signaller = map(onnxruntime.InferenceSession, files.values())
    assert json.loads(pilot.get_modelmeta().custom_metadata_map["agents"]) == ["pilot_0", "pilot_1"]
    for seed in range(5):
        seen, _ = crew.make_env().reset(seed=seed)
        actions, mask = crew.predict(seen), seen["signaller"]["action_mask"]
        rows = np.float32([[*seen["pilot_0"], 1, 0], [*seen["pilot_1"], 0, 1]])
        np.testing.assert_allclose(
            pilot.run(None, {"observation": rows})[0], [actions["pilot_0"], actions["pilot_1"]], 1e-5
        )
        row = np.float32([[*mask, *np.eye(3)[seen["signaller"]["flag"]], *mask]])
        np.testing.assert_equal(
            crew.encode(seen), {"pilot_0": rows[0], "signaller": row[0], "pilot_1": rows[1]}
        )
        assert signaller.run(None, {"observation": row})[0][0] + 5 == actions["signaller"]
    out = command(capsys, "export", crew.path, "--group", "pilot", "--out", tmp_path / "pilot.mindir")
    assert "observation float32[batch, 3] -> action float32[batch, 1]" in out
    with pytest.raises(UsageError, match=r"no group 'pilots'\. Did you mean pilot"):
        crew.export(group="pilots")


@pytest.mark.slow
def test_the_command_line_scores_films_and_plots_a_team(crew, tmp_path, capsys):
    out = command(capsys, "eval", crew.path, "--episodes", 2, "--video")
    assert "of the agents" in out and " sum " in out and len(list(crew.path.glob("videos/*.mp4"))) == 1
    command(capsys, "plot", crew.path, "--metric", "return/pilot", "--out", tmp_path / "pilots.png")
    assert (tmp_path / "pilots.png").stat().st_size
    with pytest.raises(UsageError, match="single agent"):
        crew.collect_data(5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MAPPO", "QMIX"])
def test_a_resumed_run_and_a_fork_are_the_unbroken_run_and_memories_begin_on_joining(name, tmp_path):
    off_policy = {"net_arch": [8], "n_envs": 2, "batch_size": 8, "learning_starts": 32, "burn_in": 2}
    cfg = (SMALL if name == "MAPPO" else off_policy) | MEMORY | {"total_steps": 512}
    whole, broken = (msrl.supported_algo[name](env=Shifts, exp_name=tmp_path / x, cfg=cfg) for x in "ab")
    whole.train(progress=False)
    broken.train(256, progress=False)
    for agent in (broken.fork(tmp_path / "fork"), msrl.load(broken.path)):
        agent.train(progress=False)
        for key, parameter in named_state(agent.policy).items():
            assert (parameter.asnumpy() == named_state(whole.policy)[key].asnumpy()).all(), key
    whole.fork(tmp_path / "wider", {"n_envs": 4}).train(768, progress=False)

    loaded, total = msrl.load_policy(whole.path), 0.0
    env, episode = loaded.make_env(), loaded.begin_episode()
    observations, _ = env.reset(seed=1)
    while env.agents:
        actions = episode.predict({agent: observations[agent] for agent in env.agents})
        observations, rewards, *_ = env.step(actions)
        total += sum(rewards.values()) / 2
    assert total == loaded.deploy(seed=1).eval_value
    alone, after = loaded.begin_episode(), loaded.begin_episode()
    after.predict({"early": [1.0]})
    for each in (alone, after):
        each.predict({"late": [1.0]})
    actors = np.stack([alone.state, after.state]).reshape(2, 2, -1)[:, 1, :4]
    np.testing.assert_array_equal(*actors)
    assert [port.name for port in onnxruntime.InferenceSession(loaded.export()).get_inputs()] == [
        "observation",
        "state",
    ]


def test_a_game_is_scored_from_both_seats_and_best_follows_the_rates(nim):
    metrics = read_metrics(nim.path / "metrics.csv")
    wins, losses, scores = (np.array(metrics[x]) for x in ("eval/win_rate", "eval/loss_rate", "eval_return"))
    assert np.isnan(wins).tolist() == [True, False] * 2
    np.testing.assert_allclose(wins - losses, scores, atol=1e-6)
    assert nim.best.steps == metrics["steps"][np.nanargmax(scores)]
    stats = msrl.Evaluator(episodes=6, opponent=perfect_nim).run(nim).stats
    assert stats["loss_rate_second"] == 1 and stats["loss_rate"] + stats["win_rate"] == 1
    assert nim.encode(7, [1, 0]).tolist() == [*[0] * 7, 1, 1, 0]
    with pytest.raises(UsageError, match="must take the observation and the mask"):
        msrl.Evaluator(opponent=lambda left: 1).run(nim)
    assert nim.predict(1, [1, 0]) == 1 and nim.predict(5, [0, 1]) == 2
    with pytest.raises(UsageError, match="opponent chose 2, which is no legal move"):
        msrl.Evaluator(
            opponent=lambda left, mask: 2 if left == 1 else 1, deterministic=False, episodes=50
        ).run(nim)


@pytest.mark.slow
def test_runs_play_each_other_and_a_checkpoint_holds_the_pool(nim, crew, tmp_path, capsys):
    assert not main(["eval", str(nim.path), "--against", str(nim.path), "--json"])
    out, warning = capsys.readouterr()
    report = json.loads(out)
    assert "Add --stochastic" in warning
    assert report["win_rate"] == 0.5 and {report["win_rate_first"], report["win_rate_second"]} == {0, 1}
    assert "wins as first" in command(capsys, "eval", nim.path, "--against", "tests.teams:perfect_nim")
    with pytest.raises(UsageError, match="not trained on a game"):
        msrl.Evaluator(opponent=crew).run(nim)

    rival = trained(msrl.PPOAgent, Nim, tmp_path / "rival", eval_opponent=nim.path, eval_episodes=2)
    assert read_metrics(rival.path / "metrics.csv")["eval_return"][-1] == rival.batch_evaluate().eval_value
    assert nim.fork(tmp_path / "fork", {"opponent_pool": 5}).trainer.credit.pool.count == 0
    pools = [named_state(each.trainer.credit.pool) for each in (nim, msrl.load(nim.path))]
    assert pools[0]["count"] == 2 and all(
        (x.asnumpy() == pools[1][key].asnumpy()).all() for key, x in pools[0].items()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, env, stored",
    [
        ("MAPPO", simple_spread_v4.parallel_env, "mpe2.simple_spread_v4:parallel_env"),
        ("IPPO", simple_spread_v4.env(N=2), None),
        ("IPPO", "Foraging-8x8-2p-2f-coop-v3", "lbforaging:Foraging-8x8-2p-2f-coop-v3"),
        ("PPO", tictactoe_v3.env, "pettingzoo.classic.tictactoe_v3:env"),
    ],
    ids=["factory", "instance", "tuples", "game"],
)
def test_published_tasks_go_in_as_they_are(name, env, stored, tmp_path):
    workers = {"env_workers": 2} if name == "MAPPO" else {}
    with trained(msrl.supported_algo[name], env, tmp_path, eval_episodes=2, **workers) as agent:
        assert agent.steps == 128 and json.loads((tmp_path / "run.json").read_text())["environment"] == stored
        if "Foraging" not in str(stored):
            assert agent.deploy(True).videos[0].stat().st_size


def test_the_doctor_reads_groups_rivals_and_broken_contracts():
    def findings(env):
        settings = settings_for([{"env_backend": "gymnasium", "eval_max_steps": 200}])
        return "\n".join(f"{each.topic} {each.status}: {each.text}" for each in examine(env, settings))

    crew = findings(Crew)
    assert "pilot (pilot_0, pilot_1)" in crew and "ok: IPPO, MAPPO\n" in crew and "problem" not in crew
    assert "oppose each other" in findings(Duel) and "leave or join" in findings(Couriers)
    assert "PPO, by self-play" in findings(Nim) and "state ok: Box(0.0, 4.0" in findings(Shifts)
    assert "problem: Lax.step() must return five" in findings(
        type("Lax", (Duel,), {"step": lambda *_: ({},) * 4})
    )
