"""What each language of a Solution needs, and whether its sources are imported or compiled."""

from __future__ import annotations

import importlib.util

from pytest_energybench.errors import SkipError, suggestion
from pytest_energybench.kernels.building.sources import triton_is_interpreted
from pytest_energybench.kernels.formats.solution import Solution

_PYTHON = {"python", "pytorch", "torch"}
_CPP = {"cpp", "c++"}
_CUDA = {"cuda", "cuda_cpp", "cublas", "cudnn", "cutlass"}
# Python that drives a GPU: its name, its module, and the package that has it.
_EMBEDDED = {
    "triton": ("Triton", "triton", "triton"),
    "cute_dsl": ("CuTe DSL", "cutlass", "nvidia-cutlass-dsl"),
    "cutile": ("cuTile", "cuda.tile", "cuda-tile"),
    "cudnn_frontend": ("cuDNN's front end", "cudnn", "nvidia-cudnn-frontend"),
    "tilelang": ("TileLang", "tilelang", "tilelang"),
}
_KNOWN = {*_PYTHON, *_CPP, *_CUDA, *_EMBEDDED}
_OWN_BUILD = "build it yourself, and declare it with @kernel."


def why_skipped(solution: Solution) -> str | None:
    """Why no machine can run it."""
    if unknown := [language for language in solution.languages if language not in _KNOWN]:
        problem = f"{solution.name} is written in {unknown[0]}, which is not run."
        return f"{problem} {suggestion(unknown[0], _KNOWN)} Or {_OWN_BUILD}"
    if solution.spec.build_steps and _is_native(solution) and not is_compiled(solution):
        return f"{solution.name} needs its `build_steps`, which are not run. Give it a binding, or {_OWN_BUILD}"
    return None


def is_compiled(solution: Solution) -> bool:
    """Whether it is ours to build. C++ or CUDA behind an entry point in Python builds itself."""
    file = solution.entry_point[0]
    return _is_native(solution) and not (file.endswith(".py") and file in solution.files)


def uses_cuda(solution: Solution) -> bool:
    has_kernels = any(path.endswith(".cu") for path in solution.files)
    return _is_native(solution) and bool(_CUDA & {*solution.languages} or has_kernels or "cuda" in _targets(solution))


def check_can_run(solution: Solution, on_cpu: bool) -> None:
    """Raise if its language needs another device, or a Python package that is not installed."""
    if uses_cuda(solution) and on_cpu:
        raise SkipError("it is in CUDA, which needs a GPU, and the device is the CPU.")
    if is_compiled(solution) and not uses_cuda(solution) and not on_cpu and _targets(solution) == {"cpu"}:
        # It would read a GPU's memory through plain pointers, which ends the process.
        raise SkipError("its `target_hardware` is the CPU. Run it with --energybench-device=cpu.")
    for language in filter(_EMBEDDED.__contains__, solution.languages):
        name, module, package = _EMBEDDED[language]
        if not is_installed(module):
            raise SkipError(f"{solution.name} needs {name}. Run `pip install {package}`.")
        if on_cpu and not (language == "triton" and triton_is_interpreted()):
            way_out = " To check it, set TRITON_INTERPRET=1." * (language == "triton")
            raise SkipError(f"{solution.name} is in {name}, which needs a GPU.{way_out}")


def is_installed(module: str) -> bool:
    parent = module.rpartition(".")[0]
    return (not parent or is_installed(parent)) and importlib.util.find_spec(module) is not None


def _is_native(solution: Solution) -> bool:
    return bool((_CPP | _CUDA) & {*solution.languages})


def _targets(solution: Solution) -> set[str]:
    return {target.strip().lower() for target in solution.spec.target_hardware}
