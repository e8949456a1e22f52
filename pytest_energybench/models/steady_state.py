"""Energy per token while a server has its full load: without the ramp-up and the drain of each pass."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from pytest_energybench.estimation.energy_curve import EnergyCurve
from pytest_energybench.estimation.sampling_error import ratio
from pytest_energybench.models.engines.base import Reply
from pytest_energybench.results.intervals import Interval, Metric

Span = tuple[float, float]


def steady_energy_per_token(
    passes: Sequence[tuple[Span, Sequence[Reply]]], curve: EnergyCurve, rerun_share: float
) -> Metric | None:
    """The energy in the passes' steady spans, over the tokens in them. None if they are too short for the meter.

    `rerun_share` is the uncertainty in how another pass would differ, until there are passes enough to show it.
    """
    joules, tokens, uncertainties_j = [], [], []
    for span, replies in passes:
        if inside := curve.inside(*span):
            start_s, end_s, spent_j = inside
            count, in_span = np.diff(_tokens_by([span[0], start_s, end_s, span[1]], replies)[[[1, 2], [0, 3]]]).ravel()
            if count >= 1:
                # The readings leave out the span's ends, which may have held more prefill or less than the rest.
                pace_share = count / (end_s - start_s) / (in_span / (span[1] - span[0])) - 1
                joules.append(spent_j.value)
                tokens.append(float(count))
                uncertainties_j.append(math.hypot(spent_j.high - spent_j.value, pace_share * spent_j.value))
    if sum(joules) <= 0:
        return None
    found = ratio(joules, tokens, assumed_scatter=0)
    uncertainty_share = max(found.half_width_share, math.hypot(math.hypot(*uncertainties_j) / sum(joules), rerun_share))
    return Interval.around(found.value, uncertainty_share).in_unit("J")


def _tokens_by(moments_s: Sequence[float], replies: Sequence[Reply]) -> np.typing.NDArray[np.float64]:
    """How many tokens had been made by each moment. A streamed piece is made evenly over the time before it."""
    made = np.zeros(len(moments_s))
    for reply in replies:
        at_s = [reply.sent_s, *(reply.token_s or [reply.done_s])]
        if len(at_s) > 2:  # its wait in the queue made nothing
            at_s[0] = max(at_s[0], 2 * at_s[1] - at_s[2])
        made += np.interp(moments_s, at_s, np.linspace(0, reply.output_tokens, len(at_s)))
    return made
