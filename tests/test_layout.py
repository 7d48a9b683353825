"""The shape of the project: imports point one way, and a wheel claims the name `msrl` alone."""

import ast
import graphlib
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from msrl import algorithms

ROOT = Path(__file__).parent.parent
FLOORS = ["cli", "agent", "algorithms", "trainer", "callbacks", "blocks", "engine", "errors"]


def imported(path):
    """All that a file imports from msrl, inside functions and for type checking too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path}: a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        yield from (name for name in names if name.startswith("msrl."))


def imported_floors(path):
    return {name.split(".")[1] for name in imported(path)}


@pytest.mark.parametrize("floor", FLOORS[:-1])
def test_a_floor_imports_only_from_below(floor):
    allowed = {*FLOORS[FLOORS.index(floor) :], "__version__"}
    sources = list((ROOT / "msrl" / floor).resolve().rglob("*.py"))
    assert sources
    assert [
        (path.name, name) for path in sources for name in imported_floors(path) if name not in allowed
    ] == []


@pytest.mark.parametrize("depth", [3, 4], ids=["rooms", "files"])
def test_the_agent_has_no_circle_of_imports(depth):
    files = {
        path.relative_to(ROOT).with_suffix("").as_posix().removesuffix("/__init__").replace("/", "."): path
        for path in (ROOT / "msrl" / "agent").rglob("*.py")
    }
    needs = {}
    for module, path in files.items():
        homes = [name if name in files else name.rpartition(".")[0] for name in imported(path)]
        own, *others = [".".join(name.split(".")[:depth]) for name in (module, *homes) if name in files]
        needs.setdefault(own, set()).update(set(others) - {own})
    order = list(graphlib.TopologicalSorter(needs).static_order())  # raises at a circle, and names it
    assert order.index("msrl.agent.player") < order.index("msrl.agent.agent")


def test_the_product_has_no_mocks():
    sources = [path for floor in FLOORS[:-1] for path in (ROOT / "msrl" / floor).resolve().rglob("*.py")]
    assert [path.name for path in sources if "unittest" in path.read_text(encoding="utf-8")] == []


def test_the_wheel_holds_the_whole_package_and_nothing_else(tmp_path):
    source = tmp_path / "source"
    for name in ("msrl", "algorithms", "callbacks"):
        shutil.copytree(
            ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    expected = {
        f"msrl/{path.relative_to(source).as_posix().removeprefix('msrl/')}"
        for path in source.rglob("*")
        if path.is_file() and path.parent != source
    }
    build = "import setuptools.build_meta as backend; backend.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (wheel,) = (source / "dist").glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("name", [*algorithms.NAMES, *algorithms.OFFLINE])
def test_the_manual_has_every_setting(name):
    page = (ROOT / "docs/algorithms.md").read_text(encoding="utf-8")
    assert [
        key for key in algorithms.trainer_class(name).Settings.model_fields if f"`{key}`" not in page
    ] == []
