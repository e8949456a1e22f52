"""One live GPU in the monitor process: its poller, its card, and the tests that need the work to be paused."""

from __future__ import annotations

import contextlib
import math
import os
import time
from typing import NamedTuple

from pytest_energybench.estimation import activity, calibration, diagnosis
from pytest_energybench.estimation.idle_power import LEAK_SPAN_K
from pytest_energybench.estimation.observations import Chunk, DeviceFigures, Fault
from pytest_energybench.estimation.sensor_model import SensorModel
from pytest_energybench.meters.gpu import Gpu, ReadError
from pytest_energybench.meters.poller import Poller
from pytest_energybench.meters.readings import STATUS_INTERVAL_S, Status
from pytest_energybench.system import host_cache
from pytest_energybench.system.clock import now_s

_FAST_POLL_S = 0.001
_SURVEY_S, _LONGEST_SURVEY_S, _LONGEST_SURVEY_PERIODS = 0.85, 2.2, 6
_SURVEY_STEP_S = 0.3
_UNPOLLED_S = 0.5
_SILENT_S = 1.5
_ALONE_SHARE = 1.04  # of idle power, at most
_IDLE_RANGE_K = 15.0
_FALLEN_AFTER_S, _LINGERING_SHARE = 0.2, 0.25  # the second of idle power, and of the load above it
_POLLS_PER_UPDATE, _CHECK_POLLS_PER_UPDATE = 50, 8
_FEWEST_UPDATES = 4
_SILENT_PERIODS, _RESERVE_SILENT_SHARE = 5, 0.6
_IDLE_WAIT_S, _IDLE_WAIT_PERIODS = 0.15, 2.5
_SURVEY_NAP_S, _STATUS_NAP_S = 0.05, 0.01
_FIRST_READ_LEAD_S = 0.05  # the least time before a read that is aimed between two ticks


class Remarks(NamedTuple):
    faults: list[Fault]
    warnings: list[str]
    notes: list[str]


