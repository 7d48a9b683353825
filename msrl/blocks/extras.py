"""Packages that only some features need."""

import importlib
from types import ModuleType

from msrl.errors import UsageError

_PACKAGES = {
    "agents": "pettingzoo mpe2 lbforaging",
    "atari": "ale-py opencv-python-headless",
    "box2d": "box2d pygame-ce",
    "data": '"minari[hdf5]" pyarrow',
    "minigrid": "minigrid",
    "mlflow": "mlflow",
    "mujoco": "mujoco imageio",
    "onnx": "onnx onnxruntime",
    "plot": "matplotlib",
    "sweep": "ray matplotlib",
    "video": "pygame-ce imageio imageio-ffmpeg",
    "wandb": "wandb",
}


def install_hint(extra: str) -> str:
    return f'`pip install {_PACKAGES[extra]}` (in a checkout: `pip install ".[{extra}]"`)'


def missing(extra: str, feature: str) -> UsageError:
    return UsageError(f"{feature} needs {install_hint(extra)}.")


def require(module: str, extra: str, feature: str) -> ModuleType:
    """Import `module`, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing(extra, feature) from error
