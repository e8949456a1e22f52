"""Whether a server had the load that was asked for: the client kept up, and most of the pass was steady."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence

from pytest_energybench.estimation.observations import Fault
from pytest_energybench.models.engines.base import Reply
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.results.units import readable

TO_RELIEVE_THE_CLIENT = "Give pytest a core of its own, or have the server stream several tokens at a time."
_MOST_UNSTEADY_SHARE = 0.25
_MOST_BUSY_SHARE = 0.75
_SHORTEST_JUDGED_S = 0.1  # the system counts a thread's waiting too coarsely for less
_MOST_LATE_S, _MOST_LATE_SHARE = 0.005, 0.1  # both, the second of the wait for a first token
_GROWING_LATENCY = 2.0


def fault_of_the_client(replies: Sequence[Reply], busy_share: float) -> Fault | None:
    late_s = statistics.fmean(reply.late_s for reply in replies)
    wait_s = statistics.fmean(map(_wait_s, replies))
    if busy_share > _MOST_BUSY_SHARE and pass_s(replies) > _SHORTEST_JUDGED_S:
        cause = (
            f"it was busy for {min(busy_share, 1):.0%} of the pass, so the figures hold time in which the server "
            "waited for it"
        )
    elif late_s > max(_MOST_LATE_S, _MOST_LATE_SHARE * wait_s):
        cause = f"it sent requests {readable(late_s, 's')} late on average, which the latencies hold"
    else:
        return None
    return Fault(f"The client was the limit: {cause}. {TO_RELIEVE_THE_CLIENT} Or lower the load.", may_pass=True)


def ramp_and_drain_share(replies: Sequence[Reply], steady_span: tuple[float, float] | None) -> float:
    start_s, end_s = steady_span or (0, 0)
    return 1 - (end_s - start_s) / pass_s(replies)


def warnings_of_the_load(config: ModelConfig, replies: Sequence[Reply], unsteady_share: float) -> Iterator[str]:
    if unsteady_share <= _MOST_UNSTEADY_SHARE:
        return
    if config.is_open_loop and _queue_grew(replies):
        yield (
            f"The server did not keep up: it answered {len(replies) / pass_s(replies):.3g} requests a second, and its "
            "queue grew. The latencies depend on n, and the energy is that of a saturated server. Lower the rate."
        )
        return
    load = "load" if config.is_open_loop else f"concurrency of {config.concurrency}"
    yield (
        f"Ramp-up and drain took {unsteady_share:.0%} of the pass, so energy_per_token is not that of a steady {load}. "
        f"Raise n to {max(10 * (config.most_in_flight or 1), 2 * len(replies))} or more."
    )


def _queue_grew(replies: Sequence[Reply]) -> bool:
    waits_s = [_wait_s(one) for one in sorted(replies, key=lambda one: one.due_s)]
    third = len(waits_s) // 3
    return third > 1 and statistics.median(waits_s[-third:]) > _GROWING_LATENCY * statistics.median(waits_s[:third])


def _wait_s(reply: Reply) -> float:
    return (reply.first_token_s or reply.done_s) - reply.due_s


def pass_s(replies: Sequence[Reply]) -> float:
    return max(reply.done_s for reply in replies) - min(reply.due_s for reply in replies)
