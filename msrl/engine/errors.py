"""Why a graph cannot run as native code."""

from msrl.errors import MsrlError


class NativeUnavailable(MsrlError, RuntimeError):
    """The native engine cannot run this graph here. The graph engine may."""


class IndexOutOfRange(MsrlError, IndexError):
    """A graph used an index outside its tensor."""
