"""The benchmarks start and report. Their figures are never asserted."""

import math
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.applied import defaults
from benchmarks.learning import agents, record
from benchmarks.learning.measure import Outcome, curve
from benchmarks.learning.tasks import TASKS, Task
from msrl.agent import catalogue
from msrl.config.yaml_file import read_yaml

ROOT = Path(__file__).parent.parent


def test_msrls_side_of_the_speed_benchmark_runs():
    command = [sys.executable, "-m", "benchmarks.speed", "--smoke"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "A. DQN" in done.stdout


def test_a_recipe_is_tried_until_its_first_update():
    """In a new process, as the command runs it: there nothing has been imported beforehand."""
    code = "from benchmarks.learning.measure import try_briefly; print(*try_briefly('PG', 'CartPole-v0'))"
    printed = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True
    )
    steps, loss = map(float, printed.stdout.split())
    assert steps == 1024 and math.isfinite(loss) and loss != 0


def test_a_curve_weighs_each_call_by_the_episodes_that_ended_in_it():
    metrics = {"steps": [1, 2, 3, 100], "return": [math.nan, 10, 50, 7], "episodes_ended": [0, 3, 1, 1]}
    first, *between, last = curve(metrics)
    assert (first, last) == (20, 7) and all(map(math.isnan, between))


def test_the_table_shows_misses_and_what_was_not_run(tmp_path):
    for file in (record.RESULTS, record.CURVES, record.PAGE):
        (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / record.PAGE).write_text("<!-- table -->\n<!-- end of table -->\n")
    task = next(task for task in TASKS if task[:2] == ("PPO", "Hopper-v5"))
    for scores in ([1, 2, 3], [1500, 3000, 1999]):
        record.save(tmp_path, task, [Outcome(1000, score, 9, [0], []) for score in scores])
    record.write_table(tmp_path)
    page = (tmp_path / record.PAGE).read_text()
    assert "| Hopper-v5 | PPO | 1,000 | 0-2 | 1500, 3000, 1999 | **1999.0** | 2000 (missed) | 9 |" in page
    assert page.count("not run") == len(TASKS) - 1


def test_the_published_results_are_whole_and_of_the_present_recipes(tmp_path):
    results = catalogue.recipe_results()
    tasks = TASKS + [Task(*row[:2], agents.SEEDS, None) for row in agents.ROWS if row.cfg is None]
    assert results.keys() == {task[:2] for task in tasks}
    for task in tasks:
        recipe = read_yaml(catalogue.recipe_file(*task[:2]))
        found = results[task[:2]]
        assert (found["steps"], found["seeds"]) == (recipe["total_steps"], list(task.seeds)), task
    for file in (record.RESULTS, record.PAGE):
        (tmp_path / file).parent.mkdir(parents=True)
        shutil.copy(ROOT / file, tmp_path / file)
    record.write_table(tmp_path)
    assert (tmp_path / record.PAGE).read_text() == (ROOT / record.PAGE).read_text()


def test_the_table_of_applied_tasks_is_current():
    results = defaults.stored()
    assert list(results) == defaults.ROWS
    assert defaults.table(results) in (defaults.ROOT / defaults.PAGE).read_text(encoding="utf-8")
