"""Learns where within a call the power jumps, as between a prefill and a decode.

A smooth pattern must allow for a jump anywhere, so a sensor that sees little of the time leaves it in doubt everywhere.
Most calls have a few flat phases, and once their edges are found, every reading between them counts in full.
"""

from __future__ import annotations

import numpy as np

from pytest_energybench.estimation.sampling_error import Array

_PLACES = 96  # within a call, at which a jump may lie
_FIRST_VARIANCE = 0.5 / _PLACES
_ITERATIONS = 12
_JITTER_S, _JITTER_SHARE = 0.0003, 0.004  # of an edge's place: by the clock, and as a share of the call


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
