"""All that decides what a Solution compiles to: its sources, its binding, the flags and the tools."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import platform
import re
from pathlib import Path

from pytest_energybench.errors import SkipError, suggestion
from pytest_energybench.kernels.building import cuda_libraries
from pytest_energybench.kernels.building.toolchain import Toolchain, Toolkit, binding_version
from pytest_energybench.kernels.formats.solution import CompileOptions, Solution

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


@dataclasses.dataclass
class Recipe:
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


def recipe_for(solution: Solution, tools: Toolchain, capability: tuple[int, int] | None) -> Recipe:
    """`capability` is that of the GPU to build for, or None for plain C++."""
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
    recipe = Recipe(binding, solution.files, units, *flags, environment, versions)
    if capability:
        _add_architecture(recipe, tools.toolkit, *capability)
        _add_libraries(recipe, solution, tools.toolkit.home)
    return recipe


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


def _add_architecture(recipe: Recipe, toolkit: Toolkit, major: int, minor: int) -> None:
    if f"{major}{minor}" not in toolkit.architectures:
        raise SkipError(
            f"the nvcc in {toolkit.home} cannot compile for this GPU, which is sm_{major}{minor}. "
            "Install a CUDA Toolkit that can, and set CUDA_HOME."
        )
    suffix = "a" * (major >= _FIRST_WITH_OWN_INSTRUCTIONS)
    recipe.architecture = f"sm_{major}{minor}{suffix}"
    recipe.versions["nvcc"] = toolkit.version
    recipe.environment["CUDA_HOME"] = str(toolkit.home)
    if recipe.binding == "tvm-ffi":
        recipe.environment["TVM_FFI_CUDA_ARCH_LIST"] = f"{major}.{minor}{suffix}"
    elif not any(map(_NAMES_AN_ARCHITECTURE.search, recipe.cuda_cflags)):
        recipe.cuda_cflags.insert(0, f"-gencode=arch=compute_{major}{minor}{suffix},code={recipe.architecture}")


def _add_libraries(recipe: Recipe, solution: Solution, toolkit: Path) -> None:
    headers, links = cuda_libraries.header_folders(toolkit), cuda_libraries.shared_objects(toolkit)
    needed = cuda_libraries.needed_by(solution, headers)
    recipe.versions |= needed
    recipe.links = {name: str(file) for name, file in links.items()}
    recipe.ld_flags += [f"-l{name}" for name in ("cudart", "cuda", "cublas", "cublasLt") if name in links]
    recipe.ld_flags += ["-lcudnn"] * ("cuDNN" in needed)
    # As variables, since flags would come before the toolkit's own folders, and would need quoting.
    libraries = sorted({file.parent for name, file in links.items() if name != "cuda"})
    for name, folders in {"CPLUS_INCLUDE_PATH": headers, "LD_RUN_PATH": libraries}.items():
        recipe.environment[name] = os.pathsep.join(filter(None, [recipe.environment.get(name), *map(str, folders)]))
