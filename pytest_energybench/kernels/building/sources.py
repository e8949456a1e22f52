"""The code in a Definition or a Solution: what its language needs, and importing it.

It is trusted, as a conftest.py is: nothing here confines it.
"""

from __future__ import annotations

import ast
import contextlib
import hashlib
import importlib
import importlib.util
import os
import re
import sys
import traceback
import types
from collections.abc import Iterator, Mapping
from pathlib import Path

from pytest_energybench.errors import SkipError, suggestion
from pytest_energybench.kernels.formats.solution import Solution

_NEVER_HIDDEN = {*sys.stdlib_module_names, "numpy", "torch", "triton"}
_ASKS_FOR_CUDA = re.compile(r"\.is_cuda\b|\bcuda\.(is_available|device_count)\(|\.type [!=]= 'cuda'")
_STARTS_A_GPU = ("torch.cuda", "triton.runtime.driver", "triton.backends")  # modules that fail where there is none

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


def triton_is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on")


def write(sources: Mapping[str, str], folder: Path) -> None:
    for path, content in sources.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(content.lstrip("\ufeff"), encoding="utf-8", errors="replace", newline="")


@contextlib.contextmanager
def imported(
    sources: Mapping[str, str], file: str, origin: str, scratch: Path, on_cpu: bool
) -> Iterator[types.ModuleType]:
    """The module in `file`. While the context lasts, the sources import each other by relative or plain names,
    and an error of theirs that means only that this machine lacks something becomes a SkipError."""
    package = "energybench_" + hashlib.sha256(ascii(sorted(sources.items())).encode()).hexdigest()[:16]
    folder = scratch / package
    if not folder.exists():  # on disk, because Triton and tracebacks read the source
        write(sources, folder)
    roots = list(dict.fromkeys([(folder / file).parent, folder]))
    own = {child.stem for root in roots for child in root.iterdir() if child.is_dir() or child.suffix == ".py"}
    own = {package, *own} - _NEVER_HIDDEN
    hidden = _unloaded(own)
    sys.path[:0] = added = list(map(str, roots))
    try:
        parent = sys.modules[package] = types.ModuleType(package)
        parent.__path__ = [str(folder)]
        yield importlib.import_module(f"{package}.{file.removesuffix('.py').replace('/', '.')}")
    except Exception as error:
        if _passed_through(error, folder):
            if lack := _what_is_lacking(error, own, on_cpu):
                raise SkipError(lack) from None
            hint = " It must import what it uses." if isinstance(error, NameError) else ""
            error.add_note(f"The code in {folder} is a copy of {origin}.{hint}")
        raise
    finally:
        sys.path[:] = [entry for entry in sys.path if entry not in added]
        _unloaded(own)
        sys.modules.update(hidden)


def _unloaded(packages: set[str]) -> dict[str, types.ModuleType]:
    """Take these packages' modules out of `sys.modules`, and return them.

    Two solutions may each have a utils.py, and so may the user's project.
    """
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}


def _passed_through(error: BaseException, folder: Path) -> bool:
    step = error.__traceback__
    while step and not step.tb_frame.f_code.co_filename.startswith(str(folder)):
        step = step.tb_next
    return step is not None


def _what_is_lacking(error: Exception, own: set[str], on_cpu: bool) -> str | None:
    if isinstance(error, ModuleNotFoundError) and error.name and error.name.partition(".")[0] not in own:
        return f"its code imports {error.name}, which is not installed."
    if on_cpu and _is_for_want_of_a_gpu(error):
        said = str(error).partition("\n")[0]
        return f"its code needs a GPU, and the device is the CPU: {said or type(error).__name__}"
    return None


def _is_for_want_of_a_gpu(error: Exception) -> bool:
    """Whether it was raised in starting CUDA, or by the code's own test for CUDA. Its words prove nothing."""
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    if not isinstance(error, RuntimeError | AssertionError | ValueError | TypeError | OSError):
        return False
    if str(frame.f_globals.get("__name__")).startswith(_STARTS_A_GPU):
        return not isinstance(error, TypeError)
    tests: list[ast.expr] = []
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(Path(frame.f_code.co_filename).read_bytes())):
            guarded = [*node.body, *node.orelse] if isinstance(node, ast.If) else [node]
            raises = (one for one in guarded if isinstance(one, ast.Raise if isinstance(node, ast.If) else ast.Assert))
            if isinstance(node, ast.If | ast.Assert) and any(
                one.lineno <= line <= (one.end_lineno or 0) for one in raises
            ):
                tests.append(node.test)
    return any(_ASKS_FOR_CUDA.search(ast.unparse(test)) for test in tests)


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
            way_out = " To check it, set TRITON_INTERPRET=1." if language == "triton" else ""
            raise SkipError(f"{solution.name} is in {name}, which needs a GPU.{way_out}")


def is_installed(module: str) -> bool:
    parent = module.rpartition(".")[0]
    return (not parent or is_installed(parent)) and importlib.util.find_spec(module) is not None


def _is_native(solution: Solution) -> bool:
    return bool((_CPP | _CUDA) & {*solution.languages})


def _targets(solution: Solution) -> set[str]:
    return {target.strip().lower() for target in solution.spec.target_hardware}
