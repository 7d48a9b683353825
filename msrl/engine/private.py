"""The one module that touches MindSpore's private interfaces. Its tests say when they move."""

from collections.abc import Callable
from typing import Any

from mindspore import Parameter, Tensor, nn
from mindspore.graph._parse import compile_config
from mindspore.graph.api import _cell_graph_executor, _pynative_executor
from mindspore.train.mind_ir_pb2 import ModelProto

# By default `total += r` in a graph overwrites the constant that `total` started from, so each call
# begins where the last one ended.
compile_config.JIT_ENABLE_AUGASSIGN_INPLACE = "0"
