"""From a measured call to its operators' energy: record, replay the costliest first, and account for the rest."""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
import itertools
import math
import operator
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from pytest_energybench.errors import first_line, option
from pytest_energybench.kernels import counting, launch, tensors
from pytest_energybench.measure.bench import Bench
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.measure.task import Work
from pytest_energybench.operators import export
from pytest_energybench.operators.recording import Call, RecordedCall, record
from pytest_energybench.operators.series import Series, series_of, with_small_calls_pooled
from pytest_energybench.results.intervals import Interval, Metric
from pytest_energybench.results.record import COMPILED_GRAPHS, LeftOver, Operator, Record
from pytest_energybench.system import device as devices
from pytest_energybench.system.clock import now_s

__tracebackhide__ = True

_WHAT_IS_RECORDED = "Profile a call that runs torch's operators."
_LARGE_SHARE, _NEGLIGIBLE_SHARE = 0.01, 0.01  # of all the operators' expected cost: one's, and all that are left
_FEW = 8  # so many are replayed however cheap they look
_FEWEST_CALLS = 8
_LIMITS = {
    ("cuda", True): Limits(max_s=1.4, min_s=0.7, precision_share=0.015),  # work at the power cap needs over 1.2 s
    ("cuda", False): Limits(max_s=0.5),
    ("cpu", True): Limits(max_s=0.6),
    ("cpu", False): Limits(max_s=0.15),
}
"""For one replay: by device, and by whether the operator is expected to be a large part."""
_OUT_OF_TIME = f"there was no time left. Raise {option('operators_time')}"
_TOO_SMALL = "they are the cheapest, at about 1% together"

_GRAPH_LAUNCHES = 96  # in the time of so many small kernels, the host has launched the graph again
_MOST_COPIES = 64


class Totals(NamedTuple):
    """The energy and time of all the calls of a series."""

    energy_j: Interval
    time_s: Interval


def profile(bench: Bench, whole: Record, work: Work, budget_s: float, folder: Path | None) -> Record:
    """The record of the whole work, with its operators."""
    try:
        recording = _recorded(work, "cuda" if whole.meter.is_gpu else "cpu")
    except Exception as error:  # it ran well unwatched
        if devices.context_error():
            raise
        return whole.with_notes(
            f"no operators were found, as the work cannot be recorded: {first_line(error):.200}. {_WHAT_IS_RECORDED}"
        )
    if not recording.families:
        cause = "the work ran none of torch's on the metered device"
        if recording.unrecorded:
            cause = f"it ran only {', '.join(recording.unrecorded)}, which cannot be recorded"
        return whole.with_notes(f"no operators were found: {cause}. {_WHAT_IS_RECORDED}")
    replays = _Replays(bench, recording, budget_s, whole.meter.is_gpu)
    with torch.no_grad(), torch.autocast("cuda" if whole.meter.is_gpu else "cpu", enabled=False):
        found = replays.of([series for family in recording.families for series in series_of(family)])
    rows = {series: _row(series, energy_j, work.cycle) for series, (energy_j, _) in found.items()}
    ranked = sorted(rows, key=lambda series: -rows[series].energy.value)
    whole = whole.replaced(operators=[rows[series] for series in ranked])
    busy_s = Interval.total(time_s for _, time_s in found.values()).scaled(1 / work.cycle)
    left_over, notes = _left_over(whole, busy_s, recording.unrecorded | replays.passed_over, replays.spent_s), []
    if COMPILED_GRAPHS in whole.details:
        notes.append("its operators are those of eager mode, which torch.compile fuses, so they may add up to more.")
    if left_over.energy.high < 0:
        notes.append("its operators cost more when replayed apart than they do together, so the rest is negative.")
    if folder and (written := export.write_costliest([series.largest for series in ranked], folder)):
        notes.append(
            f"its costliest operators are in {folder}, as the datasets {', '.join(written)}. "
            "Name that folder to pytest to measure them."
        )
    return whole.replaced(left_over=left_over).with_notes(*notes)


def _recorded(work: Work, device_type: str) -> RecordedCall:
    call = dataclasses.replace(work, setup=None).run_once

    def one_cycle() -> None:
        for _ in range(work.cycle):
            if work.setup:
                with torch.utils._python_dispatch._disable_current_modes():
                    work.setup()
            call()

    return record(one_cycle, device_type)


