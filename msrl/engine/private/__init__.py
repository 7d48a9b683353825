"""The one package that touches MindSpore's private interfaces. Its tests say when they move."""

import contextlib
import gc
import itertools
import linecache
import os
import re
import sys
import tempfile
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import mindspore
from mindspore import JitConfig, Parameter, Tensor, nn, ops
from mindspore._c_expression import GraphExecutor_, TensorPy, set_cluster_exit_with_exception
from mindspore.common.initializer import Zero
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
from mindspore.ops._utils import arg_dtype_cast
from mindspore.ops.operations._pyfunc_registry import get_pyfunc
from mindspore.train.mind_ir_pb2 import ModelProto

from msrl.engine.private.optimizer import without_merged_reads
from msrl.engine.recording.places import Place, brief
from msrl.engine.recording.tape import Value
from msrl.errors import UsageError

# Methods of Tensor without their Python wrappers, which every compiled call would pass a hundred times.
address_of, strides_of, from_numpy = TensorPy._data_ptr, TensorPy.stride, TensorPy.from_numpy

_OWN_SUMS = _parse.get_ast_augassign_namespace_symbol
_numbers, _freezes = itertools.count(), itertools.count(1)
_FREEZES_FOR_A_COLLECTION = 6
_OF_LISTS = ("AddN", "Concat", "Stack")  # the operators that take a list of tensors
_turn = threading.RLock()


def taking_turns() -> contextlib.AbstractContextManager[Any]:
    """MindSpore keeps the graph that it compiles or runs in globals, so only one thread may do either.

    A running graph calls Python on a thread of MindSpore's, which must not wait for that graph to end.
    """
    is_called_by_a_graph = threading.current_thread().name.startswith("Dummy-")  # Python did not start it
    return contextlib.nullcontext() if is_called_by_a_graph else _turn


@contextlib.contextmanager
def without_garbage_collection(is_frozen: bool = True) -> Iterator[None]:
    """Each collection walks all of MindSpore's objects, and together they took a fifth of a compilation."""
    was_enabled = gc.isenabled()
    gc.disable()
    if is_frozen:
        # What was frozen counts as old, and Python may never look at it again: closed agents would pile up.
        if next(_freezes) % _FREEZES_FOR_A_COLLECTION == 0:
            gc.collect()
        gc.freeze()  # the front end asks for one itself
    try:
        yield
    finally:
        gc.unfreeze()
        if was_enabled:
            gc.enable()


def _as_given(op_name: str, arg_name: str, data: Any, to_tuple: bool) -> Any:
    return data


@contextlib.contextmanager
def _without_checks_of_sizes(source: Any) -> Iterator[None]:
    """MindSpore compiles a loop over each shape and list of axes, to turn any tensor in it into a number.

    It never frees those loops, which take 1 to 3 MiB of each program and a quarter of the time to compile it.
    """
    own = arg_dtype_cast.normalize_int_sequence
    lists = (
        x for op in source.ops if op.operator.name not in _OF_LISTS for x in op.inputs if isinstance(x, tuple)
    )
    if not any(isinstance(item, Value) for each in lists for item in each):
        arg_dtype_cast.normalize_int_sequence = _as_given
    try:
        yield
    finally:
        arg_dtype_cast.normalize_int_sequence = own


def _without_data(parameter: Parameter) -> Parameter:
    like = Tensor(shape=parameter.shape, dtype=parameter.dtype, init=Zero())
    return Parameter(like, requires_grad=parameter.requires_grad)


@contextlib.contextmanager
def _loaded(source: Any, with_data: bool = True) -> Iterator[tuple[nn.Cell, list[Tensor]]]:
    """A recording's Source as a Cell for the front end, with tensors like its arguments."""
    module = types.ModuleType(f"recording{next(_numbers)}")
    parameters = source.parameters if with_data else list(map(_without_data, source.parameters))
    names = [parameter.name for parameter in parameters]
    standing_for = dict(zip(map(id, source.parameters), parameters, strict=True))
    with (
        taking_turns(),
        without_merged_reads(),
        _without_checks_of_sizes(source),
        tempfile.NamedTemporaryFile("w", suffix=".py") as file,
    ):
        print(source.text, file=file, flush=True)  # the parser reads a file
        known = {
            key: Tensor(x.data, x.dtype) if isinstance(x, Value) else standing_for.get(id(x), x)
            for key, x in source.names.items()
        }
        vars(module).update(known, __file__=file.name, Cell=nn.Cell, value_and_grad=mindspore.value_and_grad)
        vars(module)["zeros_like"] = ops.zeros_like
        try:
            sys.modules[module.__name__] = module
            for k, parameter in enumerate(parameters):  # a graph tells them apart by name
                parameter.name = str(k)
            exec(compile(source.text, file.name, "exec"), vars(module))
            yield module.Program(), [Tensor(shape=x.shape, dtype=x.dtype, init=Zero()) for x in source.inputs]
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            _pynative_executor.clear_res()
            lines = re.findall(rf"{re.escape(file.name)}:(\d+)", str(error))
            places = [place for line in lines if (place := source.places[int(line) - 1])]
            place = places[-1] if places else source.place_of(re.findall(r"\w+", brief(error))) or Place(())
            raise place.refusal(f"MindSpore cannot compile this: {brief(error)}") from None
        finally:
            del sys.modules[module.__name__]
            linecache.cache.pop(file.name, None)
            for parameter, name in zip(parameters, names, strict=True):
                parameter.name = name


