"""Checks the options, and registers the parts of the plugin that this process needs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import pytest

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.kernels.kind import Kernels
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.models.kind import Models
from pytest_energybench.plugin import benchmark_compat, options
from pytest_energybench.plugin.collect import Collection
from pytest_energybench.plugin.collect.selection import Selection
from pytest_energybench.plugin.fixtures import StockTests
from pytest_energybench.plugin.gate import Gate
from pytest_energybench.plugin.isolation import TorchSettings
from pytest_energybench.plugin.messages import RIVALS
from pytest_energybench.plugin.problem_item import UnmeasuredLimits
from pytest_energybench.plugin.runner import WHY_NO_FORK, Runner, say
from pytest_energybench.plugin.session_results import SessionResults
from pytest_energybench.plugin.settings import Settings, read_settings, switched_off_by
from pytest_energybench.reports.files import check_path


@contextlib.contextmanager
def usage_errors() -> Iterator[None]:
    try:
        yield
    except EnergybenchError as error:
        raise pytest.UsageError(str(error)) from None


def register(config: pytest.Config) -> None:
    with usage_errors():
        settings = _checked_settings(config)
        kernels = Kernels(settings.options, functools.partial(say, config))
        collection = Collection(config, [kernels, Models(settings.options)], settings.options.began_s)
        worker = getattr(config, "workerinput", None)
        distributed = bool(config.getoption("dist", "no") != "no" and config.getoption("tx", None))
        if distributed and settings.measuring and settings.cuda_index:
            raise EnergybenchError(
                f"--energybench-device=cuda:{settings.cuda_index} cannot be used with xdist, whose workers see one GPU "
                "each. Choose their GPUs with --energybench-gpus."
            )
        if settings.measuring and config.getoption("forked", False):
            raise EnergybenchError(f"--forked cannot be used while measuring, {WHY_NO_FORK}")
        meters = None
        # A controller whose workers are all on other hosts needs no sensor of its own.
        is_remote = distributed and not any("popen" in spec for spec in config.getoption("tx"))
        if settings.measuring and not is_remote:
            meters = MeterPool(settings.choice)
            config.add_cleanup(meters.close)
    plugins: dict[str, object] = {"collect": collection, "isolation": TorchSettings()}
    if not settings.measuring and (sign := options.sign_of_a_gate(config)):
        cause = f"{switched_off_by(config)} switches measuring off. Drop one of the two flags."
        plugins["unmeasured"] = UnmeasuredLimits(sign, cause)
    if settings.measuring and options.switch(config, "all"):
        plugins["stock"] = StockTests()
    selection = Selection(config)
    gate = _gate(config, settings, meters, selection)
    plugins["gate"] = gate
    plugins |= {"selection": selection, "runner": Runner(config, settings, meters, gate)}
    if worker is None and settings.measuring and not config.getoption("energybench_follow"):
        plugins["results"] = SessionResults(config, settings, meters, gate, selection)
    if distributed and settings.measuring:
        from pytest_energybench.plugin.workers import Workers

        plugins["workers"] = Workers(settings, gate)
    if worker and RIVALS in worker:
        from pytest_energybench.plugin.workers import Rivals

        plugins["rivals"] = Rivals(worker[RIVALS])
    if (distributed or worker) and settings.measuring and config.getoption("benchmark_only"):
        plugins["only"] = benchmark_compat.OnlyUnderXdist(config)
    for name, plugin in plugins.items():
        config.pluginmanager.register(plugin, f"energybench-{name}")


def _gate(config: pytest.Config, settings: Settings, meters: MeterPool | None, selection: Selection) -> Gate:
    if config.getoption("energybench_follow"):
        from pytest_energybench.plugin.following import Following

        return Following(config, settings.policy, selection)
    if settings.measuring and options.is_pairing(config):
        from pytest_energybench.plugin.leading import Leading

        with usage_errors():
            return Leading(config, settings, meters, selection)
    return Gate(config, settings.policy, selection)


def worker_count(config: pytest.Config) -> int | None:
    """For `-n auto`: one on each GPU, or a single one where all work shares the CPU's sensor."""
    with usage_errors():
        settings = _checked_settings(config)
        if not settings.measuring:
            return None
        with contextlib.closing(MeterPool(settings.choice)) as meters:
            return max(1, len(meters.visible_gpus()))


def _checked_settings(config: pytest.Config) -> Settings:
    if not hasattr(config.option, "benchmark_compare"):
        raise EnergybenchError("--energybench stores its results with pytest-benchmark. Remove `-p no:benchmark`.")
    if config.getoption("codspeed", False):
        raise EnergybenchError("--codspeed replaces pytest-benchmark, which --energybench needs. Run them apart.")
    settings = read_settings(config)
    if flag := options.gate_flag(config):
        if not settings.measuring:
            raise EnergybenchError(f"{flag} is given, but {switched_off_by(config)} switches measuring off. Drop one.")
        has_baseline = config.getoption("benchmark_compare") or options.is_pairing(config)
        if config.getoption("energybench_compare_fail") and not has_baseline:
            raise EnergybenchError(
                "--energybench-compare-fail has no baseline. Add --benchmark-compare to use the last saved run, "
                "after saving one with --benchmark-save=NAME, or measure one now with --energybench-against=REV."
            )
    for path in settings.reports:
        check_path(path)
    return settings
