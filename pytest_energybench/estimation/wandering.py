"""How far a short measurement may lie from the long mean, for work whose pace or power wanders for seconds.

Work that waits for the host does: in a real H100's training run, 85% busy, the means of one second scattered by 3%, and
each was half like the one before. Plain scatter cannot see that within a second, but its beginnings show as a slow
drift. So each size of wandering is weighed by how well it fits, beside none at all.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pytest_energybench.estimation.observations import Chunk
from pytest_energybench.estimation.sampling_error import Array

# Standard deviations, as shares, and how likely each is before any reading.
SIZES = np.array([0.0, 0.015, 0.045, 0.13])
ODDS = np.array([1.0, 0.004, 0.02, 0.005])
_MEMORY_S = 1.5
_NOISES = 0.0005 * 1.8 ** np.arange(12)
_MOST_GROUPS, _FEWEST_GROUPS = 32, 4


def covariance(middle_s: Array) -> Array:
    """Of wandering of unit size, between these moments."""
    alike: Array = np.exp(-np.abs(middle_s[:, None] - middle_s) / _MEMORY_S)
    return alike


def pace_error_share(chunks: Sequence[Chunk]) -> float:
    """The standard deviation that wandering gives the mean time of these calls."""
    if (groups := min(len(chunks), _MOST_GROUPS)) < _FEWEST_GROUPS:
        return 0.0
    start_s, end_s, calls = np.array([chunk[:3] for chunk in chunks]).T
    firsts = np.linspace(0, len(chunks), groups, endpoint=False).astype(int)
    seconds = np.add.reduceat(end_s - start_s, firsts)
    paces, weights = np.log(seconds / np.add.reduceat(calls, firsts)), seconds / seconds.sum()
    alike = covariance(start_s[firsts] + seconds / 2)
    # The steps between neighbours are free of the mean, which is unknown.
    steps = np.diff(np.eye(groups), axis=0)
    noise, slow = steps @ np.diag(1 / (groups * weights)) @ steps.T, steps @ alike @ steps.T
    candidates = _NOISES[:, None, None, None] ** 2 * noise + SIZES[:, None, None] ** 2 * slow
    misfit = np.linalg.solve(candidates, (steps @ paces)[:, None])[..., 0] @ (steps @ paces)
    log_weights = np.logaddexp.reduce(-(misfit + np.linalg.slogdet(candidates)[1]) / 2, axis=0) + np.log(ODDS)
    chances = np.exp(log_weights - np.logaddexp.reduce(log_weights))
    return float(np.sqrt(chances @ SIZES**2 * (weights @ alike @ weights)))
