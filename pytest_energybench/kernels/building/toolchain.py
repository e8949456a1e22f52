"""The programs that a build needs. One that is missing is a reason to skip, with what to install."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from pytest_energybench.errors import MissingExtraError, SkipError
from pytest_energybench.kernels.building.languages import is_installed

_USUAL_NVCC = "/usr/local/cuda/bin/nvcc"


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
