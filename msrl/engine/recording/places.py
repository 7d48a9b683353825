"""Says whose code a file is, and where in the user's code something happened."""

import functools
import linecache
import re
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import mindspore
import numpy as np

from msrl.engine.errors import Refused

_MSRL, _ENGINE = (f"{Path(__file__).parents[k]}/" for k in (2, 1))
_MINDSPORE = f"{Path(mindspore.__file__).parent}/"
_LIBRARIES = (_ENGINE, _MINDSPORE, f"{Path(np.__file__).parent}/", "<frozen ")
_LAYERS = tuple(
    _MINDSPORE + part
    for part in ("nn/layer/", "nn/loss/", "nn/optim/", "nn/wrap/", "mint/nn/", "experimental/optim/")
)
_MOST_LINES = 3


@functools.cache
def is_library(file: str) -> bool:
    """Whether it is Python's, NumPy's, MindSpore's or the engine's."""
    is_standard = file.startswith(sysconfig.get_path("stdlib") + "/") and "-packages/" not in file
    return is_standard or file.startswith(_LIBRARIES)


@functools.cache
def is_model(file: str) -> bool:
    """Whether its code reads what a user may change. That of MindSpore's layers does."""
    return not is_library(file) or file.startswith(_LAYERS)


@functools.cache
def is_library_module(name: str) -> bool:
    module = sys.modules.get(name)
    file = vars(module).get("__file__") if module else None
    return not is_model(file) if file else name in sys.builtin_module_names or name.startswith("mindspore.")


def is_users(file: str) -> bool:
    return not is_library(file) and not file.startswith(_MSRL)


def is_engine(file: str) -> bool:
    return file.startswith(_ENGINE)


class Place(NamedTuple):
    lines: tuple[tuple[CodeType, int], ...]  # the calls that led there, innermost first
    layer: Any = None  # the innermost Cell that was being called

    @classmethod
    def of(cls, frames: Iterable[tuple[FrameType, int]], layer: Any = None) -> "Place":
        return cls(
            tuple((f.f_code, line) for f, line in frames if not is_library(f.f_code.co_filename)), layer
        )

    def shown(self) -> list[tuple[CodeType, int]]:
        """The user's own lines, or else msrl's."""
        own = [each for each in self.lines if is_users(each[0].co_filename)]
        return (own or list(self.lines))[:_MOST_LINES]

    def __str__(self) -> str:
        return next((f"{code.co_filename}:{line}" for code, line in self.shown()), "an unknown line")

    def refusal(self, problem: str) -> Refused:
        lines = [f"At {self}, {problem}"]
        for code, line in {(x.co_filename, line): (x, line) for x, line in self.shown()}.values():
            text = linecache.getline(code.co_filename, line).strip()
            name = getattr(code, "co_qualname", code.co_name)
            lines.append(f"  {Path(code.co_filename).name}:{line} in {name}" + f": {text}" * bool(text))
        return Refused("\n".join(lines))


def brief(error: BaseException) -> str:
    """What one of MindSpore's errors says, without its C++ stack and its lists of signatures."""
    text = re.split(r"-{20,}\s*- (?:C\+\+|Framework|The Traceback)|\nThe valid calling", str(error))[0]
    text = re.sub(r"-{20,}(\s*- )?", "", text)
    if "src:meta" in text:
        return "this needs the data of a tensor, which a compiled method has only when it runs."
    return " ".join(
        re.sub(r"\[const vector\]\{([^{}]*)\}", r"(\1)", text).replace("[const vector]", "").split()
    )
