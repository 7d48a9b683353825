"""What MindSpore's wheel says that an Ascend card runs."""

import functools
import json
import re
from collections import defaultdict
from pathlib import Path

import mindspore as ms
import pytest
from mindspore import ops

WHEEL = Path(ms.__file__).parent


def docstring(name):
    """With that of the function which it refers to, and without the examples."""
    found = getattr(ops, name, None) or getattr(ops.auto_generate, name, None)
    text = ((found and found.__doc__) or "").partition("Examples:")[0]
    referred = re.search(r"Refer to :func:`mindspore\.ops\.(\w+)`", text)
    return text + (docstring(referred[1]) if referred else "")


def documented(name):
    line = re.search(r"Supported Platforms:\s*(.*)", docstring(name))
    return set(re.findall(r"``(\w+)``", line[1])) if line else set()


@functools.cache
def kernels():
    """The operators that the plugin has a graph kernel class for, or an adapter to one of CANN's."""
    plugin = WHEEL / "lib" / "plugin" / "libmindspore_ops_ascend.so"
    if not plugin.exists():
        pytest.skip("this build of MindSpore has no Ascend plugin to read")
    symbols = (
        rb"6kernel(?!7pyboost)[a-z_0-9]*\d([A-Z]\w*?)(?:Ascend|AscendKernelMod|AclnnKernelMod)E",
        rb"\dAclnn([A-Z]\w*?)KernelMod",
    )
    names = {name.decode() for symbol in symbols for name in re.findall(symbol, plugin.read_bytes())}
    for header in (WHEEL / "include").rglob("*_declare.h"):
        names.update(re.findall(r"DECLARE_OP_ADAPTER\((\w+)\)", header.read_text()))
    return names


@functools.cache
def registered():
    """The dtypes of each kernel for the card's own CPU, which takes what its matrix cores do not."""
    dtypes = defaultdict(set)
    for line in (WHEEL / "config" / "op_info.config").read_text().splitlines():
        if '"AiCPU"' in line:
            kernel = json.loads(line)
            dtypes[kernel["op_name"]] |= {each[0] for row in kernel["dtype_format"] for each in row if each}
    return dtypes


def has_operator(name):
    return name in kernels() or bool(registered()[name]) or "Ascend" in documented(name)


def has_dtype(name, dtype):
    """float32 is taken for granted, as is bool for the result of a comparison."""
    if dtype == "float32" or (dtype == "bool" and name in ("EqScalar", "LessScalar")):
        return True
    return dtype in registered()[name] or bool(re.search(rf"\b{dtype}\b", docstring(name)))
