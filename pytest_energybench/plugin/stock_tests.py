"""With --energybench-all: measures what a test hands to pytest-benchmark's own fixture."""

from __future__ import annotations

import functools
from collections.abc import Generator
from typing import Any

import pytest

from pytest_energybench.plugin import benchmark_compat
from pytest_energybench.plugin.fixtures import BENCH, BENCHMARK, EnergyBench

_CALLED_AGAIN = (
    "It was timed without this error. --energybench-all then calls it many more times, so give it a `setup` "
    "that lets it be repeated, or deselect the test."
)


class StockTests:
    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        value = yield
        if request.fixturename == "benchmark" and benchmark_compat.is_stock_fixture(value):
            benchmark_compat.follow_timing(value, functools.partial(_measure, request.node, value))
        return value


def _measure(item: pytest.Item, benchmark: Any, *arguments: Any, **keywords: Any) -> bool:
    """A test that has asked for a fixture of ours keeps its one record for that."""
    __tracebackhide__ = True
    if BENCHMARK in item.stash or BENCH not in item.stash:
        return False
    item.stash[BENCHMARK] = benchmark
    try:
        EnergyBench(item.stash[BENCH], benchmark.extra_info, item).pedantic(*arguments, **keywords)
    except Exception as error:
        error.add_note(_CALLED_AGAIN)
        raise
    return True
