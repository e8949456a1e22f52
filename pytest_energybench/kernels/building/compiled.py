"""From a Solution in C++ or CUDA to its function. Imported when the first one is met."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from pytest_energybench.device import compute_capability
from pytest_energybench.errors import EnergybenchError
from pytest_energybench.kernels.building import bindings, languages
from pytest_energybench.kernels.building.cache import BuildCache, BuildError
from pytest_energybench.kernels.building.recipe import Recipe, recipe_for
from pytest_energybench.kernels.building.toolchain import Toolchain
from pytest_energybench.kernels.formats.solution import Solution

_HOW_TO_EXPORT = {
    "torch": '`m.def("{0}", &{0})` in PYBIND11_MODULE(TORCH_EXTENSION_NAME, m)',
    "tvm-ffi": "`TVM_FFI_DLL_EXPORT_TYPED_FUNC({0}, {0})`",
}


class Compiled:
    """The builds of one run. Each Solution is tried once, however many entries it has."""

    def __init__(self, cache: BuildCache) -> None:
        self._tools, self._cache = Toolchain(), cache
        self._outcomes: dict[Path, tuple[Path, Recipe] | EnergybenchError] = {}

    def build(self, solution: Solution, device: torch.device) -> tuple[Path, Recipe] | EnergybenchError:
        """Its library and how that was made, or why there is none."""
        if solution.path not in self._outcomes:
            try:
                languages.check_can_run(solution, device.type == "cpu")
                capability = compute_capability(device) if languages.uses_cuda(solution) else None
                recipe = recipe_for(solution, self._tools, capability)
                library = self._cache.library(solution.name, recipe, self._tools.search_path)
                self._outcomes[solution.path] = library, recipe
            except BuildError as error:
                self._outcomes[solution.path] = solution.error(str(error))
            except EnergybenchError as error:
                self._outcomes[solution.path] = error
        return self._outcomes[solution.path]

    def function(self, solution: Solution, device: torch.device) -> Callable[..., Any]:
        if isinstance(outcome := self.build(solution, device), EnergybenchError):
            raise type(outcome)(*outcome.args)  # a new one, or it would keep the frames of every item
        (library, recipe), name = outcome, solution.entry_point[1]
        try:
            function = bindings.function_in(library, recipe, name)
        except BuildError as error:
            raise solution.error(str(error)) from None
        if function is None:
            way_out = f"Correct the name, or add {_HOW_TO_EXPORT[recipe.binding].format(name)}."
            raise solution.error(f"its library exports no function {name!r}. {way_out}", "spec", "entry_point")
        return function
