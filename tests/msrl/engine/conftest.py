import importlib.util
import itertools
import sys
import textwrap

import numpy as np
import pytest

_HEADER = """
import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, mint, nn, ops
from msrl import jit
"""
_numbers = itertools.count()


@pytest.fixture
def module_from(tmp_path, monkeypatch):
    """Imports source text. MindSpore compiles only what it can read from a file."""

    def load(source):
        path = tmp_path / f"case{next(_numbers)}.py"
        path.write_text(_HEADER + textwrap.dedent(source))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, module)
        spec.loader.exec_module(module)
        return module

    return load


def _leaves(value):
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in _leaves(item)]
    return [np.array(value.asnumpy() if hasattr(value, "asnumpy") else value)]


@pytest.fixture
def compare_engines():
    """Calls `make().run(*arguments)` on both engines, and compares the results and the Parameters."""

    def compare(make, *arguments, calls=1, tolerance=2e-5):
        found = {}
        for engine in ("graph", "native"):
            cell = make()
            cell.engine = engine
            results = [_leaves(cell.run(*arguments)) for _ in range(calls)]
            found[engine] = _leaves(results) + _leaves(list(cell.get_parameters()))
        for k, (native, graph) in enumerate(zip(found["native"], found["graph"], strict=True)):
            assert (native.dtype, native.shape) == (graph.dtype, graph.shape), f"result {k}"
            if graph.dtype.kind == "f":
                scale = np.abs(graph[np.isfinite(graph)]).max(initial=1)
                np.testing.assert_allclose(native, graph, tolerance, tolerance * scale, err_msg=f"result {k}")
            else:
                np.testing.assert_array_equal(native, graph, err_msg=f"result {k}")
        return found["native"]

    return compare
