"""A note of ours inside a `.ckpt` file, which MindSpore passes over.

The file is a protobuf message with a CRC behind it. The note is a field of that message which MindSpore
does not know. As one more tensor, it would turn up among the weights in every program that reads the file.
"""

import json
import zlib
from pathlib import Path
from typing import Any

_FIELD = b"\xfa\x7f"  # number 2047, with a length
_LENGTH_BYTES = 4
_CRC_MARK, _CRC_BYTES = b"crc_num", 10


def add_note(path: Path, note: Any) -> None:
    """To a file that was just saved with a CRC. `note` is any JSON."""
    text = json.dumps(note).encode()
    # A varint has seven bits in each byte, and the eighth says that another follows.
    length = [len(text) >> 7 * i & 0x7F | 0x80 * (i < _LENGTH_BYTES - 1) for i in range(_LENGTH_BYTES)]
    message = _FIELD + bytes(length) + text + path.read_bytes()[: -len(_CRC_MARK) - _CRC_BYTES]
    path.write_bytes(message + _CRC_MARK + zlib.crc32(message).to_bytes(_CRC_BYTES, "big"))


def read_note(path: Path) -> Any:
    """None if the file has none."""
    with path.open("rb") as file:
        if file.read(len(_FIELD)) != _FIELD:
            return None
        length = sum((byte & 0x7F) << 7 * i for i, byte in enumerate(file.read(_LENGTH_BYTES)))
        return json.loads(file.read(length))
