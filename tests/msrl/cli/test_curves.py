import numpy as np
import pytest

from msrl.agent.runs.studies import find_runs
from msrl.blocks.storage.run_folder import RunFolder
from msrl.cli.curves import curves_of, plot


def make_run(path, rows, env="Maze-v0", seed=0, extras=(), **settings):
    """`rows` are (steps, return, episodes ended)."""
    RunFolder.create(
        path,
        algorithm="DQN",
        environment=env,
        seed=seed,
        settings={"gamma": 0.9, **settings},
        extras={"environment_title": env.rpartition(":")[2], **dict(extras)},
    ).close()
    lines = ["steps,return,episodes_ended", *(",".join(map(str, row)) for row in rows)]
    (path / "metrics.csv").write_text("\n".join(lines) + "\n")


def test_one_lucky_seed_does_not_move_the_interquartile_mean(tmp_path):
    levels = [1, 2, 3, 4, 5, 6, 7, 1000]
    for seed, level in enumerate(levels):
        make_run(tmp_path / str(seed), [(1, level, 1), (9, level, 1)], seed=seed)
    file, (curve,) = plot([tmp_path], tmp_path / "curves.svg", statistic="iqm")
    assert (curve.mean == 4.5).all() and "interquartile mean" in file.read_text()
    resampled = np.sort(np.random.default_rng(1).choice(levels, (100_000, 8)), 1)[:, 2:6].mean(1)
    assert curve.interval[:, -1] == pytest.approx(np.percentile(resampled, [2.5, 97.5]), rel=0.12)


def test_an_overview_has_every_column_with_a_value(tmp_path):
    for name, column in (("a", "q_value"), ("b", "info/$fuel$")):
        make_run(tmp_path / name, [], gamma=ord(name))
        rows = [f"steps,loss,return,eval_return,updates,{column}", "1,0,5,,0,", "2,8,6,,4,3"]
        (tmp_path / name / "metrics.csv").write_text("\n".join(rows) + "\n")
    file, curves = plot([tmp_path], tmp_path / "page.svg", metric=None)
    assert [curve.metric for curve in curves] == [
        "loss",
        "return",
        "q_value",
        "loss",
        "return",
        "info/$fuel$",
    ]
    assert curves[0].mean.tolist() == [8]  # a row with no update has no loss
    assert "info/$fuel$" in file.read_text()


def test_seeds_make_one_curve_with_students_band(tmp_path):
    for seed, (offset, stops) in enumerate([(0, (10, 100)), (1, (10, 40, 100)), (2, (5, 110))]):
        make_run(tmp_path / f"study/{seed}", [(x, 2 * x + offset, 1) for x in stops], seed=seed)
    make_run(tmp_path / "other", [(1, 5, 1)], gamma=0.5)
    make_run(tmp_path / "elsewhere", [(1, 5, 1)], env="Cost-$5-$-v0")
    file, (elsewhere, other, study) = plot([tmp_path, tmp_path / "other"], tmp_path / "图/curves.svg")
    assert [c.label for c in (elsewhere, other, study)] == ["DQN", "DQN gamma=0.5", "DQN gamma=0.9 (3 runs)"]
    assert (study.x[0], study.x[-1]) == (10, 100) and other.band is None
    assert study.mean == pytest.approx(2 * study.x + 1)
    assert study.band == pytest.approx(4.302653 / 3**0.5)
    assert file.read_text().count("FillBetween") == 1


def test_many_rows_are_averaged_by_their_episodes(tmp_path):
    pattern = [(10, 3), (50, 1), (999, 0)]  # the last only repeats an earlier return
    make_run(tmp_path, [(x, *pattern[x % 3]) for x in range(30_000)])
    (curve,) = curves_of(find_runs([tmp_path]))
    assert len(curve.x) == 100 and curve.mean == pytest.approx(np.full(100, 20), abs=0.3)


def test_what_is_left_out_is_said(tmp_path):
    make_run(tmp_path / "empty", [])
    with pytest.raises(ValueError, match="no return to draw yet"):
        curves_of(find_runs([tmp_path]))
    make_run(tmp_path / "long", [(1, 1, 1), (100, 1, 1)])
    make_run(tmp_path / "short", [(1, 1, 1), (10, 1, 1)], seed=1)
    with pytest.warns(UserWarning) as said:
        curves_of(find_runs([tmp_path]))
    assert "empty" in str(said[0].message) and "shortest run" in str(said[1].message)
    with pytest.raises(ValueError, match="Did you mean return"):
        curves_of(find_runs([tmp_path]), "retrun")


def test_a_seed_that_was_run_twice_counts_once(tmp_path):
    rows = [(10, 1, 1), (20, 2, 1), (30, 3, 1)]
    for name, seed, kept in [("a", 0, 2), ("b", 0, 3), ("c", 1, 3)]:
        make_run(tmp_path / name, rows[:kept], seed=seed)
    (tmp_path / "curves.png").touch()
    with pytest.warns(UserWarning, match="a, which repeats .*b with the same seed"):
        (curve,) = curves_of(find_runs(sorted(tmp_path.iterdir())))
    assert [path.name for path in curve.runs] == ["b", "c"] and curve.label == "DQN (2 runs)"


def test_files_of_one_name_are_one_environment_only_if_they_read_alike(tmp_path):
    for seed, (version, text) in enumerate([("v1", "GOAL = 1"), ("copy", "GOAL = 1"), ("v2", "GOAL = 100")]):
        (tmp_path / version).mkdir()
        (tmp_path / version / "maze.py").write_text(text)
        make_run(tmp_path / f"runs/{seed}", [(1, 1, 1)], f"{tmp_path / version}/maze.py:Maze", seed)
    assert [len(curve.runs) for curve in curves_of(find_runs([tmp_path / "runs"]))] == [2, 1]


def test_the_band_of_two_runs_is_their_range(tmp_path):
    for seed, level in enumerate([10, 14]):
        make_run(tmp_path / str(seed), [(1, level, 1), (9, level, 1)], seed=seed)
    (curve,) = plot([tmp_path], tmp_path / "curves.svg")[1]
    assert (curve.mean == 12).all() and (curve.band == 2).all()
    assert "mean and the range of two runs" in (tmp_path / "curves.svg").read_text()


def test_models_and_the_parents_of_forks_set_runs_apart(tmp_path):
    def fork(rate, **more):
        return {"forked_from": {"run": "any", "steps": 5, "changed": {"rate": [rate, 1]}, **more}}

    kinds = [{"models": ["policy"], "model": f"/nets.py:{name}"} for name in "ab"]
    kinds += [{}, {"eval_env_title": "Test"}, fork(2), fork(3), fork(3, **fork(4))]
    for k, extras in enumerate(kinds * 2):
        make_run(tmp_path / str(k), [(1, k, 1), (9, k, 1)], seed=k, extras=extras)
    curves = curves_of(find_runs([tmp_path]))
    assert [len(curve.runs) for curve in curves] == [2] * len(kinds)
    assert "DQN model=nets.py:a (2 runs)" in [curve.label for curve in curves]
