"""Compiles a program's CUDA for a card. That needs no card, and no driver."""

from importlib import resources
from typing import Any

from msrl.engine.cuda.driver import EXTRA
from msrl.engine.errors import CardError, NativeUnavailable

# Denormals are flushed, as on a CPU. No option here lets the compiler reorder sums or round less well.
# NVRTC would ask the driver for a cache, and crash on the emulated one. The engine has a cache of its own.
_OPTIONS = ["--std=c++17", "--ftz=true", "--disable-warnings", "--no-cache"]
_PLATFORM = resources.files(__package__).joinpath("platform.h")


def _bindings() -> tuple[Any, list[str]]:
    """NVRTC, and the options that find CUDA's headers."""
    try:
        from cuda.bindings import nvrtc
        from cuda.pathfinder import find_nvidia_header_directory

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise CardError(f"The native engine needs NVRTC for a GPU, from the extra 'cuda'. {EXTRA}") from error
    folders = [find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    if None in folders:
        raise CardError(f"The native engine needs CUDA's headers for a GPU, from the extra 'cuda'. {EXTRA}")
    return nvrtc, [f"--include-path={folder}" for folder in folders]


def identity(capability: int) -> list[Any]:
    """All that a build depends on, beside its source."""
    return [_bindings()[0].nvrtcVersion()[1:], _OPTIONS, _PLATFORM.read_bytes(), capability]


def compile_for(capability: int, source: str, product: str = "CUBIN") -> bytes:
    """Machine code for cards of that compute capability, such as 90. Or the "PTX" that it is made from."""
    nvrtc, includes = _bindings()
    options = [option.encode() for option in (*_OPTIONS, *includes, f"--gpu-architecture=sm_{capability}")]
    _, program = nvrtc.nvrtcCreateProgram(
        source.encode(), b"program.cu", 1, [_PLATFORM.read_bytes()], [b"platform.h"]
    )

    def fetched(name: str) -> bytes:
        content = bytearray(getattr(nvrtc, f"nvrtcGet{name}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{name}")(program, content)
        return bytes(content)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            lines = fetched("ProgramLog").decode(errors="replace").splitlines()
            reason = next((line for line in lines if "error" in line), status.name)
            raise NativeUnavailable(f"NVRTC failed for sm_{capability}: {reason}")
        return fetched(product)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
