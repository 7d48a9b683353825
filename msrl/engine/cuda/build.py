"""Opens a card, real or emulated, and compiles for it into the user's cache."""

import functools
import hashlib
from pathlib import Path

from msrl.engine.cache_folder import cache_folder, note_use, trim, unusable_cache, write_atomically
from msrl.engine.cuda import emulation, nvrtc
from msrl.engine.cuda.driver import Card


class _EmulatedCard(Card):
    def __init__(self, index: int) -> None:
        emulation.install()
        super().__init__(index)


@functools.cache
def open_card(index: int) -> Card:
    """Raises CardError, with what to do, unless programs can be compiled for that card and run on it."""
    if emulation.is_requested():
        return _EmulatedCard(index)
    card = Card(index)
    nvrtc.identity(card.capability)
    return card


def build(card: Card, source: str) -> tuple[bytes, Path]:
    """The card's code, and the file that has the source."""
    emulated = isinstance(card, _EmulatedCard)
    identity = [source, *(emulation.identity() if emulated else nvrtc.identity(card.capability))]
    try:
        file = cache_folder() / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.image"
        kept = file.read_bytes() if file.exists() else b""
        image = kept[32:]  # after its digest: the driver may crash on one that was cut short
        if hashlib.sha256(image).digest() != kept[:32]:
            write_atomically(file.with_suffix(".cu"), source.encode())
            image = (
                emulation.compile_source(source) if emulated else nvrtc.compile_for(card.capability, source)
            )
            write_atomically(file, hashlib.sha256(image).digest() + image)
            trim()
        note_use(file)
    except OSError as error:
        raise unusable_cache(error) from error
    return image, file.with_suffix(".cu")
