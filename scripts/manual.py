"""Run, it writes the pages of the manual that follow from the source. MkDocs also takes it as a hook."""

import json
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
_NOTE = "<!-- Written by scripts/manual.py. Change the source, and run scripts/docs.sh. -->"


def _grouped(values: dict[str, str]) -> str:
    """The most common of the algorithms' values, and then the others with who has them."""
    owners: dict[str, list[str]] = {}
    for name, value in values.items():
        owners.setdefault(value, []).append(name)
    usual, *others = sorted(owners, key=lambda value: -len(owners[value]))
    return "<br>".join([usual, *(f"{', '.join(owners[value])}: {value}" for value in others)])


def _table(head: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def settings_page() -> str:
    from msrl.algorithms.registry import BUILT_IN

    settings: dict[str, dict[str, Any]] = {}
    for name, entry in BUILT_IN.items():
        for key, field in entry.trainer_class().Settings.model_fields.items():
            settings.setdefault(key, {})[name] = field

    def cells(fields: dict[str, Any]) -> list[str]:
        defaults = {name: json.dumps(field.default).strip('"') for name, field in fields.items()}
        return [_grouped(defaults), _grouped({name: field.description for name, field in fields.items()})]

    common = [key for key, fields in settings.items() if len(fields) == len(BUILT_IN)]
    others = sorted(settings.keys() - common)
    parts = [
        "# Settings",
        _NOTE,
        "These defaults give way to a recipe, and that to [what you set](../configuration.md).",
        "## All algorithms",
        _table(["Setting", "Default", "Meaning"], ([f"`{key}`", *cells(settings[key])] for key in common)),
        "## Some algorithms",
        _table(
            ["Setting", "For", "Default", "Meaning"],
            ([f"`{key}`", ", ".join(settings[key]), *cells(settings[key])] for key in others),
        ),
    ]
    return "\n\n".join(parts) + "\n"


def operators_page() -> str:
    from msrl.engine.operators import RULES

    names = textwrap.fill(" ".join(f"`{name}`" for name in sorted(RULES)), 120)
    about = "What the [native engine](../engine.md#operators) runs, by MindSpore's names."
    return "\n\n".join(["# Operators", _NOTE, about, names]) + "\n"


PAGES = {"docs/reference/settings.md": settings_page, "docs/reference/operators.md": operators_page}


def on_files(files: Any, config: Any) -> Any:
    """Lays the site out as the checkout is, so that a link works in both, also to an example."""
    from mkdocs.structure.files import File, Files

    docs = Path(config.docs_dir)
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *docs.rglob("*.md")]
    links = ((page, re.findall(r"\]\((?!\w+:)([^)#\s]+)", page.read_text("utf-8"))) for page in pages)
    paths = {*pages, *((page.parent / target).resolve() for page, targets in links for target in targets)}
    ours = [
        File(str(path.relative_to(ROOT)), str(ROOT), config.site_dir, config.use_directory_urls)
        for path in sorted(paths)
        if path.is_file()
    ]
    return Files([*ours, *(file for file in files if file.src_dir != str(docs))])


if __name__ == "__main__":
    for name, write in PAGES.items():
        (ROOT / name).write_text(write(), encoding="utf-8")
