"""The options, each a flag and an ini key. Loaded on every pytest run, so it imports nothing heavy.

PYTEST_DONT_REWRITE: it has no asserts, and rewriting would slow every start.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

# name: (metavar, help). The flag is --energybench-<name>, and the ini key energybench_<name>.
SINGLE = {
    "meter": ("auto|nvml|rapl|estimate", "auto: NVML for work on CUDA; for work on the CPU, RAPL or else an estimate."),
    "gpus": ("0,1", "The GPUs to meter, by NVML index or UUID. Default: those that the work runs on."),
    "device": ("DEVICE", "Where tensors and models go. Default: cuda if there is one, else cpu."),
    "watts_per_core": ("WATTS", "What the CPU estimate charges for one busy core. Default: 10."),
    "powercap": ("DIR", "Where RAPL's tree is mounted. Default: /sys/class/powercap."),
    "max_time": (
        "SECONDS",
        "The most time to spend on repeating one item. One whole call is always made. Default: 10.",
    ),
    "min_time": ("SECONDS", "The least time to spend on repeating one item."),
    "precision": ("PERCENT", "Stop once the 95%% interval is this narrow on each side."),
    "data_root": ("DIR", "Where to look for tensor files whose recorded path does not exist here."),
    "axes": ("EXPR", "Only the entries whose axes satisfy EXPR, such as 'batch_size <= 32'."),
    "launch": ("auto|graph|loop", "How kernels are launched. auto: in a CUDA graph where one can be captured."),
    "cache": ("cold|warm", "cold: rotate copies of a kernel's inputs past the cache's size. Default: cold."),
    "against": (
        "REV|DIR",
        "Compare with this git revision or folder, measured now, in turns with the code under test.",
    ),
    "against_python": ("PYTHON", "The interpreter for that side. Alone, it compares two interpreters on this tree."),
    "against_build": ("COMMAND", "Run in the base's folder before its tests, once for each commit."),
    "against_seal": ("auto|mount|landlock|none", "How the kernel keeps the base from your files. Default: auto."),
    "against_timeout": ("SECONDS", "When that side counts as hung. Default: 60, and more for slow work."),
    "operators_time": ("SECONDS", "The most time for replaying one test's operators. Default: 60."),
    "operators_out": ("DIR", "Write each test's costliest operators there, as Workload Datasets."),
}
REPEATED = {
    "compare_fail": ("METRIC:5%", "Fail each test whose METRIC regressed against the baseline."),
    "budget": ("METRIC:0.2J", "Fail each test whose METRIC is above this amount. Needs no baseline."),
    "accept": ("GLOB", "Let these tests change, for an intended cost or new inputs."),
    "against_share": ("GLOB", "Untracked or ignored files that the base may read."),
    "report": ("FILE", "Write a report; the suffix picks the form."),
    "sweep": ("AXIS=1,8,64", "Run each collected Definition over these axis values, on seeded random inputs."),
    "tolerance": ("'GLOB atol=X rtol=Y'", "The tolerance for the workloads whose names match GLOB."),
}
SWITCHES = {
    "all": "Also measure the tests that use pytest-benchmark's own `benchmark` fixture.",
    "strict": "An inconclusive verdict, a warning on the measurement, or a gated test that vanished fails too.",
    "other_card": "Compare with a baseline from another card of the same model, with a wider interval.",
    "against_both_fit": "Two servers fit on the card at once, each as large as alone, so they may take short turns.",
    "operators": "Also find what each torch operator of the work costs.",
    "search": "Search each kernel for a shape that it gets wrong.",
}
_PAIRING = ("against", "against_python")
DEFAULT_FILES = ["datasets/*", "*.energy.*"]
STOCK_FIELDS = ("min", "max", "mean", "median", "stddev", "iqr")
"""What pytest-benchmark's own --benchmark-compare-fail can gate."""


def flag(name: str) -> str:
    return f"--energybench-{name.replace('_', '-')}"


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("energybench", "energy benchmarks")
    switch_on = "Collect workload datasets and model configs, and measure energy."
    group.addoption("--energybench", action="store_true", default=None, help=switch_on)
    parser.addini("energybench", switch_on, type="bool", default=False)
    for name, (metavar, text) in SINGLE.items():
        group.addoption(flag(name), metavar=metavar, help=text)
        parser.addini(f"energybench_{name}", f"As {flag(name)}.")
    for name, (metavar, text) in REPEATED.items():
        group.addoption(flag(name), metavar=metavar, action="append", help=f"{text} Repeatable.")
        parser.addini(f"energybench_{name}", f"As {flag(name)}, one on each line.", type="linelist")
    for name, text in SWITCHES.items():
        group.addoption(flag(name), action="store_true", default=None, help=text)
        parser.addini(f"energybench_{name}", f"As {flag(name)}.", type="bool", default=False)
    for name in ("follow", "leader_root"):  # given to a paired run's other processes: their pipes, and the user's root
        group.addoption(flag(name), help=argparse.SUPPRESS)
    parser.addini("energybench_files", "Globs of the YAML and TOML configs to collect.", "args", DEFAULT_FILES)


def single(config: pytest.Config, name: str) -> str | None:
    """The flag's text, or else the ini key's."""
    value = config.getoption(f"energybench_{name}") or config.getini(f"energybench_{name}")
    return str(value).strip() if value else None


def repeated(config: pytest.Config, name: str) -> list[str]:
    """The ini key's lines, then the flags, so that a flag overrides a line."""
    return [*config.getini(f"energybench_{name}"), *(config.getoption(f"energybench_{name}") or [])]


def switch(config: pytest.Config, name: str | None = None) -> bool:
    """With no name, whether the plugin is on. The flag --energybench-all switches it on too."""
    key = f"energybench_{name}" if name else "energybench"
    return bool(config.getoption(key) or config.getini(key) or (not name and config.getoption("energybench_all")))


def sign_of_a_gate(config: pytest.Config) -> str | None:
    """A flag that shows that the run is meant to enforce whatever limits there are."""
    if config.getoption("energybench_strict"):
        return flag("strict")
    return "--benchmark-compare" if is_comparing(config) else _pairing_flag(config)


def _pairing_flag(config: pytest.Config) -> str | None:
    return next((flag(name) for name in _PAIRING if config.getoption(f"energybench_{name}") is not None), None)


def is_pairing(config: pytest.Config) -> bool:
    """Whether the baseline is measured in turns. The ini keys give way to --benchmark-compare."""
    return bool(_pairing_flag(config) or (any(single(config, name) for name in _PAIRING) and not is_comparing(config)))


def is_comparing(config: pytest.Config) -> bool:
    """True for `--benchmark-compare=` too, as from a variable that was not set."""
    return config.getoption("benchmark_compare", None) not in (None, False, [])


def gate_flag(config: pytest.Config) -> str | None:
    """The option that asks for a gate in this run, if any. The ini keys alone also serve runs that measure nothing."""
    for name in ("compare_fail", "budget"):
        if config.getoption(f"energybench_{name}"):
            return flag(name)
        if config.getini(f"energybench_{name}") and sign_of_a_gate(config):
            return f"energybench_{name}"
    return flag("strict") if config.getoption("energybench_strict") and is_comparing(config) else _pairing_flag(config)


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
                for option in group.options if group.name == "benchmark" else ():
                    if "--benchmark-compare-fail" in option.names():
                        attributes: Any = option.attrs()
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
