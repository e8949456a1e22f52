"""Tries one load on a server, until it is sure whether that keeps to the SLO.

It sends what a config with that load would send, and judges the percentiles by the intervals that a record has.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pytest_energybench.estimation.sampling_error import ALPHA, fewest_samples, percentile, share_of, student_t
from pytest_energybench.models.arrivals import at_rate_s
from pytest_energybench.models.engines.base import Reply
from pytest_energybench.models.engines.traffic import Send, Traffic, UnderWay, sessions_of
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.prompt import Prompt
from pytest_energybench.models.load_search import Finding
from pytest_energybench.models.metrics import SAMPLES_S, served_samples_s
from pytest_energybench.results.intervals import Interval
from pytest_energybench.results.metrics import PERCENTILES
from pytest_energybench.system.clock import now_s

_FEWEST_REQUESTS, _FEWEST_IN_A_PASS, _MOST_REQUESTS = 16, 40, 20_000
_FEWEST_PASSES, _MOST_PASSES = 3, 40  # before a probe may end unsure, and after which it does
_WAVES_IN_A_PASS = 12
"""How many latencies a pass lasts. Its ramp and its drain are then a small part, and its opening is beyond p90."""
_FAR = 1.2
"""Before a pass is complete, an interval must clear its limit by this factor."""
_FAR_FOR_A_QUEUE = 1.35
_ON_THE_LIMIT_SHARE = 0.01  # with an interval this narrow, more requests would not move the answer
_FIRST_LOOK_S, _LOOK_GROWTH = 0.05, 1.25
_MOST_SAMPLES = 20_000  # at one look, which holds the client up
_DRAIN_S, _DRAIN_MULTIPLE, _STALL_MULTIPLE = 2.0, 8, 10
_BUSY_SHARE = 0.92  # of the rate that saturates a server, at which it may still keep to an SLO
_GROWTH_GROUPS, _MOST_GROWTH = 8, 0.02


class _State(NamedTuple):
    keeps: bool
    is_sure: bool
    pressure: Interval


def requests_in_a_pass(config: ModelConfig, prompts: Sequence[Prompt], latency_s: float) -> int:
    """Enough for the config's percentiles and to be mostly steady, in whole laps of its prompts."""
    turns = len(prompts) / len(sessions_of(prompts))  # in a closed loop, a conversation has only one in flight
    in_a_wave = config.rate * latency_s if config.rate else (config.most_in_flight or 1) * turns
    for_percentiles = max(fewest_samples(PERCENTILES[name][1]) for name in config.slo_s)
    requests = max(round(_WAVES_IN_A_PASS * in_a_wave), for_percentiles, _FEWEST_IN_A_PASS)
    return len(prompts) * math.ceil(requests / len(prompts))


def in_laps(prompts: Sequence[Prompt], requests: int, first_lap: int = 0) -> list[Prompt]:
    """The prompts, round and round."""
    laps = (
        dataclasses.replace(prompt, timing=prompt.timing._replace(lap=lap)) if lap else prompt
        for lap in itertools.count(first_lap)
        for prompt in prompts
    )
    return list(itertools.islice(laps, requests))


