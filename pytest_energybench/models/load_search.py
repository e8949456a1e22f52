"""Which load to try next, in the search for the highest that keeps to the SLO. It sends nothing itself.

Halving alone would take about 13 probes between 1 and 500. But a probe shows more than a yes or a no: how near the
latencies came to their limits, and under overload, how much the server took. So the next goes where those say that
the limit is, and halving is the fallback.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

from pytest_energybench.results.intervals import Interval

STEP = 1.048
"""The search ends when a load that keeps to the SLO and one that does not are this near."""
_WIDEST_UNSURE = 1.12  # how far from the answer the nearest sure probe may be
_LONGEST_STRIDE = 8.0
_AIM = 0.98  # of the expected limit, so that a probe a step higher closes the search
_NEAR_THE_CEILING, _FAR_APART = 1.5, 1.2  # ratios of loads
_JUMP, _NEAR_THE_LIMIT = 1.5, 0.85  # pressures
_MOST_PROBES = 30


@dataclasses.dataclass(frozen=True)
class Finding:
    """What one probe showed."""

    load: float
    keeps: bool
    is_sure: bool
    pressure: float
    """The highest ratio of a percentile to its limit."""
    is_whole: bool = True
    """Whether it lasted for a pass. One that keeps to the SLO by far may end sooner."""
    capacity: float | None = None
    """Under overload, the load that the server did take."""
    ceiling: str | None = None
    """Why this load says nothing of the server's limit, if so. It then counts as too high."""


@dataclasses.dataclass(frozen=True)
class Scale:
    """The loads that can be tried."""

    least: float
    most: float
    is_rate: bool

    def nearest(self, load: float) -> float:
        load = max(self.least, min(load, self.most))
        return float(f"{load:.3g}") if self.is_rate else round(load)

    def above(self, load: float, factor: float = STEP) -> float:
        return self.nearest(load * factor if self.is_rate else max(load + 1, math.floor(load * factor)))

    def below(self, load: float, factor: float = STEP) -> float:
        return self.nearest(load / factor if self.is_rate else min(load - 1, math.ceil(load / factor)))

    def are_adjacent(self, lower: float, higher: float) -> bool:
        return higher <= self.above(lower) or lower >= self.below(higher)


