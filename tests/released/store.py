"""Writes a release's fixtures. Copy `tests/released` into a checkout of that release, and run there:

python -m tests.released.store FOLDER

FOLDER's name is the release's key in `cases.RELEASES`.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msrl
from tests.released import cases

ROOT = Path(__file__).parents[2]


def python_blocks(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S))


def programs():
    """The source of each example, and of each page with Python in it."""
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    found = {page.stem.lower(): python_blocks(page) for page in pages}
    found |= {file.stem: file.read_text(encoding="utf-8") for file in (ROOT / "examples").glob("*.py")}
    return {name: source for name, source in found.items() if source}


def store_run(case, folder, scratch):
    with case.new(scratch / "parent" if case.fork else folder) as agent:
        if case.fork:
            agent.train(case.stored // 2, **cases.QUIET)
            agent = agent.fork(folder, case.fork)
        agent.train(case.stored, eval_every=case.stored, progress=False)
    info = folder / "run.json"  # a fork names its parent's folder
    info.write_text(info.read_text().replace(str(scratch), "/runs"))
    with case.load(shutil.copytree(folder, scratch / folder.name)) as agent:
        measured = {"outputs": cases.behaviour(agent), "score": float(agent.trainer.evaluate())}
        agent.train(case.later, **cases.QUIET)
        return measured | {"weights": cases.weights(agent)}


def store_dataset(folder, scratch):
    os.environ["MINARI_DATASETS_PATH"] = str(folder)
    with msrl.SACAgent("Pendulum-v1", exp_name=scratch / "recorder") as recorder:
        recorder.collect_data(n_sample=120, dataset_id=cases.DATASET, deterministic=False)


def store_workers(folder, scratch):
    launch = [sys.executable, ROOT / "scripts" / "run_workers.py", *cases.TWO_WORKERS, "--out", "run"]
    subprocess.run([*launch, "--steps", "256"], cwd=scratch, check=True)
    shutil.copytree(scratch / "run", folder)
    outputs = cases.behaviour(msrl.load_policy(folder))
    subprocess.run([*launch, "--steps", "512", "--resume"], cwd=scratch, check=True)
    return {"outputs": outputs, "weights": cases.weights(msrl.load_policy(scratch / "run"))}


def store_sweep(folder, scratch):
    (scratch / "space.yaml").write_text(cases.SPACE)
    command = [sys.executable, "-m", "msrl", *cases.SWEEP, "--json"]
    done = subprocess.run(command, cwd=scratch, check=True, stdout=subprocess.PIPE)
    shutil.copytree(scratch / "sweep", folder, ignore=shutil.ignore_patterns("*.png"))
    rows = json.loads(done.stdout)["configurations"]
    return {"rows": [{key: row[key] for key in ("id", "status", "steps", "scores")} for row in rows]}


def main(folder):
    (folder / "programs").mkdir(parents=True)
    for name, source in programs().items():
        (folder / "programs" / f"{name}.txt").write_text(source, encoding="utf-8")
    runs = cases.RELEASES[folder.name]
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        if any("dataset" in case.settings for case in runs.values()):
            store_dataset(folder / "datasets", scratch)
        expected = {name: store_run(case, folder / name, scratch) for name, case in runs.items()}
        if runs is cases.FIRST:
            expected["two-workers"] = store_workers(folder / "two-workers", scratch)
            expected["sweep"] = store_sweep(folder / "sweep", scratch)
    lines = [f"{json.dumps(name)}: {json.dumps(measured)}" for name, measured in expected.items()]
    (folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for lock in folder.rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
