"""Runs a command with MindSpore's real GPU plugin, over CUDA libraries that compute nothing.

    python tests/devices/mock_cuda.py python -m msrl doctor --device GPU

Choosing kernels, checking shapes and dtypes, copying memory and launching are the plugin's own. So this finds
crashes, and says nothing of results. It needs Linux, gcc and nm.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PLUGINS = Path(importlib.util.find_spec("mindspore").origin).parent / "lib" / "plugin"
PLUGIN, KERNELS = PLUGINS / "libmindspore_gpu.so.11.6", PLUGINS / "gpu" / "libcuda_ops.so.11"
DRIVER = "libcuda.so.1"
# The plugin and its kernels are linked with these, whether or not they call them.
LINKED = ["libcublas.so.11", "libcurand.so.10", "libcudnn.so.8", "libcusolver.so.11", "libcufft.so.10"]
LINKED += ["libcusparse.so.11"]
HEADERS = "#include <stdlib.h>\n#include <string.h>\n#include <sys/mman.h>\n"

# Device memory is the host's. A function that is not described here returns 0, for success.
# No kernel writes its result, so copies to the host (kind 2) make up what loops need to run and to end:
# a condition is true at random, and a lone int32 is 1. As a float32 that is all but 0.
COPY = (
    "(char *to, char *from, size_t n, int kind)",
    "static unsigned seed; memmove(to, from, n);"
    "if (kind == 2 && n == 1) *to = rand_r(&seed) >> 8 & 1;"
    "if (kind == 2 && n == 4) *(int *)to = 1;",
)
FILL = "(void *to, int value, size_t n)", "memset(to, value, n);"
FUNCTIONS = {
    "cudaMalloc": (
        "(void **p, size_t n)",
        "*p = mmap(0, n + 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);",
    ),
    "cudaHostAlloc": ("(void **p, size_t n)", "*p = calloc(1, n + 1);"),
    "cudaMemGetInfo": ("(size_t *left, size_t *all)", "*left = *all = 8ul << 30;"),
    "cudaMemcpy": COPY,
    "cudaMemcpyAsync": COPY,
    "cudaMemset": FILL,
    "cudaMemsetAsync": FILL,
    "cudaGetDeviceCount": ("(int *n)", "*n = 1;"),
    "cudaGetDeviceProperties": (  # an A100 with 8 GB, at the offsets of CUDA 11's cudaDeviceProp
        "(char *p)",
        'memset(p, 0, 712); strcpy(p, "mock"); size_t *sizes = (size_t *)p; int *i = (int *)p;'
        "sizes[36] = 8ul << 30; sizes[37] = 49152; i[76] = 65536; i[77] = 32; i[80] = i[81] = i[82] = 1024;"
        "i[83] = 64; i[84] = i[85] = i[86] = 65535; i[90] = 8; i[97] = 108;",
    ),
    "cuDeviceGetAttribute": ("(int *value, int which)", "*value = which == 75 ? 8 : 0;"),  # the major version
    "nvrtcVersion": ("(int *major, int *minor)", "*major = 11; *minor = 6;"),
}
MAKE_HANDLES = ("cudaStreamCreate", "cudaEventCreate", "cublasCreate", "cusolverDnCreate", "cusparseCreate")
MAKE_HANDLES += ("cudnnCreate",)
# These write a size to a pointer, which follows this many arguments.
GIVE_SIZES = {
    "cudnnGetTensorSizeInBytes": 1,
    "cudnnGetFilterSizeInBytes": 1,
    "cudnnGetReductionWorkspaceSize": 4,
    "cudnnGetConvolutionForwardWorkspaceSize": 6,
    "cudnnGetConvolutionBackwardDataWorkspaceSize": 6,
    "cudnnGetConvolutionBackwardFilterWorkspaceSize": 6,
}


def is_available():
    return PLUGIN.exists() and all(map(shutil.which, ("gcc", "nm")))


def symbols(library, which):
    listing = subprocess.check_output(["nm", "--dynamic", which, library], text=True)
    return [line.split()[-1] for line in listing.splitlines()]


def definition(name):
    if "GetError" in name and name != "cuGetErrorName":
        return f'const char *{name}() {{ return "mock"; }}'
    parameters, body = FUNCTIONS.get(name, ("()", ""))
    if name.startswith(MAKE_HANDLES):
        parameters, body = "(void **handle)", "*handle = calloc(1, 256);"
    elif name in GIVE_SIZES:
        skipped = "".join(f"void *a{k}, " for k in range(GIVE_SIZES[name]))
        parameters, body = f"({skipped}size_t *size)", "*size = 4;"
    return f"long {name}{parameters} {{ {body} return 0; }}"


def needed_functions():
    """What the plugin calls, by the library that should have it."""
    needed, kernels = {name: [] for name in LINKED}, set(symbols(KERNELS, "--defined-only"))
    for symbol in symbols(PLUGIN, "--undefined-only"):
        name, _, library = symbol.partition("@")
        if not library.startswith(("libcu", "libnv")):
            library = KERNELS.name if name in kernels else DRIVER if name.startswith("cu") else None
        if library:
            needed.setdefault(library, []).append(name)
    return needed


def install(home):
    """Makes a CUDA 11.6 in the folder `home`. Returns the environment variables that lead to it."""
    lib, nvcc = home / "lib64", home / "bin" / "nvcc"
    lib.mkdir()
    for library, names in needed_functions().items():
        command = ["gcc", "-w", "-shared", "-fPIC", f"-Wl,-soname,{library}", "-xc", "-", "-o", lib / library]
        if library not in (DRIVER, KERNELS.name):  # the others' symbols have the library's name as a version
            (lib / "versions").write_text(f"{library} {{ global: *; }};")
            command.append(f"-Wl,--version-script={lib / 'versions'}")
        subprocess.run(command, input=HEADERS + "\n".join(map(definition, names)), text=True, check=True)
    # MindSpore reads versions from these two names, and from nvcc.
    shutil.copy(lib / "libcudart.so.11.0", lib / "libcudart.so.11.6.55")
    shutil.copy(lib / "libcudnn.so.8", lib / "libcudnn.so.8.5.0")
    nvcc.parent.mkdir()
    nvcc.write_text('#!/bin/sh\necho "Cuda compilation tools, release 11.6, V11.6.55"\n')
    nvcc.chmod(0o755)
    return {
        "CUDA_HOME": str(home),
        "LD_LIBRARY_PATH": str(lib),
        "LD_PRELOAD": str(lib / KERNELS.name),
        "MS_DISABLE_KERNEL_BACKOFF": "1",  # or what has no GPU kernel would quietly run on the CPU
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | install(Path(folder))))
