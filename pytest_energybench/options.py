"""The one table of options, and the typed object that it gives the plugin, the API and the command line.

Every pytest run loads it, so each parser imports what it needs.

PYTEST_DONT_REWRITE: it has no asserts, and rewriting would slow every start.
"""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pytest_energybench.errors import EnergybenchError, option, suggestion

if TYPE_CHECKING:
    from pytest_energybench.gate.policy import Policy
    from pytest_energybench.kernels.formats.expressions import Expression
    from pytest_energybench.kernels.formats.fields import Tolerance
    from pytest_energybench.measure.meter_pool import MeterChoice
    from pytest_energybench.measure.stopping import Limits
    from pytest_energybench.results.costs import Factors, Price

_TOLERANCE_KEYS = ("atol", "rtol", "matched_ratio")


class Row(NamedTuple):
    """One option. Its flag is --energybench-<name>, and its ini key energybench_<name>."""

    form: Literal["single", "repeated", "switch"]
    metavar: str
    help: str
    parse: Callable[[Any], object] = str
    """Takes one text, or a path, and raises EnergybenchError."""
    starts_at: Literal["", "cwd", "its source"] = ""
    """For a path, where a relative one starts. The source of a flag is the cwd, and that of an ini key the root."""


def _single(metavar: str, text: str, parse: Callable[[Any], object] = str, default: object = None, **more: Any) -> Any:
    return dataclasses.field(default=default, metadata={"row": Row("single", metavar, text, parse, **more)})


def _choice(choices: str, text: str) -> Any:
    """The first is the default."""
    return _single(choices, text, functools.partial(_one_of, choices.split("|")), choices.partition("|")[0])


def _repeated(metavar: str, text: str, parse: Callable[[Any], object] = str, **more: Any) -> Any:
    return dataclasses.field(default=(), metadata={"row": Row("repeated", metavar, text, parse, **more)})


def _switch(text: str) -> Any:
    return dataclasses.field(default=False, metadata={"row": Row("switch", "", text)})


def _one_of(choices: Collection[str], text: str) -> str:
    if text.lower() not in choices:
        raise EnergybenchError(f"there is no such choice. {suggestion(text, choices)}")
    return text.lower()


def _meter(text: str) -> str:
    from pytest_energybench.meters.gpu import backends
    from pytest_energybench.meters.readings import CPU_METERS

    if text.lower() not in (known := ("auto", *backends(), *CPU_METERS)):
        raise EnergybenchError(f"unknown meter {text!r}. {suggestion(text, known)}")
    return text.lower()


