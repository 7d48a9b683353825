"""The shape of the project: imports point one way, and a wheel claims the name `msrl` alone."""

import ast
import graphlib
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FLOORS = "cli jobs doctor agent algorithms trainer callbacks blocks config engine errors".split()  # noqa: SIM905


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


def circle_among(room, depth=None):
    """Of the modules in `room`, or of their packages `depth` levels down. It raises at one, and names it."""
    files = {}
    for floor in FLOORS[:-1]:
        for path in (folder := (ROOT / "msrl" / floor).resolve()).rglob("*.py"):
            parts = path.relative_to(folder).with_suffix("").parts
            files[".".join(("msrl", floor, *parts)).removesuffix(".__init__")] = path
    needs = {}
    for module, path in ((module, path) for module, path in files.items() if module.startswith(room)):
        homes = [name if name in files else name.rpartition(".")[0] for name in imported(path)]
        own, *others = [".".join(name.split(".")[:depth]) for name in (module, *homes) if name in files]
        needs.setdefault(own, set()).update(set(others) - {own})
    return list(graphlib.TopologicalSorter(needs).static_order())


def test_no_modules_import_each_other():
    order = circle_among("msrl")
    assert order.index("msrl.engine.array") < order.index("msrl.cli.curves")


def test_no_rooms_of_the_agent_import_each_other():
    order = circle_among("msrl.agent", depth=3)
    assert order.index("msrl.agent.trained_policy") < order.index("msrl.agent.agent")


def test_each_folder_of_tests_for_msrl_is_one_of_the_source():
    folders = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests/msrl").rglob("test_*.py")}
    assert len(folders) > 10 and [each for each in folders if not (ROOT / each).is_dir()] == []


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
