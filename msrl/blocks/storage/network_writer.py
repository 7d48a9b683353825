"""Writing one network as one `.ckpt` file, keyed by attribute path."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TypeAlias

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn

from msrl.blocks.state import named_state
from msrl.blocks.storage.ckpt_note import add_note
from msrl.blocks.storage.disk import sync
from msrl.blocks.storage.meaning import meaning_of
from msrl.engine.private.guards import for_reading

Network: TypeAlias = nn.Cell | Parameter


def parameters_of(network: Network) -> dict[str, Parameter]:
    return {"value": network} if isinstance(network, Parameter) else named_state(network)


def find_non_finite(networks: Mapping[str, Network]) -> str | None:
    """The first key with a NaN, or with an infinite weight. State that is no weight may hold a bound."""
    for name, network in networks.items():
        for key, parameter in parameters_of(network).items():
            value = for_reading(parameter).asnumpy()
            if not np.isfinite(value).all() and (parameter.requires_grad or np.isnan(value).any()):
                return f"{name}.{key}"
    return None


def write_network(network: Network, path: Path) -> None:
    """Write and sync `path`, with a CRC. The caller renames it into place."""
    entries = [
        {"name": key, "data": Tensor(for_reading(value).asnumpy())}
        for key, value in parameters_of(network).items()
    ]
    try:
        ms.save_checkpoint(entries, str(path), crc_check=True)
    except BaseException:
        path.with_suffix(".tmp").unlink(missing_ok=True)  # MindSpore's half-written file
        raise
    path.chmod(path.parent.stat().st_mode & 0o666)  # MindSpore lets only the owner read it
    if meaning := meaning_of(network):
        add_note(path, asdict(meaning))
    sync(path)
