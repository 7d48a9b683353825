"""The examples of the README and the docs: Python blocks run, and `msrl` commands parse."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from msrl import algorithms
from msrl.agent import catalogue
from msrl.blocks.envs.ids import canonical_id
from msrl.cli import app
from msrl.config.yaml_file import parse_assignments
from scripts import manual

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.finditer(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def commands(page):
    for block in blocks(page, "bash"):
        for line in block[1].replace("\\\n", " ").splitlines():
            if found := re.match(r"\s*(?:\w+=\S+ )*(?:\S*python\S* -m |\S*/)?msrl (.*)", line):
                words = shlex.split(re.sub(r"\$\{?\w+\}?", "0", found[1]), comments=True)
                ends = [i for i, word in enumerate(words) if re.match(r"[|&;]|\d?>", word)]
                yield words[: min(ends, default=None)]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(blocks(page, "python"))], ids=lambda p: p.name
)
def test_python_blocks_run_in_order(page, tmp_path):
    source = ""
    for block in blocks(page, "python"):  # on the lines that they have in the page, for tracebacks
        source += "\n" * (block.string.count("\n", 0, block.start(1)) - source.count("\n")) + block[1]
    script = tmp_path / f"page_{page.stem}.py"  # graph mode reads the source from its file
    script.write_text(source, encoding="utf-8")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.parametrize("words", [words for page in PAGES for words in commands(page)], ids=" ".join)
def test_commands_parse(words):
    name, *arguments = [word for word in words if word not in ("--help", "--version")] or [None]
    if name is None:
        return
    command = typer.main.get_command(app).commands[name]
    if "--help" in words:
        return
    given = command.make_context(name, arguments).params
    if name == "train" and given["env"]:  # a fork has its run's
        if ":" not in given["env"]:
            canonical_id(given["env"])
        if ":" not in given["algo"]:
            table = algorithms.trainer_class(catalogue.algorithm_name(given["algo"])).Settings
            table.resolve(parse_assignments(given["assignments"] or []))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor and file.suffix == ".md":
            headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("name", manual.PAGES)
def test_a_generated_page_is_current(name):
    assert (ROOT / name).read_text(encoding="utf-8") == manual.PAGES[name](), "run scripts/docs.sh"


def test_the_site_builds_with_its_reference_and_no_broken_link(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Train until" in (tmp_path / "docs/reference/api.html").read_text(encoding="utf-8")
    assert (tmp_path / "index.html").exists() and (tmp_path / "examples/tqc.py").exists()
