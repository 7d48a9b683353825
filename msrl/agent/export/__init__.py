"""Writing a policy as one file: a batch of encoded observations in, greedy actions out."""

import contextlib
import copy
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn

from msrl.agent.acting.predictor import Predictor
from msrl.agent.export.description import metadata
from msrl.agent.export.groups import predictors_by_group
from msrl.blocks import extras
from msrl.blocks.state import freeze_hyperparameters
from msrl.blocks.storage.disk import partial_path, writing
from msrl.callbacks.interrupts import Interrupts
from msrl.errors import MsrlError, UsageError, first_line


class ExportError(MsrlError):
    """The policy cannot be written in this format."""


def export_all(whole: Predictor, file: Path, group: str | None) -> dict[str, tuple[Predictor, Path]]:
    """By group, what was written and where. A single agent's is under no name."""
    parts = predictors_by_group(whole, group) if whole.agents or group is not None else {"": whole}
    return {
        name: (part, export(part, file.with_stem(f"{file.stem}-{name}") if len(parts) > 1 else file))
        for name, part in parts.items()
    }


def export(predictor: Predictor, file: Path) -> Path:
    writers = {".onnx": _onnx, ".mindir": _mindir}
    if file.suffix.lower() not in writers:
        raise UsageError(f"A policy's file ends in .onnx or .mindir, unlike {file}.")
    policy = copy.deepcopy(predictor.policy)  # the exporters change a Cell's mode and its Parameters' names
    freeze_hyperparameters(policy)
    # MindSpore refuses a file name with a space or a non-Latin letter.
    with tempfile.TemporaryDirectory() as scratch, Interrupts(), _reports_in(scratch):
        try:
            content = writers[file.suffix.lower()](
                predictor, policy, Path(scratch, f"policy{file.suffix.lower()}")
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


@contextlib.contextmanager
def _reports_in(folder: str) -> Iterator[None]:
    """Or MindSpore leaves its account of a failure in the current folder."""
    is_chosen = "MS_OM_PATH" in os.environ
    os.environ.setdefault("MS_OM_PATH", folder)
    try:
        yield
    finally:
        if not is_chosen:
            del os.environ["MS_OM_PATH"]


def _mindir(predictor: Predictor, policy: nn.Cell, scratch: Path) -> bytes:
    spec = predictor.observation_spec
    any_batch = Tensor(shape=(None, *spec.shape), dtype=Tensor(np.zeros(1, spec.dtype)).dtype)
    state = [Tensor(shape=(None, predictor.state_size), dtype=ms.float32)] if predictor.state_size else []
    ms.export(policy, any_batch, *state, file_name=str(scratch), file_format="MINDIR")
    graph = nn.GraphCell(ms.load(str(scratch)))
    inputs, expected = _examples(predictor)
    outputs = graph(*map(Tensor, inputs))
    if not _agree([each.asnumpy() for each in (outputs if state else [outputs])], expected):
        raise ExportError("What MindSpore wrote as MindIR acts unlike the policy: it misreads the model.")
    return scratch.read_bytes()


def _onnx(predictor: Predictor, policy: nn.Cell, scratch: Path) -> bytes:
    extras.require("onnx", "onnx", "An ONNX file")
    extras.require("onnxruntime", "onnx", "An ONNX file")
    from msrl.agent.export.onnx_model import outputs_of, to_onnx

    (inputs, expected), specs = _examples(predictor), (predictor.observation_spec, predictor.action_spec)
    for row_by_row in (False, True):
        content = to_onnx(
            copy.deepcopy(policy), *specs, scratch, metadata(predictor), row_by_row, predictor.state_size
        )
        try:
            if _agree(outputs_of(content, inputs), expected):
                return content
            fault = "What MindSpore wrote as ONNX acts unlike the policy. Use .mindir."
        except Exception as error:  # onnxruntime's errors have no base class of their own
            fault = f"onnxruntime refuses what MindSpore wrote; use .mindir. {error}"
    raise ExportError(fault)


def _examples(predictor: Predictor) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Inputs, and the policy's outputs for them. The exporters parse a model's source, and may misread it."""
    inputs = [_probes(predictor)]
    if predictor.state_size:
        shape = len(inputs[0]), predictor.state_size
        inputs.append(np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32))
    rows = zip(*(array[:, None] for array in inputs), strict=True)
    results = [predictor.outputs_for(observation, None, *state) for observation, *state in rows]
    names = ("action", "next_state")[: len(inputs)]
    return inputs, [np.concatenate([result[name] for result in results]) for name in names]


def _agree(outputs: list[np.ndarray], expected: list[np.ndarray]) -> bool:
    for found, wanted in zip(outputs, expected, strict=True):
        tolerance = 1e-3 * (wanted.dtype.kind == "f")
        # Rounding may settle a near tie the other way, but not many.
        if found.shape != wanted.shape or np.isclose(found, wanted, tolerance, tolerance).mean() < 0.9:
            return False
    return True


def _probes(predictor: Predictor, count: int = 32) -> np.ndarray:
    """Random observations. Each has a random mask, of which the policy takes an empty one for a full one."""
    spec, rng = predictor.observation_spec, np.random.default_rng(0)
    space = copy.deepcopy(spec.space)
    space.seed(0)
    rows = [spec.encode(space.sample(), rng.integers(2, size=spec.mask_size)) for _ in range(count)]
    return np.clip(rows, -1000, 1000).astype(spec.dtype)  # some spaces are bounded by the largest float
