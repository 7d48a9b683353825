"""Choosing the device that a run computes on."""

import importlib
import logging
import os
import sys

from msrl.engine.choice import card_in, resolve_engine
from msrl.engine.errors import CardError
from msrl.errors import UsageError, first_line, suggestion, whole_number

DEVICES = ("CPU", "GPU", "Ascend")
_NEEDS = {
    "GPU": "a MindSpore build with its GPU plugin, an NVIDIA driver, and CUDA 11 with cuDNN 8",
    "Ascend": "the Ascend driver and the CANN toolkit that matches MindSpore, and source its set_env.sh",
}


_announced: set[int] = set()


class _MissingPlugin(UsageError):
    """MindSpore has no such device here."""


def device_name(device: str) -> str:
    """One of DEVICES, from its name in any case."""
    for name in DEVICES:
        if name.lower() == str(device).lower():
            return name
    is_cuda = card_in(str(device).lower()) is not None
    advice = "An NVIDIA card is the device GPU, and device_id says which." if is_cuda else ""
    raise UsageError(f"There is no device {device!r}. {advice or suggestion(str(device), DEVICES)}")


def select_device(device: str = "CPU", device_id: int | None = None) -> None:
    """Make `device` MindSpore's device in this process, or raise. Nothing falls back to the CPU."""
    name = device_name(device)
    if device_id is not None:
        device_id = whole_number("device_id", device_id)
        if name == "CPU" and device_id:
            raise UsageError(f"device_id={device_id} chooses a GPU or an Ascend card, but the device is CPU.")

    import mindspore as ms

    if ms.get_context("device_target") == name and device_id in (None, ms.get_context("device_id")):
        return
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)  # it logs a long line for each library that it misses
    try:
        ms.set_device(name, device_id)
    except (RuntimeError, ValueError) as error:
        if "Unsupported device target" in str(error) and name in _NEEDS:
            raise _MissingPlugin(f"MindSpore finds no {name} here. Install {_NEEDS[name]}.") from error
        raise UsageError(
            f"MindSpore cannot use the {name}; a process has one device. {first_line(error)}"
        ) from error
    finally:
        logging.disable(disabled)


def engine_on(device: str, device_id: int | None, engine: str | None) -> str:
    """Get a device ready, or raise. Returns the `engine` for a trainer there, which may name a card.

    The native engine drives an NVIDIA card by itself, and MindSpore then stays on the CPU.
    """
    name, engine = device_name(device), resolve_engine(engine)
    index, without_plugin = card_in(engine), ""
    if index is not None and name == "Ascend":
        raise UsageError(f"The engine {engine} is for NVIDIA cards, but the device is Ascend.")
    if index is None and (name, engine) != ("GPU", "native"):
        try:
            select_device(name, device_id)
            return engine
        except _MissingPlugin:
            if (name, engine) != ("GPU", "auto"):
                raise
            without_plugin = "MindSpore finds no GPU of its own here. "
    if device_id is not None:
        named, index = index, whole_number("device_id", device_id)
        if ":" in engine and named != index:
            raise UsageError(f"The engine {engine} and device_id={index} name different cards. Give one.")
    elif index is None or engine == "cuda":  # `msrun` numbers a host's workers
        index = int(os.environ.get("DEVICE_ID", 0)) if "MS_ROLE" in os.environ else 0

    from msrl.engine.cuda.build import open_card

    try:
        card = open_card(index)
    except CardError as error:
        otherwise = f" Or, for the graph engine, install {_NEEDS['GPU']}." if without_plugin else ""
        raise UsageError(f"{without_plugin}{error}{otherwise}") from error
    select_device("CPU")
    if index not in _announced:
        _announced.add(index)
        caution = "Its kernels have been checked on a card, but a whole Agent only under emulation."
        print(
            f"{without_plugin}Using the native engine on {card.name}. {caution}", file=sys.stderr, flush=True
        )
    return f"cuda:{index}"


def card_count(device: str, engine: str) -> int:
    """How many cards there are for runs to choose from: 0 on the CPU. It raises as `engine_on` does."""
    if card_in(chosen := engine_on(device, None, engine)) is not None:
        from msrl.engine.cuda.build import open_card

        return 1 if ":" in engine else open_card(card_in(chosen)).card_count
    if device == "CPU":
        return 0
    return int(importlib.import_module(f"mindspore.device_context.{device.lower()}").device_count())
