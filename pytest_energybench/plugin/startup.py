"""Checks the options, and registers the parts of the plugin that this process needs."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, cast

import pytest

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.options import Options
from pytest_energybench.plugin import benchmark_compat
from pytest_energybench.plugin.collection import Collection
from pytest_energybench.plugin.fixtures import StockTests
from pytest_energybench.plugin.gate import BaselineSource, Gate
from pytest_energybench.plugin.isolation import TorchSettings
from pytest_energybench.plugin.messages import GROUPS
from pytest_energybench.plugin.options import (
    gate_flag,
    is_pairing,
    read_options,
    sign_of_a_gate,
    switched_off_by,
    usage_errors,
)
from pytest_energybench.plugin.problem_item import UnmeasuredLimits
from pytest_energybench.plugin.runner import WHY_NO_FORK, RecorderSource, Runner
from pytest_energybench.plugin.saved_baseline import SavedBaseline
from pytest_energybench.plugin.selection import Selection
from pytest_energybench.plugin.session_results import SessionResults
from pytest_energybench.reports.files import check_path
from pytest_energybench.system.clock import HOST_CLOCK, Clock
from pytest_energybench.system.ranks import Place

if TYPE_CHECKING:
    from pytest_energybench.paired.affected.follower import Follower
    from pytest_energybench.plugin.ranks import Ranks

CLOCK: pytest.StashKey[Clock] = pytest.StashKey()
"""In a config's stash, before it is configured: the clock by which work is timed, if not the host's."""


@usage_errors()
def register(config: pytest.Config) -> None:
    options, off_by = _checked_options(config), switched_off_by(config)
    is_distributed = bool(config.getoption("dist", "no") != "no" and config.getoption("tx", None))
    meters = None if off_by else _meters(config, options, is_distributed)
    collection, selection = Collection(config, options.invocation.began_s), Selection(config)
    config.hook.pytest_energybench_kinds.call_historic(collection.add_kinds, {"config": config, "options": options})
    if (file := config.getoption("energybench_two_commits")) and not file.exists():
        from pytest_energybench.plugin.two_commits import Describer

        config.pluginmanager.register(collection, "energybench-collect")
        config.pluginmanager.register(Describer(options, file))
        return
    plugins: dict[str, object] = {"collect": collection, "isolation": TorchSettings()}
    if off_by and (sign := sign_of_a_gate(config)):
        plugins["unmeasured"] = UnmeasuredLimits(sign, f"{off_by} switches measuring off. Drop one of the two flags.")
    if options.all and not off_by:
        plugins["stock"] = StockTests()
    recorders: RecorderSource
    source, ranks = None, None if off_by else _ranks(config, options, is_distributed)
    if ranks and not ranks.is_leader:
        recorders = ranks
    elif follower := config.pluginmanager.get_plugin("energybench-follower"):
        from pytest_energybench.plugin.scout import Scout

        recorders = plugins["side"] = Scout(options, selection, cast("Follower", follower))
    elif config.getoption("energybench_as_side"):
        from pytest_energybench.plugin.serving_side import ServingSide

        recorders = plugins["side"] = ServingSide(options, selection)
    else:
        source = plugins["baseline"] = _baseline_source(config, options, meters, selection)
        recorders = plugins["gate"] = Gate(options, selection, source)
    plugins |= {"selection": selection, "runner": Runner(config, options, meters, recorders, ranks)}
    if source and not off_by:
        plugins |= _result_plugins(config, options, meters, source, selection, is_distributed)
    for name, plugin in (plugins | ({"ranks": ranks} if ranks else {})).items():
        config.pluginmanager.register(plugin, f"energybench-{name}")


def _ranks(config: pytest.Config, options: Options, is_distributed: bool) -> Ranks | None:
    # As pytest was started, since a conftest.py may set these variables for workers of its own.
    environment: Any = config.pluginmanager.get_plugin("energybench-environment")
    if not (place := Place.of(environment.variables(config))):
        return None
    problem = f"RANK and WORLD_SIZE make this pytest one of {place.ranks} ranks, which"
    if is_pairing(config):
        raise EnergybenchError(
            f"{problem} cannot take turns with a base. Drop --energybench-against: save a run of the base with "
            "--benchmark-save, and gate with --benchmark-compare."
        )
    if is_distributed:
        raise EnergybenchError(f"{problem} must run the same tests in the same order. Drop -n.")
    from pytest_energybench.plugin.ranks import Ranks

    return Ranks(config, options, place)


def _meters(config: pytest.Config, options: Options, is_distributed: bool) -> MeterPool | None:
    """Open the meters. None for a controller whose workers are all on other hosts, which needs no sensor."""
    if is_distributed and options.cuda_index:
        raise EnergybenchError(
            f"--energybench-device=cuda:{options.cuda_index} cannot be used with xdist, whose workers see one GPU "
            "each. Choose their GPUs with --energybench-gpus."
        )
    if config.getoption("forked", False):
        raise EnergybenchError(f"--forked cannot be used while measuring, {WHY_NO_FORK}")
    if is_distributed and not any("popen" in spec for spec in config.getoption("tx")):
        return None
    meters = MeterPool(options.meter_choice, config.stash.get(CLOCK, HOST_CLOCK))
    config.add_cleanup(meters.close)
    return meters


def _baseline_source(
    config: pytest.Config, options: Options, meters: MeterPool | None, selection: Selection
) -> BaselineSource:
    if is_pairing(config) and not switched_off_by(config):
        from pytest_energybench.plugin.paired_baseline import PairedBaseline

        return PairedBaseline(config, options, meters, selection)
    return SavedBaseline(config, options.policy, selection)


def _result_plugins(
    config: pytest.Config,
    options: Options,
    meters: MeterPool | None,
    source: BaselineSource,
    selection: Selection,
    is_distributed: bool,
) -> dict[str, object]:
    """What gathers the results, here or from xdist's workers."""
    worker, plugins = getattr(config, "workerinput", None), dict[str, object]()
    if worker is None:
        results = SessionResults(config, options, meters, source, selection)
        plugins |= {"results": results, "summary": results.summary}
    if is_distributed:
        from pytest_energybench.plugin.workers import Workers

        plugins["workers"] = Workers(options, source)
    if worker and GROUPS in worker:
        from pytest_energybench.plugin.workers import GroupReporter

        plugins["groups"] = GroupReporter(worker[GROUPS])
    if (is_distributed or worker) and config.getoption("benchmark_only"):
        plugins["only"] = benchmark_compat.OnlyUnderXdist(config)
    return plugins


