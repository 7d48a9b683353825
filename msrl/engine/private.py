"""The one module that touches MindSpore's private interfaces. Its tests say when they move."""

import re
from collections.abc import Callable
from typing import Any

from mindspore import JitConfig, Tensor, nn
from mindspore._c_expression import set_cluster_exit_with_exception
from mindspore.graph._parse import compile_config
from mindspore.graph.api import _cell_graph_executor, _pynative_executor
from mindspore.ops.operations._pyfunc_registry import get_pyfunc
from mindspore.train.mind_ir_pb2 import ModelProto

from msrl.engine.errors import NativeUnavailable

# By default `total += r` in a graph overwrites the constant that `total` started from, so each call
# begins where the last one ended.
compile_config.JIT_ENABLE_AUGASSIGN_INPLACE = "0"


def export(
    cell: nn.Cell, arguments: tuple[Tensor, ...], syntax: str = "STRICT"
) -> tuple[Any, dict[str, Tensor]]:
    """The MindIR of `cell.construct`, and its Parameters by name.

    `mindspore.export` would copy every Parameter into the model, however large. "LAX" is the
    syntax of the graph engine.
    """
    config = JitConfig(jit_syntax_level=syntax).jit_config_dict
    try:
        graph_id, _ = _cell_graph_executor.compile(
            cell, *arguments, phase="export.mindir", do_convert=False, jit_config_dict=config
        )
    except (TypeError, ValueError, RuntimeError) as error:
        if "jit_syntax_level" not in str(error).lower():
            raise
        places = re.findall(r"In file (.+?:\d+)", str(error))
        where = f" at {places[-1]}" if places else ""
        raise NativeUnavailable(f"the code{where} has to run in Python, where no gradient passes") from error
    model = ModelProto.FromString(
        _cell_graph_executor._get_func_graph_proto(cell, graph_id, "mind_ir", False, True)
    )
    parameters = _cell_graph_executor._graph_executor.get_params(graph_id) | cell.parameters_dict()
    _cell_graph_executor.del_net_res(cell, cell.compile_cache)
    return model, parameters


def host_function(function_id: int) -> Callable[..., Any]:
    """The Python function of a PyFunc operator."""
    return get_pyfunc(function_id)


def finish_eager_work() -> None:
    """Wait for eager operators, which run in the background and may still write a Parameter."""
    _pynative_executor.sync()


def mark_worker_failed() -> None:
    """Leave the job without signing off, so that its scheduler ends the other workers."""
    set_cluster_exit_with_exception()
