"""All that decides what a Solution compiles to: its sources, its binding, the flags, the tools and CUDA's libraries."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import importlib
import importlib.util
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

from pytest_energybench.errors import MissingExtraError, SkipError, suggestion
from pytest_energybench.kernels.building.sources import is_installed
from pytest_energybench.kernels.formats.solution import CompileOptions, Solution

_USUAL_NVCC = "/usr/local/cuda/bin/nvcc"

_EXPORTS_BY_BINDING = {"torch": "PYBIND11_MODULE", "tvm-ffi": "TVM_FFI_DLL_EXPORT"}
_COMPILED_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c")
_READ_BY_COMPILERS = (
    *("CC", "CXX", "CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "LD_RUN_PATH"),
    *("NVCC_CCBIN", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"),
)
# Each binding asks for C++17 at least, and a newer torch for more than a Solution's author had to.
_OLD_STANDARDS = {f"{dashes}std=c++{year}" for dashes in ("-", "--") for year in (11, 14, 17)}
_NAMES_AN_ARCHITECTURE = re.compile(r"(^|\s)(-arch|-gencode|--gpu-architecture|--generate-code)\b")
_FIRST_WITH_OWN_INSTRUCTIONS = 9  # from Hopper on, a GPU's newest instructions need the target with an `a`


@dataclasses.dataclass(frozen=True)
class Toolkit:
    home: Path
    version: str
    architectures: frozenset[str]
    """Those that its nvcc compiles for, such as "90"."""


class Toolchain:
    """Finds each program when it is first needed."""

    @functools.cached_property
    def search_path(self) -> str:
        """PATH, with ninja on it. pip puts that beside Python, which is on PATH only in an activated environment."""
        path = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
        if not shutil.which("ninja", path=path):
            raise _lacking("ninja")
        return path

    @functools.cached_property
    def compiler_version(self) -> str:
        compiler = os.environ.get("CXX", "c++")
        if not (version := _output(*shlex.split(compiler), "--version")):
            raise SkipError(f"it needs a C++ compiler, and `{compiler}` does not run. Install g++, or set CXX.")
        return version

    @functools.cached_property
    def toolkit(self) -> Toolkit:
        home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
        nvcc = f"{home}/bin/nvcc" if home else os.path.realpath(shutil.which("nvcc") or _USUAL_NVCC)
        # The nvcc on PATH may be a script far from its toolkit, so it is asked where it lives.
        if not (here := re.search(r"_HERE_=(.+)", _output(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull))):
            raise SkipError(f"it needs nvcc, and {nvcc} does not run. Install the CUDA Toolkit, or set CUDA_HOME.")
        architectures = frozenset(re.findall(r"compute_(\d+)", _output(nvcc, "--list-gpu-arch")))
        return Toolkit(Path(home) if home else Path(here[1]).parent, _output(nvcc, "--version"), architectures)


def binding_version(binding: str) -> str:
    """What a library of this binding is tied to."""
    if binding == "tvm-ffi":
        if not is_installed("tvm_ffi"):
            raise _lacking("apache-tvm-ffi")
        # Imported now, since beside an older torch its first import compiles an adapter.
        return str(importlib.import_module("tvm_ffi").__version__)
    if not is_installed("setuptools"):
        raise _lacking("setuptools")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise SkipError("the torch binding needs Python's headers. Install them: python3-dev on Debian.")
    torch = importlib.import_module("torch")
    return f"{torch.__version__} {torch.version.git_version} {torch.version.cuda} {sys.version}"


def _lacking(package: str) -> SkipError:
    return SkipError(str(MissingExtraError("its build", package, "compiled")))


def _output(*command: str) -> str:
    """What a program prints. Empty if it cannot be run, or fails."""
    try:
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, errors="replace")
    except (OSError, subprocess.CalledProcessError):
        return ""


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


@dataclasses.dataclass
class BuildPlan:
    binding: str
    files: dict[str, str]
    units: list[str]
    """The files that are compiled. The rest are only included."""
    cflags: list[str]
    cuda_cflags: list[str]
    ld_flags: list[str]
    environment: dict[str, str]
    versions: dict[str, str]
    architecture: str | None = None
    """The GPU's, such as "sm_90a". None without CUDA."""
    links: dict[str, str] = dataclasses.field(default_factory=dict)
    """The file for each name that `-l` may take."""

    @property
    def key(self) -> str:
        """The name of its build in the cache. A new driver changes only `links`, and needs no new build."""
        deciding = dataclasses.asdict(self) | {"links": None}
        return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:24]


