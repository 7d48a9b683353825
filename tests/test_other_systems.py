"""Mounts without locks, Windows and macOS, as far as Linux can stand in for them."""

import errno
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest

from msrl.blocks import cluster
from msrl.blocks.envs.host.workers.pool import WorkerPool
from msrl.blocks.storage import disk
from msrl.engine.c.build import build
from msrl.engine.errors import NativeUnavailable
from msrl.errors import UsageError

ROOT = Path(__file__).parent.parent
WITHOUT_FLOCK = """
import fcntl, os, socket, sys
from pathlib import Path

def flock(*_):
    raise OSError(int(sys.argv[3]), "no locks here")

fcntl.flock, socket.gethostname = flock, lambda: sys.argv[2]
from msrl.blocks.storage.disk import lock_folder
from msrl.engine.c.build import build

lock = lock_folder(Path(sys.argv[1]))
print("refused" if lock is None else "locked", build("int x;").exists(), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_killed_run_does_not_keep_its_folder(tmp_path, monkeypatch, code):
    monkeypatch.setenv("MSRL_CACHE_DIR", str(tmp_path / "cache"))

    def command(host):
        return [sys.executable, "-c", WITHOUT_FLOCK, tmp_path, host, str(code)]

    def attempt(host):
        return subprocess.run(command(host), input="", capture_output=True, text=True, cwd=ROOT, timeout=60)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command("node1"), text=True, cwd=ROOT, **pipes) as first:
        assert first.stdout.readline() == "locked True\n"
        assert attempt("node1").stdout == "refused True\n"
        first.kill()
    for host in ("node2", "node1"):
        done = attempt(host)
        assert done.stdout == "locked True\n" and "without file locks" in done.stderr


def test_on_windows_files_are_synced_as_it_allows(tmp_path, monkeypatch):
    opened, real = [], os.open

    def open_as_windows(path, flags):
        if stat.S_ISDIR(os.stat(path).st_mode):
            raise PermissionError(errno.EACCES, "Permission denied")
        opened.append(flags)
        return real(path, flags)

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(os, "open", open_as_windows)
        disk.replace_content(tmp_path / "file", "text")
    assert (tmp_path / "file").read_text() == "text" and opened == [os.O_RDWR]


@pytest.mark.parametrize(
    ("system", "start", "error", "advice"),
    [
        ("win32", lambda: build("int x;"), NativeUnavailable, "WSL"),
        (
            "win32",
            lambda: WorkerPool(lambda: gymnasium.make("CartPole-v1"), 2, 2, 1),
            UsageError,
            "set it to 0",
        ),
        ("win32", cluster.join, cluster.ClusterError, "need Linux"),
        ("darwin", cluster.join, cluster.ClusterError, "need Linux"),
    ],
)
def test_what_a_system_lacks_gets_one_line(monkeypatch, system, start, error, advice):
    with monkeypatch.context() as patch, pytest.raises(error, match=advice) as raised:
        patch.setenv("MS_ROLE", "MS_WORKER")
        patch.setattr(sys, "platform", system)
        start()
    assert "\n" not in str(raised.value)


def test_a_checkout_without_links_says_how_to_clone(tmp_path):
    shutil.copytree(ROOT / "msrl", tmp_path / "msrl", symlinks=True)
    (tmp_path / "msrl" / "algorithms").unlink()
    (tmp_path / "msrl" / "algorithms").write_text("../algorithms")
    done = subprocess.run([sys.executable, "-c", "import msrl"], cwd=tmp_path, capture_output=True, text=True)
    assert "core.symlinks=true" in done.stderr
