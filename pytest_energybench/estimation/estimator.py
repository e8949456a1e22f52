"""The settled mean power of repeated calls, with its error, as a pure function of a sensor's steps.

Each step is modelled as

    mean power + heat + pace - what has yet to settle + the pattern within a call + wandering + noise

and solved by generalised least squares. The pattern is any shape that repeats with the calls. A sensor
that always sees the same part of a call cannot tell it from the mean, and the error then says so.
How strong the pattern and the noise are is not known, so each strength is weighed by how well it fits.

The shortfall is a sum of decays on a ladder of time constants. Their sizes start as vague guesses and
are learned from each measurement, so later items need not wait as long as the first.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pytest_energybench.estimation import wandering
from pytest_energybench.estimation.observations import Chunk
from pytest_energybench.estimation.sampling_error import Array
from pytest_energybench.estimation.steps import Steps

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

# Standard deviations, as shares of the mean power, and how likely each is before any reading.
_NOISE = 0.0012 * 2.0 ** np.arange(9)
_NOISE_ODDS = 0.3 ** np.minimum(np.arange(9), 4)
_PATTERN = np.array([0.0, 0.02, 0.08, 0.25, 0.6])
_PATTERN_ODDS = np.array([1.0, 0.5, 0.5, 1.0, 0.5])
WIDEST_PHASE_GAP = 0.17
_NOISE_MEMORY_S = 0.1
_PHASE_ERROR_S = 0.00015
_MAX_ROWS = 48  # the cost is cubic in this
_WANDERING_SIZES = 3  # of the smallest, as each adds to the cost
_SURPRISE = 5.0  # log odds by which a fresh start must fit better, for what was learned to be set aside
_UNSEEN_SWING_SHARE = 0.5  # of the power limit
_MOST_PHASE_ERROR_SHARE = 0.13  # of a call
# The priors of the first three unknowns: mean power, pace, and the sensor's step response. Settling's follow.
_PRIOR_MEAN, _PRIOR_SPREAD = (1.0, 0.5, 0.0), (1.0, 0.4, 0.03)
_SETTLING = slice(len(_PRIOR_MEAN), None)
_LEAST_VARIANCE = 1e-7  # keeps the covariance positive definite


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


class Fit(NamedTuple):
    watts: float
    error_share: float
    """One standard deviation."""
    pace_share: float
    """How much of a change in pace shows as a change in power: 1 if a slow period is an idle one."""
    settling: Settling
    """With what this fit has learned, as it stood when the work began."""
    evidence: float


@dataclasses.dataclass(frozen=True)
class Load:
    chunks: Sequence[Chunk]
    began_s: float
    idle_w: float
    limit_w: float | None
    warming_k: Array
    """For each step, the temperature less that of the whole measurement."""
    may_wander: bool = False


def done_by(at_s: Array, chunks: Sequence[Chunk], amounts: Sequence[float] | None = None) -> Array:
    """How many calls the chunks had made by each moment, or how much of each one's amount had built up."""
    start_s, end_s, calls = np.array([chunk[:3] for chunk in chunks]).T
    each = calls if amounts is None else np.asarray(amounts)
    done = np.cumsum(each)
    edges_s, counts = np.column_stack([start_s, end_s]).ravel(), np.column_stack([done - each, done]).ravel()
    return np.asarray(np.interp(at_s, edges_s, counts))


def fit_power(steps: Steps, load: Load, settling: Settling) -> Fit:
    scale_w = steps.mean_watts()
    pool = pooling(steps, _MAX_ROWS)
    power = pool @ steps.watts / scale_w
    first, last = done_by(steps.start_s, load.chunks), done_by(steps.end_s, load.chunks)
    call_s = float(steps.width_s.sum() / max((last - first).sum(), 1e-9))

    fixed = pool @ timing_covariance(steps) @ pool.T
    noise = pool @ noise_covariance(steps) @ pool.T
    pattern = pool @ pattern_covariance(steps, first, last, call_s) @ pool.T
    possible = _possible_patterns(first, last)
    if possible.start:  # if the readings all fell in a lull, the rest of the call may draw far more than they show
        pattern *= max(1.0, _UNSEEN_SWING_SHARE * (load.limit_w or 0) / scale_w) ** 2
    covariances = fixed + _NOISE[:, None, None, None] ** 2 * noise + _PATTERN[possible, None, None] ** 2 * pattern
    sizes = slice(0, _WANDERING_SIZES if load.may_wander else 1)
    slow = pool @ wandering.covariance((steps.start_s + steps.end_s) / 2) @ pool.T
    covariances = covariances[:, :, None] + wandering.SIZES[sizes, None, None] ** 2 * slow
    roots = np.linalg.cholesky(covariances.reshape(-1, *fixed.shape))
    log_odds = np.log(np.outer(np.outer(_NOISE_ODDS, _PATTERN_ODDS[possible]), wandering.ODDS[sizes])).ravel()
    log_odds -= np.log(roots.diagonal(0, 1, 2)).sum(axis=1)

    def solve(belief: Settling) -> Fit:
        start_s, end_s = steps.start_s - load.began_s, steps.end_s - load.began_s
        columns = [
            np.ones(len(steps)),
            (last - first) * call_s / steps.width_s - 1,
            Settling().shortfalls(start_s, end_s)[:, 0],  # the sensor's own step response, at any start
            load.warming_k / scale_w,
            -max(0.0, 1 - load.idle_w / scale_w) * belief.shortfalls(start_s, end_s),
        ]
        prior_mean = np.concatenate([_PRIOR_MEAN, belief.mean])
        prior_root = np.diag(np.concatenate([_PRIOR_SPREAD, belief.mean]))
        prior_root[_SETTLING, _SETTLING] = np.linalg.cholesky(belief.covariance)
        design = pool @ np.column_stack(columns)
        mean, covariance, evidence = _posterior(design @ prior_root, power - design @ prior_mean, roots, log_odds)
        mean, covariance = prior_mean + prior_root @ mean, prior_root @ covariance @ prior_root.T
        error_share = float(np.sqrt(covariance[0, 0]) / abs(mean[0]))
        learned = belief.having_learned(mean[_SETTLING], covariance[_SETTLING, _SETTLING])
        return Fit(float(mean[0] * scale_w), error_share, float(np.clip(mean[1], 0, 1)), learned, evidence)

    expected, fresh = solve(settling), solve(settling.forgotten())
    return fresh if fresh.evidence > expected.evidence + _SURPRISE else expected


