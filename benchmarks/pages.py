"""Puts generated tables into the manual's pages."""

from pathlib import Path


def fill(page: Path, text: str, name: str = "table") -> None:
    """Replace what stands between the page's two markers of this name with `text`."""
    start, end = f"<!-- {name} -->\n", f"<!-- end of {name} -->\n"
    before, rest = page.read_text(encoding="utf-8").split(start)
    page.write_text(f"{before}{start}{text.strip()}\n{rest[rest.index(end) :]}", encoding="utf-8")