@usage_errors()
def worker_count(config: pytest.Config) -> int | None:
    """Count the workers of `-n auto`: one on each GPU, or a single one where all work shares the CPU's sensor."""
    options = _checked_options(config)
    if switched_off_by(config):
        return None
    with contextlib.closing(MeterPool(options.meter_choice)) as meters:
        return max(1, len(meters.visible_gpus()))


def _checked_options(config: pytest.Config) -> Options:
    if not hasattr(config.option, "benchmark_compare"):
        raise EnergybenchError("--energybench stores its results with pytest-benchmark. Remove `-p no:benchmark`.")
    if config.getoption("codspeed", False):
        raise EnergybenchError("--codspeed replaces pytest-benchmark, which --energybench needs. Run them apart.")
    options = read_options(config)
    if flag := gate_flag(config):
        if off_by := switched_off_by(config):
            raise EnergybenchError(f"{flag} is given, but {off_by} switches measuring off. Drop one.")
        has_baseline = config.getoption("benchmark_compare") or is_pairing(config)
        if config.getoption("energybench_compare_fail") and not has_baseline:
            raise EnergybenchError(
                "--energybench-compare-fail has no baseline. Add --benchmark-compare to use the last saved run, "
                "after saving one with --benchmark-save=NAME, or measure one now with --energybench-against=REV."
            )
    if "affected" in options.invocation.flagged and not is_pairing(config):
        raise EnergybenchError("--energybench-affected has no change to follow. Add --energybench-against=REV.")
    for path in options.report:
        check_path(path)
    return options
