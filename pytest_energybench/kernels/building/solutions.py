"""From a Solution's file to the function that is checked. Collection imports it, so it loads nothing heavy."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_energybench.errors import EnergybenchError, InputError
from pytest_energybench.kernels.building import sources
from pytest_energybench.kernels.calling import Implementation
from pytest_energybench.kernels.declare import Declaration
from pytest_energybench.kernels.formats.definition import Definition
from pytest_energybench.kernels.formats.solution import Solution
from pytest_energybench.system import device as devices

if TYPE_CHECKING:
    import torch

    from pytest_energybench.kernels.building.compiled import Compiled


class Solutions:
    """Builds and loads the Solutions of one run."""

    def __init__(
        self, device_name: str | None, scratch: Callable[[], Path], say: Callable[[str], None], began_s: float
    ) -> None:
        """`say` shows a line of progress. `began_s` is when the run began, by the clock that dates files."""
        self._device_name, self._scratch, self._say = device_name, scratch, say
        self._began_s = began_s

    def build(self, solution: Solution, definition: Definition | None) -> None:
        """Build a compiled Solution.

        Called for every item before any takes the sensor's lock. What goes wrong is raised by `loaded`.
        """
        if definition and sources.is_compiled(solution):
            with contextlib.suppress(EnergybenchError):  # a wrong device fails each item
                self._compiled.build(solution, devices.resolve(self._device_name))

    @contextlib.contextmanager
    def loaded(
        self, name: str, solution: Solution, definition: Definition | None, device: torch.device
    ) -> Iterator[Implementation]:
        is_compiled = sources.is_compiled(solution)
        if is_compiled and not definition:
            raise solution.error("compiled code is called by position, and no Definition gives the order. Add one.")
        with contextlib.ExitStack() as stack:
            if is_compiled:
                function = self._compiled.function(solution, device)
            else:
                function = stack.enter_context(self._imported(solution, device.type == "cpu"))
            # With no Definition, nothing gives the order of the arguments.
            is_ordered = definition and (solution.definition or is_compiled)
            declaration = Declaration(mutates=tuple(solution.spec.mutates))
            yield Implementation(
                name,
                function,
                declaration,
                "position" if is_ordered else "name",
                solution.spec.destination_passing_style,
            )

    @functools.cached_property
    def _compiled(self) -> Compiled:
        from pytest_energybench.kernels.building.cache import BuildCache
        from pytest_energybench.kernels.building.compiled import Compiled  # it imports torch

        return Compiled(BuildCache(self._say, self._began_s))

    @contextlib.contextmanager
    def _imported(self, solution: Solution, on_cpu: bool) -> Iterator[Callable[..., Any]]:
        sources.check_can_run(solution, on_cpu)
        file, entry = solution.entry_point
        with sources.imported(solution.files, file, f"the Solution {solution.name}", self._scratch(), on_cpu) as module:
            if not callable(function := getattr(module, entry, None)):
                raise InputError(solution.name, file, f"there is no function {entry!r}. Correct the `entry_point`.")
            yield function
