"""Machine code that the native engine on a CPU calls in place of a PyFunc's Python."""

import ctypes


class Shortcut(ctypes.Structure):
    """`function(data, ports, part, parts)` is called once for each part, on several threads.

    If any gives 0, or while `function` is 0, Python is called as usual. It may change all three at any call.
    """

    _fields_ = (("function", ctypes.c_int64), ("data", ctypes.c_int64), ("parts", ctypes.c_int64))


class WithShortcut:
    """A function for a PyFunc. Other engines only ever call it from Python."""

    def __init__(self) -> None:
        self.shortcut = Shortcut()
