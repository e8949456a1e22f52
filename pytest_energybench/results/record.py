"""What is stored for one test, under `extra_info["energybench"]` of its pytest-benchmark row."""

from __future__ import annotations

import enum
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from pytest_energybench.meters.readings import CPU_METERS
from pytest_energybench.results.intervals import Metric
from pytest_energybench.results.metrics import LOAD_UNITS, MAX_LOAD, is_metered
from pytest_energybench.results.units import readable

SCHEMA = 1
REFERENCE = "reference"
"""The implementation that a Definition brings, against which the others are checked and shown."""
MAYBE_WARM = "maybe-warm"
"""The `cache` of a kernel's method where cold was asked for, and could not be ensured."""

INTERPRETED = {"triton": "interpreted"}
"""In the method of a kernel that Triton's interpreter ran."""
COMPILED_GRAPHS, GRAPH_BREAKS = "compiled_graphs", "graph_breaks"
"""In the details of work that runs code from torch.compile: how many of each one call goes through."""
Status = Literal["regressed", "improved", "unchanged", "inconclusive", "new", "not comparable", "discredited"]


class ReasonCode(enum.StrEnum):
    CHANGE = "change"
    HEAT = "heat"
    BUDGET = "budget"
    WARNING = "warning"
    NO_BASELINE = "no-baseline"
    MISSING_METRIC = "missing-metric"
    OTHER_METER = "other-meter"
    OTHER_DEVICE = "other-device"
    OTHER_POWER_LIMIT = "other-power-limit"
    OTHER_METHOD = "other-method"
    OTHER_INPUTS = "other-inputs"
    OTHER_COUNTS = "other-counts"
    MIG = "mig"
    SHARED_CODE = "shared-code"
    SLO = "slo"
    QUALITY = "quality"
    FAULT = "fault"
    NO_EVIDENCE = "no-evidence"
    BLIND_SPOT = "blind-spot"
    UNPROVEN_SAVING = "unproven-saving"
    RENAMED = "renamed"
    SAME_SERVER = "same-server"
    OTHER_LOAD = "other-load"


class Stored(BaseModel):
    """The base of the stored models, which are frozen: `replaced` gives a changed copy.

    Keys added by a later release of the same schema are kept. NaN is refused, because it is not JSON.
    """

    model_config = ConfigDict(
        extra="allow", frozen=True, allow_inf_nan=False, populate_by_name=True, use_attribute_docstrings=True
    )

    def replaced(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)


class Device(Stored):
    """One metered GPU or CPU, and its state while it was measured."""

    name: str
    uuid: str
    source: str | None = None
    energy: Metric | None = None
    """This device's share of the energy of one call."""
    power_w: float | None = None
    idle_w: float | None = None
    idle_by_temperature: list[tuple[float, float]] = []
    """(°C, W) pairs, which tell a comparison how much this card's power rises with heat."""
    power_limit_w: float | None = None
    mig: bool = False
    virtual: bool = False
    """A CPU of a virtual machine."""
    temperature_c: float | None = None
    sm_clock_mhz: float | None = None
    busy_share: float | None = None
    """Absent where the card's utilisation may still have been that of earlier work. In a run of under 2.1 s, a low one
    is an upper bound."""
    capped_share: float | None = None
    """The share of the time at the power cap."""
    widened_by: dict[str, float] = {}
    """By cause, what was added to the half-width of its energy's interval, as a share of that energy."""
    reference_s: float | None = None
    """For a CPU: the time of a fixed piece of work beside the measurement, which shows how fast the machine was."""
    threads_reference_s: float | None = None
    """The same across cores, for work that kept several virtual ones busy."""


class MeterInfo(Stored):
    kind: str
    """Ours are nvml, rapl and estimate. Any other is a GPU back end's name."""
    source: str
    estimated: bool
    devices: list[Device]
    watts_per_core: float | None = None
    """What the estimate assumed."""

    @property
    def is_gpu(self) -> bool:
        return self.kind not in CPU_METERS

    @property
    def uuids(self) -> set[str]:
        return {device.uuid for device in self.devices}


