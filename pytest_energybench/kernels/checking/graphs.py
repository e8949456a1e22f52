"""Whether a CUDA graph holds all of a kernel's work.

A graph records only what is launched on the capturing stream. A plain <<<grid, block>>> launch goes to the legacy
stream: it runs once during the capture, and its result lies in memory for every replay to use.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

from pytest_energybench import device as devices
from pytest_energybench.clock import now_s
from pytest_energybench.kernels import tensors
from pytest_energybench.kernels.checking.harness import Harness
from pytest_energybench.kernels.tensors import Values

_ATTEMPTS = 4  # so many must show a fault, since a kernel may draw random numbers and a GPU may be shared
_VOTING_S = 0.3  # a call that takes longer dwarfs a stall of the host
_NOISE_MULTIPLE = 4
_SLOWER, _LEAST_GAP_S = 1.5, 1e-4
_WAY_OUT = "Launch all of its work on torch's current stream"


def check_whole(harness: Harness, replay: Callable[[], Any]) -> float:
    """Raise unless `replay` does what a plain call does. Returns the seconds that one replay takes."""
    harness.check_replay(replay)
    if all(_is_stale(harness, replay, harness.new_values(f"for a graph, {attempt}")) for attempt in range(_ATTEMPTS)):
        raise devices.CaptureError(f"work escaped the capture, as a replay ignores new input values. {_WAY_OUT}")
    harness.reset()
    replay_s = min(_seconds(lambda: (replay(), harness.wait())) for _ in range(2))
    if _mostly(lambda: _outlasts(harness, _SLOWER * replay_s + _LEAST_GAP_S)):
        raise devices.CaptureError(
            f"work escaped the capture, as a plain call keeps the GPU busy for longer. {_WAY_OUT}"
        )
    return replay_s


def _outlasts(harness: Harness, seconds: float) -> bool:
    """Whether the GPU is still busy so long after a plain call has returned."""
    call = harness.bound()
    harness.wait()  # for the forward pass, if the call is a backward one
    call()
    time.sleep(seconds)
    is_busy = devices.is_busy(harness.device)
    harness.wait()
    return is_busy


def _mostly(shows_fault: Callable[[], bool]) -> bool:
    """Whether most attempts show the fault.

    A vote, since a stalled host can hide a fault in any one attempt, and a shared GPU can feign one.
    """
    votes, deadline_s = {True: 0, False: 0}, now_s() + _VOTING_S
    while max(votes.values()) < _ATTEMPTS:
        votes[shows_fault()] += 1
        if votes[False] > votes[True] and now_s() > deadline_s:
            break
    return votes[True] == _ATTEMPTS


def _is_stale(harness: Harness, replay: Callable[[], Any], values: Values) -> bool:
    """Whether a replay on new values differs from a plain call.

    The kernel is its own reference here. The replay goes first, or a plain call would do the escaped work for it.
    """

    def outputs(call: Callable[[], Any]) -> list[torch.Tensor]:
        harness.reset(values)
        return [tensors.copy_of(tensor.detach()) for tensor in harness.written_by(call)]

    replayed, called = outputs(replay), outputs(harness.bound())
    gaps = [tensors.distance(*pair) for pair in zip(replayed, called, strict=False)]
    if not any(gaps):
        return False
    del replayed
    return any(
        gap > _NOISE_MULTIPLE * tensors.distance(one, again) + tensors.rounding(one)
        for gap, one, again in zip(gaps, called, outputs(harness.bound()), strict=False)
    )


def _seconds(call: Callable[[], object]) -> float:
    start_s = now_s()
    call()
    return now_s() - start_s
