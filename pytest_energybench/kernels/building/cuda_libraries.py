"""Where the headers and libraries of CUDA, cuBLAS, cuDNN and CUTLASS are: in the toolkit, or in pip's packages."""

from __future__ import annotations

import importlib.util
import os
import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

from pytest_energybench.errors import SkipError
from pytest_energybench.kernels.formats.solution import Solution


class _Library(NamedTuple):
    included_as: str
    """A pattern for the start of its headers' names."""
    version_header: str
    way_out: str


_LIBRARIES = {
    "cuBLAS": _Library("cublas", "cublas_api.h", "Install the whole CUDA Toolkit"),
    "cuDNN": _Library("cudnn", "cudnn_version.h", "Install cuDNN, and set CUDNN_HOME to its folder"),
    "CUTLASS": _Library(
        "cutlass/|cute/", "cutlass/version.h", "Run `pip install nvidia-cutlass`, or set CUTLASS_DIR to a clone"
    ),
}
_SYSTEM_HEADERS = ("/usr/local/include", "/usr/include", f"/usr/include/{sysconfig.get_config_var('MULTIARCH')}")


def header_folders(toolkit: Path) -> list[Path]:
    """Those to search after the toolkit's own."""
    named = os.environ.get("CUTLASS_DIR")
    cutlass = [Path(named)] if named else [Path("/usr/local/cutlass"), *_in_package("cutlass_library", "source")]
    return _existing([*_roots(toolkit), *cutlass, *(root / "tools/util" for root in cutlass)], "include")


def needed_by(solution: Solution, folders: Iterable[Path]) -> dict[str, str]:
    """The libraries that it names or includes, each with the header that gives its version."""
    listed = (os.environ.get(name, "").split(os.pathsep) for name in ("CPATH", "CPLUS_INCLUDE_PATH"))
    searched = [*folders, *(Path(folder) for some in (*listed, _SYSTEM_HEADERS) for folder in some if folder)]
    named = " ".join([*solution.languages, *solution.spec.dependencies]).lower()
    code, found = "\n".join(solution.files.values()), {}
    for name, library in _LIBRARIES.items():
        if name.lower() in named or re.search(rf"^\s*#\s*include\s*<({library.included_as})", code, re.MULTILINE):
            if not (headers := [path for folder in searched if (path := folder / library.version_header).is_file()]):
                raise SkipError(f"it needs the headers of {name}. {library.way_out}.")
            found[name] = headers[0].read_text(errors="replace")
    return found


def shared_objects(toolkit: Path) -> dict[str, Path]:
    """The libraries, by the name that `-l` takes.

    pip's packages and a container's driver have only numbered files, such as libcudnn.so.9, which `-l` passes over.
    """
    files = [file for folder in _existing(_roots(toolkit), "lib64", "lib") for file in sorted(folder.glob("lib*.so*"))]
    files += [Path(mapped.path) for mapped in psutil.Process().memory_maps() if "/libcuda.so" in mapped.path]
    return {file.name.removeprefix("lib").partition(".so")[0]: file for file in reversed(files)}


def _roots(toolkit: Path) -> list[Path]:
    """The folders that may hold `include` and `lib`, best first. torch's CUDA build brings the packages in `nvidia`."""
    cudnn = os.environ.get("CUDNN_HOME") or os.environ.get("CUDNN_PATH")
    return [toolkit, *sorted(toolkit.glob("targets/*")), *([Path(cudnn)] if cudnn else []), *_in_package("nvidia", "*")]


def _in_package(name: str, pattern: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    folders = (spec and spec.submodule_search_locations) or []
    return [path for folder in folders for path in sorted(Path(folder).glob(pattern))]


def _existing(roots: Iterable[Path], *names: str) -> list[Path]:
    # The compiler knows /usr. Naming it would put it before the C++ library's own headers.
    folders = ((root / name).resolve() for root in roots for name in names if root != Path("/usr"))
    return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]