class LiveGpu:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.poller = Poller(gpu, owner_pid=os.getppid())
        self.card = SensorModel(gpu.identity(), self.poller.readings)
        self.sources = gpu.sources()
        self.started_s = 0.0
        self._longest_survey_s = max(_LONGEST_SURVEY_S, _LONGEST_SURVEY_PERIODS * gpu.datasheet.longest_period_s)
        self.pulsed = False
        self._fallbacks: list[str] = []
        self._idled_alone = False
        """Whether idle power was taken while no other process used the card."""
        self._has_seen_neighbour = False
        self._fell_promptly = False
        """From the last load. On a card whose power is always slow to fall, that shows nothing."""

    @property
    def needs_pulses(self) -> bool:
        return not self.pulsed and self.card.sensor.is_power_reading

    def start(self, preferred: str | None) -> None:
        """Poll the best source, and the power reading as a check. Until its lag test, poll its reserves too."""
        card = self.card
        self._fallbacks = []
        if not card.trusted:
            self.poll_all()
            return
        card.prefer(preferred)
        power = calibration.power_source(card.sensors)
        intervals_s = {power: card.sensors[power].period_s / _CHECK_POLLS_PER_UPDATE} if power else {}
        for source in card.trusted if card.needs_lag_test else card.trusted[:1]:
            if source != power or source == card.sensor.source:
                intervals_s[source] = max(_FAST_POLL_S, card.sensors[source].period_s / _POLLS_PER_UPDATE)
        self.poller.start(intervals_s)
        self.started_s = now_s()

    def poll_all(self) -> None:
        self.poller.start(dict.fromkeys(self.sources, _FAST_POLL_S))
        self.started_s = now_s()

    def wait_for_updates(self) -> tuple[float, float]:
        """Wait until each source that answers has updated a few times. Returns the span that it waited."""
        readings, start_s = self.card.readings, now_s()

        def fewest_updates() -> int:
            answering = (readings.updates[source] for source in self.sources if source not in readings.errors)
            return min((sum(one.seen_s > start_s for one in each[-_FEWEST_UPDATES:]) for each in answering), default=0)

        time.sleep(_SURVEY_S)
        while fewest_updates() < _FEWEST_UPDATES and now_s() - start_s < self._longest_survey_s:
            self.poller.check()
            time.sleep(_SURVEY_NAP_S)
        self.poller.check()
        return start_s, now_s()

    def survey(self, preferred: str | None, work: Chunk | None) -> None:
        card = self.card
        start_s, end_s = self.wait_for_updates()
        card.survey(start_s, end_s, preferred)
        while card.undecided and end_s - start_s < self._longest_survey_s - _SURVEY_STEP_S:
            time.sleep(_SURVEY_STEP_S)
            card.survey(start_s, end_s := now_s(), preferred)
        if work:
            card.note_falling_edge(work.end_s, end_s)
        self._idled_alone = _is_unused(card.readings.status[-1])
        unchecked_or_off = card.counter not in card.trusted or not card.disagreements
        if card.counter and unchecked_or_off and not card.counter_loses_when_polled:
            card.note_unpolled_counter(self.unpolled_counter_watts(), start_s, end_s)
        if work:
            card.note_idle(start_s, end_s)

    def test_for_lag(self, work_end_s: float) -> None:
        """Give the source its lag test, if due, by idling after the end of this work. It may then be replaced."""
        card = self.card
        if card.needs_lag_test and (needed_s := card.lag_test_takes_s(work_end_s)):
            time.sleep(max(0.0, work_end_s + needed_s - now_s()))
            source = card.sensor.source
            card.note_falling_edge(work_end_s, now_s())
            if source in card.trailing:
                host_cache.remember("sources", self.gpu.uuid, card.sensor.source)
                card.note_idle(work_end_s, now_s())

    def unpolled_counter_watts(self) -> float | None:
        """Power by two reads of the counter, a whole number of updates apart, with nothing polled between."""
        self.poller.stop()
        grid = self.card.sensors[self.card.counter].grid
        if grid is None:
            return None
        updates = max(1, round(_UNPOLLED_S / grid.period_s))
        first = math.ceil((now_s() + _FIRST_READ_LEAD_S - grid.tick_s) / grid.period_s - 0.5) + 0.5
        joules = []
        with contextlib.suppress(ReadError):
            for tick in (first, first + updates):
                time.sleep(max(0.0, grid.tick_s + tick * grid.period_s - now_s()))
                joules.append(self.gpu.read(self.card.counter))
            return (joules[1] - joules[0]) / (updates * grid.period_s)
        return None

    def check(self) -> None:
        """Raise if the GPU is gone. If its source has gone silent, move to the power reading."""
        self.poller.check()
        card = self.card
        if not self._is_silent(card.sensor.source):
            return
        power = calibration.power_source(card.sensors)
        if power is None or self._is_silent(power):
            raise card.silent()
        cause = card.readings.errors.get(card.sensor.source, "it is frozen or stalled")
        self._fallbacks.append(f"its {card.sensor.source} stopped answering ({cause}), so the power reading was used.")
        card.prefer(power)

    def _is_silent(self, source: str) -> bool:
        updates = self.card.readings.updates[source]
        last_s = max(self.started_s, updates[-1].seen_s if updates else 0)
        silent_s = max(_SILENT_S, _SILENT_PERIODS * self.card.sensors[source].period_s)
        # Sensors that freeze together do so at different ticks, so the reserve is judged more strictly.
        return now_s() - last_s > (silent_s if source == self.card.sensor.source else _RESERVE_SILENT_SHARE * silent_s)

    def is_undisturbed(self) -> bool:
        """Whether nothing runs on it or throttles it just now."""
        status = self.gpu.status()
        return _is_unused(status) and not any(diagnosis.throttling([status]))

    def inspect(self, figures: DeviceFigures, start_s: float, end_s: float, external: bool, sides: int) -> Remarks:
        """The remarks on work that has just ended. Also brings `figures.idle_w` up to date."""
        card = self.card
        status = card.readings.status_between(start_s, end_s + STATUS_INTERVAL_S)
        faults = [*diagnosis.throttling(status), *([diagnosis.MIG] if card.identity.mig else [])]
        found = Remarks(faults, [*self._fallbacks, *diagnosis.counter_resets(card, start_s)], [])
        for doubtful, text in diagnosis.distrusted_sources(card):
            (found.warnings if doubtful else found.notes).append(text)
        for source in self.sources:
            if source not in card.sensors and source in card.readings.errors:
                found.notes.append(f"its {source} does not answer ({card.readings.errors[source]}).")
        # In a container the list holds the host's numbers, ours alone, or nothing, so it rules no neighbour out.
        listed = {one.pids for one in status if one.pids}
        others = {tuple(pid for pid in pids if not self.poller.is_own[pid]) for pids in listed}
        unrecognised_own = sides if external or others == listed else 0
        has_company = max(map(len, others), default=0) > unrecognised_own
        if self._busy_without_us(end_s, is_listed_alone=bool(listed) and not has_company and not external):
            self._has_seen_neighbour = True
            found.faults.append(diagnosis.NEIGHBOUR)
            return found
        if not external and self._went_on_working(figures, end_s):
            found.faults.append(diagnosis.WENT_ON)
            return found
        if self._has_seen_neighbour and not self._idled_alone:
            card.idle.forget()
        self._idled_alone = True
        if has_company and len(others) > 1:
            found.faults.append(diagnosis.VISITOR)
        elif has_company and not external:
            found.notes.append("another process has it open, but was not running when our work ended.")
        self._refresh_idle(figures, end_s)
        return found

    def _busy_without_us(self, work_end_s: float, is_listed_alone: bool) -> bool:
        """Whether the GPU goes on working after our work has ended. Waits only until something shows that it does not.

        A low utilisation may be as stale as a high one, so it counts only where power cannot tell.
        """
        card = self.card
        while not (status := self.gpu.status()).says_idle:
            after = calibration.steps_after(card.sensor, card.steps(card.sensor.source, work_end_s), work_end_s)
            idle_w = card.idle.most_w(status.temperature_c) if self._idled_alone else 0.0
            is_at_idle = bool(len(after)) and float(after.least_watts[-1]) <= _ALONE_SHARE * idle_w
            if status.at_s > work_end_s + self.gpu.datasheet.utilisation_lag_s:
                return not _is_unused(status) if status.busy_share is not None else bool(idle_w) and not is_at_idle
            if (is_at_idle and is_listed_alone) or (_is_unused(status) and (is_at_idle or not idle_w)):
                return False
            time.sleep(_STATUS_NAP_S)
        return False

    def _went_on_working(self, figures: DeviceFigures, work_end_s: float) -> bool:
        """Whether its power stayed up for a while, as with a hidden neighbour that left while we waited."""
        card = self.card
        idle_w = card.idle.most_w(figures.temperature_c)
        if (load_w := figures.power_w.value - idle_w) < _LINGERING_SHARE * idle_w or not idle_w:
            return False
        steps = card.steps(card.sensor.source, work_end_s)
        after = calibration.steps_after(card.sensor, steps, work_end_s + _FALLEN_AFTER_S)
        lingers = any(after.least_watts > idle_w + _LINGERING_SHARE * max(load_w, idle_w))
        is_new, self._fell_promptly = lingers and self._fell_promptly, not lingers
        return is_new

    def _refresh_idle(self, figures: DeviceFigures, work_end_s: float) -> None:
        """Measure idle power again, if that is due.

        Idle power rises with heat, so it is taken again at a temperature far from those already seen.
        """
        card = self.card
        now_c, known_c = card.readings.status[-1].temperature_c, [at_c for at_c, _ in figures.idle_by_temperature]
        range_k = _IDLE_RANGE_K if len(known_c) > 1 else LEAK_SPAN_K + 1  # a second point gives the slope
        unseen = now_c is not None and known_c and not min(known_c) - range_k < now_c < max(known_c) + range_k
        needed_s = _IDLE_WAIT_S + _IDLE_WAIT_PERIODS * card.sensor.period_s
        if (unseen or not card.idle.clocks_up) and needed_s < 1:
            time.sleep(max(0.0, work_end_s + needed_s - now_s()))
            card.note_idle(work_end_s, now_s())
            card.fill_idle(figures)


def _is_unused(status: Status) -> bool:
    return status.says_idle or (status.busy_share or 0) < activity.IN_USE_SHARE
