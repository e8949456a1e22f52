"""The options' texts as checked values."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path

import pytest

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.gate.policy import Policy
from pytest_energybench.items import Options
from pytest_energybench.kernels.operators.settings import OperatorProfiler
from pytest_energybench.measure.meter_pool import MeterChoice
from pytest_energybench.measure.settings import read_choice, read_limits
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.plugin import options
from pytest_energybench.plugin.messages import BEGAN, PINNED_GPU


@dataclasses.dataclass(frozen=True)
class Settings:
    options: Options
    measuring: bool
    choice: MeterChoice
    limits: Limits
    policy: Policy
    reports: list[Path]
    cuda_index: int | None
    """Of --energybench-device. None for the CPU."""
    operators: OperatorProfiler | None


def read_settings(config: pytest.Config) -> Settings:
    given = read_options(config)
    choice, limits = dataclasses.replace(read_choice(given.texts), pinned=given.pinned_gpu), read_limits(given.texts)
    thresholds = _named("compare_fail", lambda: Policy.from_flags(fail=given.repeated["compare_fail"]))
    budgets = _named("budget", lambda: Policy.from_flags(budget=given.repeated["budget"]))
    policy = Policy(
        thresholds.thresholds,
        budgets.budgets,
        accept=tuple(given.repeated["accept"]),
        strict="strict" in given.switches,
        other_card="other_card" in given.switches,
        is_saved=bool(config.getoption("benchmark_save") or config.getoption("benchmark_autosave")),
    )
    kind, _, index = given.texts.get("device", "cuda").lower().partition(":")
    return Settings(
        options=given,
        measuring=switched_off_by(config) is None,
        choice=choice,
        limits=limits,
        policy=policy,
        reports=[config.invocation_params.dir / Path(text).expanduser() for text in given.repeated["report"]],
        cuda_index=(int(index) if index.isdecimal() else 0) if kind == "cuda" else None,
        operators=OperatorProfiler.of(given),
    )


def read_options(config: pytest.Config) -> Options:
    return Options(
        texts={name: text for name in options.SINGLE if (text := options.single(config, name))},
        repeated={name: options.repeated(config, name) for name in options.REPEATED},
        switches=frozenset(name for name in options.SWITCHES if options.switch(config, name)),
        flagged=frozenset(
            name for name in (*options.SINGLE, *options.REPEATED) if config.getoption(f"energybench_{name}")
        ),
        root=config.rootpath,
        cwd=config.invocation_params.dir,
        pinned_gpu=getattr(config, "workerinput", {}).get(PINNED_GPU),
        leader_root=Path(text) if (text := config.getoption("energybench_leader_root")) else None,
        began_s=getattr(config, "workerinput", {}).get(BEGAN) or time.time(),
    )


def switched_off_by(config: pytest.Config) -> str | None:
    """The flag that switches measuring off, if any.

    Read from the options, since xdist makes pytest-benchmark's session call itself disabled.
    """
    if config.getoption("benchmark_disable") and not config.getoption("benchmark_enable"):
        return "--benchmark-disable"
    return "--benchmark-skip" if config.getoption("benchmark_skip") and not config.getoption("benchmark_only") else None


def _named(name: str, parse: Callable[[], Policy]) -> Policy:
    try:
        return parse()
    except EnergybenchError as error:
        raise EnergybenchError(f"{options.flag(name)}: {error}") from None
