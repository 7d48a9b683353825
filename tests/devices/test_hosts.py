"""Two hosts: network namespaces joined by a veth pair, each with its own name and its own folder."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from msrl.blocks.storage.metrics import read_metrics

ROOT = Path(__file__).parents[2]
PATIENCE = 600
NAMES = "127.0.0.1 localhost\n10.9.0.1 host0\n10.9.0.2 host1\n"
# These follow the manual's own options, which ask for 16 Ascend cards.
SMALL = ["--device=CPU", "--workers=1", "--eval-every=0", "--set=n_steps=64", "--set=n_epochs=1"]
SMALL += ["--set=net_arch=[8]", "--save-every=1"]


def documented(rank):
    text = (ROOT / "docs" / "devices.md").read_text().replace("\\\n", " ")
    return shlex.split(re.search(rf"^(.*)# on host{rank}$", text, re.MULTILINE)[1])


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


class Host:
    """Namespaces that last as long as a process that waits for its input to end."""

    def __init__(self, folder, rank, first=None):
        self.folder, self.rank, self.job = folder / f"host{rank}", rank, None
        self.folder.mkdir()
        for name in ("scripts", "msrl"):
            (self.folder / name).symlink_to(ROOT / name)
        self.names, self.log = self.folder / "names", self.folder / "log"
        self.names.write_text(NAMES)
        unshare = [*first.enter, "unshare"] if first else ["unshare", "--user", "--map-root-user"]
        # The first interface leads nowhere, like Docker's bridge on a real host.
        script = f"""
            hostname host{rank}; mount --bind names /etc/hosts; ip link set lo up
            ip link add name bridge0 type veth peer name bridge1; ip address add 172.17.0.1/16 dev bridge0
            ip link set bridge0 up; ip link set bridge1 up; echo ready; read end
        """
        self.holder = subprocess.Popen(
            [*unshare, "--net", "--uts", "--mount", "sh", "-ec", script],
            cwd=self.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if (answer := self.holder.stdout.readline()) != "ready\n":
            pytest.skip(f"this machine allows no network namespaces: {answer}")
        self.enter = ["nsenter", f"--target={self.holder.pid}", "--user", "--preserve-credentials"]

    def inside(self, *command):
        return [*self.enter, "--net", "--uts", "--mount", f"--wd={self.folder}", *command]

    def ip(self, words):
        subprocess.run(self.inside("ip", *words.split()), check=True)

    def start(self, *options):
        environment = os.environ | {"PYTHON": sys.executable, "MS_NODE_TIMEOUT": "10"}
        with self.log.open("w") as log:
            command = self.inside(*documented(self.rank), *SMALL, *options)
            self.job = psutil.Popen(command, env=environment, stdout=log, stderr=log)

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*self.job.children(recursive=True), self.job] if self.job else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def saved(self):
        """The number of the newest checkpoint's episode. The job must still be alive."""
        assert self.job.poll() is None, self.log.read_text()
        return max(self.episodes(), default=0)

    def episodes(self):
        found = []
        for folder, _, _ in os.walk(self.folder / "runs" / "hopper"):  # unlike glob, it lets a folder vanish
            if Path(folder).name.isdecimal():
                with contextlib.suppress(FileNotFoundError):  # an old one is being removed
                    found.append(json.loads(Path(folder, "manifest.json").read_text())["episode"])
        return found


@pytest.fixture
def hosts(tmp_path):
    made = []
    try:
        made.append(Host(tmp_path, 0))
        made.append(Host(tmp_path, 1, made[0]))
        made[0].ip(f"link add name cable type veth peer name cable netns {made[1].holder.pid}")
        for host in made:
            host.ip(f"address add 10.9.0.{host.rank + 1}/24 dev cable")
            host.ip("link set cable up")
        yield made
    except FileNotFoundError as error:
        pytest.skip(f"this machine allows no network namespaces: {error}")
    finally:
        for host in made:
            host.kill()
            host.holder.communicate()


@pytest.mark.slow
def test_either_host_may_lose_power_and_the_job_resumes(hosts):
    reached = 0
    for dead, other in (hosts[::-1], hosts):
        for host in hosts:
            host.start("--steps=1e9", "--resume")
        wait_until(lambda least=reached + 3: min(host.saved() for host in hosts) >= least)
        dead.ip("link set cable down")  # so that the other hears nothing of it
        dead.kill()
        assert other.job.wait(PATIENCE) == 1
        assert "error: The job failed" in other.log.read_text()
        dead.ip("link set cable up")
        reached = max(hosts[0].episodes())

    steps = read_metrics(hosts[0].folder / "runs" / "hopper" / "metrics.csv")["steps"]
    call = int(steps[0])
    for host in hosts:
        host.start(f"--steps={(reached + 2) * call}", "--resume")
    for host in hosts:
        assert host.job.wait(PATIENCE) == 0, host.log.read_text()
        assert "has no state" not in host.log.read_text()
        assert max(host.episodes()) == reached + 2
    steps = read_metrics(hosts[0].folder / "runs" / "hopper" / "metrics.csv")["steps"]
    assert steps == [call * k for k in range(1, reached + 3)]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("127.0.1.1 host0", "host0 is 127.0.1.1 here, which other hosts cannot reach"),  # as Debian has it
        ("10.9.0.2 host0", "10.9.0.2 is not an address of this host"),
        ("127.0.0.1 localhost", "no address was found for --master host0"),
    ],
)
def test_a_master_that_cannot_serve_is_refused(hosts, names, message):
    hosts[0].names.write_text(names)
    hosts[0].start()
    assert hosts[0].job.wait(PATIENCE) != 0
    assert message in hosts[0].log.read_text()