def _possible_patterns(first: Array, last: Array) -> slice:
    """Which of the candidate sizes the pattern within a call may have.

    Readings that agree prove the calls to be flat only if they come from all over a call.
    Short of that the calls are taken to have phases, and strong ones if part of a call was never seen at all.
    """
    if _widest_gap(last) <= WIDEST_PHASE_GAP:
        return slice(0, None)
    return slice(-1 if has_unseen_phase(first, last) else -2, None)


def has_unseen_phase(first: Array, last: Array) -> bool:
    """Whether readings that span these counts of calls all miss one part of a call."""
    return bool(_widest_gap(last) - np.median(last - first) > WIDEST_PHASE_GAP)


def _widest_gap(calls: Array) -> float:
    phases = np.sort(calls % 1)
    return float(np.diff(phases, append=phases[0] + 1).max())


def _posterior(design: Array, residual: Array, roots: Array, log_odds: Array) -> tuple[Array, Array, float]:
    """Mean, covariance and log evidence of unknowns with unit priors, mixed over the candidate covariances."""
    whitened = np.linalg.solve(roots, np.column_stack([design, residual])[None])
    x, y = whitened[..., :-1], whitened[..., -1:]
    precision = x.swapaxes(1, 2) @ x + np.eye(design.shape[1])
    covariances = np.linalg.inv(precision)
    means = covariances @ x.swapaxes(1, 2) @ y
    misfit = ((y - x @ means) ** 2).sum(axis=(1, 2)) + (means**2).sum(axis=(1, 2))
    log_weights = log_odds - (misfit + np.linalg.slogdet(precision)[1]) / 2
    evidence = float(np.logaddexp.reduce(log_weights))
    weights = np.exp(log_weights - evidence)[:, None, None]
    mean = (weights * means).sum(axis=0)
    covariance = (weights * (covariances + (means - mean) @ (means - mean).swapaxes(1, 2))).sum(axis=0)
    return mean[:, 0], (covariance + covariance.T) / 2, evidence


def pooling(steps: Steps, most_rows: int) -> Array:
    """The matrix that averages neighbouring steps into at most that many rows."""
    rows = min(len(steps), most_rows)
    pool = (np.arange(len(steps)) * rows // len(steps) == np.arange(rows)[:, None]) * steps.width_s
    shares: Array = pool / pool.sum(axis=1, keepdims=True)
    return shares


def timing_covariance(steps: Steps) -> Array:
    start, end = steps.start_error_s / steps.width_s, steps.end_error_s / steps.width_s
    shared = np.diag(end[:-1] * start[1:] * (steps.end_s[:-1] == steps.start_s[1:]), 1)
    covariance: Array = np.diag(start**2 + end**2) - shared - shared.T
    return covariance


def noise_covariance(steps: Steps) -> Array:
    """The covariance of the steps' noise. The sensor's own noise, and as much again of true power wandering."""
    middle_s = (steps.start_s + steps.end_s) / 2
    covariance: Array = np.eye(len(steps)) + np.exp(-np.abs(middle_s[:, None] - middle_s) / _NOISE_MEMORY_S)
    return covariance


def pattern_covariance(steps: Steps, first: Array, last: Array, call_s: float) -> Array:
    """The covariance of the steps' means, for a periodic pattern of unit variance with a square wave's harmonics."""

    def of_integrals(a: Array, b: Array) -> Array:
        phase = (a[:, None] - b) % 1
        return -((phase * (1 - phase)) ** 2) / 2  # a Bernoulli polynomial: the sum of cos(2 pi n phase) / n**4

    across = of_integrals(last, first)
    calls = np.maximum(last - first, 1e-9)
    smooth = (of_integrals(last, last) + of_integrals(first, first) - across - across.T) / np.outer(calls, calls)
    # Where a call stood at a step's ends is known only roughly.
    blur = 2 * (min(_PHASE_ERROR_S, _MOST_PHASE_ERROR_SHARE * call_s) / steps.width_s) ** 2
    covariance: Array = smooth + np.diag(blur + _LEAST_VARIANCE)
    return covariance
