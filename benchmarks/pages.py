"""Puts generated tables into the manual's pages."""

from pathlib import Path

_START, _END = "<!-- table -->\n", "<!-- end of table -->\n"


def fill(page: Path, text: str) -> None:
    """Replace what stands between the page's two markers with `text`."""
    before, rest = page.read_text(encoding="utf-8").split(_START)
    page.write_text(f"{before}{_START}{text.strip()}\n{rest[rest.index(_END) :]}", encoding="utf-8")
