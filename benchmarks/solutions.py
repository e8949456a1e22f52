"""Builds published Solutions for an H100: python benchmarks/solutions.py FOLDER... [--sample N]

Every file below the folders with "solution" in its path is read. Those in C++ or CUDA, or a seeded sample of them,
are then built in an empty cache and loaded. It needs nvcc and torch's CUDA build, but no GPU, and launches nothing.
"""

from __future__ import annotations

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.kernels.building import compiled, sources
from pytest_energybench.kernels.building.build_plan import Toolchain, plan_for
from pytest_energybench.kernels.building.cache import BuildCache
from pytest_energybench.kernels.formats.solution import Solution, read_solution

HOPPER = (9, 0)


def why_unusable(solution: Solution) -> str | None:
    tools, cache = Toolchain(), BuildCache(say=lambda _: None, began_s=time.time())
    try:
        recipe = plan_for(solution, tools, HOPPER if sources.uses_cuda(solution) else None)
        library = cache.library(solution.name, recipe, tools.search_path)
        function = compiled.function_in(library, recipe, solution.entry_point[1])
    except EnergybenchError as error:
        return str(error)
    return None if function else "it does not export its entry point."


def main(folders: list[Path], sample: int | None) -> None:
    paths = [path for folder in folders for path in sorted(folder.rglob("*.json"))]
    solutions = [read_solution(path) for path in paths if "solution" in path.as_posix().lower()]
    runnable = [one for one in solutions if not sources.why_skipped(one)]
    compiled = list(filter(sources.is_compiled, runnable))
    print(f"{len(solutions)} read: {len(compiled)} are compiled, and {len(runnable) - len(compiled)} imported")
    chosen, usable = compiled if sample is None else random.Random(0).sample(compiled, sample), 0
    for solution in chosen:
        began_s = time.monotonic()
        problem = why_unusable(solution)
        usable += problem is None
        print(f"{solution.path} ({time.monotonic() - began_s:.0f} s): {problem or 'built'}", flush=True)
    print(f"{usable} of {len(chosen)} built, loaded and exported their entry point")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--sample", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache_folder:
        os.environ["XDG_CACHE_HOME"] = cache_folder
        main(options.folders, options.sample)
