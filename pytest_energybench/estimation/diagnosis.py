"""What casts doubt on a GPU's figures, in words that name the cause."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_energybench.errors import option
from pytest_energybench.estimation.calibration import AGREEMENT_SHARE
from pytest_energybench.estimation.integrate import SEES_ALL_SHARE
from pytest_energybench.estimation.observations import DeviceFigures, Fault
from pytest_energybench.estimation.sensor_model import SensorModel
from pytest_energybench.meters.readings import ClockEvent, Status

MIG = Fault(
    "it is split by MIG, and only the whole card has a sensor, so the figures hold every tenant. Use a whole GPU."
)
NEIGHBOUR = Fault("another process is using it, and is in the figures. Stop that process, then rerun.", may_pass=True)
VISITOR = Fault("another process came or went on it during the measurement. Rerun on a quiet GPU.", may_pass=True)
WENT_ON = Fault(
    "it went on working after the work had ended. Stop any other process on it, and have `sync` wait for all the work.",
    may_pass=True,
)
# The ordinary power cap is normal under heavy load, so it is not here.
_THROTTLES = {
    ClockEvent.HARDWARE_SLOWDOWN: "a hardware slowdown",
    ClockEvent.SOFTWARE_THERMAL: "software thermal slowdown",
    ClockEvent.HARDWARE_THERMAL: "hardware thermal slowdown",
    ClockEvent.POWER_BRAKE: "the hardware power brake",
}
_USUAL_DISAGREEMENT_SHARE = 0.045  # healthy cards are known to differ by 4%
_WIDER_SCOPE_SHARE = 0.2  # more than any error of gain
_STALLED_SHARE = 0.05
_RESOLVING_UPDATES = 8


def stayed_idle(devices: Sequence[DeviceFigures], are_named: bool) -> str:
    names = ", ".join(f"{device.identity.name} ({device.identity.uuid})" for device in devices)
    way_out = f"Check {option('gpus')}, or give" if are_named else "Give"
    return (
        f"{names} stayed idle: the work runs elsewhere, or is so light that the GPU only waits for the host. "
        f"{way_out} each call more work on the GPU."
    )


def waiting_for_host(busy_share: float | None) -> str:
    busy = "" if busy_share is None else f" ({busy_share:.0%} busy)"
    return (
        f"the GPU was mostly idle{busy}, so this is largely the energy of waiting for the host. "
        "Give each call more work, such as a larger batch, or capture many calls with torch.cuda.graph and "
        "measure the graph's replay."
    )


def hunting_clock(seconds: float) -> str:
    return (
        f"it ran at its power cap, and {seconds:.1f} s was too short to see its clock settle. The interval allows "
        f"for that. A longer {option('max_time')} narrows it."
    )


def may_wait_for_host(seconds: float, utilisation_lag_s: float) -> str:
    return (
        f"it drew little power, so it may be waiting for the host, but {seconds:.1f} s was too short for its "
        f"utilisation to tell, which takes {utilisation_lag_s} s."
    )


def throttling(status: Sequence[Status]) -> Iterator[Fault]:
    causes = [cause for event, cause in _THROTTLES.items() if any(one.reports(event) for one in status)]
    if causes:
        text = f"it was throttled by {' and '.join(causes)}. Check its cooling and power supply, then rerun."
        yield Fault(text, may_pass=True)


def distrusted_sources(card: SensorModel) -> Iterator[tuple[bool, str]]:
    """For each source that disagreed with another: whether that leaves doubt, and what was seen."""
    used = f"The figures come from the {card.sensor.source} source."
    # A counter of the whole module is above the card's idle power long after any load.
    of_the_module = {
        one for one, gap in card.disagreements.items() if one == card.counter and gap.value > _WIDER_SCOPE_SHARE
    }
    trailing = card.trailing - of_the_module
    for source in sorted(trailing):
        yield False, f"its {source} trails the other sources when the load changes: it lags, or is a long mean. {used}"
    for source, gap in card.disagreements.items():
        if source in trailing or not gap.exceeds(AGREEMENT_SHARE):
            continue
        reads = f"{abs(gap.value):.1%} {'more' if gap.value > 0 else 'less'}"
        if source == card.counter and card.counter_loses_when_polled:
            yield False, f"its counter loses energy when it is polled ({reads} than the power reading). {used}"
        elif source in of_the_module:
            yield False, f"its counter shows {reads} than the power reading, so it holds the whole module. {used}"
        else:
            cause = " Another monitor may be polling this GPU." if source == card.counter and gap.value < 0 else ""
            text = f"its sources disagree: the {source} shows {reads} than the power reading.{cause} {used}"
            yield gap.exceeds(_USUAL_DISAGREEMENT_SHARE), text


def disagreement_under_load(figures: DeviceFigures, check: DeviceFigures) -> Iterator[str]:
    share = figures.power_w.value / check.power_w.value - 1
    uncertainty_share = 2 * (figures.power_w.half_width_share + check.power_w.half_width_share)
    if abs(share) > _USUAL_DISAGREEMENT_SHARE + uncertainty_share:
        yield (
            f"its sources disagree under this load: the {figures.source} shows {figures.power_w.value:.0f} W and "
            f"the power reading {check.power_w.value:.0f} W. The interval holds both. Run `energybench doctor`."
        )


def busy_host(stalled_share: float) -> Iterator[str]:
    if stalled_share > _STALLED_SHARE:
        yield (
            f"the host was too busy to feed it, and it stood idle for about {stalled_share:.0%} of the time. "
            "That time is left out, and the interval allows for it. Free a core for the test."
        )


def counter_resets(card: SensorModel, since_s: float) -> Iterator[str]:
    joules = [update.value for update in card.readings.updates.get(card.counter, []) if update.seen_s >= since_s]
    if card.sensor.is_counter and joules != sorted(joules):
        yield "its energy counter was reset during the measurement, as by a driver reload. That step is left out."


def window_limits(card: SensorModel, seconds: float) -> Iterator[str]:
    sensor = card.sensor
    if seconds < _RESOLVING_UPDATES * sensor.period_s:
        yield (
            f"{seconds * 1e3:.3g} ms is too short for a sensor that updates every {sensor.period_s * 1e3:.0f} ms to "
            f"resolve. Put more work in the window, or raise {option('max_time')}."
        )
    if sensor.seen_share < SEES_ALL_SHARE:
        yield (
            f"its {sensor.source} source may see as little as {sensor.seen_share:.0%} of the time, so periodic work "
            "can alias with it. Work that is repeated for a second or more does not."
        )
