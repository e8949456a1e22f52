"""From a Solution's file to the function that is checked. Collection imports it, so it loads nothing heavy."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_energybench.errors import InputError
from pytest_energybench.kernels.building import sources
from pytest_energybench.kernels.calling import Implementation
from pytest_energybench.kernels.declare import Declaration
from pytest_energybench.kernels.formats.definition import Definition
from pytest_energybench.kernels.formats.solution import Solution

if TYPE_CHECKING:
    import torch


def why_skipped(solution: Solution) -> str | None:
    """Why no machine can run it."""
    return sources.unsupported_language(solution)


class Solutions:
    """Builds and loads the Solutions of one run."""

    def __init__(self, device_name: str | None, scratch: Callable[[], Path], say: Callable[[str], None]) -> None:
        """`say` shows a line of progress."""
        self._device_name, self._scratch, self._say = device_name, scratch, say

    def build(self, solution: Solution, definition: Definition | None) -> None:
        """Called for every item before any takes the sensor's lock. What goes wrong is raised by `loaded`."""

    @contextlib.contextmanager
    def loaded(
        self, name: str, solution: Solution, definition: Definition | None, device: torch.device
    ) -> Iterator[Implementation]:
        on_cpu = device.type == "cpu"
        sources.check_triton(solution, on_cpu)
        file, entry = solution.entry_point
        files = {source.path: source.content for source in solution.sources}
        with sources.imported(files, file, f"the Solution {solution.name}", self._scratch(), on_cpu) as module:
            if not callable(function := getattr(module, entry, None)):
                raise InputError(solution.name, file, f"there is no function {entry!r}. Correct the `entry_point`.")
            # With no Definition, nothing gives the order of the arguments.
            called_by = "position" if solution.definition and definition else "name"
            declaration = Declaration(mutates=tuple(solution.spec.mutates))
            yield Implementation(name, function, declaration, called_by, solution.spec.destination_passing_style)