class _Replays:
    def __init__(self, bench: Bench, recording: RecordedCall, budget_s: float, is_gpu: bool) -> None:
        self._bench, self._recording, self._budget_s = bench, recording, budget_s
        self._is_gpu = is_gpu
        self._known: dict[Hashable, Mapping[str, Metric] | str] = {}
        self.spent_s = 0.0
        self.passed_over: dict[str, str] = {}

    def of(self, every: Sequence[Series]) -> dict[Series, Totals]:
        """Those that could be replayed. All get a quick figure first, and then the costly ones their own."""
        total = sum(map(self._expected, every))
        shares = {series: self._expected(series) / total for series in every}
        quick = with_small_calls_pooled(every)
        # One replay serves every row that needs it, so its turn comes by their sum.
        served: dict[Hashable, float] = collections.defaultdict(float)
        for series in every:
            served[quick[series].replayed[-1].signature] += shares[series] / len(quick[series].replayed)
        found: dict[Series, Totals | str] = {}
        left = 1.0
        for series in sorted(every, key=lambda one: -served[quick[one].replayed[-1].signature]):
            is_worth_it = left > _NEGLIGIBLE_SHARE or len(self._known) < _FEW or (self._is_gpu and not series.is_small)
            is_large = served[quick[series].replayed[-1].signature] >= _LARGE_SHARE
            found[series], left = self._totals(quick[series], is_large, is_worth_it), left - shares[series]
        for series in sorted(every, key=lambda one: -shares[one]):
            if quick[series].borrows and (shares[series] >= _LARGE_SHARE or len(self._known) < _FEW):
                own = self._totals(series, is_large=True, is_worth_it=True)
                found[series] = found[series] if isinstance(own, str) else own
        self.passed_over = {series.family.name: why for series, why in found.items() if isinstance(why, str)}
        return {series: totals for series, totals in found.items() if isinstance(totals, Totals)}

    def _totals(self, series: Series, is_large: bool, is_worth_it: bool) -> Totals | str:
        each = []
        for call in series.replayed:
            if isinstance(metrics := self._measured(call, is_large, is_worth_it), str):
                return metrics
            each.append(metrics)
        return Totals(*(series.total([one[name] for one in each]) for name in ("energy", "time")))

    def _expected(self, series: Series) -> float:
        """Guess a series' cost. A GPU runs behind the host, so there the host's time says nothing."""
        return sum(call.size * call.count if self._is_gpu else call.seconds for call in series.calls)

    def _measured(self, call: Call, is_large: bool, is_worth_it: bool) -> Mapping[str, Metric] | str:
        """The metrics of one call, or why there are none."""
        if call.signature in self._known:
            return self._known[call.signature]
        device = self._device_of(call)
        limits = _LIMITS[device.type, is_large]
        if not self._is_gpu:
            limits = Limits(max(limits.max_s, _FEWEST_CALLS * call.seconds / call.count))
        if not is_worth_it or (self._known and self.spent_s + limits.max_s > self._budget_s):
            return _OUT_OF_TIME if is_worth_it else _TOO_SMALL
        began_s = now_s()
        try:
            with devices.made_current(device):
                are_cold = self._recording.touched_old_bytes > devices.cache_bytes(device)
                self._known[call.signature] = self._bench.measure_beside(_replay_of(call, device, are_cold), limits)
        except Exception as error:  # it waits for the host, needs more memory, or takes only its first values
            if devices.context_error():
                raise
            self._known[call.signature] = f"it could not be replayed: {first_line(error):.200}"
        self.spent_s += now_s() - began_s
        return self._known[call.signature]

    def _device_of(self, call: Call) -> torch.device:
        if not self._is_gpu:
            return torch.device("cpu")
        inputs = call.arguments.tensors if call.arguments else []
        return next((one.device for one in inputs if one.is_cuda), None) or devices.resolve("cuda")


def _row(series: Series, energy_j: Interval, cycle: int) -> Operator:
    calls = sorted(f"{call.signature} {call.count}" for call in series.calls)
    return Operator(
        name=series.family.name,
        module=series.family.module,
        shapes=series.largest.shapes,
        calls=series.count / cycle,
        energy=energy_j.scaled(1 / cycle).in_unit("J"),
        distinct_shapes=len({str(call.shapes) for call in series.calls}),
        signature=hashlib.sha256(str(calls).encode()).hexdigest()[:12],
    )


def _left_over(whole: Record, busy_s: Interval, not_replayed: dict[str, str], seconds: float) -> LeftOver:
    parts_j = Interval.total(one.energy for one in whole.operators or ())
    rest = LeftOver(
        energy=whole.metrics["energy"].minus(parts_j).in_unit("J"), not_replayed=not_replayed, seconds=seconds
    )
    if idle_w := sum(device.idle_w or 0 for device in whole.meter.devices):
        cards = len(whole.meter.devices)
        waiting_j = whole.metrics["time"].minus(busy_s.scaled(1 / cards)).scaled(idle_w)
        most_j = max(0.0, rest.energy.value)
        value_j, low_j, high_j = (max(0.0, one) for one in waiting_j.numbers)
        waiting = Metric(min(value_j, most_j), min(low_j, most_j), high_j, "J")
        return rest.replaced(waiting=waiting)
    return rest


def _replay_of(call: Call, device: torch.device, weights_are_cold: bool) -> Work:
    """Turn one recorded call into work that is measured as a kernel is: in a CUDA graph, with its weights cold.

    What the work made itself is taken to be in the cache still, so only older tensors rotate through copies.
    """
    assert call.arguments is not None
    recorded = call.arguments.safe_for(call.operator)
    own = recorded.tensors
    rotates = [
        is_old and weights_are_cold and one.device == device for one, is_old in zip(own, recorded.are_old, strict=True)
    ]
    old_bytes = sum(counting.stored_bytes(one) for one in itertools.compress(own, rotates))
    copies = math.ceil(launch.CACHES_TO_PASS * devices.cache_bytes(device) / old_bytes) if old_bytes else 1
    copies = copies if copies <= _MOST_COPIES else 1  # so small that a miss costs little beside the launch
    sets = [
        own,
        *(
            [tensors.copy_of(one) if is_rotated else one for one, is_rotated in zip(own, rotates, strict=True)]
            for _ in range(copies - 1)
        ),
    ]
    calls = [functools.partial(call.operator, *one.args, **one.kwargs) for one in map(recorded.with_tensors, sets)]
    in_turn, wait = map(operator.call, itertools.cycle(calls)).__next__, devices.waiter(device)
    if device.type != "cuda":
        return Work(in_turn, wait)
    batch = copies * math.ceil(_GRAPH_LAUNCHES / call.size / copies)
    replay = devices.capture_graph(in_turn, batch, device)
    return Work(lambda: (calls, replay()), wait, batch=batch)  # a graph holds only the addresses of its inputs
