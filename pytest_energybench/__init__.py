"""Benchmarks as tests, with energy as a test result.

PYTEST_DONT_REWRITE: it has no asserts, and rewriting would slow every start.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_energybench.api import compare_energy, measure_energy
    from pytest_energybench.kernels.capture import capture
    from pytest_energybench.kernels.declare import definition, kernel
    from pytest_energybench.models.declare import engine
    from pytest_energybench.plugin.fixtures import EnergyBench, EnergyMeter

__all__ = [
    "EnergyBench",
    "EnergyMeter",
    "capture",
    "compare_energy",
    "definition",
    "engine",
    "kernel",
    "measure_energy",
]

# pytest imports this package on every run, so each name is loaded when it is first used.
_MODULES = {
    "EnergyBench": "plugin.fixtures",
    "EnergyMeter": "plugin.fixtures",
    "capture": "kernels.capture",
    "compare_energy": "api",
    "definition": "kernels.declare",
    "engine": "models.declare",
    "kernel": "kernels.declare",
    "measure_energy": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