def export(source: Any) -> Any:
    """A recording as MindIR, with its gradients worked out. A Parameter's name is its place in the Source.

    `mindspore.export` would copy every Parameter into the model, however large.
    """
    config, executor = JitConfig(jit_syntax_level="STRICT").jit_config_dict, _cell_graph_executor
    # Stand-ins, since MindSpore may keep a graph, and the Parameters that it has read.
    with _loaded(source, with_data=False) as (cell, arguments):
        graph_id, _ = executor.compile(
            cell, *arguments, phase="export.mindir", do_convert=False, jit_config_dict=config
        )
        try:
            return ModelProto.FromString(
                executor._get_func_graph_proto(cell, graph_id, "mind_ir", False, True)
            )
        finally:
            executor.del_net_res(cell, cell.compile_cache)


class GraphExecutable:
    """A recording as `mindspore.jit` would run it, but compiled now."""

    _is_any_running = False

    def __init__(self, source: Any) -> None:
        self._source = source
        self._compile()

    def _compile(self) -> None:
        self._has_failed = False
        config = JitConfig(jit_level="O0", jit_syntax_level="LAX", backend="", options="{}")  # as `jit` has
        with _loaded(self._source) as (self._cell, arguments):
            self._executor = _JitExecutor(
                type(self._cell).construct, time.time_ns(), None, self._cell, config
            )
            # `jit`'s own executor runs a graph on another thread, while the caller spins on a second core.
            self._executor._graph_executor = GraphExecutor_.get_instance()
            self._graph_id = self._executor.compile("construct", *arguments)

    def __call__(self, *arguments: Tensor) -> Any:
        with taking_turns():
            if GraphExecutable._is_any_running:
                raise UsageError(
                    "On the graph engine, a PyFunc cannot call a compiled method: it would wait for ever. "
                    "Call that method from the graph itself, or give its Cell the native engine."
                )
            if self._has_failed:  # MindSpore would refuse to run it again
                self.release()
                self._compile()
            inputs = self._executor._generate_run_args(arguments, {}, self._executor.sequence_modified)
            try:
                GraphExecutable._is_any_running = True
                return _convert_python_data(self._executor._graph_executor(tuple(inputs), self._graph_id))
            except Exception:
                self._has_failed = True
                raise
            finally:
                GraphExecutable._is_any_running = False

    def release(self) -> None:
        """MindSpore would keep the graph, and the memory of its Parameters, until the process ends."""
        with taking_turns():
            finish_eager_work()
            self._executor._graph_executor.del_net_res(None, {self._graph_id})
            ms_compile_cache.discard(self._graph_id)


@contextlib.contextmanager
def with_plain_sums() -> Iterator[None]:
    """Under `mindspore.jit`, `total += r` overwrites the constant that `total` began as, so that each call
    starts from the last one's sum. Inside this, `+=` is compiled as `+` is.
    """
    _parse.get_ast_augassign_namespace_symbol = _parse.get_ast_namespace_symbol
    try:
        yield
    finally:
        _parse.get_ast_augassign_namespace_symbol = _OWN_SUMS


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


def members(cell: nn.Cell) -> list[dict[str, Any]]:
    """The dicts in which a Cell keeps its own Parameters, its buffers and its children."""
    return [vars(cell)[name] for name in ("_params", "_buffers", "_cells") if name in vars(cell)]


def compiler_options() -> list[Any]:
    """The settings of this process that MindSpore's front end reads."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith(("MS_DEV", "MS_JIT")))
    options = [item for item in vars(compile_config).items() if item[0].isupper()]
    return [variables, options, mindspore.get_context("mode")]


def host_function(function_id: int) -> Callable[..., Any]:
    """The Python function of a PyFunc operator."""
    return get_pyfunc(function_id)


def finish_eager_work() -> None:
    """Wait for eager operators, which run in the background and may still write a Parameter."""
    _pynative_executor.sync()


def mark_worker_failed() -> None:
    """Leave the job without signing off, so that its scheduler ends the other workers."""
    set_cluster_exit_with_exception()
