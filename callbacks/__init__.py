"""Hooks into `Trainer.train`."""

from msrl.callbacks.callback import Callback, CallbackParam
from msrl.callbacks.checkpoint import CheckpointCallback
from msrl.callbacks.evaluate import EvaluateCallback
from msrl.callbacks.loss import LossCallback
from msrl.callbacks.manager import CallbackManager
from msrl.callbacks.timing import TimeCallback

__all__ = [
    "Callback",
    "CallbackManager",
    "CallbackParam",
    "CheckpointCallback",
    "EvaluateCallback",
    "LossCallback",
    "TimeCallback",
]
