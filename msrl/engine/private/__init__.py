"""The one package that touches MindSpore's private interfaces. Its tests say when they move."""

import contextlib
import functools
import os
import re
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mindspore
from mindspore import JitConfig, Tensor, nn, ops
from mindspore._c_expression import (
    GraphExecutor_,
    MetaFuncGraph_,
    TensorPy,
    dump_func_graph,
    set_cluster_exit_with_exception,
)
from mindspore.graph import _parse
from mindspore.graph._parse import compile_config
from mindspore.graph.api import (
    _cell_graph_executor,
    _convert_python_data,
    _JitExecutor,
    _pynative_executor,
    ms_compile_cache,
)
from mindspore.graph.jit_context import jit_context
from mindspore.ops.operations._pyfunc_registry import get_pyfunc
from mindspore.train.mind_ir_pb2 import ModelProto

from msrl.engine.errors import NativeUnavailable
from msrl.engine.private.corrections import Parsed as Parsed
from msrl.engine.private.corrections import corrected, note_effect
from msrl.engine.private.corrections import for_bprop as for_bprop
from msrl.errors import UsageError

# By default `total += r` in a graph overwrites the constant that `total` started from, so each call
# begins where the last one ended. So `+=` gets the operator of `+`. MindSpore has a setting for that, but it
# reads its settings once, and a user's first layer may have made it do so already.
_parse.get_ast_augassign_namespace_symbol = _parse.get_ast_namespace_symbol
# A graph's listing then gives the lines of source that each node came from, unless it is too late for that.
compile_config.DUMP_IR_CONFIG = compile_config.DUMP_IR_CONFIG or "LINE_LEVEL2"

# Methods of Tensor without their Python wrappers, which every compiled call would pass a hundred times.
address_of, strides_of, from_numpy = TensorPy._data_ptr, TensorPy.stride, TensorPy.from_numpy

# Attributes that say how MindSpore has used an object so far, and nothing of what a graph makes of it.
CELL_BOOKKEEPING = {
    "_create_time", "_compile_cache", "_phase_cache", "_compile_phase", "arguments_key", "_id", "_exist_objs",
    "_exist_names", "_param_prefix", "_scope", "_lazy_construct_sig", "_compiled", "_is_check_and_refresh",
    "_init_flag", "is_top_cell", "_phase", "_primitives", "_has_mutable_args_list",
    "_msrl_compiled", "_msrl_engines",
}  # fmt: skip
TENSOR_BOOKKEEPING = {"param_info", "init_mode", "_inited_param", "init_param", "_init"}
PRIMITIVE_BOOKKEEPING = ("attrs", "init_attrs", "instance_name", "fn_id")
# And those that the compiler reads though no code names them.
TENSOR_MARKS, CLASS_MARKS = ("const_arg", "__ms_mutable__"), ("__ms_class__",)

_PACKAGES = (str(Path(mindspore.__file__).parent), str(Path(__file__).parents[1]))  # no user's code is here
_turn = threading.RLock()


def taking_turns() -> contextlib.AbstractContextManager[Any]:
    """MindSpore keeps the graph that it compiles or runs in globals, so only one thread may do either.

    A running graph calls Python on a thread of MindSpore's, which must not wait for that graph to end.
    """
    is_called_by_a_graph = threading.current_thread().name.startswith("Dummy-")  # Python did not start it
    return contextlib.nullcontext() if is_called_by_a_graph else _turn


class Export(NamedTuple):
    proto: Any  # MindIR
    parameters: dict[str, Tensor]  # by name
    parsed: Parsed
    listing: Callable[[], str]  # the graph as text, with the source of each node; only while it is open


def _mindir(cell: nn.Cell, graph_id: str) -> Any:
    try:
        return ModelProto.FromString(
            _cell_graph_executor._get_func_graph_proto(cell, graph_id, "mind_ir", False, True)
        )
    except RuntimeError as error:
        if "PyExecute" not in str(error):
            raise
        raise NativeUnavailable("MindSpore leaves a part of it to Python (PyExecute)") from error


