"""A policy as ONNX. MindSpore's exporter writes it, and what that gets wrong is mended here."""

import copy
from pathlib import Path

import mindspore as ms
import numpy as np
import onnx
import onnxruntime
from mindspore import Tensor, nn
from onnx import helper, numpy_helper

from msrl.agent.export.description import README
from msrl.agent.export.plain_layers import spell_out
from msrl.blocks.envs.spaces.specs import ActionSpec, ObservationSpec

_INPUTS, _OUTPUTS = ("observation", "state"), ("action", "next_state")  # the second ones: if recurrent
# The exporter writes the batch size into slices and shapes. A prime shows where it went.
_TRACED_BATCH = 251


def to_onnx(
    policy: nn.Cell,
    observations: ObservationSpec,
    actions: ActionSpec,
    scratch: Path,
    metadata: dict[str, str] | None = None,
    row_by_row: bool = False,
    state_size: int = 0,
) -> bytes:
    """`policy` is a copy, which this changes.

    `row_by_row` is for a model that mixes the batch axis with others, as attention does: its graph is that
    of one observation, in a loop.
    """
    spell_out(policy)
    rows, count = 1 if row_by_row else _TRACED_BATCH, 2 if state_size else 1
    state = np.zeros((rows, state_size), np.float32)
    inputs = [np.zeros((rows, *observations.shape), observations.dtype), state][:count]
    outputs = [np.zeros((rows, *actions.shape), actions.dtype), state][:count]
    ms.onnx.export(policy, *map(Tensor, inputs), file_name=str(scratch), input_names=list(_INPUTS[:count]))
    model = onnx.load(scratch)
    graph = model.graph
    _mend_last_index(graph)
    (_loop_over_rows if row_by_row else _free_batch)(graph)
    for given in graph.input[:count]:
        given.type.tensor_type.shape.dim[0].dim_param = "batch"
    # Given `output_names`, the exporter renames the graph's output and at times not the node that makes it.
    for output, name, example in zip(graph.output, _OUTPUTS, outputs, strict=False):
        element = helper.np_dtype_to_tensor_dtype(example.dtype)
        graph.node.append(helper.make_node("Cast", [output.name], [name], to=element))
        output.CopyFrom(helper.make_tensor_value_info(name, element, ["batch", *example.shape[1:]]))
    model.doc_string = README
    helper.set_model_props(model, metadata or {})
    return bytes(model.SerializeToString())


def _constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    constants = {tensor.name: tensor for tensor in graph.initializer}
    return constants | {
        node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"
    }


def _mend_last_index(graph: onnx.GraphProto) -> None:
    """The exporter writes x[-1] as x[-1:0], which is empty."""
    constants = _constants(graph)
    for node in graph.node:
        if node.op_type == "Slice" and set(node.input[1:]) <= constants.keys():
            starts, ends, *more = (numpy_helper.to_array(constants[name]) for name in node.input[1:])
            wrong = (starts == -1) & (ends == 0) & (more[1] > 0 if len(more) > 1 else True)
            mended = np.where(wrong, np.iinfo(np.int32).max, ends).astype(ends.dtype)
            constants[node.input[2]].CopyFrom(numpy_helper.from_array(mended, constants[node.input[2]].name))


def _loop_over_rows(graph: onnx.GraphProto) -> None:
    """Make the graph of a batch of one into the body of a Scan, which takes the batch's rows in turn."""
    names, body_inputs = _INPUTS[: len(graph.output)], []
    for node in graph.node:
        node.input[:] = [f"one_{name}" if name in names else name for name in node.input]
    for given in graph.input[: len(names)]:
        body_inputs.append(copy.deepcopy(given))
        body_inputs[-1].name = f"one_{given.name}"
    results = [helper.make_empty_tensor_value_info(output.name) for output in graph.output]
    body = helper.make_graph(graph.node, "one_observation", body_inputs, results, graph.initializer)
    for field in ("node", "initializer", "value_info"):
        graph.ClearField(field)
    rows, stacks = ([f"{what}_{name}" for name in names] for what in ("rows", "results"))
    graph.node.extend(helper.make_node("Unsqueeze", [name], [f"rows_{name}"], axes=[1]) for name in names)
    graph.node.append(helper.make_node("Scan", rows, stacks, body=body, num_scan_inputs=len(names)))
    for output, stack in zip(graph.output, stacks, strict=True):
        output.name = f"joined_{stack}"
        graph.node.append(helper.make_node("Squeeze", [stack], [output.name], axes=[1]))


def _free_batch(graph: onnx.GraphProto) -> None:
    constants = _constants(graph)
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


def outputs_of(content: bytes, inputs: list[np.ndarray]) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # a failure is raised too
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return list(map(np.asarray, session.run(None, dict(zip(_INPUTS, inputs, strict=False)))))
