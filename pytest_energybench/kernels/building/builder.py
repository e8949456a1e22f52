"""A script that builds the plan on its standard input in the current folder, tries to load it, and lists its headers.

It has a process of its own, since both bindings take settings from the environment, and loading may crash.
"""

from __future__ import annotations

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

MODULE = "benchmark_kernel"  # SOL-ExecBench's name for every extension, which its Solutions may spell out
SOURCES, HEADERS = "sources", "headers.json"
# All else stays private. Two Solutions would otherwise share the statics of inline functions of one name.
_EXPORTS = "{ global: PyInit_*; __tvm_ffi_*; local: *; };"
_WITH_SIGNATURES = "-DTVM_FFI_DLL_EXPORT_INCLUDE_METADATA=1"


def build(plan: dict[str, Any]) -> None:
    here = Path.cwd()
    for name, file in plan["links"].items():
        (here / f"lib{name}.so").symlink_to(file)
    (here / "exports.map").write_text(_EXPORTS)
    units = [str(here / SOURCES / unit) for unit in plan["units"]]
    added = [_WITH_SIGNATURES] if plan["binding"] == "tvm-ffi" else []
    arguments: dict[str, Any] = {
        "extra_cflags": [*added, *plan["cflags"]],
        "extra_cuda_cflags": [*added, *plan["cuda_cflags"]],
        "extra_ldflags": [
            *plan["ld_flags"],
            "-L.",
            *(["-Wl,--version-script=exports.map"] if sys.platform == "linux" else []),
        ],
        "extra_include_paths": [str(here / SOURCES)],
        "build_directory": str(here),
    }
    if plan["binding"] == "torch":
        from torch.utils import cpp_extension

        cpp_extension.load(MODULE, units, with_cuda=bool(plan["architecture"]), **arguments)
    else:
        sys.modules["torch"] = None  # type: ignore[assignment] # TVM-FFI would spend seconds on importing it
        import tvm_ffi.cpp

        kernels = [unit for unit in units if unit.endswith(".cu")]
        others = [unit for unit in units if unit not in kernels]
        ctypes.CDLL(tvm_ffi.cpp.build(MODULE, cpp_files=others, cuda_files=kernels, **arguments), os.RTLD_NOW)
    (here / HEADERS).write_text(json.dumps(_headers_read(here)))


def _headers_read(here: Path) -> list[str]:
    """All that the compilers read from outside this folder, by their own lists.

    Both bindings ask the C++ compiler to leave out system headers, and CPLUS_INCLUDE_PATH makes any header one. So its
    commands are run again, to preprocess only.
    """

    def ninja(*arguments: str) -> list[str]:
        output = subprocess.check_output(["ninja", "-f", "headers.ninja", *arguments], cwd=here)
        return os.fsdecode(output).splitlines()

    (here / "headers.ninja").write_bytes((here / "build.ninja").read_bytes().replace(b" -MMD ", b" -M "))
    objects = [target for line in ninja("-t", "targets", "all") if (target := line.rpartition(": ")[0]).endswith(".o")]
    ninja(*objects)
    paths = {here / line.strip() for line in ninja("-t", "deps") if line.startswith("    ")}
    return sorted(str(path) for path in paths if here not in path.resolve().parents)


if __name__ == "__main__":
    try:
        build(json.load(sys.stdin))
    except Exception as error:
        sys.exit(str(error))