class Search:
    def __init__(self, probe: Callable[[float, bool], Finding], scale: Scale) -> None:
        """`probe` tries a load, and is told whether it must last for a whole pass if it keeps to the SLO."""
        self._probe, self._scale = probe, scale
        self.findings: list[Finding] = []
        """In the order of their probes."""

    def run(self, first: float, is_expected: bool) -> None:
        """If the `first` load `is_expected` to be the answer, one that is lower must be shown twice."""
        load: float | None = self._scale.nearest(first)
        is_confirmed = not is_expected
        while load is not None and len(self.findings) < _MOST_PROBES:
            is_again = any(one.load == load for one in self.findings)
            may_be_the_answer = is_again or bool(self.broken) or (is_expected and len(self.findings) < 2)
            self.findings.append(self._probe(load, may_be_the_answer))
            load = self._next_load()
            if is_expected and len(self.findings) == 1 and self.kept and load:
                load = self._scale.above(self.kept.load)
            if load is None and not is_confirmed and self.broken and self.broken.load <= first:
                load, is_confirmed = self.broken.load, True

    @property
    def kept(self) -> Finding | None:
        """The highest load that kept to the SLO."""
        return next((one for one in reversed(self._by_load) if one.keeps), None)

    @property
    def broken(self) -> Finding | None:
        """The lowest above that, which did not."""
        return next(iter(self._above), None)

    @property
    def ceiling(self) -> str | None:
        """Why the server's limit was not found, if the search ended below it."""
        return self.broken.ceiling if self.broken else "no higher load can be sent."

    @property
    def max_load(self) -> Interval | None:
        """Its interval reaches to the nearest probes that were sure. None if no load kept to the SLO."""
        if not self.kept:
            return None
        lower, higher = self._nearest_sure()
        high = higher.load if higher and not higher.ceiling else self._scale.most + 1
        return Interval(self.kept.load, lower.load if lower else 0.0, high)

    @property
    def _by_load(self) -> list[Finding]:
        """The last finding at each load."""
        return sorted({one.load: one for one in self.findings}.values(), key=lambda one: one.load)

    @property
    def _above(self) -> list[Finding]:
        return list(itertools.takewhile(lambda one: not one.keeps, reversed(self._by_load)))[::-1]

    def _nearest_sure(self) -> tuple[Finding | None, Finding | None]:
        lower = next((one for one in reversed(self._by_load) if one.keeps and one.is_sure), None)
        return lower, next((one for one in self._above if one.is_sure), None)

    def _next_load(self) -> float | None:
        scale, kept, broken = self._scale, self.kept, self.broken
        if not kept:
            assert broken is not None
            return None if broken.load <= scale.least else self._downwards(broken)
        if not broken and kept.load < scale.most:
            return self._upwards(kept)
        is_at_the_ceiling = broken and broken.ceiling and broken.load <= _NEAR_THE_CEILING * kept.load
        if broken and not (is_at_the_ceiling or scale.are_adjacent(kept.load, broken.load)):
            return self._between(kept, broken)
        return kept.load if not kept.is_whole else self._past_the_unsure()

    def _upwards(self, kept: Finding) -> float:
        least = self._scale.above(kept.load, self._least_stride())
        if not kept.is_sure and kept.pressure > _NEAR_THE_LIMIT:
            return least
        expected = self._crossing(self._by_load[-2:])
        if len(self.findings) == 1 and not kept.is_whole:  # the next two had better lie on either side
            expected *= 2
        return max(least, self._scale.nearest(min(_AIM * expected, _LONGEST_STRIDE * kept.load)))

    def _downwards(self, broken: Finding) -> float:
        most = self._scale.below(broken.load, self._least_stride())
        if not broken.is_sure:
            return most
        expected = self._taken_under(broken, 0) or _AIM * self._crossing(self._by_load[:2])
        expected = expected if expected < broken.load else 0
        return min(most, self._scale.nearest(max(expected, broken.load / _LONGEST_STRIDE)))

    def _between(self, kept: Finding, broken: Finding) -> float:
        scale, middle = self._scale, math.sqrt(kept.load * broken.load)
        stride = self._least_stride()
        lowest, highest = scale.above(kept.load, stride), scale.below(broken.load, stride)
        if lowest >= highest or broken.ceiling:
            expected = (broken.ceiling and self._taken_under(broken, kept.load)) or middle
            return max(kept.load + (not scale.is_rate), min(scale.nearest(expected), broken.load - (not scale.is_rate)))
        if not kept.is_sure and kept.pressure > _NEAR_THE_LIMIT:
            return lowest
        if not broken.is_sure:
            return highest
        expected = self._taken_under(broken, kept.load) or self._expected_between(kept, broken)
        return max(lowest, min(scale.nearest(expected), highest))

    def _expected_between(self, kept: Finding, broken: Finding) -> float:
        """Latency bends upwards, so the limit lies beyond where the chord puts it, and before the lower slope does."""
        chord = min(self._crossing([kept, broken]), broken.load)
        lower = [one for one in self._by_load if one.keeps and one.load * _FAR_APART <= kept.load]
        tangent = self._crossing([lower[-1], kept]) if lower else chord
        if tangent >= broken.load and broken.pressure > _JUMP:  # it jumps, and nothing says where
            return math.sqrt(kept.load * broken.load)
        return _AIM * math.sqrt(chord * max(chord, min(tangent, broken.load)))

    def _past_the_unsure(self) -> float | None:
        """A load beyond those at which the probes could not tell, on a side where the nearest sure one is far."""
        scale, (lower, higher) = self._scale, self._nearest_sure()
        least, most = lower.load if lower else 0.0, higher.load if higher else math.inf
        if not (unsure := [one.load for one in self._by_load if least < one.load < most]):
            return None
        below, above = scale.below(unsure[0], STEP ** len(unsure)), scale.above(unsure[-1], STEP ** len(unsure))
        if least * _WIDEST_UNSURE < unsure[0] and least < below < unsure[0]:
            return below
        return above if most > _WIDEST_UNSURE * unsure[-1] and unsure[-1] < above < most else None

    def _least_stride(self) -> float:
        """It grows while the probes fall on one side, so that a wrong expectation costs few of them."""
        last = self.findings[-1]
        in_a_row = len(list(itertools.takewhile(lambda one: one.keeps == last.keeps, reversed(self.findings))))
        steps = self.findings[-in_a_row:]
        creeping = [abs(math.log(b.load / a.load)) for a, b in itertools.pairwise(steps)]
        creeping = list(itertools.takewhile(lambda size: size < math.log(2), reversed(creeping)))
        return math.pow(STEP, 2 ** min(len(creeping), 5))

    def _taken_under(self, broken: Finding, kept_load: float) -> float | None:
        """The load that the server took when it was overloaded, unless the probes have ruled that out."""
        taken = [one.capacity for one in self._above if one.capacity]
        return next((one for one in taken if kept_load / _FAR_APART <= one < broken.load), None)

    def _crossing(self, findings: Sequence[Finding]) -> float:
        """Where the pressure reaches 1 on a line through these two, or through one and the origin."""
        points = [(one.load, one.pressure) for one in findings]
        (load, pressure), (other_load, other_pressure) = [(0.0, 0.0), *points][-2:]
        if self._scale.is_rate and pressure:  # a queue's wait is the reciprocal of the capacity that is left
            pressure, other_pressure = 2 - 1 / pressure, 2 - 1 / other_pressure
        if other_pressure <= pressure:
            return math.inf
        return load + (1 - pressure) * (other_load - load) / (other_pressure - pressure)
