"""Writing a policy as one file: a batch of encoded observations in, greedy actions out."""

import copy
import tempfile
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn

from msrl.agent.acting.predictor import Predictor
from msrl.agent.export.description import metadata
from msrl.blocks import extras
from msrl.blocks.state import freeze_hyperparameters
from msrl.blocks.storage.disk import partial_path, writing
from msrl.callbacks.interrupts import Interrupts
from msrl.errors import MsrlError, UsageError, first_line


class ExportError(MsrlError):
    """The policy cannot be written in this format."""


def export(player: Predictor, file: Path) -> Path:
    writers = {".onnx": _onnx, ".mindir": _mindir}
    if file.suffix.lower() not in writers:
        raise UsageError(f"A policy's file ends in .onnx or .mindir, unlike {file}.")
    policy = copy.deepcopy(player.policy)  # the exporters change a Cell's mode and its Parameters' names
    freeze_hyperparameters(policy)
    # MindSpore refuses a file name with a space or a non-Latin letter.
    with tempfile.TemporaryDirectory() as scratch, Interrupts():
        try:
            content = writers[file.suffix.lower()](
                player, policy, Path(scratch, f"policy{file.suffix.lower()}")
            )
        except RuntimeError as error:
            raise ExportError(
                f"MindSpore cannot write this policy as {file.suffix}: {first_line(error)}"
            ) from error
    file = file.absolute()
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial_path(file).write_bytes(content)
            partial_path(file).replace(file)
        finally:
            partial_path(file).unlink(missing_ok=True)
    return file


def _mindir(player: Predictor, policy: nn.Cell, scratch: Path) -> bytes:
    spec = player.observation_spec
    any_batch = Tensor(shape=(None, *spec.shape), dtype=Tensor(np.zeros(1, spec.dtype)).dtype)
    state = [Tensor(shape=(None, player.state_size), dtype=ms.float32)] if player.state_size else []
    ms.export(policy, any_batch, *state, file_name=str(scratch), file_format="MINDIR")
    return scratch.read_bytes()


def _onnx(player: Predictor, policy: nn.Cell, scratch: Path) -> bytes:
    extras.require("onnx", "onnx", "An ONNX file")
    extras.require("onnxruntime", "onnx", "An ONNX file")
    from msrl.agent.export.onnx_model import to_onnx

    inputs, specs = [_probes(player)], (player.observation_spec, player.action_spec)
    if player.state_size:
        shape = len(inputs[0]), player.state_size
        inputs.append(np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32))
    rows = zip(*(array[:, None] for array in inputs), strict=True)
    results = [player.outputs_for(observation, None, *state) for observation, *state in rows]
    names = ("action", "next_state")[: len(inputs)]
    expected = [np.concatenate([result[name] for result in results]) for name in names]
    for row_by_row in (False, True):
        content = to_onnx(
            copy.deepcopy(policy), *specs, scratch, metadata(player), row_by_row, player.state_size
        )
        if not (fault := _fault(content, inputs, expected)):
            return content
    raise ExportError(fault)


def _fault(content: bytes, inputs: list[np.ndarray], expected: list[np.ndarray]) -> str | None:
    from msrl.agent.export.onnx_model import outputs_of

    try:
        outputs = outputs_of(content, inputs)
    except Exception as error:  # onnxruntime's errors have no base class of their own
        return f"onnxruntime refuses what MindSpore wrote; use .mindir. {error}"
    for found, wanted in zip(outputs, expected, strict=True):
        tolerance = 1e-3 * (wanted.dtype.kind == "f")
        # Rounding may settle a near tie the other way, but not many.
        if found.shape != wanted.shape or np.isclose(found, wanted, tolerance, tolerance).mean() < 0.9:
            return "What MindSpore wrote as ONNX acts unlike the policy. Use .mindir."
    return None


def _probes(player: Predictor, count: int = 32) -> np.ndarray:
    """Random observations. Each has a random mask, of which the policy takes an empty one for a full one."""
    spec, rng = player.observation_spec, np.random.default_rng(0)
    space = copy.deepcopy(spec.space)
    space.seed(0)
    rows = [spec.encode(space.sample(), rng.integers(2, size=spec.mask_size)) for _ in range(count)]
    return np.clip(rows, -1000, 1000).astype(spec.dtype)  # some spaces are bounded by the largest float