class Subject(Stored):
    """What was measured, for grouping and plotting."""

    kind: str = "function"
    """Ours are function, kernel and model. A plugin may add others."""
    workload: str | None = None
    """The Definition's name, or the config's."""
    entry: str | None = None
    """The same for all implementations of one entry or sweep point."""
    implementation: str | None = None
    """A Definition's own code is "reference"."""
    axes: dict[str, int | float | str | bool] = {}
    """The entry's axes, or the swept keys."""


class Trace(Stored):
    """Power over time, from the start of the warm-up, and the span that the figures come from."""

    time_s: list[float]
    power_w: list[float]
    span_s: tuple[float, float]


class Sampling(Stored):
    calls: int
    """Calls in the measured span."""
    seconds: float
    """All the time spent, warm-up included."""
    learning_s: float = 0
    """Spent before that on testing the sensors, which is done once a run."""
    one_off_s: float = 0
    """What the first calls took beyond the steady pace, as in compiling. It is not in the figures."""
    stopped_by: str
    attempts: int = 1
    """How often the gate had it measured. The figures are from the last time."""


class ReplyStart(Stored):
    """How a model began its reply to one prompt, in a form that gives neither away."""

    words: str
    """A short hash of each of the first words, or token ids, with spaces between."""
    input_tokens: int | None = None
    asked_tokens: int | None = None
    """The length that was asked for. Absent from the runs of earlier releases."""


class Excerpt(Stored):
    prompt: str
    reply: str


class Quality(Stored):
    """What a model's replies are compared by."""

    starts: dict[str, ReplyStart]
    """By a hash of the prompt."""
    varieties: dict[str, int] = {}
    """For the measured replies, by a hash of the prompt: how many words each has that do not repeat the last few."""
    is_text: bool = True
    """False where the engine gave token ids alone."""
    is_repeatable: bool = True
    """Whether asking again gave the same replies."""
    threshold: float | None = None
    """The config's `max_divergence`."""
    excerpts: list[Excerpt] = []


class Divergence(Stored):
    """How often two models, given the same text so far, chose another next word. With its 95% interval."""

    share: float
    low: float
    high: float
    threshold: float
    words: int
    """How many were compared."""
    from_word: int = 1
    """Where in the replies those begin."""


class Operator(Stored):
    """The calls of one torch operator, in one module, on one set of shapes."""

    name: str
    module: str
    """Its path in the outermost module, with * for the place in a ModuleList. Empty outside any."""
    shapes: list[list[int]]
    """Of its tensor arguments. The largest, where they grow from call to call."""
    calls: float
    energy: Metric
    """Of all those calls within one call of the work."""
    distinct_shapes: int = 1
    """More than one for a series, as over a growing KV cache. A few are replayed, and the rest interpolated."""
    signature: str | None = None
    """A hash of the calls' shapes, strides, dtypes, scalars and numbers. Absent from the runs of earlier releases."""


class LeftOver(Stored):
    """The work's energy less its operators'."""

    energy: Metric
    waiting: Metric | None = None
    """The part of that which the GPU spent at idle power, between operators."""
    not_replayed: dict[str, str] = {}
    """By operator, why."""
    seconds: float
    """Spent on measuring the operators."""


class LoadProbe(Stored):
    """One load that was tried."""

    load: float
    kept: bool
    """To the SLO."""
    is_sure: bool
    requests: int
    metrics: dict[str, Metric]
    """The SLO's percentiles, the median latency, and the energy per token of the whole probe, as far as known."""


class AtLoad(Stored):
    """Figures of a pass at one load."""

    key: str
    """concurrency or request_rate."""
    load: float
    requests: int
    metrics: dict[str, Metric] = {}
    """Empty where they are the record's own."""

    def is_same_as(self, other: AtLoad) -> bool:
        return (self.key, self.load, self.requests) == (other.key, other.load, other.requests)


