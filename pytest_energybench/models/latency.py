"""Percentiles of latency, and goodput, as vLLM's benchmark defines them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from pytest_energybench.estimation.sampling_error import fewest_samples, percentile, share_in_series
from pytest_energybench.measure.record_builder import Annotations
from pytest_energybench.models.engines.base import Reply
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.results.intervals import Interval, Metric
from pytest_energybench.results.metrics import METRICS, PERCENTILES

_BUNDLED_TOKENS = 1.2  # for each streamed piece


def _tpot_s(reply: Reply) -> list[float]:
    if len(reply.token_s) < 2 or reply.output_tokens < 2:
        return []
    return [(reply.token_s[-1] - reply.token_s[0]) / (reply.output_tokens - 1)]


def _latency_s(reply: Reply) -> list[float]:
    return [reply.done_s - reply.due_s]


SAMPLES_S: dict[str, Callable[[Reply], list[float]]] = {
    "ttft": lambda reply: [at_s - reply.due_s for at_s in reply.token_s[:1]],
    "itl": lambda reply: [later - earlier for earlier, later in itertools.pairwise(reply.token_s)],
    "tpot": _tpot_s,
    "latency": _latency_s,
}


def add_latencies(
    added: Annotations,
    config: ModelConfig,
    time: Metric,
    passes: Sequence[list[Reply]],
    prefills: Sequence[list[Reply]],
) -> None:
    """Where replies do not stream, `prefills`, which are passes of one token, show how long the first takes."""
    replies = sorted((reply for replies in passes for reply in replies), key=lambda reply: reply.due_s)
    served = [reply for reply in replies if reply.output_tokens]  # an answer of nothing is quick, and no answer
    samples_s = {name: [one for reply in served for one in of(reply)] for name, of in SAMPLES_S.items()}
    # A reply of one token has no gaps to time, and is no reason to ask for more requests.
    in_a_pass = {name: max(len(samples) / len(passes), len(passes[-1])) for name, samples in samples_s.items()}
    if not samples_s["ttft"] and prefills:
        samples_s["ttft"] = [one for some in prefills for reply in some for one in _latency_s(reply)]
    too_few = []
    for metric, (name, percent) in PERCENTILES.items():
        if samples_s[name]:
            found = percentile(np.array(samples_s[name]), percent)
            # The requests of one pass may all agree, and still say nothing of how another pass would differ.
            least = Interval.around(found.value, time.half_width_share)
            added.metrics[metric] = found.holding(least).in_unit("s")
            too_few += [metric] * (in_a_pass[name] < fewest_samples(percent))
    _say_too_few(added, config, too_few, len(passes[-1]))
    if (pieces := sum(len(one.token_s) for one in replies)) and "itl_p50" in added.metrics:
        bundled = sum(reply.output_tokens for reply in replies) / pieces
        added.notes += [
            f"The server streams {bundled:.2g} tokens at a time, and itl is the gap between those. tpot is for one."
        ] * (bundled > _BUNDLED_TOKENS)
    if slo_s := config.slo_s:
        added.slo = slo_s
        _add_goodput(added, slo_s, time, replies, len(passes[-1]), samples_s["ttft"] if prefills else [])


def _say_too_few(added: Annotations, config: ModelConfig, too_few: Collection[str], requests: int) -> None:
    """A warning, which fails a strict run, only where the config is about those percentiles."""
    limited = PERCENTILES.keys() & {*config.slo_s, *config.fail, *config.budget}
    grave = [metric for metric in too_few if metric in limited or (config.is_open_loop and not limited)]
    if percents := sorted({PERCENTILES[metric][1] for metric in grave or too_few}):
        names = ", ".join(grave if limited and grave else [f"p{percent}" for percent in percents])
        text = (
            f"A pass has too few requests ({requests}) for {names}. Raise n to {fewest_samples(percents[-1])} or more."
        )
        (added.warnings if grave else added.notes).append(text)


def _add_goodput(
    added: Annotations,
    slo_s: Mapping[str, float],
    time: Metric,
    replies: Sequence[Reply],
    requests: int,
    prefill_s: Sequence[float],
) -> None:
    """A request is good if it has a reply, and keeps to the highest limit on each latency: for ITL, by its mean."""
    limits_s: dict[str, float] = {}
    for metric, limit_s in slo_s.items():
        name = PERCENTILES[metric][0]
        limits_s[name] = max(limit_s, limits_s.get(name, 0))
    if not set(slo_s) <= set(added.metrics):
        return

    def is_good(reply: Reply, prefill_s: float) -> bool:
        own_s = {"ttft": SAMPLES_S["ttft"](reply) or [prefill_s], "latency": _latency_s(reply)}
        in_time = (one <= limit_s for name, limit_s in limits_s.items() for one in own_s.get(name, _tpot_s(reply)))
        return not reply.is_empty and all(in_time)

    good = share_in_series(np.array(list(map(is_good, replies, itertools.cycle(prefill_s or [0.0]))), dtype=float))
    added.counts["good_requests"] = round(good.value * requests, 2)
    added.metrics["goodput"] = Metric(
        value=good.value * requests / time.value,
        low=good.low * requests / time.high,
        high=good.high * requests / shortest_s(time),
        unit=METRICS["goodput"].unit,
    )


def shortest_s(time: Metric) -> float:
    """The low end of a time's interval, for a rate. An interval that reaches 0 has no reciprocal."""
    return time.low or time.value**2 / time.high
