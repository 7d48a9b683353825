"""The error for an environment that misbehaves, and the warning about one that may."""

from msrl.errors import MsrlError


class EnvError(MsrlError):
    """An environment broke Gymnasium's API or its own spaces, or can no longer be stepped."""


class EnvWarning(UserWarning):
    """An environment may mean something else than msrl takes it to. The message says what to change."""