class LoadSearch(Stored):
    """The search for the highest load within the SLO."""

    key: str
    """concurrency or request_rate."""
    probes: list[LoadProbe]
    """In the order in which they ran."""
    measured: AtLoad
    """The load that the record's other metrics are of."""
    as_baseline: AtLoad | None = None
    """A further pass, where the baseline was measured at another load."""


class Heat(Stored):
    """The change that the difference in the GPU's temperature explains by itself, with its 95% interval."""

    warmer_k: float
    share: float
    low: float
    high: float
    matters: bool
    """Whether it is large beside the rest of the comparison's noise."""


class Change(Stored):
    """One metric against its baseline. Shares are signed: 0.05 is 5% more than the baseline.

    `share` is as measured. `low` and `high` bound the part that the code is to blame for, so heat is taken out of them.
    """

    baseline: float
    share: float
    low: float
    high: float
    threshold: float | None = None
    """None when the metric is shown but not gated."""
    status: Status
    heat: Heat | None = None

    def in_words(self, decimals: int = 1) -> str:
        """Such as "+5.0% (+4.1% to +5.9%)"."""
        return f"{self.share:+.{decimals}%} ({self.low:+.{decimals}%} to {self.high:+.{decimals}%})"


class Pairing(Stored):
    """How the test and its base were measured in turns."""

    turns: Literal["blocks", "calls", "runs"]
    """What one side's turn was: a short block of calls, one long call, or a whole run of the test."""
    rounds: int
    """How many turns of each side count."""


class Verdict(Stored):
    status: Status
    reason: str
    codes: list[str] = []
    """Why, for programs: the ReasonCode of each sentence of `reason`. Absent from the runs of earlier releases."""
    failed: bool = False
    """Whether the gate fails the test. A broken budget fails it under any status."""
    accepted: bool = False
    changes: dict[str, Change] = {}
    notes: list[str] = []
    """What differs from the baseline without barring the comparison, such as the driver."""
    pairing: Pairing | None = None
    """Absent where the baseline is a saved run."""
    divergence: Divergence | None = None
    """Of a model's replies from the baseline's."""
    explanation: list[str] = []
    """Of a regression: the commits, what differs between the two runs, and where the change lies."""
    baseline_id: str | None = None
    """The test's id in the baseline, where that is another."""
    drift: str | None = None
    """A rise over several saved runs, each too small to fail."""

    @property
    def word(self) -> str:
        """The status as reports give it. A limit that is broken is no regression, as it needs no baseline."""
        if self.status == "regressed" and self.codes and set(self.codes) <= {ReasonCode.BUDGET, ReasonCode.SLO}:
            return "over budget" if ReasonCode.BUDGET in self.codes else "over SLO"
        return self.status


