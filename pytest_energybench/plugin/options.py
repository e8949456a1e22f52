"""Gives pytest the table of options, as flags and ini keys, and reads them back.

Loaded on every pytest run, so it imports nothing heavy.

PYTEST_DONT_REWRITE: it has no asserts, and rewriting would slow every start.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_energybench.errors import EnergybenchError, option
from pytest_energybench.options import TABLE, Invocation, Options

PINNED_GPU, BEGAN = "energybench_gpu", "energybench_began"
"""Keys of an xdist worker's input."""
_OPTIONS: pytest.StashKey[Options] = pytest.StashKey()
_PAIRING = ("against", "against_python")
DEFAULT_FILES = ["datasets/*", "*.energy.*"]
STOCK_FIELDS = ("min", "max", "mean", "median", "stddev", "iqr")
"""What pytest-benchmark's own --benchmark-compare-fail can gate."""


@contextlib.contextmanager
def usage_errors() -> Iterator[None]:
    """Have pytest stop with the message of an error that the user can act on."""
    try:
        yield
    except EnergybenchError as error:
        raise pytest.UsageError(str(error)) from None


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("energybench", "energy benchmarks")
    switch_on = "Collect workload datasets and model configs, and measure energy."
    group.addoption("--energybench", action="store_true", default=None, help=switch_on)
    parser.addini("energybench", switch_on, type="bool", default=False)
    for name, row in TABLE.items():
        flag, key = option(name), f"energybench_{name}"
        if row.form == "switch":
            group.addoption(flag, action="store_true", default=None, help=row.help)
            parser.addini(key, f"As {flag}.", type="bool", default=False)
        elif row.form == "repeated":
            group.addoption(flag, metavar=row.metavar, action="append", help=f"{row.help} Repeatable.")
            parser.addini(key, f"As {flag}, one on each line.", type="linelist")
        else:
            group.addoption(flag, metavar=row.metavar, help=row.help)
            parser.addini(key, f"As {flag}.")
    # These two are given to a paired run's other processes.
    group.addoption(option("as_side"), action="store_true", help=argparse.SUPPRESS)
    group.addoption(option("head_root"), type=Path, help=argparse.SUPPRESS)
    group.addoption(option("two_commits"), type=Path, help=argparse.SUPPRESS)  # by `energybench bisect`
    parser.addini("energybench_files", "Globs of the YAML and TOML configs to collect.", "args", DEFAULT_FILES)


def read_options(config: pytest.Config) -> Options:
    """The run's options. Raises EnergybenchError for one that is wrong."""
    if _OPTIONS not in config.stash:
        worker = getattr(config, "workerinput", {})
        invocation = Invocation(
            root=config.rootpath,
            cwd=config.invocation_params.dir,
            flagged=frozenset(name for name in TABLE if config.getoption(f"energybench_{name}")),
            is_saved=bool(config.getoption("benchmark_save", None) or config.getoption("benchmark_autosave", None)),
            pinned_gpu=worker.get(PINNED_GPU),
            head_root=config.getoption("energybench_head_root"),
            began_s=worker.get(BEGAN) or time.time(),
        )
        config.stash[_OPTIONS] = Options.parse({name: _given(config, name) for name in TABLE}, invocation)
    return config.stash[_OPTIONS]


def _given(config: pytest.Config, name: str) -> object:
    """The flag's value, or else the ini key's. Repeated ones are the key's lines and then the flags, which override."""
    flagged, in_ini = config.getoption(f"energybench_{name}"), config.getini(f"energybench_{name}")
    return [*in_ini, *(flagged or [])] if TABLE[name].form == "repeated" else flagged or in_ini


def is_on(config: pytest.Config) -> bool:
    """Whether the plugin is on. The flag --energybench-all switches it on too."""
    return bool(config.getoption("energybench") or config.getini("energybench") or config.getoption("energybench_all"))


def switched_off_by(config: pytest.Config) -> str | None:
    """The flag that switches measuring off, if any.

    Read from the options, since xdist makes pytest-benchmark's session call itself disabled.
    """
    if config.getoption("benchmark_disable") and not config.getoption("benchmark_enable"):
        return "--benchmark-disable"
    return "--benchmark-skip" if config.getoption("benchmark_skip") and not config.getoption("benchmark_only") else None


