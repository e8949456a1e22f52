"""The mean power of each block of a paired comparison, as a pure function of a sensor's steps.

A block spans only a few steps, some of them shared with its neighbours, and a call's own phases can swing each by half.
So all the steps are fitted together, as

    each side's power + the sensor's lag + drift + pace + the pattern within a call + noise

The sides' patterns have a part in common, which cancels between them, and a part of their own. A block's power is its
side's, plus what the lag and the patterns leave unexplained in its steps. Drift stays in, for the pairing to cancel.

It also learns where within a call the power jumps, as between a prefill and a decode.

A smooth pattern must allow for a jump anywhere, so a sensor that sees little of the time leaves it in doubt everywhere.
Most calls have a few flat phases, and once their edges are found, every reading between them counts in full.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pytest_energybench.estimation import estimator
from pytest_energybench.estimation.estimator import done_by
from pytest_energybench.estimation.integrate import SEES_ALL_SHARE
from pytest_energybench.estimation.observations import Chunk, Round, mean_call_s
from pytest_energybench.estimation.sampling_error import Array
from pytest_energybench.estimation.steps import Sensor, Steps

# Standard deviations, as shares of the mean power. Each candidate is weighed by how well it fits.
_NOISES = 0.0012 * 2.5 ** np.arange(6)
_NOISE_ODDS = 0.3 ** np.minimum(np.arange(6), 3)
_COMMON_PATTERNS = (0.0, 0.08, 0.4)
_OWN_PATTERNS = (0.003, 0.02, 0.08, 0.35)
_SMOOTH_PART, _LEARNED_LOG_ODDS = 0.01, -8.0  # beside learned jumps, whose fit flatters them
_PHASED_CALL_SHARE = 0.3  # of a step: the phases of a shorter call average out
_WINDOW_SHARES = (0.22, 0.5, 1.0)  # of a sensor's period
_UNSEEN_PATTERN = 0.08  # the least by which the sides may differ in a part of a call that no reading saw
_DRIFT, _WALK_PER_ROOT_S = 0.02, 0.0015
_DRIFT_DECAYS_S = (0.3, 1.0, 3.0)
_HUNTING_SWING, _HUNTING_MEMORY_CYCLES = 0.3, 5
_PACE_PRIOR_MEAN, _PACE_PRIOR_SPREAD = 0.5, 0.4
_LAG_S, _PLACED_LAG_S = 0.02, 0.002  # the most that a reading trails by: before pulses have placed it, and after
_SHORT_STALL_S, _GAP_SIZE_UNCERTAINTY, _PEAK_QUANTILE = 0.0002, 0.3, 0.75
_LEAST_BUSY_SHARE = 0.5
_SOURCES_CORRELATION = 0.3  # both see the true power wander
_MOST_ROWS, _MOST_STEPS = 120, 1100  # the cost is cubic in the first, and square in the second

_PLACES = 96  # within a call, at which a jump may lie
_FIRST_VARIANCE = 0.5 / _PLACES
_ITERATIONS = 12
_JITTER_S, _JITTER_SHARE = 0.0003, 0.004  # of an edge's place: by the clock, and as a share of the call


class BlockPower(NamedTuple):
    """Errors are standard deviations, as shares, one for each side."""

    watts: Array
    """By round and side."""
    errors: Array
    ratio_errors: Array
    """Of each side's power over the first side's."""

    def sharpened_by(self, other: BlockPower) -> BlockPower:
        """Combine two sources' fits, on this one's scale, with each weighed by its precision."""
        own_error, other_error = self.ratio_errors.max(), other.ratio_errors.max()
        weight = own_error**2 / (own_error**2 + other_error**2)
        watts = (1 - weight) * self.watts + weight * other.watts * self.watts.mean() / other.watts.mean()
        ours, theirs = (1 - weight) * self.ratio_errors, weight * other.ratio_errors
        return BlockPower(watts, self.errors, np.sqrt(ours**2 + theirs**2 + 2 * _SOURCES_CORRELATION * ours * theirs))


def block_power(
    sensor: Sensor, steps: Steps, rounds: Sequence[Round], idle_w: float, cycle_s: float = 0.0
) -> BlockPower | None:
    """Fit each block's mean power to the steps. None if the readings miss a side altogether.

    `cycle_s` is the cycle in which the card's power may swing whatever the work, as at the power cap.
    """
    chunks = sorted(chunk for blocks in rounds for block in blocks for chunk in block.chunks)
    steps = _usable(sensor, steps, chunks)
    if len(steps) <= len(rounds[0]):
        return None
    lag_s = _PLACED_LAG_S if sensor.window_s else _LAG_S
    guesses = [steps]
    if sensor.window_s is None and sensor.seen_share < 1:  # no pulses have shown what a reading is the mean of
        windows_s = {sensor.reach_s, *(share * sensor.period_s for share in _WINDOW_SHARES)}
        guesses = [dataclasses.replace(steps, start_s=steps.end_s - window_s) for window_s in sorted(windows_s)]
    fits = [fit for guess in guesses if (fit := _fitted(guess, lag_s, rounds, idle_w, cycle_s))]
    if not fits:
        return None
    evidence = np.array([log_evidence for _, log_evidence in fits])
    weights = np.exp(evidence - np.logaddexp.reduce(evidence))
    watts, errors, ratio_errors = (np.array(each) for each in zip(*(power for power, _ in fits), strict=True))
    levels = np.log(np.maximum(watts.mean(axis=1), 1e-9))
    apart = levels - weights @ levels
    return BlockPower(
        np.tensordot(weights, watts, 1),
        np.sqrt(weights @ (errors**2 + apart**2)),
        np.sqrt(weights @ (ratio_errors**2 + (apart - apart[:, :1]) ** 2)),
    )


def _fitted(
    steps: Steps, lag_s: float, rounds: Sequence[Round], idle_w: float, cycle_s: float
) -> tuple[BlockPower, float] | None:
    """The powers, and the log of the evidence for these times of the steps."""
    sides = [[chunk for block in blocks for chunk in block.chunks] for blocks in zip(*rounds, strict=True)]
    chunks = sorted(itertools.chain(*sides))
    spans = [(steps.start_s, steps.end_s), (steps.start_s - lag_s, steps.end_s - lag_s)]
    steps = dataclasses.replace(steps, start_s=steps.start_s - lag_s / 2, end_s=steps.end_s - lag_s / 2)
    idle_share, gap_covariance = _gaps(steps, chunks, lag_s)
    watts = (steps.watts - idle_w * idle_share) / (1 - idle_share)
    scale_w, pool = float(watts.mean()), estimator.pooling(steps, _MOST_ROWS)
    power = pool @ watts / scale_w

    prompt, late = (np.column_stack([_share_in(side, *span) for side in sides]) for span in spans)
    prompt, late = (pool @ (each / np.maximum(each.sum(axis=1, keepdims=True), 1e-9)) for each in (prompt, late))
    shares = (prompt + late) / 2
    if scale_w <= 0 or not shares.any(axis=0).all():
        return None
    rough = np.linalg.lstsq(shares, power, rcond=None)[0]
    lag = (late - prompt) @ rough / 2
    elapsed_s = (steps.start_s + steps.end_s) / 2 - chunks[0].start_s
    drift = (pool @ _drift_shapes(elapsed_s)) * (shares @ rough)[:, None]
    common, own, pace, has_unseen_phase = _patterns(steps, sides)
    pace, common, own = pool @ pace, pool @ common @ pool.T, pool @ own @ pool.T

    swing = (np.quantile(watts, _PEAK_QUANTILE) - idle_w) / scale_w
    uneven = estimator.timing_covariance(steps) + swing**2 * gap_covariance
    uneven = pool @ uneven @ pool.T + np.diag((lag / 2) ** 2)
    walk = _WALK_PER_ROOT_S**2 * pool @ _centred(np.minimum.outer(elapsed_s, elapsed_s)) @ pool.T
    known = shares @ shares.T + np.outer(lag, lag) + drift @ drift.T + _PACE_PRIOR_SPREAD**2 * np.outer(pace, pace)
    if cycle_s:
        known += pool @ _hunting_covariance(steps, cycle_s) @ pool.T
    noise = pool @ estimator.noise_covariance(steps) @ pool.T
    owns = [size for size in _OWN_PATTERNS if size >= _UNSEEN_PATTERN * has_unseen_phase]
    misfit, fixed = power - shares @ rough - _PACE_PRIOR_MEAN * pace, known + uneven + walk
    commons, common_odds = [size**2 * common for size in _COMMON_PATTERNS], [0.0] * len(_COMMON_PATTERNS)
    if (call_s := mean_call_s(chunks)) > _PHASED_CALL_SHARE * np.median(steps.width_s):
        first, last = done_by(steps.start_s, chunks), done_by(steps.end_s, chunks)
        others = fixed + _SMOOTH_PART**2 * common + _NOISES[1] ** 2 * noise + owns[0] ** 2 * own
        commons.append(_SMOOTH_PART**2 * common + jump_covariance(first, last, call_s, pool, misfit, others))
        common_odds.append(_LEARNED_LOG_ODDS)
    patterns = np.array([one + size**2 * own for one, size in itertools.product(commons, owns)])
    covariances = fixed + _NOISES[:, None, None, None] ** 2 * noise + patterns
    log_odds = np.log(_NOISE_ODDS)[:, None] + np.repeat(common_odds, len(owns))

    solved = np.linalg.solve(covariances, np.column_stack([misfit, shares])[None, None])
    pulls = solved[..., 0]
    log_weights = log_odds - (pulls @ misfit + np.linalg.slogdet(covariances)[1]) / 2
    evidence = float(np.logaddexp.reduce(log_weights.ravel()))
    weights = np.exp(log_weights - evidence)
    pull = np.einsum("np,npi->i", weights, pulls)
    levels, spreads = rough + pull @ shares, (pulls - pull) @ shares
    covariance = np.eye(len(sides)) - shares.T @ np.einsum("np,npis->is", weights, solved[..., 1:])
    covariance += np.einsum("np,nps,npt->st", weights, spreads, spreads)
    if levels.min() <= 0:
        return None

    pattern = np.einsum("pij,pj->i", patterns, np.einsum("np,npj->pj", weights, pulls))
    unexplained = power - shares @ levels - lag * (lag @ pull) - pattern - uneven @ pull

    def unexplained_in(block_chunks: Sequence[Chunk]) -> float:
        held = pool @ _share_in(block_chunks, steps.start_s, steps.end_s)
        return float(held @ unexplained / held.sum()) if held.any() else 0.0

    block_watts = scale_w * (levels + np.array([[unexplained_in(one.chunks) for one in row] for row in rounds]))
    relative = covariance / np.outer(levels, levels)
    ratio_variances = relative.diagonal() + relative[0, 0] - 2 * relative[0]
    return BlockPower(block_watts, np.sqrt(np.abs(relative.diagonal())), np.sqrt(np.abs(ratio_variances))), evidence


def _usable(sensor: Sensor, steps: Steps, chunks: Sequence[Chunk]) -> Steps:
    steps = steps[(sensor.earliest_s(steps) >= chunks[0].start_s) & (steps.end_s <= chunks[-1].end_s)]
    steps = steps[_share_in(chunks, steps.start_s, steps.end_s) > _LEAST_BUSY_SHARE]
    if sensor.seen_share > SEES_ALL_SHARE and np.allclose(steps.start_s[1:], steps.end_s[:-1], 0, sensor.period_s / 2):
        return steps.merged(_MOST_ROWS)
    return steps[:: 1 + len(steps) // _MOST_STEPS]  # merging would hide which part of a call each reading saw


def _share_in(chunks: Sequence[Chunk], start_s: Array, end_s: Array) -> Array:
    """The share of each span that the chunks fill."""
    seconds = [chunk.end_s - chunk.start_s for chunk in chunks]
    return (done_by(end_s, chunks, seconds) - done_by(start_s, chunks, seconds)) / (end_s - start_s)


def _gaps(steps: Steps, chunks: Sequence[Chunk], lag_s: float) -> tuple[Array, Array]:
    """The share of each step for which the GPU stood idle between chunks, and the covariance of those shares.

    A gap's length is known better than its place: the sensor lags, and a stall may lie anywhere in its chunk. So what
    one step has too much, its neighbour lacks.
    """
    times_s: Array = np.array([(chunk.start_s, chunk.end_s, chunk.starved_s) for chunk in chunks])
    start_s, end_s, starved_s = times_s[:, 0], times_s[:, 1], times_s[:, 2]
    gap_s = start_s[1:] - end_s[:-1]
    from_s = np.where(starved_s > _SHORT_STALL_S, start_s, end_s)[:-1] - lag_s / 2
    until_s = start_s[1:] + lag_s / 2
    overlap_s = np.minimum(steps.end_s[:, None], until_s) - np.maximum(steps.start_s[:, None], from_s)
    chances = np.maximum(overlap_s, 0) / (until_s - from_s)
    expected = chances * gap_s / steps.width_s[:, None]
    squares = (expected * gap_s / steps.width_s[:, None]).sum(axis=1) * np.maximum(chances.sum(axis=0).max(), 1)
    covariance = np.diag(squares) - (1 - _GAP_SIZE_UNCERTAINTY**2) * expected @ expected.T
    return np.minimum(expected.sum(axis=1), 1 - _LEAST_BUSY_SHARE), covariance


def _drift_shapes(elapsed_s: Array) -> Array:
    shapes = np.column_stack([elapsed_s / elapsed_s[-1], *(np.exp(-elapsed_s / each_s) for each_s in _DRIFT_DECAYS_S)])
    centred: Array = _DRIFT * (shapes - shapes.mean(axis=0))
    return centred


def _hunting_covariance(steps: Steps, cycle_s: float) -> Array:
    """The covariance of a swing of any shape, which repeats with the cycle and slowly changes."""
    first, last = steps.start_s / cycle_s, steps.end_s / cycle_s
    alike = np.exp(-(((last[:, None] - last) / _HUNTING_MEMORY_CYCLES) ** 2))
    covariance: Array = _HUNTING_SWING**2 * alike * estimator.pattern_covariance(steps, first, last, cycle_s)
    return covariance


def _centred(covariance: Array) -> Array:
    """The covariance of values less their mean."""
    means = covariance.mean(axis=0)
    centred: Array = covariance - means - means[:, None] + means.mean()
    return centred


def _patterns(steps: Steps, sides: Sequence[Sequence[Chunk]]) -> tuple[Array, Array, Array, bool]:
    """The common pattern's covariance, that of the sides' own, each step's pace, and whether a phase went unseen."""
    own, pace, has_unseen_phase = np.zeros((len(steps), len(steps))), np.zeros(len(steps)), False
    for side in sides:
        call_s = mean_call_s(side)
        first, last = done_by(steps.start_s, side), done_by(steps.end_s, side)
        share, ran = (last - first) * call_s / steps.width_s, last > first
        pace += share - _share_in(side, steps.start_s, steps.end_s)
        if ran.any():
            shape = estimator.pattern_covariance(steps[ran], first[ran], last[ran], call_s)
            own[np.ix_(ran, ran)] += shape * np.outer(share[ran], share[ran])
            has_unseen_phase |= estimator.has_unseen_phase(first[ran], last[ran])
    chunks = sorted(itertools.chain(*sides))
    first, last = done_by(steps.start_s, chunks), done_by(steps.end_s, chunks)
    return estimator.pattern_covariance(steps, first, last, mean_call_s(chunks)), own, pace, has_unseen_phase