class Probe:
    """A sender. A closed loop runs pass after pass. An open loop is one stream, so that a queue can grow."""

    def __init__(self, config: ModelConfig, requests: int, limit_s: float, must_be_whole: bool) -> None:
        """`config` has the load, and a pass has so many `requests`. After `limit_s` it may end unsure."""
        self._config, self._requests, self._limit_s, self._must_be_whole = config, requests, limit_s, must_be_whole
        self._limits = [(*PERCENTILES[name], limit_s) for name, limit_s in config.slo_s.items()]
        self._opening = 0 if config.rate else config.most_in_flight or 1
        """How many requests come all at once at the start of a pass."""
        self._earlier: list[Reply] = []
        self._under_way, self._began_s = UnderWay(), 0.0
        self._is_hopeless = False
        self.has_abandoned_requests = False

    @property
    def replies(self) -> list[Reply]:
        """In the order of sending. One that is unfinished is taken to end now, which is the least that it takes."""
        at_s = now_s()
        latest = (one if _is_done(one) else _ended(one, at_s) for one in self._under_way.replies.values())
        return [*self._earlier, *latest]

    async def run(self, prompts: Sequence[Prompt], send: Send) -> list[Reply]:
        self._began_s = now_s()
        for number, (traffic, requests) in enumerate(self._passes()):
            sent = in_laps(prompts, requests, first_lap=number * requests)
            await self._watch(asyncio.ensure_future(traffic.run(sent, send, self._under_way)))
            self._earlier, is_called_off, self._under_way = self.replies, self._under_way.is_called_off, UnderWay()
            if is_called_off or self._may_end(self._earlier):
                break
        return self._earlier

    def finding(self, load: float) -> Finding:
        replies = self.replies
        state = self._state(replies)
        keeps = state.keeps and not self._is_hopeless
        return Finding(
            load,
            keeps,
            is_sure=state.is_sure or self._is_hopeless,
            pressure=state.pressure.value,
            is_whole=len(replies) >= self._requests,
            capacity=None if keeps else self._load_taken(replies),
        )

    def _passes(self) -> Iterator[tuple[Traffic, int]]:
        config, requests = self._config, self._requests
        passes = max(_FEWEST_PASSES, min(_MOST_PASSES, _MOST_REQUESTS // requests))
        if not (rate := config.rate):
            yield from itertools.repeat((Traffic(config.most_in_flight), requests), passes)
            return
        due_s = at_rate_s(passes * requests, rate, config.burstiness, config.random_seed)
        yield Traffic(config.most_in_flight, due_s), len(due_s)

    async def _watch(self, sending: asyncio.Future[list[Reply]]) -> None:
        """Look at the replies now and then, and call the rest off once they would change nothing."""
        try:
            while not self._under_way.is_called_off:
                await asyncio.wait([sending], timeout=max(_FIRST_LOOK_S, (_LOOK_GROWTH - 1) * self._elapsed_s))
                if sending.done():
                    break
                self._is_hopeless = self._looks_hopeless(replies := self.replies) or self._has_stalled()
                finished = len(self._earlier) + sum(
                    1 for _ in itertools.takewhile(_is_done, self._under_way.replies.values())
                )
                is_between_passes = not self._config.rate and (self._must_be_whole or self._earlier)
                self._under_way.is_called_off = self._is_hopeless or (
                    not is_between_passes and self._may_end(replies[:finished])
                )
            # Not every server drops a request whose client has gone, so those under way may finish if they are quick.
            await asyncio.wait([sending], timeout=self._patience_s())
            self.has_abandoned_requests = not sending.done()
        finally:
            sending.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await sending

    def _patience_s(self) -> float | None:
        if not self._is_hopeless:
            return None
        return 0 if self._has_stalled() else max(_DRAIN_S, _DRAIN_MULTIPLE * self._elapsed_s)

    @property
    def _elapsed_s(self) -> float:
        return now_s() - self._began_s

    def _may_end(self, replies: Sequence[Reply]) -> bool:
        """Whether these finished requests are evidence enough."""
        if len(replies) < max(_FEWEST_REQUESTS, 2 * self._opening):
            return False
        state = self._state(replies)
        if len(replies) < self._requests:
            return state.keeps and state.is_sure and state.pressure.high < 1 / _FAR and not self._must_be_whole
        is_on_the_limit = state.pressure.half_width_share < _ON_THE_LIMIT_SHARE and not self._config.rate
        is_out_of_time = self._elapsed_s > self._limit_s and len(replies) >= _FEWEST_PASSES * self._requests
        is_brief = self._config.rate and self._must_be_whole and len(replies) < _FEWEST_PASSES * self._requests
        return (state.is_sure and not (is_brief and state.keeps)) or is_on_the_limit or is_out_of_time

    def _looks_hopeless(self, replies: Sequence[Reply]) -> bool:
        """Whether too many are late already for any pass to make up, or those after the opening are far too late."""
        requests, far = self._requests * math.ceil(len(replies) / self._requests), _FAR
        if self._config.rate:
            requests, far = max(requests, _FEWEST_PASSES * self._requests), 2 * _FAR_FOR_A_QUEUE
        for latency, percent, limit_s in self._limits if replies else ():
            samples_s, later_s = _samples_s(replies, latency), _samples_s(replies[self._opening :], latency)
            if not len(samples_s):
                continue
            late = float(np.mean(samples_s > limit_s)) * len(replies)
            is_past_saving = share_of(late, requests, z=3).low > (far if self._config.rate else 1) * (1 - percent / 100)
            if is_past_saving and latency in ("ttft", "latency"):
                return True
            if (
                len(replies) - self._opening >= _FEWEST_REQUESTS
                and len(later_s)
                and percentile(later_s, percent).low > far * limit_s
            ):
                return True
        return False

    def _has_stalled(self) -> bool:
        """Whether a request has had no token for far longer than any other took in all, and than the SLO allows."""
        replies = self._under_way.replies.values()
        longest_s = max((one.latency_s for one in replies if _is_done(one)), default=math.inf)
        silent_since_s = min(
            (max([one.sent_s, *one.token_s[-1:]]) for one in replies if not _is_done(one)), default=math.inf
        )
        return now_s() - silent_since_s > max(_DRAIN_S, _STALL_MULTIPLE * longest_s, *(one[2] for one in self._limits))

    def _state(self, replies: Sequence[Reply]) -> _State:
        pressures = [
            percentile(samples_s, percent).scaled(1 / limit_s)
            for latency, percent, limit_s in self._limits
            if len(samples_s := _samples_s(replies, latency))
        ]
        pressure = Interval(*map(max, zip((0.0, 0.0, 0.0), *(one.numbers for one in pressures), strict=True)))
        # A queue's long spells are rare, so an open loop that has met few of them is less sure than its samples say.
        margin = _FAR_FOR_A_QUEUE if self._config.rate else 1
        keeps, is_sure = pressure.value <= 1, pressure.low > margin or pressure.high <= 1 / margin
        if self._config.rate and not (is_sure and not keeps):
            growth = _growth_in_latency(replies)
            if growth and growth.low > _MOST_GROWTH:
                return _State(False, True, pressure)
            keeps &= not growth or growth.value <= _MOST_GROWTH
            is_sure &= growth is not None and growth.value <= _MOST_GROWTH and growth.high <= 2 * _MOST_GROWTH
        return _State(keeps, is_sure, pressure)

    def _load_taken(self, replies: Sequence[Reply]) -> float | None:
        """In an open loop, the rate at which replies came. In a closed one, how many of the first were on time."""
        if self._config.rate:
            ends_s = sorted(reply.done_s for reply in replies)
            taken = (len(ends_s) - 1) / (ends_s[-1] - ends_s[0]) if ends_s[-1] > ends_s[0] else math.inf
            return (
                _BUSY_SHARE * taken
                if taken < _BUSY_SHARE * self._config.rate and not self.has_abandoned_requests
                else None
            )
        limits = [(SAMPLES_S[latency], limit_s) for latency, _, limit_s in self._limits]
        on_time = [
            all(statistics.fmean(of(reply) or [0]) <= limit_s for of, limit_s in limits)
            for reply in replies[: self._opening]
        ]
        return sum(on_time) if 0 < sum(on_time) < len(on_time) else None


def _is_done(reply: Reply) -> bool:
    return reply.done_s < math.inf


def _ended(unfinished: Reply, at_s: float) -> Reply:
    return dataclasses.replace(unfinished, done_s=at_s, token_s=[*unfinished.token_s, at_s])


def _samples_s(replies: Sequence[Reply], latency: str) -> np.typing.NDArray[np.float64]:
    """Of every reply, or where there would be very many, of replies that are spread evenly."""
    samples = sum(len(reply.token_s) for reply in replies) if latency == "itl" else len(replies)
    return np.array(served_samples_s(replies[:: 1 + samples // _MOST_SAMPLES], latency), dtype=float)


def _growth_in_latency(replies: Sequence[Reply]) -> Interval | None:
    """By how many seconds the latency grows in a second, which is the share by which the server falls behind.

    None until the requests span several latencies, since a batch that is still filling slows down too.
    """
    due_s, latency_s = np.array([(reply.due_s, reply.latency_s) for reply in replies]).T
    if len(replies) < 2 * _GROWTH_GROUPS:
        return None
    groups = [np.array([part.mean() for part in np.array_split(one, _GROWTH_GROUPS)]) for one in (due_s, latency_s)]
    if np.ptp(due_s) < _WAVES_IN_A_PASS / 2 * groups[1][0]:
        return None
    (slope, _), covariance = np.polyfit(groups[0][1:] - due_s[0], groups[1][1:], 1, cov=True)
    return Interval.plus_minus(float(slope), student_t(ALPHA, _GROWTH_GROUPS - 3) * math.sqrt(covariance[0, 0]))
