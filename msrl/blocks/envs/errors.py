"""The error for an environment that misbehaves."""

from msrl.errors import MsrlError


class EnvError(MsrlError):
    """An environment broke Gymnasium's API or its own spaces, or can no longer be stepped."""
