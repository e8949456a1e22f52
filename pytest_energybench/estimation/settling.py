"""How far a card's power is from its settled value, after a rest or a pause.

The shortfall is a sum of decays on a ladder of time constants. Their sizes start as vague guesses and
are learned from each measurement, so later items need not wait as long as the first.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from pytest_energybench.estimation.sampling_error import Array

DECAYS_S = 2.0 ** np.arange(-4, 2)
_CLOCK_RAMP = DECAYS_S < 0.3  # these come back only once the clocks have dropped

# The unknowns: watts per kelvin, then each decay's share of the power above idle.
# Published cards leak 0 to 2 W/K, take up to 0.2 s to ramp, and then creep by up to 3%.
_VAGUE_MEAN = np.array([0.6, 0, 0, 0, 0.003, 0.007, 0.002])
_VAGUE_SPREAD = np.array([0.3, 0.2, 0.2, 0.06, 0.015, 0.02, 0.01])
_SHARE_THAT_VARIES = 0.1  # from one workload to the next
_LONG_WATCH_S, _LONG_WATCHES = 4.0, 2
_CLOCKS_DROP_AFTER_S = 2
_RESTED_SHARE = 0.85  # of the slowest decay still to come
_LEAST_SPREAD_SHARE = 0.02  # of the vague one, so that learning never ends


@dataclasses.dataclass(frozen=True)
class Settling:
    mean: Array = dataclasses.field(default_factory=_VAGUE_MEAN.copy)
    covariance: Array = dataclasses.field(default_factory=lambda: np.diag(_VAGUE_SPREAD**2))
    unsettled: Array = dataclasses.field(default_factory=lambda: np.ones(len(DECAYS_S)))
    """For each decay, the share of it that is still to come: 1 on a rested card."""
    starts_seen: int = 0
    rests_watched: int = 0

    def rested(self) -> Settling:
        return dataclasses.replace(self, unsettled=np.ones(len(DECAYS_S)))

    def forgotten(self) -> Settling:
        """This state as if nothing had been learned of the decays, and the card were rested."""
        return Settling(starts_seen=self.starts_seen, rests_watched=self.rests_watched)

    def after_work(self, seconds: float) -> Settling:
        return dataclasses.replace(self, unsettled=self.unsettled * np.exp(-seconds / DECAYS_S))

    def after_pause(self, seconds: float) -> Settling:
        faded = 1 - (1 - self.unsettled) * np.exp(-max(0.0, seconds) / DECAYS_S)
        still_up = _CLOCK_RAMP & (seconds < _CLOCKS_DROP_AFTER_S)
        return dataclasses.replace(self, unsettled=np.where(still_up, self.unsettled, faded))

    def having_learned(self, mean: Array, covariance: Array) -> Settling:
        # Noise can make one fit see power falling as it settles. That is not held against the next.
        slow = np.append(False, ~_CLOCK_RAMP)
        mean = mean - slow * min(0.0, mean[slow].mean())
        uncertainty = np.outer(mean, mean) * _SHARE_THAT_VARIES**2 + np.diag((_LEAST_SPREAD_SHARE * _VAGUE_SPREAD) ** 2)
        uncertainty[0, 1:] = uncertainty[1:, 0] = 0
        return dataclasses.replace(self, mean=mean, covariance=covariance + uncertainty)

    def having_seen_leak(self, w_per_k: float, error_w_per_k: float) -> Settling:
        """This state, given the card's measured leakage.

        Under load, warming and creep look alike. Idle power at two temperatures tells them apart.
        """
        gain = self.covariance[0] / (self.covariance[0, 0] + error_w_per_k**2)
        mean, covariance = (
            self.mean + gain * (w_per_k - self.mean[0]),
            self.covariance - np.outer(gain, self.covariance[0]),
        )
        return dataclasses.replace(self, mean=mean, covariance=covariance)

    @property
    def wanted_s(self) -> float:
        """How long this start should be watched. Every later item inherits the error in the slow decays, so
        a start from rest is followed for longer until a few have been. The run's first has waited enough."""
        return _LONG_WATCH_S if self.starts_seen and self._is_rested and self.rests_watched < _LONG_WATCHES else 0.0

    @property
    def _is_rested(self) -> bool:
        return bool(self.unsettled[-1] > _RESTED_SHARE)

    def having_watched(self, seconds: float) -> Settling:
        watched = self.rests_watched + (self._is_rested and seconds >= _LONG_WATCH_S)
        return dataclasses.replace(self, starts_seen=self.starts_seen + 1, rests_watched=watched)

    def shortfalls(self, start_s: Array, end_s: Array) -> Array:
        """The mean of each decay over each step. Times count from the start of the work."""
        start, end = np.maximum(start_s, 0)[:, None] / DECAYS_S, np.maximum(end_s, 1e-6)[:, None] / DECAYS_S
        shortfalls: Array = self.unsettled * (np.exp(-start) - np.exp(-end)) / (end - start)
        return shortfalls