def plan_for(solution: Solution, tools: Toolchain, capability: tuple[int, int] | None) -> BuildPlan:
    """Plan a Solution's build. `capability` is that of the GPU to build for, or None for plain C++."""
    binding = _binding(solution)
    if not (units := [path for path in solution.files if path.endswith(_COMPILED_SUFFIXES)]):
        raise solution.error(f"there is nothing to compile. Add a {', '.join(_COMPILED_SUFFIXES)} file.", "sources")
    options = solution.spec.compile_options or CompileOptions(cuda_cflags=[])
    cuda_cflags = options.cuda_cflags if capability else []
    flags = _without_old_standard(options.cflags), _without_old_standard(cuda_cflags), [*options.ld_flags]
    versions = {
        "c++": tools.compiler_version,
        binding: binding_version(binding),
        # Hosts may share a cache, and -march=native builds for this one's processor.
        "host": platform.node() if "native" in str(flags) else " ".join([platform.machine(), *platform.libc_ver()]),
    }
    environment = {name: os.environ[name] for name in _READ_BY_COMPILERS if name in os.environ}
    plan = BuildPlan(binding, solution.files, units, *flags, environment, versions)
    if capability:
        _add_architecture(plan, tools.toolkit, *capability)
        _add_libraries(plan, solution, tools.toolkit.home)
    return plan


def _without_old_standard(flags: list[str]) -> list[str]:
    return [flag for flag in flags if flag not in _OLD_STANDARDS]


def _binding(solution: Solution) -> str:
    if stated := solution.spec.binding:
        if (binding := stated.replace("_", "-")) not in _EXPORTS_BY_BINDING:
            problem = f"{stated!r} is no binding. {suggestion(stated, _EXPORTS_BY_BINDING)}"
            raise solution.error(problem, "spec", "binding")
        return binding
    code = "".join(solution.files.values())
    used = [binding for binding, macro in _EXPORTS_BY_BINDING.items() if macro in code]
    formats_own = "torch" if solution.spec.languages else "tvm-ffi"  # SOL-ExecBench's, or FlashInfer-Bench's
    return used[0] if len(used) == 1 else formats_own


def _add_architecture(plan: BuildPlan, toolkit: Toolkit, major: int, minor: int) -> None:
    if f"{major}{minor}" not in toolkit.architectures:
        raise SkipError(
            f"the nvcc in {toolkit.home} cannot compile for this GPU, which is sm_{major}{minor}. "
            "Install a CUDA Toolkit that can, and set CUDA_HOME."
        )
    suffix = "a" if major >= _FIRST_WITH_OWN_INSTRUCTIONS else ""
    plan.architecture = f"sm_{major}{minor}{suffix}"
    plan.versions["nvcc"] = toolkit.version
    plan.environment["CUDA_HOME"] = str(toolkit.home)
    if plan.binding == "tvm-ffi":
        plan.environment["TVM_FFI_CUDA_ARCH_LIST"] = f"{major}.{minor}{suffix}"
    elif not any(map(_NAMES_AN_ARCHITECTURE.search, plan.cuda_cflags)):
        plan.cuda_cflags.insert(0, f"-gencode=arch=compute_{major}{minor}{suffix},code={plan.architecture}")


def _add_libraries(plan: BuildPlan, solution: Solution, toolkit: Path) -> None:
    headers, links = header_folders(toolkit), shared_objects(toolkit)
    needed = needed_by(solution, headers)
    plan.versions |= needed
    plan.links = {name: str(file) for name, file in links.items()}
    plan.ld_flags += [f"-l{name}" for name in ("cudart", "cuda", "cublas", "cublasLt") if name in links]
    plan.ld_flags += ["-lcudnn"] if "cuDNN" in needed else []
    # As variables, since flags would come before the toolkit's own folders, and would need quoting.
    libraries = sorted({file.parent for name, file in links.items() if name != "cuda"})
    for name, folders in {"CPLUS_INCLUDE_PATH": headers, "LD_RUN_PATH": libraries}.items():
        plan.environment[name] = os.pathsep.join(filter(None, [plan.environment.get(name), *map(str, folders)]))
