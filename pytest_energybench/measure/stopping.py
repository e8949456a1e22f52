"""When to stop repeating: on precision, with a floor and a cap."""

from __future__ import annotations

import dataclasses
import math

DEFAULT_MAX_S = 10.0
_WIDEST_SHARE = 0.25  # however long it has taken: the time may all be one slow call's


@dataclasses.dataclass(frozen=True)
class Limits:
    """The user's limits on one measurement. None leaves a limit to the meter."""

    max_s: float = DEFAULT_MAX_S
    min_s: float | None = None
    precision_share: float | None = None
    reference_s: float | None = None
    """For a CPU: count the moments in which the reference loop takes about this long. None takes the quietest."""
    threads_reference_s: float | None = None
    """The same, for work on several virtual cores."""


@dataclasses.dataclass(frozen=True)
class StoppingRule:
    min_s: float
    precision_share: float
    patience_s: float
    """After this long the bar is lowered, so that noisy work gives a wider interval rather than a long wait."""

    def under(self, limits: Limits) -> StoppingRule:
        rule = self if limits.min_s is None else dataclasses.replace(self, min_s=limits.min_s)
        return StoppingRule(rule.min_s, limits.precision_share, math.inf) if limits.precision_share else rule

    def is_met(self, elapsed_s: float, half_width_share: float, under_way_s: float = 0.0) -> bool:
        """Whether the measurement may stop.

        `under_way_s` of work cannot be called off, and will narrow the interval. A bar set by the user is not left to
        that forecast.
        """
        if under_way_s and math.isfinite(self.patience_s):
            half_width_share *= math.sqrt(elapsed_s / (elapsed_s + under_way_s))
        bar_share = max(self.precision_share, min(self.precision_share * elapsed_s / self.patience_s, _WIDEST_SHARE))
        return elapsed_s >= self.min_s and half_width_share <= bar_share


GPU_RULE = StoppingRule(min_s=0.5, precision_share=0.007, patience_s=3.0)
CPU_RULE = StoppingRule(min_s=0.6, precision_share=0.025, patience_s=0.4)
