"""One GPU's readings, and which of its sources can be trusted."""

from __future__ import annotations

import math

from pytest_energybench.errors import MeterError
from pytest_energybench.estimation import calibration, falling_edge
from pytest_energybench.estimation.idle_power import IdlePower
from pytest_energybench.estimation.sampling_error import mean_of_known
from pytest_energybench.estimation.steps import Sensor, Steps, learn_sensor, refine_grid, to_steps
from pytest_energybench.meters.readings import Identity, Readings
from pytest_energybench.results.intervals import Interval

_POLLING_LOSS_SHARE = 0.1
_IDLE_SETTLE_S = 0.06
_EDGE_HISTORY_S = 1.2
_GROSS_LOSS_SHARE = 0.25  # more than any error of gain
_HEALTHY_LOSS_SHARE = 0.06
_RECOVERY_SHARE = 0.03  # gained when the polling stops
_LONGEST_WITNESS_WAIT_S = 0.5
_GAP_REACHES = 3
_LONGEST_UNSURE_S = 0.1


class CalibratedSensors:
    def __init__(self, identity: Identity, readings: Readings) -> None:
        self.identity, self.readings = identity, readings
        self.sensors: dict[str, Sensor] = {}
        self.disagreements: dict[str, Interval] = {}
        """By source, the share by which it reads more than the power reading does."""
        self.unpolled_share: float | None = None
        """How much more the counter shows when nothing is polled than the power reading does."""
        self.trusted: list[str] = []
        self.trailing: set[str] = set()
        """The sources that still showed a load after another had shown its end."""
        self.proven: set[str] = set()
        """Those that agreed with another as a large load ended."""
        self._preferred: str | None = None
        self.idle = IdlePower()

    @property
    def sensor(self) -> Sensor:
        return self.sensors[self.trusted[0]]

    @property
    def counter(self) -> str:
        """The name of its energy counter. Empty if it has none that updates."""
        return next((source for source, sensor in self.sensors.items() if sensor.is_counter), "")

    def steps(self, source: str, since_s: float) -> Steps:
        sensor, updates = self.sensors[source], self.readings.updates[source][:]
        refine_grid(sensor, updates)
        return to_steps(sensor, updates, since_s)

    def survey(self, start_s: float, end_s: float, preferred: str | None = None) -> None:
        """Learn the sources from a span in which all were polled and the load, if any, was steady."""
        for source, updates in self.readings.updates.items():
            within = [update for update in updates if start_s <= update.seen_s <= end_s]
            if sensor := learn_sensor(self.readings.datasheet[source], within):
                self.sensors[source] = sensor
        if power := calibration.power_source(self.sensors):
            steps = {source: self._quiet_steps(source, start_s, end_s) for source in self.sensors}
            found = {
                source: calibration.disagreement(sensor, steps[source], steps[power])
                for source, sensor in self.sensors.items()
                if source != power
            }
            self.disagreements = {source: gap for source, gap in found.items() if gap}
        self.prefer(preferred)
        self.idle.forget_rests()
        self._note_resting(start_s, end_s)

    @property
    def undecided(self) -> bool:
        """Whether a longer survey could change which sources are trusted."""
        return any(
            abs(abs(gap.value) - calibration.AGREEMENT_SHARE) < gap.half_width for gap in self.disagreements.values()
        )

    @property
    def counter_loses_when_polled(self) -> bool:
        """Whether polling makes the counter lose energy.

        It lacks more than any error of gain would explain, or it recovers once the polling stops.
        """
        gap, unpolled = self.disagreements.get(self.counter), self.unpolled_share
        if gap is None:
            return False
        recovered_share = max(-_HEALTHY_LOSS_SHARE, gap.value + _RECOVERY_SHARE)
        return gap.value < -_GROSS_LOSS_SHARE or (unpolled is not None and unpolled > recovered_share)

    def note_unpolled_counter(self, watts: float | None, start_s: float, end_s: float) -> None:
        """Set the counter's power when nothing was polled against that of the survey's span."""
        if not watts or watts < 0 or not self.counter:
            return
        power = calibration.power_source(self.sensors)
        polled = self._quiet_steps(power or self.counter, start_s, end_s)
        self.unpolled_share = watts / polled.mean_watts() - 1 if len(polled) else None
        if power is None and (self.unpolled_share or 0) > _POLLING_LOSS_SHARE:
            self.trusted = []
            raise MeterError(
                f"the counter of {self.identity.name} loses energy when it is polled, and there is no power reading "
                "to use in its place. Use another GPU."
            )

    def prefer(self, source: str | None) -> None:
        self._preferred = source
        self.trusted = calibration.trusted_sources(self.sensors, self.disagreements, self.trailing, source)
        if not self.trusted:
            raise self.silent()

    @property
    def witnesses(self) -> list[str]:
        """The sources that another can be tested against."""
        return list(dict.fromkeys([*self.trusted, *filter(None, [calibration.power_source(self.sensors)])]))

    @property
    def needs_proof(self) -> bool:
        """Whether the source in use has yet to agree with another under a changing load, and could be made to."""
        return not self.sensor.is_power_reading and self.sensor.source not in self.proven and len(self.witnesses) > 1

    def proof_takes_s(self, end_s: float) -> float:
        """How long to idle after work that ended then, to test the sources by it. 0 if it was too light for that."""
        steps, idle_w = self._steps_around(end_s, math.inf), self.idle.least_w
        if falling_edge.swing(self.sensors, steps, end_s, idle_w).visible_w < falling_edge.VISIBLE_SWING_SHARE * idle_w:
            return 0.0
        others_s = [falling_edge.quiet_s(self.sensors[source]) for source in self.witnesses[1:]]
        quick_s = [one for one in others_s if one < _LONGEST_WITNESS_WAIT_S]
        return max(falling_edge.quiet_s(self.sensor), min(others_s), *quick_s)

    def note_falling_edge(self, end_s: float, until_s: float) -> None:
        """Test the sources on a load that ended at `end_s`, after which the card idled until `until_s`."""
        steps = self._steps_around(end_s, until_s)
        witnesses = [source for source in self.witnesses if source in steps]
        quiet = (falling_edge.steps_after(self.sensors[source], steps[source], end_s) for source in witnesses)
        if not (idle_w := min((each.mean_watts() for each in quiet if len(each)), default=0.0)):
            return
        swing = falling_edge.swing(self.sensors, steps, end_s, idle_w)
        if swing.visible_w < falling_edge.VISIBLE_SWING_SHARE * idle_w:
            return
        trails = falling_edge.trailing_sources(self.sensors, steps, witnesses, end_s, swing.visible_w, self._preferred)
        if swing.proving_w >= falling_edge.PROVING_SWING_SHARE * idle_w:
            self.proven |= {source for source, is_late in trails.items() if not is_late}
        late = {source for source, is_late in trails.items() if is_late}
        if late < set(self.witnesses) | late:  # one source at least must be left
            if self.sensor.source in late:
                self.idle.forget()
            self.trailing |= late
            self.prefer(self._preferred)
        self._note_resting(end_s, until_s)

    def _steps_around(self, end_s: float, until_s: float) -> dict[str, Steps]:
        since_s = end_s - _EDGE_HISTORY_S
        steps = {source: self.steps(source, since_s).within(since_s, until_s) for source in self.sensors}
        # A counter's step across a pause in the polling holds what the other sources never saw.
        steps = {
            source: each[each.width_s < _GAP_REACHES * self.sensors[source].reach_s] for source, each in steps.items()
        }
        return {source: each for source, each in steps.items() if len(each)}

    def silent(self) -> MeterError:
        causes = "; ".join(f"{source}: {error}" for source, error in self.readings.errors.items())
        return MeterError(
            f"the sensors of {self.identity.name} are frozen: they stopped updating{f' ({causes})' if causes else ''}. "
            "Run `energybench doctor`; if it finds the same, the driver needs reloading."
        )

    def _quiet_steps(self, source: str, start_s: float, end_s: float) -> Steps:
        sensor = self.sensors[source]
        unsure_s = max(0.0, min(sensor.reach_s, _LONGEST_UNSURE_S) - sensor.seen_share * sensor.period_s)
        return self.steps(source, start_s).within(start_s + _IDLE_SETTLE_S + unsure_s, end_s)

    def _note_resting(self, start_s: float, end_s: float) -> None:
        if len(steps := self._quiet_steps(self.sensor.source, start_s, end_s)):
            self.idle.note_rest(self._temperature_c(start_s, end_s), steps.mean_watts())

    def _temperature_c(self, start_s: float, end_s: float) -> float | None:
        return mean_of_known(status.temperature_c for status in self.readings.status_between(start_s, end_s))
