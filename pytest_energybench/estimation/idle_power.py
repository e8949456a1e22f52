"""What one GPU draws with nothing to do, by temperature."""

from __future__ import annotations

import math

from pytest_energybench.results.intervals import Z95, Interval

LEAK_SPAN_K = 4.0
"""Two readings must be further apart than this to give a slope."""
_MOST_LEAK_W_PER_K = 1.3
_LEAK_ERROR_SHARE, _LEAST_LEAK_ERROR_W_PER_K = 0.15, 0.02


class IdlePower:
    def __init__(self) -> None:
        self.clocks_up: list[tuple[float | None, Interval]] = []
        """°C and watts in the pauses just after work, oldest first."""
        self._most_w_by_c: dict[int, float] = {}

    @property
    def latest_w(self) -> float:
        return self.clocks_up[-1][1].value if self.clocks_up else 0.0

    @property
    def least_w(self) -> float:
        return min(self._most_w_by_c.values(), default=0.0)

    def note_rest(self, temperature_c: float | None, watts: float) -> None:
        """Note a span with no work, whatever the clocks were."""
        at_c = round(temperature_c or 0)
        self._most_w_by_c[at_c] = max(self._most_w_by_c.get(at_c, 0.0), watts)

    def forget_rests(self) -> None:
        self._most_w_by_c = {}

    def forget(self) -> None:
        """Drop all that was taken for idle power, since it held some work."""
        self.clocks_up, self._most_w_by_c = [], {}

    def most_w(self, temperature_c: float | None) -> float:
        """The most that it may be at that temperature, with the clocks up or down. 0 if nothing is known."""
        if not self._most_w_by_c:
            return 0.0
        at_c = temperature_c or 0
        known_c = min(self._most_w_by_c, key=lambda seen_c: abs(seen_c - at_c))
        no_warmer = (watts for seen_c, watts in self._most_w_by_c.items() if seen_c <= known_c + LEAK_SPAN_K)
        return max(no_warmer) + max(0.0, at_c - known_c) * _MOST_LEAK_W_PER_K

    def leak_w_per_k(self) -> tuple[float, float] | None:
        """The slope from the first reading to the last, and its standard error."""
        (first_c, first_w), (last_c, last_w) = self.clocks_up[0], self.clocks_up[-1]
        if first_c is None or last_c is None or abs(warmer_k := last_c - first_c) <= LEAK_SPAN_K:
            return None
        leak = (last_w.value - first_w.value) / warmer_k
        reading_error = last_w.half_width / warmer_k
        return leak, math.hypot(reading_error, _LEAK_ERROR_SHARE * leak, _LEAST_LEAK_ERROR_W_PER_K)

    def at(self, temperature_c: float | None, leak_w_per_k: float, leak_error_w_per_k: float) -> Interval | None:
        """The nearest reading with the clocks up, carried to that temperature."""
        if not self.clocks_up:
            return None
        known_c, idle_w = min(self.clocks_up[::-1], key=lambda point: abs((point[0] or 0) - (temperature_c or 0)))
        warmer_k = temperature_c - known_c if temperature_c is not None and known_c is not None else 0.0
        uncertainty_w = idle_w.high - idle_w.value + Z95 * abs(warmer_k) * leak_error_w_per_k
        return Interval.around(idle_w.value + warmer_k * max(0.0, leak_w_per_k), uncertainty_w / idle_w.value)