def jump_covariance(first: Array, last: Array, call_s: float, pool: Array, misfit: Array, others: Array) -> Array:
    """The covariance that the jumps give the pooled readings, by sparse Bayesian learning.

    `first` and `last` count the calls done at each reading's ends. `others` is the covariance of all else in `misfit`.
    """
    places, calls = np.arange(_PLACES) / _PLACES, np.maximum(last - first, 1e-9)[:, None]

    def integral(done: Array) -> Array:  # of a sawtooth with a unit jump and no mean
        phase = (done[:, None] - places) % 1
        return phase * (1 - phase) / 2

    def is_near(done: Array) -> Array:
        return (np.abs((done[:, None] - places + 0.5) % 1 - 0.5) < 2 * jitter).astype(float)

    jitter = _JITTER_SHARE + _JITTER_S / call_s
    shapes = pool @ ((integral(last) - integral(first)) / calls)
    # A reading that holds an edge, or ends near one, moves with it.
    holds_edge = np.minimum(((places - first[:, None]) % 1 < calls) + is_near(first) + is_near(last), 1)
    blur = pool**2 @ (holds_edge * (jitter / calls) ** 2)
    variances = np.full(_PLACES, _FIRST_VARIANCE)
    for _ in range(_ITERATIONS):
        covariance = (shapes * variances) @ shapes.T + np.diag(blur @ variances)
        solved = np.linalg.solve(others + covariance, np.column_stack([misfit, shapes]))
        variances *= np.abs(shapes.T @ solved[:, 0]) / np.sqrt((shapes * solved[:, 1:]).sum(axis=0) + 1e-12)
    learned: Array = (shapes * variances) @ shapes.T + np.diag(blur @ variances)
    return learned
