"""Kill `msrl train --resume` with SIGKILL at random moments, and check that each run ends as an unbroken one.

    python scripts/kill_test.py --kills 200

A run is killed up to three times and then left to finish. Its final state, buffer, best checkpoint and
metrics must equal, byte for byte, those of one ordinary `msrl train` process. Half of the kills wait for a
save to begin.

Importing MindSpore and compiling take far longer than such a run trains. So each start is forked from a
process that holds a compiled trainer in its initial state, and runs the real command with it. With --fresh,
each start is a new process.
"""

import argparse
import csv
import hashlib
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

from msrl import algorithms, cli
from msrl.blocks.storage.run_folder import RunFolder

_HUNG_SECONDS = 120


class Process:
    """A child that runs `target` with its output in `log`."""

    def __init__(self, target: Callable[[], int], log: Path) -> None:
        sys.stdout.flush()
        self.log, self.began = log, time.monotonic()
        self.status: int | None = None
        self.pid = os.fork()
        if self.pid == 0:
            self._be_the_child(target)

    def _be_the_child(self, target: Callable[[], int]) -> NoReturn:
        status = 1
        try:
            file = os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(file, 1)
            os.dup2(file, 2)
            status = target()
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(status)

    def running(self) -> bool:
        if self.status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.status = os.waitstatus_to_exitcode(status) if pid else None
        return self.status is None

    def wait(self, until: Callable[[], bool] = lambda: False) -> None:
        while self.running() and not until():
            if time.monotonic() - self.began > _HUNG_SECONDS:
                self.kill()
                sys.exit(f"A start hung. Its output is in {self.log}.")
            time.sleep(0.0002)

    def kill(self) -> bool:
        """Whether the signal ended it, as opposed to its having finished."""
        if self.running():
            os.kill(self.pid, signal.SIGKILL)
            self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        if self.status not in (0, -signal.SIGKILL):
            sys.exit(f"A start failed with status {self.status}:\n{self.log.read_text()}")
        return self.status != 0


def outcome(folder: Path) -> dict[str, Any]:
    """All that a finished run must share with the unbroken one."""
    run = RunFolder.open(folder)
    found: dict[str, Any] = {}
    for kind, checkpoints in (("newest", run.checkpoints), ("best", run.best)):
        newest = checkpoints.newest()
        for file in sorted(newest.path.rglob("*")) if newest else ():
            if file.suffix in (".bin", ".ckpt"):
                found[f"{kind} {file.name}"] = hashlib.sha256(file.read_bytes()).digest()
    with run.metrics_path.open(newline="") as text:
        found["metrics"] = [{**row, "seconds": None} for row in csv.DictReader(text)]
    found["damaged checkpoints"] = list(folder.glob("*/*-damaged"))
    return found


def drafts(folder: Path) -> set[Path]:
    """The checkpoints that are being written or removed."""
    return set(folder.glob("*/.partial-*"))


def compiled_trainer(run: RunFolder) -> Any:
    """A trainer as the command would build it, with both graphs compiled and nothing changed."""
    import filelock  # noqa: F401  # these would be imported anew by each start
    import tensorboardX  # noqa: F401

    import msrl.agent.built_in  # noqa: F401
    from msrl.blocks.state import named_state, write

    trainer = algorithms.trainer_class(run.info["algorithm"]).build(
        run.info["environment"], run.settings(), seed=run.info["seed"], engine="native"
    )
    initial = [(parameter, parameter.asnumpy().copy()) for parameter in named_state(trainer).values()]
    trainer.train_one_episode()
    trainer.evaluate()
    for parameter, value in initial:
        write(parameter, value)
    return trainer


class Starter:
    """Starts the same command in any folder."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.trainer: Any = None

    def arguments(self, folder: Path) -> list[str]:
        o = self.options
        lengths = [f"--steps={o.steps}", f"--save-every={o.steps // 12}", f"--eval-every={o.steps // 6}"]
        settings = [f"--set={assignment}" for assignment in o.set]
        return ["train", o.algorithm, o.env, *lengths, *settings, f"--out={folder}", "--resume"]

    def command(self, folder: Path) -> list[str]:
        return [sys.executable, "-m", "msrl", *self.arguments(folder)]

    def start(self, folder: Path) -> Process:
        def target() -> int:
            if self.trainer is None:
                os.execv(sys.executable, self.command(folder))
            with mock.patch.object(type(self.trainer), "build", return_value=self.trainer):
                return cli.main(self.arguments(folder))

        return Process(target, folder.with_suffix(".log"))


def kill_once(starter: Starter, folder: Path, seconds: float, rng: random.Random) -> tuple[bool, bool]:
    """Whether the kill came before the run's end, and whether it came inside a save."""
    stale, process = drafts(folder), starter.start(folder)
    moment = process.began + rng.uniform(0, seconds)
    process.wait(until=lambda: time.monotonic() >= moment)
    if rng.random() < 0.5:
        process.wait(until=lambda: bool(drafts(folder) - stale))
        time.sleep(rng.uniform(0, 0.003))
    killed = process.kill()
    return killed, killed and bool(drafts(folder) - stale)


def finish(starter: Starter, folder: Path, expected: dict[str, Any]) -> float:
    process = starter.start(folder)
    process.wait()
    if process.kill():
        sys.exit(f"Something else killed the run in {folder}.")
    seconds, found = time.monotonic() - process.began, outcome(folder)
    if differing := [key for key in {**expected, **found} if found.get(key) != expected.get(key)]:
        sys.exit(f"The run in {folder} differs from the unbroken one in: {', '.join(differing)}.")
    shutil.rmtree(folder)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--algorithm", default="DQN")
    parser.add_argument("--env", default="CartPole-v1", help="one in Python does not resume exactly")
    parser.add_argument("--steps", type=int, default=6000, help="the length of a run")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    parser.add_argument("--fresh", action="store_true", help="start a new process each time")
    options = parser.parse_args()
    os.environ["MSRL_THREADS"] = "1"  # a fork has none of its parent's other threads

    work, starter = Path(tempfile.mkdtemp(prefix="msrl-kill-test-")), Starter(options)
    unbroken = work / "unbroken"
    if subprocess.run(starter.command(unbroken), stdout=subprocess.DEVNULL).returncode:
        sys.exit("The unbroken run failed.")
    expected = outcome(unbroken)
    if not options.fresh:
        starter.trainer = compiled_trainer(RunFolder.open(unbroken))
    seconds = finish(starter, work / "timed", expected)

    rng = random.Random(options.seed)
    kills = in_saves = runs = 0
    while kills < options.kills:
        folder, before = work / f"run-{kills}", kills
        planned = min(rng.randint(1, 3), options.kills - kills)
        for _ in range(planned):
            killed, in_save = kill_once(starter, folder, seconds / (1 if options.fresh else planned), rng)
            kills, in_saves = kills + killed, in_saves + in_save
        finish(starter, folder, expected)
        runs += kills > before
    shutil.rmtree(work)  # a failure leaves it, to be looked into
    print(f"{kills} kills, {in_saves} inside a save, in {runs} runs: each ended as the unbroken run did.")


if __name__ == "__main__":
    main()
