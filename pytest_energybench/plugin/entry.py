"""The pytest11 entry point. It loads on every pytest run, so the real plugin is imported only when it is asked for.

PYTEST_DONT_REWRITE: it has no asserts, and rewriting would slow every start.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from pytest_energybench.plugin import hooks, options

if TYPE_CHECKING:
    from pytest_energybench.items import ItemKind
    from pytest_energybench.options import Options
    from pytest_energybench.plugin.fixtures import EnergyBench, EnergyMeter


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hooks)


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    options.add_options(parser)
    pluginmanager.register(options.CompareFailParser(parser), "energybench-compare-fail")
    # Before any conftest.py has run, and imported code that sets variables.
    pluginmanager.register(options.StartingEnvironment(), "energybench-environment")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    if config.getoption("energybench_as_side"):
        from pytest_energybench.plugin.serving_side import take_over

        take_over(config)
    elif file := config.getoption("energybench_two_commits"):
        from pytest_energybench.plugin.two_commits import take_part

        take_part(config, file)
    return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "energybench(fail={metric: '3%'}, budget={metric: '40 mJ'}): this test's energy thresholds and budgets.",
    )
    options.claim_energy_thresholds(config)
    if options.is_on(config):
        from pytest_energybench.plugin.startup import register

        register(config)
    elif flag := options.gate_flag(config):
        raise pytest.UsageError(f"{flag} is given, but measuring is switched off. Add --energybench.")
    elif sign := options.sign_of_a_gate(config):
        from pytest_energybench.plugin.problem_item import UnmeasuredLimits

        config.pluginmanager.register(UnmeasuredLimits(sign, "measuring is switched off. Add --energybench."))


@pytest.hookimpl(tryfirst=True)
def pytest_energybench_kinds(config: pytest.Config, options: Options) -> Sequence[ItemKind[Any]]:
    from pytest_energybench.kernels.kind import Kernels
    from pytest_energybench.models.kind import Models
    from pytest_energybench.plugin.runner import say

    return [Kernels(options, lambda text: say(config, text)), Models(options)]


def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> None:
    config, found_nothing = session.config, (pytest.ExitCode.NO_TESTS_COLLECTED, pytest.ExitCode.USAGE_ERROR)
    if exitstatus in found_nothing and not options.is_on(config):
        names_data = any(path.lower().endswith((".json", ".jsonl", ".yaml", ".yml", ".toml")) for path in config.args)
        terminal = config.pluginmanager.get_plugin("terminalreporter")
        if terminal and (names_data or config.getoption("benchmark_save", None)):
            terminal.write_line("energybench: datasets and model configs are collected only with --energybench")


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    if not options.is_on(config):
        return None
    from pytest_energybench.plugin.startup import worker_count

    return worker_count(config)


# Both ask for `benchmark`, which is how --benchmark-only, --benchmark-skip and its mark's group reach them.
@pytest.fixture
def energybench(request: pytest.FixtureRequest, benchmark: Any) -> Iterator[EnergyBench]:
    """Measure the energy of one call of a function: `energybench(function, *args)`."""
    from pytest_energybench.plugin import benchmark_compat, fixtures

    request.node.stash[fixtures.BENCHMARK] = benchmark
    yield fixtures.offered(request, fixtures.EnergyBench(getattr(benchmark, "extra_info", {}), request.node))
    benchmark_compat.mark_used(benchmark)


@pytest.fixture
def energy_meter(request: pytest.FixtureRequest, benchmark: Any) -> Iterator[EnergyMeter]:
    """Measure the energy of work that runs once: `with energy_meter.window() as window:`."""
    from pytest_energybench.plugin import benchmark_compat, fixtures

    request.node.stash[fixtures.BENCHMARK] = benchmark
    yield fixtures.offered(request, fixtures.EnergyMeter(request.node))
    benchmark_compat.mark_used(benchmark)
