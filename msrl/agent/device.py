"""Choosing the device that MindSpore computes on."""

import logging

from msrl.errors import UsageError, first_line, suggestion, whole_number

DEVICES = ("CPU", "GPU", "Ascend")
_NEEDS = {
    "GPU": "a MindSpore build with its GPU plugin, an NVIDIA driver, and CUDA 11 with cuDNN 8",
    "Ascend": "the Ascend driver and the CANN toolkit that matches MindSpore, and source its set_env.sh",
}


def device_name(device: str) -> str:
    """One of DEVICES, from its name in any case."""
    for name in DEVICES:
        if name.lower() == str(device).lower():
            return name
    raise UsageError(f"There is no device {device!r}. {suggestion(str(device), DEVICES)}")


def select_device(device: str = "CPU", device_id: int | None = None) -> None:
    """Make `device` this process's device, or raise. Nothing falls back to the CPU."""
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
            raise UsageError(f"MindSpore finds no {name} here. Install {_NEEDS[name]}.") from error
        raise UsageError(
            f"MindSpore cannot use the {name}; a process has one device. {first_line(error)}"
        ) from error
    finally:
        logging.disable(disabled)
