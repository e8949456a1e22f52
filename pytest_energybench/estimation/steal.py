"""Allows for a hypervisor that takes the host's cores away, which leaves the GPU waiting for its next launch."""

from __future__ import annotations

from typing import NamedTuple

import psutil

from pytest_energybench.estimation.observations import Measurement, Widening
from pytest_energybench.results.intervals import Interval

_NEGLIGIBLE_SHARE = 0.05  # Linux counts stolen time in ticks of 10 ms, and a quiet host loses a few


class CoreTime(NamedTuple):
    """Busy and stolen time since boot, over all cores.

    Reading it takes milliseconds on a large host, so it is not read between chunks.
    """

    running_s: float
    stolen_s: float

    @classmethod
    def now(cls) -> CoreTime:
        times = psutil.cpu_times()
        return cls(times.user + times.nice + times.system, getattr(times, "steal", 0.0))

    def stolen_share_since(self, before: CoreTime) -> float:
        """Of the time that the cores had work, the share in which the hypervisor ran something else."""
        stolen_s = self.stolen_s - before.stolen_s
        return stolen_s / (stolen_s + self.running_s - before.running_s) if stolen_s > 0 else 0.0


def allow_for(measurement: Measurement, stolen_share: float) -> None:
    """Extend the intervals down by what the stolen time can have added, as far as the calls did run unevenly."""
    if stolen_share < _NEGLIGIBLE_SHARE:
        return
    chunks = measurement.chunks
    quickest_s = min((chunk.end_s - chunk.start_s) / chunk.calls for chunk in chunks)
    mean_s = sum(chunk.end_s - chunk.start_s for chunk in chunks) / sum(chunk.calls for chunk in chunks)
    lost_share = min(stolen_share, 1 - quickest_s / mean_s)

    def widened(figure: Interval) -> Interval:
        return figure.replaced(low=figure.low * (1 - lost_share))

    measurement.time_s = widened(measurement.time_s)
    for device in measurement.devices:
        device.widen(Widening.STOLEN_TIME, widened(device.energy_j))
    if lost_share >= _NEGLIGIBLE_SHARE:
        measurement.warnings.append(
            f"the hypervisor took this machine's cores away for {stolen_share:.0%} of the time, so the GPU may have "
            f"stood idle for up to {lost_share:.0%} of it. The interval allows for that. Rerun, or use dedicated cores."
        )
