"""What a recording says of a card's sensors, in words. The same for a live card and a replayed one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_energybench.cli.doctor.recordings import Recording
from pytest_energybench.estimation import activity, calibration, diagnosis
from pytest_energybench.estimation.observations import Chunk
from pytest_energybench.estimation.sensor_model import SensorModel

_SETTLE_S = 0.4
_COLUMNS = "  {:8} {:>9} {:>9} {:>6} {:>8} {:>8} {:>8}"


def replayed(recording: Recording, preferred: str | None = None) -> SensorModel:
    """The card as the estimator would know it after these readings."""
    card = SensorModel(recording.identity, recording.readings)
    card.survey(*recording.idle_s, preferred)
    card.note_unpolled_counter(recording.unpolled_counter_w, *recording.idle_s)
    if recording.steady and recording.pulsed:
        card.note_falling_edge(recording.steady[-1].end_s, recording.pulsed[0].start_s)
    card.note_idle(*recording.idle_s)
    power = calibration.power_source(card.sensors)
    if power and recording.uneven:
        card.steps(power, recording.uneven[0].start_s)  # which brings its grid up to date
        calibration.learn_window(card.sensors[power], card.readings.updates[power], recording.uneven)
    return card


def describe(recording: Recording, card: SensorModel) -> Iterator[str]:
    yield _COLUMNS.format("source", "period", "read cost", "sees", "idle", "steady", "pulsed")
    spans = [recording.idle_s, _span(recording.steady), _span(recording.pulsed)]
    for source, sensor in card.sensors.items():
        is_known = sensor.window_s or sensor.seen_share == 1
        yield _COLUMNS.format(
            source,
            f"{sensor.period_s * 1e3:.1f} ms",
            f"{card.readings.read_s.get(source, 0) * 1e3:.1f} ms",
            f"{sensor.seen_share:.0%}" if is_known else "?",
            *(_watts(card, source, span) for span in spans),
        )
    if card.unpolled_share is not None and (gap := card.disagreements.get(card.counter)):
        kept_share = (1 + gap.value) / (1 + card.unpolled_share)
        yield f"  Polled, the counter keeps {kept_share:.0%} of what it shows unpolled."
    yield f"  We will read the {card.sensor.source} source."
    if recording.steady and (estimate := card.estimate(recording.steady)):
        power_w = estimate.figures.power_w
        yield f"  The steady load settles at {power_w.value:.1f} W ({power_w.low:.1f} to {power_w.high:.1f})."
    yield from (f"  Note: {text}" for doubtful, text in diagnosis.distrusted_sources(card) if not doubtful)
    yield from (f"  To fix: {text}" for text in _faults(recording, card))


def _faults(recording: Recording, card: SensorModel) -> Iterator[str]:
    yield from (text for doubtful, text in diagnosis.distrusted_sources(card) if doubtful)
    yield from (fault.text for fault in diagnosis.throttling(card.readings.status))
    for source, error in card.readings.errors.items():
        yield f"its {source} does not answer ({error}). Reloading the driver may help."
    last_at_idle = card.readings.status_between(*recording.idle_s)[-1:]
    if any((status.busy_share or 0) > activity.IN_USE_SHARE for status in last_at_idle):
        yield "another process is using it. Stop that process before measuring."
    if card.identity.mig:
        yield diagnosis.MIG.text


def _span(chunks: Sequence[Chunk]) -> tuple[float, float] | None:
    return (chunks[0].start_s + _SETTLE_S, chunks[-1].end_s) if chunks else None


def _watts(card: SensorModel, source: str, span: tuple[float, float] | None) -> str:
    steps = card.steps(source, span[0]).within(*span) if span else None
    return f"{steps.mean_watts():.1f} W" if steps else "-"
