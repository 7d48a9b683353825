"""Where things lie in a program's memory. A word is an int64 or a float64, and offsets count bytes."""

from typing import Any

WORD = 8


def _offsets(count: int) -> range:
    return range(0, count * WORD, WORD)


# A heap's header. Every function gets its address as `h`.
(
    TOP,  # where the next block goes
    LIMIT,  # the end of the free run that TOP is in
    START,
    END,
    MARKS,  # a byte for each word from START to END, for the collector
    LOADED,  # the newest chunk of objects that came from Python, which are the collector's roots
    ARGUMENT,  # the address of the program's own
    OUTSIDE,  # that of the globals and class attributes
    SITE,  # why it gave up: OUT_OF_MEMORY, a site's number from 1, or minus the address of a list with HIDDEN
    LOGGED,  # how many actions are in the LOG
    STOPPED,  # whether the last step waits for Python
    LOG,  # the actions since the objects were loaded
    ARRAYS,  # the address of the arrays that it works with
    SCRATCH,  # room for the axes of a new array, or for the arguments of one of NumPy's loops
) = _offsets(14)
MOST_AXES = 8
LOOP_OF_ONE = SCRATCH + 20 * WORD  # the arguments of a loop over single numbers, which lie at:
OPERANDS_OF_ONE = LOOP_OF_ONE + 12 * WORD
HEADER_WORDS = OPERANDS_OF_ONE // WORD + 4
OUT_OF_MEMORY = -1

# A chunk of loaded objects.
EARLIER_CHUNK, CHUNK_END, CHUNK_WORDS = _offsets(3)

# A list, a deque, or a tuple whose length varies. ITEMS moves on within BLOCK when the first is removed.
# Of a long list, such as a history, the first HIDDEN items stay in Python until one of them is needed.
BLOCK, ITEMS, LENGTH, ROOM, MAXLEN, HIDDEN = _offsets(6)
SEQUENCE_WORDS = 6

# An array. BASE is the array that owns the data. From AXES on, each axis has its extent and its stride.
BASE, DATA, WRITEABLE, NDIM, DTYPE, AXES = _offsets(6)
AXIS, STRIDE = 2 * WORD, WORD

# One of NumPy's inner loops: the function, its data, and the dtypes of its result and its operands.
FUNCTION, FUNCTION_DATA, RESULT, OPERANDS = _offsets(4)

# A batch of environments. From PORTS on, each array has its address and the bytes of a row, actions first.
COUNT, HEAPS, PLAY, LOG_ROOM, PORT_COUNT, PORTS = _offsets(6)

BOOL, INT, UINT, FLOAT, SIZE = 0x00, 0x10, 0x20, 0x30, 0x0F


def dtype_code(dtype: Any) -> int:
    """Its kind and its size in one number. A single letter is stored as its code point."""
    return {"b": BOOL, "i": INT, "f": FLOAT}.get(dtype.kind, UINT) | dtype.itemsize