def sign_of_a_gate(config: pytest.Config) -> str | None:
    """A flag that shows that the run is meant to enforce whatever limits there are."""
    if config.getoption("energybench_strict"):
        return option("strict")
    return "--benchmark-compare" if is_comparing(config) else _pairing_flag(config)


def _pairing_flag(config: pytest.Config) -> str | None:
    return next((option(name) for name in _PAIRING if config.getoption(f"energybench_{name}") is not None), None)


def is_pairing(config: pytest.Config) -> bool:
    """Whether the baseline is measured in turns. The ini keys give way to --benchmark-compare."""
    return bool(_pairing_flag(config) or (any(_given(config, name) for name in _PAIRING) and not is_comparing(config)))


def is_comparing(config: pytest.Config) -> bool:
    """Whether --benchmark-compare is given, even with no value, as from a variable that was not set."""
    return config.getoption("benchmark_compare", None) not in (None, False, [])


def gate_flag(config: pytest.Config) -> str | None:
    """The option that asks for a gate in this run, if any. The ini keys alone also serve runs that measure nothing."""
    for name in ("compare_fail", "budget"):
        if config.getoption(f"energybench_{name}"):
            return option(name)
        if config.getini(f"energybench_{name}") and sign_of_a_gate(config):
            return f"energybench_{name}"
    return (
        option("strict") if config.getoption("energybench_strict") and is_comparing(config) else _pairing_flag(config)
    )


class StartingEnvironment:
    """The variables that pytest was started with. What the change's code sets later must not reach the base."""

    def __init__(self) -> None:
        self._when_loaded = dict(os.environ)

    def variables(self, config: pytest.Config) -> dict[str, str]:
        """Where pytest is the program, they are the kernel's copy, which is from before other plugins were loaded."""
        program = Path(sys.argv[0])
        is_pytest = program.name in ("pytest", "py.test") or program.parts[-2:] == ("pytest", "__main__.py")
        if not is_pytest or list(config.invocation_params.args) != sys.argv[1:]:
            return self._when_loaded
        pairs = (os.fsdecode(one).partition("=") for one in Path("/proc/self/environ").read_bytes().split(b"\0"))
        return {name: text for name, equals, text in pairs if equals} or self._when_loaded  # a new title empties it


class _EnergyThreshold(str):
    pass


class CompareFailParser:
    """Makes --benchmark-compare-fail take our metrics too. If its parser is not found, only our own flag does."""

    def __init__(self, parser: pytest.Parser) -> None:
        self._parser = parser
        self._patched = False
        self.seen: dict[str, None] = {}
        """Kept here because a repeat of the stock flag replaces the one before."""

    def pytest_plugin_registered(self) -> None:
        if self._patched:
            return
        with contextlib.suppress(AttributeError, KeyError):
            for group in self._parser._groups:
                for added in group.options if group.name == "benchmark" else ():
                    if "--benchmark-compare-fail" in added.names():
                        attributes: Any = added.attrs()
                        attributes["type"] = self._extended(attributes["type"])
                        self._patched = True

    def _extended(self, parse: Callable[[str], object]) -> Callable[[str], object]:
        def parse_compare_fail(text: str) -> object:
            field = re.match(r"(\w+):(?!:)", text)
            if not field or field[1] in STOCK_FIELDS:
                return parse(text)
            self.seen[text] = None
            return _EnergyThreshold(text)

        return parse_compare_fail


def claim_energy_thresholds(config: pytest.Config) -> None:
    """Move our expressions from the stock flag to ours."""
    parser = config.pluginmanager.get_plugin("energybench-compare-fail")
    if isinstance(parser, CompareFailParser) and parser.seen:
        checks = config.option.benchmark_compare_fail or []
        config.option.benchmark_compare_fail = [one for one in checks if not isinstance(one, _EnergyThreshold)] or None
        config.option.energybench_compare_fail = [*parser.seen, *(config.option.energybench_compare_fail or [])]
        if _OPTIONS in config.stash:  # `-n auto` has read them already
            del config.stash[_OPTIONS]
