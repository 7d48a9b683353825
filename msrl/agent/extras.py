"""Packages that only some features need."""

import importlib
from types import ModuleType

from msrl.errors import UsageError

_PACKAGES = {
    "plot": "matplotlib",
    "video": "pygame-ce imageio imageio-ffmpeg",
    "data": '"minari[hdf5]"',
    "onnx": "onnx onnxruntime",
}


def missing(extra: str, feature: str) -> UsageError:
    return UsageError(
        f'{feature} needs `pip install {_PACKAGES[extra]}` (in a checkout: `pip install ".[{extra}]"`).'
    )


def require(module: str, extra: str, feature: str) -> ModuleType:
    """Import `module`, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing(extra, feature) from error