class Record(Stored):
    schema_version: int = Field(default=SCHEMA, alias="schema")
    metrics: dict[str, Metric]
    meter: MeterInfo
    counts: dict[str, int | float] = {}
    fingerprint: str = ""
    """A hash of the work, never of the implementation."""
    recipe: str | None = None
    """A hash of what generated inputs were made from. Equal recipes are the same work, whatever the fingerprints."""
    parameters: str | None = None
    """A hash of the parameters behind a positional id, such as `cfg0`."""
    call: str | None = None
    """Its name among its test's measured calls. Absent for a first call that was given none."""
    thresholds: dict[str, float] | None = None
    """The test's own, from its marks or its config. Absent from the runs of earlier releases."""
    outcome: str = "passed"
    faults: list[str] = []
    """Why the figures may be wrong. Any of these fails the test, and the result is no baseline and is not ranked."""
    warnings: list[str] = []
    """Remarks on figures that are true, but may not be those that were wanted. `--energybench-strict` fails on them."""
    blind_spots: list[str] = []
    """Those warnings by which a large change could pass unseen. Any of them fails a gated test."""
    unchecked: list[str] = []
    """Those warnings by which a saving could be work that was left undone."""
    notes: list[str] = []
    """What a reader should know, though the figures stand. Each is one sentence, and then any advice."""
    method: dict[str, str] = {}
    """How the work was run, such as launch: graph. Results are compared only if `method_asked` is equal."""
    subject: Subject = Subject()
    contest: str | None = None
    """For a model: a name shared by the points of a sweep that answer like prompts, and so are ranked together."""
    position: int | None = None
    """Its place in the sweep. The quality of a contest's points is held against the first."""
    details: dict[str, Any] = {}
    """Facts of one kind of item, as plain JSON. A changed `replies_sha256` is shown in a comparison."""
    versions: dict[str, str] = {}
    settings: dict[str, str] | None = None
    """What the item's config set, and the switches of torch and the environment that bear on energy. No secrets."""
    slo: dict[str, float] | None = None
    """By latency percentile, the most seconds that it may be."""
    load_search: LoadSearch | None = None
    quality: Quality | None = None
    operators: list[Operator] | None = None
    """Costliest first."""
    left_over: LeftOver | None = None
    sampling: Sampling | None = None
    trace: Trace | None = None
    verdict: Verdict | None = None

    @property
    def method_asked(self) -> dict[str, str]:
        """The method, with a cache that could not be kept cold counted as cold. Earlier releases stored it so."""
        return {key: "cold" if value == MAYBE_WARM else value for key, value in self.method.items()}

    @property
    def is_within_slo(self) -> bool:
        """Whether the figures themselves keep to the SLO, whatever their intervals. True where there is none."""
        if self.load_search:
            return MAX_LOAD in self.metrics
        limits = (self.slo or {}).items()
        return all(name in self.metrics and self.metrics[name].value <= limit_s for name, limit_s in limits)

    def has_load_of(self, other: Record) -> bool:
        """False where two searches ended at different loads, so that only `max_load` can be compared."""
        ours, theirs = self.load_search, other.load_search
        return not (ours and theirs) or ours.measured.is_same_as(theirs.measured)

    def at_load_of(self, other: Record) -> Record:
        """The record with the figures that it has at the other's load, if it has any."""
        ours, theirs = self.load_search, other.load_search
        if not (ours and theirs and ours.as_baseline and ours.as_baseline.is_same_as(theirs.measured)):
            return self
        found = {name: one for name, one in self.metrics.items() if name == MAX_LOAD}
        return self.replaced(
            metrics=ours.as_baseline.metrics | found, load_search=ours.replaced(measured=ours.as_baseline)
        )

    def possible(self, metric: str) -> Metric:
        """A metric with the values that it may have. A concurrency is a whole number below the one that failed."""
        found = self.metrics[metric]
        is_whole = metric == MAX_LOAD and found.unit == LOAD_UNITS["concurrency"]
        return found.replaced(high=max(found.value, found.high - 1)) if is_whole else found

    def with_notes(self, *notes: str) -> Record:
        return self.replaced(notes=[*self.notes, *notes])

    def is_estimate(self, unit: str) -> bool:
        """Whether this record's figures in that unit are estimates."""
        return self.meter.estimated and is_metered(unit)

    def mark_of(self, metric: str) -> str:
        """What follows the metric's figure in a sentence, to say whether it is an estimate."""
        return " (estimated)" if self.is_estimate(self.metrics[metric].unit) else ""

    def __str__(self) -> str:
        """The figures with their intervals, then the meter, faults, warnings and notes."""
        width, lines = max(map(len, self.metrics), default=0), []
        for name, metric in self.metrics.items():
            value, low, high = (readable(one, metric.unit) for one in (metric.value, metric.low, metric.high))
            mark = ", estimated" if self.is_estimate(metric.unit) else ""
            lines.append(f"{name:{width}}  {value:>9}  (95%: {low} to {high}{mark})")
        devices = " + ".join(device.name for device in self.meter.devices)
        lines.append(f"Meter: {self.meter.kind} ({self.meter.source}) on {devices}")
        for kind, texts in (("Fault", self.faults), ("Warning", self.warnings), ("Note", self.notes)):
            lines += [f"{kind}: {text}" for text in texts]
        return "\n".join(lines)

    __repr__ = __str__  # what a notebook shows

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)
