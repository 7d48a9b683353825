"""A policy as ONNX. MindSpore's exporter writes it, and what that gets wrong is mended here."""

from pathlib import Path

import mindspore as ms
import numpy as np
import onnx
import onnxruntime
from mindspore import Tensor, nn, ops
from onnx import helper, numpy_helper

from msrl.agent.export.description import README
from msrl.blocks.envs.spaces import ActionSpec, ObservationSpec

_INPUT, _OUTPUT = "observation", "action"
# The exporter writes the batch size into slices and shapes. A prime shows where it went.
_TRACED_BATCH = 251


class _SpelledOutElu(nn.ELU):
    """The exporter has no Elu."""

    def construct(self, x: Tensor) -> Tensor:
        return ops.relu(x) + (ops.exp(ops.minimum(x, 0.0)) - 1.0)  # MindSpore's alpha is always 1


def to_onnx(
    policy: nn.Cell,
    observations: ObservationSpec,
    actions: ActionSpec,
    scratch: Path,
    metadata: dict[str, str],
) -> bytes:
    """`policy` is a copy, which this changes."""
    for _, cell in policy.cells_and_names():
        if type(cell) is nn.ELU:
            cell.__class__ = _SpelledOutElu
    example = Tensor(np.zeros((_TRACED_BATCH, *observations.shape), observations.dtype))
    ms.onnx.export(policy, example, file_name=str(scratch), input_names=[_INPUT])
    model = onnx.load(scratch)
    graph = model.graph
    _free_batch(graph)
    # Given `output_names`, the exporter renames the graph's output and at times not the node that makes it.
    element = helper.np_dtype_to_tensor_dtype(actions.dtype)
    graph.node.append(helper.make_node("Cast", [graph.output[0].name], [_OUTPUT], to=element))
    graph.output[0].CopyFrom(helper.make_tensor_value_info(_OUTPUT, element, ["batch", *actions.shape]))
    model.doc_string = README
    helper.set_model_props(model, metadata)
    return bytes(model.SerializeToString())


def _free_batch(graph: onnx.GraphProto) -> None:
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    for index, node in enumerate(graph.node):
        position = {"Slice": 2, "Reshape": 1}.get(node.op_type)  # of the ends, or of the shape
        if position is None or node.input[position] not in constants:
            continue
        values = numpy_helper.to_array(constants[node.input[position]]).astype(np.int64)
        if not values.size or values[0] <= 0 or values[0] % _TRACED_BATCH:
            continue
        if node.op_type == "Slice":
            axes = numpy_helper.to_array(constants[node.input[3]]) if len(node.input) > 3 else [0]
            values[0] = np.iinfo(np.int32).max if axes[0] == 0 else values[0]
        else:
            values[0] = 0 if -1 in values else -1  # 0 keeps the input's size
        node.input[position] = f"any_batch_{index}"
        graph.initializer.append(numpy_helper.from_array(values, node.input[position]))
    used = {name for node in graph.node for name in node.input}
    for unused in [tensor for tensor in graph.initializer if tensor.name not in used]:
        graph.initializer.remove(unused)
    for unused in [node for node in graph.node if node.op_type == "Constant" and node.output[0] not in used]:
        graph.node.remove(unused)
    del graph.value_info[:]
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"


def run_onnx(content: bytes, observations: np.ndarray) -> np.ndarray:
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return np.asarray(session.run([_OUTPUT], {_INPUT: observations})[0])