@contextlib.contextmanager
def export(cell: nn.Cell, arguments: tuple[Tensor, ...], syntax: str = "STRICT") -> Iterator[Export]:
    """The graph of `cell.construct`.

    `mindspore.export` would copy every Parameter into the model, however large. "LAX" is the
    syntax of the graph engine.
    """
    config, executor = JitConfig(jit_syntax_level=syntax).jit_config_dict, _cell_graph_executor
    with taking_turns():
        try:
            with corrected() as parsed:
                graph_id, _ = executor.compile(
                    cell, *arguments, phase="export.mindir", do_convert=False, jit_config_dict=config
                )
        except (TypeError, ValueError, RuntimeError) as error:
            if "jit_syntax_level" not in str(error).lower():
                raise
            places = [x for x in re.findall(r"In file (.+?:\d+)", str(error)) if not x.startswith(_PACKAGES)]
            where = f" at {places[-1]}" if places else ""
            raise NativeUnavailable(
                f"the code{where} has to run in Python, where no gradient passes"
            ) from error
        try:
            yield Export(
                _mindir(cell, graph_id),
                executor._graph_executor.get_params(graph_id) | cell.parameters_dict(),
                parsed,
                lambda: dump_func_graph(executor._graph_executor.get_func_graph(graph_id)),
            )
        finally:
            executor.del_net_res(cell, cell.compile_cache)


class GraphExecutable:
    """`cell.construct` as `mindspore.jit` would run it, but compiled now."""

    _is_any_running = False

    def __init__(self, cell: nn.Cell, arguments: Sequence[Tensor]) -> None:
        config = JitConfig(jit_level="O0", jit_syntax_level="LAX", backend="", options="{}")  # as `jit` has
        self._cell, self._executor = (
            cell,
            _JitExecutor(type(cell).construct, time.time_ns(), None, cell, config),
        )
        # `jit`'s own executor runs a graph on another thread, while the caller spins on a second core.
        self._executor._graph_executor = GraphExecutor_.get_instance()
        with taking_turns(), corrected() as self.parsed:
            try:
                self._graph_id = self._executor.compile("construct", *arguments)
            except Exception:
                _pynative_executor.clear_res()
                raise

    def __call__(self, *arguments: Tensor) -> Any:
        with taking_turns():
            if GraphExecutable._is_any_running:
                raise UsageError(
                    "On the graph engine, a PyFunc cannot call a compiled method: it would wait for ever. "
                    "Call that method from the graph itself, or give its Cell the native engine."
                )
            inputs = self._executor._generate_run_args(arguments, {}, self._executor.sequence_modified)
            try:
                GraphExecutable._is_any_running = True
                return _convert_python_data(self._executor._graph_executor(tuple(inputs), self._graph_id))
            finally:
                GraphExecutable._is_any_running = False

    def release(self) -> None:
        """MindSpore would keep the graph, and the memory of its Parameters, until the process ends."""
        with taking_turns():
            finish_eager_work()
            self._executor._graph_executor.del_net_res(None, {self._graph_id})
            ms_compile_cache.discard(self._graph_id)


def is_recording() -> bool:
    """Whether MindSpore is recording eager operators, to differentiate or to trace them."""
    if not _pynative_executor.requires_grad():
        return bool(jit_context())
    if any(
        frame.f_globals.get("__name__", "").startswith("mindspore.")
        for frame, _ in traceback.walk_stack(None)
    ):
        return True
    reset_eager_mode()  # nothing of MindSpore's is under way: an exception has left the flag on
    return False


def reset_eager_mode() -> None:
    """Eager mode keeps state from one gradient to the next.

    After an exception it goes on recording. And the backward graph that it caches for one attention layer
    can give wrong values for another.
    """
    _pynative_executor.clear_res()


def members(cell: nn.Cell) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts in which a Cell keeps its own Parameters and its children."""
    return cell._params, cell._cells


@functools.cache
def cell_attributes() -> set[str]:
    """Those that MindSpore gives every Cell: its children, flags and hooks."""
    return {*vars(nn.Cell()), "_func_graph_flags", "cell_init_args", "cell_init_key"}


def is_transform(thing: Any) -> bool:
    """Whether the compiler makes a graph out of it, as of a gradient or a map over tensors."""
    return isinstance(thing, MetaFuncGraph_)


def compiler_options() -> list[Any]:
    """The settings of this process that MindSpore's front end reads."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith(("MS_DEV", "MS_JIT")))
    options = [item for item in vars(compile_config).items() if item[0].isupper()]
    return [variables, options, mindspore.get_context("mode")]


def with_effects(function: Callable[..., Any]) -> Any:
    """`ops.constexpr` for a function that changes something. A graph from the cache makes its calls again."""

    def call(*arguments: Any) -> Any:
        note_effect(function, arguments)
        return function(*arguments)

    operator = ops.constexpr(call, name=function.__name__, reuse_result=False)
    operator.fn = function
    return operator


def host_function(function_id: int) -> Callable[..., Any]:
    """The Python function of a PyFunc operator."""
    return get_pyfunc(function_id)


def finish_eager_work() -> None:
    """Wait for eager operators, which run in the background and may still write a Parameter."""
    _pynative_executor.sync()


def mark_worker_failed() -> None:
    """Leave the job without signing off, so that its scheduler ends the other workers."""
    set_cluster_exit_with_exception()