def _gpus(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def _device(text: str) -> str:
    """Check the spelling. Whether the device is there is left to the first item, as it takes torch to tell."""
    if not re.fullmatch(r"(cpu|cuda)(:\d+)?", text, re.IGNORECASE):
        raise EnergybenchError("there is no meter for such a device. Write cpu, cuda or cuda:1.")
    return text.lower()


def _amount(text: str, unit: str = "s", per: str = "call") -> float:
    from pytest_energybench.results.units import parse_amount

    return parse_amount(text, unit, per)


def _watts_per_core(text: str) -> float:
    return _amount(text, "W", "core")


def _seconds_or_zero(text: str) -> float:
    return _amount(text) if text.strip("0.") else 0.0


def _precision(text: str) -> float:
    from pytest_energybench.results.units import parse_percent

    return max(parse_percent(text), math.ulp(0))


def _price(text: str) -> Price:
    from pytest_energybench.results.costs import parse_price

    return parse_price(text)


def _grams(text: str) -> float:
    from pytest_energybench.results.costs import parse_grams

    return parse_grams(text)


def _folder_of_tensors(path: Path) -> Path:
    if not path.is_dir():
        raise EnergybenchError(f"{path} is no folder. Name the one that holds the tensor files.")
    return path


def _folder_to_write(path: Path) -> Path:
    if not next(place for place in (path, *path.parents) if place.exists()).is_dir():
        raise EnergybenchError(f"{path} cannot be a folder. Name another.")
    return path


def _axes(text: str) -> Expression:
    from pytest_energybench.kernels.formats.expressions import ExpressionError, parse

    try:
        return parse(text)
    except ExpressionError as error:
        raise EnergybenchError(str(error)) from None


def _threshold(text: str) -> Policy:
    from pytest_energybench.gate.policy import Policy

    return Policy.from_flags(fail=[text])


def _budget(text: str) -> Policy:
    from pytest_energybench.gate.policy import Policy

    return Policy.from_flags(budget=[text])


def _swept(text: str) -> tuple[str, list[int]]:
    from pydantic import TypeAdapter, ValidationError

    from pytest_energybench.kernels.formats.fields import Size

    name, _, values = text.partition("=")
    try:
        sizes = TypeAdapter(list[Size]).validate_python(values.strip(" []").replace(",", " ").split())
    except ValidationError:
        sizes = []
    if not name.strip() or not sizes:
        raise EnergybenchError(
            "write one axis and its whole numbers, as batch_size=1,8,64. Repeat the option for more."
        )
    return name.strip(), list(dict.fromkeys(sizes))


def _tolerance(text: str) -> tuple[str, Tolerance]:
    from pydantic import ValidationError

    from pytest_energybench.kernels.formats.fields import Tolerance

    glob, *settings = re.sub(r"\s*=\s*", "=", text).replace(", ", " ").split() or [""]
    given = {key.lower(): value for key, _, value in (setting.partition("=") for setting in settings)}
    try:
        if given and "=" not in glob and given.keys() <= set(_TOLERANCE_KEYS):
            return glob, Tolerance.model_validate(given)
    except ValidationError:
        pass
    problem = f"write a workload's name or a glob, then any of {', '.join(_TOLERANCE_KEYS)}, as 'gemm_* rtol=1e-3'."
    raise EnergybenchError(f"{problem} None may be negative, and a ratio is at most 1.")


@dataclasses.dataclass(frozen=True)
class Invocation:
    """Where and how the options were given."""

    root: Path = Path()
    cwd: Path = Path()
    flagged: frozenset[str] = frozenset()
    """The options that were given as flags, and so are meant for this very run."""
    is_saved: bool = False
    pinned_gpu: str | None = None
    """The UUID of the one GPU that an xdist worker sees."""
    head_root: Path | None = None
    """In the base of a paired run, the root of the user's own tree, whose tensor files it shares."""
    began_s: float = 0.0
    """When the run began, by the clock that dates files. The same in all its xdist workers."""

    def start_of(self, name: str) -> Path:
        """Where an option's relative path starts: a flag's in the working directory, and an ini key's in the root."""
        return self.cwd if name in self.flagged else self.root


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Options:
    """Every option, as a checked value. Times are in seconds, and the precision is a share."""

    meter: str = _single(
        "auto|nvml|rapl|estimate",
        "auto: NVML for work on CUDA; for work on the CPU, RAPL or else an estimate.",
        _meter,
        "auto",
    )
    gpus: tuple[str, ...] = _single(
        "0,1", "The GPUs to meter, by NVML index or UUID. Default: those that the work runs on.", _gpus, ()
    )
    device: str | None = _single(
        "DEVICE", "Where tensors and models go. Default: cuda if there is one, else cpu.", _device
    )
    watts_per_core: float | None = _single(
        "WATTS", "What the CPU estimate charges for one busy core. Default: 10.", _watts_per_core
    )
    powercap: Path | None = _single("DIR", "Where RAPL's tree is mounted. Default: /sys/class/powercap.", Path)
    max_time: float | None = _single(
        "SECONDS",
        "The most time to spend on repeating one item. One whole call is always made. Default: 10.",
        _seconds_or_zero,
    )
    min_time: float | None = _single("SECONDS", "The least time to spend on repeating one item.", _seconds_or_zero)
    precision: float | None = _single("PERCENT", "Stop once the 95%% interval is this narrow on each side.", _precision)
    all: bool = _switch("Also measure the tests that use pytest-benchmark's own `benchmark` fixture.")

    data_root: Path | None = _single(
        "DIR",
        "Where to look for tensor files whose recorded path does not exist here.",
        _folder_of_tensors,
        starts_at="its source",
    )
    axes: Expression | None = _single(
        "EXPR", "Only the entries whose axes satisfy EXPR, such as 'batch_size <= 32'.", _axes
    )
    launch: str = _choice(
        "auto|graph|loop", "How kernels are launched. auto: in a CUDA graph where one can be captured."
    )
    cache: str = _choice("cold|warm", "cold: rotate copies of a kernel's inputs past the cache's size. Default: cold.")
    sweep: Sequence[tuple[str, list[int]]] = _repeated(
        "AXIS=1,8,64", "Run each collected Definition over these axis values, on seeded random inputs.", _swept
    )
    tolerance: Sequence[tuple[str, Tolerance]] = _repeated(
        "'GLOB atol=X rtol=Y'", "The tolerance for the workloads whose names match GLOB.", _tolerance
    )
    search: bool = _switch("Search each kernel for a shape that it gets wrong.")

    compare_fail: Sequence[Policy] = _repeated(
        "METRIC:5%", "Fail each test whose METRIC regressed against the baseline.", _threshold
    )
    budget: Sequence[Policy] = _repeated(
        "METRIC:0.2J", "Fail each test whose METRIC is above this amount. Needs no baseline.", _budget
    )
    accept: Sequence[str] = _repeated("GLOB", "Let these tests change, for an intended cost or new inputs.")
    strict: bool = _switch(
        "An inconclusive verdict, a warning on the measurement, or a gated test that vanished fails too."
    )
    other_card: bool = _switch("Compare with a baseline from another card of the same model, with a wider interval.")

    against: str | None = _single(
        "REV|DIR", "Compare with this git revision or folder, measured now, in turns with the code under test."
    )
    against_python: str | None = _single(
        "PYTHON", "The interpreter for that side. Alone, it compares two interpreters on this tree."
    )
    against_build: str | None = _single("COMMAND", "Run in the base's folder before its tests, once for each commit.")
    against_share: Sequence[str] = _repeated("GLOB", "Untracked or ignored files that the base may read.")
    against_seal: str = _choice(
        "auto|mount|landlock|none", "How the kernel keeps the base from your files. Default: auto."
    )
    against_timeout: float | None = _single(
        "SECONDS", "When that side counts as hung. Default: 60, and more for slow work.", _amount
    )
    against_both_fit: bool = _switch(
        "Two servers fit on the card at once, each as large as alone, so they may take short turns."
    )
    affected: bool = _switch("In a paired run, measure only the tests that the change can reach.")

    operators: bool = _switch("Also find what each torch operator of the work costs.")
    operators_time: float = _single(
        "SECONDS", "The most time for replaying one test's operators. Default: 60.", _amount, 60.0
    )
    operators_out: Path | None = _single(
        "DIR", "Write each test's costliest operators there, as Workload Datasets.", _folder_to_write, starts_at="cwd"
    )
    report: Sequence[Path] = _repeated("FILE", "Write a report; the suffix picks the form.", Path, starts_at="cwd")
    price: Price | None = _single(
        "0.15", "The price of a kWh, with a currency if you like. Reports then give money.", _price
    )
    co2: float | None = _single("400", "The grams of CO2 for a kWh. Reports then give grams.", _grams)

    invocation: Invocation = Invocation()
    texts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The options that take one value, as they were written."""

    @classmethod
    def parse(cls, given: Mapping[str, Any], invocation: Invocation | None = None) -> Options:
        """Check the options that are given, by name: each a text or a number, a list of them, or a switch's bool."""
        invocation, values, texts = invocation or Invocation(), dict[str, Any](), {}
        for name, value in given.items():
            if (form := TABLE[name].form) == "switch":
                values[name] = bool(value)
            elif form == "repeated":
                values[name] = [_parsed(name, str(one), invocation) for one in value]
            elif value is not None and (text := str(value).strip()):
                values[name], texts[name] = _parsed(name, text, invocation), text
        return cls(**values, invocation=invocation, texts=texts)

    @property
    def limits(self) -> Limits:
        from pytest_energybench.measure.stopping import DEFAULT_MAX_S, Limits

        max_s = max(DEFAULT_MAX_S, self.min_time or 0) if self.max_time is None else self.max_time
        return Limits(max_s, self.min_time, self.precision)

    @property
    def meter_choice(self) -> MeterChoice:
        from pytest_energybench.measure.meter_pool import MeterChoice

        choice = MeterChoice(self.meter, self.gpus, pinned=self.invocation.pinned_gpu)
        watts_per_core, powercap = self.watts_per_core or choice.watts_per_core, self.powercap or choice.powercap
        return dataclasses.replace(choice, watts_per_core=watts_per_core, powercap=powercap)

    @functools.cached_property
    def policy(self) -> Policy:
        from pytest_energybench.gate.policy import Policy

        own = Policy(
            accept=tuple(self.accept), strict=self.strict, other_card=self.other_card, is_saved=self.invocation.is_saved
        )
        return functools.reduce(Policy.overridden_by, [*self.compare_fail, *self.budget], own)

    @property
    def factors(self) -> Factors:
        from pytest_energybench.results.costs import Factors

        return Factors(price=self.price, co2_g_per_kwh=self.co2)

    @property
    def cuda_index(self) -> int | None:
        """The index of the CUDA device. None for the CPU."""
        kind, _, index = (self.device or "cuda").partition(":")
        return int(index or 0) if kind == "cuda" else None

    @property
    def wants_operators(self) -> bool:
        return self.operators or not self.invocation.flagged.isdisjoint(("operators_time", "operators_out"))

    def tolerance_for(self, workload: str) -> Tolerance:
        from pytest_energybench.kernels.formats.fields import Tolerance

        matching = (given for glob, given in self.tolerance if fnmatch.fnmatchcase(workload, glob))
        return functools.reduce(Tolerance.overridden_by, matching, Tolerance())


TABLE: dict[str, Row] = {field.name: field.metadata["row"] for field in dataclasses.fields(Options) if field.metadata}


def _parsed(name: str, text: str, invocation: Invocation) -> object:
    row = TABLE[name]
    start = invocation.cwd if row.starts_at == "cwd" else invocation.start_of(name)
    try:
        return row.parse(start / Path(text).expanduser() if row.starts_at else text)
    except EnergybenchError as error:
        shown = "" if repr(text)[:-1] in str(error) else text[:100]  # so that it is said once
        raise EnergybenchError(f"{option(name, shown)}: {error}") from None
