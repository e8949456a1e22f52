"""How a checked kernel is repeated: over copies of its inputs, in a loop or in a CUDA graph that holds all its work."""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pytest_energybench.errors import EnergybenchError, first_line
from pytest_energybench.kernels import footprint, tensors
from pytest_energybench.kernels.checking.checks import Checks
from pytest_energybench.kernels.checking.harness import Harness
from pytest_energybench.kernels.checking.verify import WrongAnswerError
from pytest_energybench.kernels.copies import copied
from pytest_energybench.kernels.tensors import Values
from pytest_energybench.results.record import MAYBE_WARM
from pytest_energybench.system import device as devices
from pytest_energybench.system.clock import now_s

CACHES_TO_PASS = 2  # no cache evicts in perfect order, so once its size is not enough
MAX_COPIES = 4096
_MEMORY_SHARE = 0.25  # of what is free, for copies of inputs that a call touches little of
_STAYING_SHARE = 0.25  # of what is rotated
_GRAPH_S = 2e-3  # long enough that launching the graph costs nothing beside it
_MAX_GRAPH_S = 0.25
_MAX_FORWARDS_S = 2.0  # for the forward passes that give each copy a backward pass
_MAX_DRIFT = 100
_SMALLEST_NORMAL = torch.finfo(torch.float32).tiny
_DRIFT_TRIAL_CALLS, _DRIFT_TRIAL_S = 2000, 0.25

_ATTEMPTS = 4  # so many must show a fault, since a kernel may draw random numbers and a GPU may be shared
_VOTING_S = 0.3  # a call that takes longer dwarfs a stall of the host
_SLOWER, _LEAST_GAP_S = 1.5, 1e-4
_WAY_OUT = "Launch all of its work on torch's current stream"


@dataclasses.dataclass
class Launch:
    call: Callable[[], Any]
    kind: str
    cache: str
    copies: int
    notes: list[str]
    calls: int = 1
    """How many calls of the kernel one `call` makes."""
    setup: Callable[[], object] | None = None


class Drift(NamedTuple):
    """What became of an input that each call changes in place."""

    name: str
    state: str
    is_degenerate: bool
    """Power depends on how the bits toggle. Another scale keeps that, and zeros, subnormals and NaN do not."""

    def __str__(self) -> str:
        way_out = "Put it back before each call with restore=True."
        return f"the input {self.name!r} drifted to {self.state} as it was changed in place. {way_out}"


class Rotation:
    """Copies of a kernel's buffers, taken in turn, so that each has left the cache before it is read again.
    Flushing the cache would do the same, but its joules would be charged to the kernel."""

    def __init__(self, harness: Harness, cold: bool) -> None:
        self._harness, self._cold = harness, cold
        saved_bytes = harness.problem.saved_bytes
        self._cache_bytes = devices.cache_bytes(harness.device)
        buffers = harness.rotating
        self._held_bytes = saved_bytes + sum(tensor.nbytes for tensor in buffers.values())
        enough_bytes = CACHES_TO_PASS * self._cache_bytes
        self._touched_bytes = saved_bytes + footprint.touched_bytes(harness, enough_bytes) if cold else self._held_bytes
        """How much of one copy a call passes through the cache."""
        harness.reset()
        self.sets = [buffers, *(copied(buffers) for _ in range(self._copies() - 1))]
        self._calls: list[Callable[[], Any]] = []
        """Kept here, since a graph holds only the addresses of what they hold."""

    def _copies(self) -> int:
        if not self._cold or not self._held_bytes:
            return 1

        def to_pass_the_cache(copy_bytes: int) -> int:
            return min(MAX_COPIES, math.ceil(CACHES_TO_PASS * self._cache_bytes / max(copy_bytes, 1)))

        room = 1 + int(_MEMORY_SHARE * devices.available_bytes(self._harness.device) / self._held_bytes)
        most = min(to_pass_the_cache(self._touched_bytes), room)
        is_worth_it = most * self._touched_bytes >= self._cache_bytes
        return max(to_pass_the_cache(self._held_bytes), most if is_worth_it else 1)

    def affordable_copies(self) -> int:
        """How many of the copies to take in turn. For a backward pass, each costs a forward pass first."""
        if self._harness.declared.mode != "backward":
            return len(self.sets)
        forward_s = self._harness.duration_s(self._harness.bound)
        return min(len(self.sets), math.ceil(_MAX_FORWARDS_S / forward_s))

    def cache_state(self, copies: int) -> tuple[str, list[str]]:
        """What the cache is like when that many copies are taken in turn, and if it is not cold as asked, why."""
        if not self._cold:
            return "warm", []
        causes = []
        if self._held_bytes and copies * self._touched_bytes < self._cache_bytes:
            if copies < len(self.sets):
                causes.append(f"the kernel is slow, so it rotates only {copies:,} copies")
            elif self._touched_bytes < self._held_bytes:
                sizes = f"{_mebibytes(self._touched_bytes)} of the inputs' {_mebibytes(self._held_bytes)}"
                causes.append(f"a call was seen to touch only about {sizes}, and enough copies of them do not fit")
            else:
                causes.append(f"the inputs are so small that all {copies:,} copies fit in the cache")
        staying = {name: one.nbytes for name, one in self._harness.buffers.items() if name not in self.sets[0]}
        if sum(staying.values()) > _STAYING_SHARE * self._touched_bytes:
            causes.append(f"much of what it reads is in small tensors that stay in place: {', '.join(staying)}")
        causes += self._harness.cache_caveats
        return MAYBE_WARM if causes else "cold", [f"the cache may be warm: {cause}." for cause in causes]

    def cycle(self, copies: int) -> Callable[[], Any]:
        """A callable that calls the kernel on each copy in turn.

        No Python frame stands between the caller and the kernel.
        """
        self._calls.clear()
        self._calls += (self._harness.bound(each) for each in self.sets[:copies])
        return self._calls[0] if copies == 1 else map(operator.call, itertools.cycle(self._calls)).__next__

    def restore(self) -> None:
        """Put back the inputs that change."""
        for name in self._harness.mutates:
            for buffers in self.sets if name in self.sets[0] else ():
                tensors.overwrite(buffers[name], self._harness.originals[name])

    def reset(self) -> None:
        self.restore()
        self._harness.reset()

    def degenerates_soon(self) -> bool:
        """Whether an input that changes in place degenerates within a brief trial."""
        harness, until_s = self._harness, now_s() + _DRIFT_TRIAL_S
        harness.reset()
        call = harness.bound()
        for _ in itertools.takewhile(lambda _: now_s() < until_s, range(_DRIFT_TRIAL_CALLS)):
            call()
            harness.wait()
        drifts = self.drifts()
        harness.reset()
        return any(drift.is_degenerate for drift in drifts)

    def drifts(self) -> list[Drift]:
        """How far the inputs that change in place have drifted, for those that have gone far."""
        harness = self._harness
        sizes = {
            name: _size(harness.live[name]) for name in harness.mutates if tensors.is_real(harness.originals.get(name))
        }
        if not sizes:
            return []
        harness.reset()
        harness.call()  # a buffer for the output may hold anything at first, so one call gives the usual size
        found = []
        for name, (finite, size) in sizes.items():
            was_finite, was = _size(harness.live[name])
            if finite < was_finite:
                found.append(Drift(name, "infinities or NaN", is_degenerate=True))
            elif size < was / _MAX_DRIFT and size < _SMALLEST_NORMAL:
                found.append(Drift(name, "zeros", is_degenerate=True))
            elif size > was * _MAX_DRIFT > 0 or size < was / _MAX_DRIFT:
                found.append(Drift(name, f"a mean size of {size:.3g}, from {was:.3g}", is_degenerate=False))
        return found


def plan(checks: Checks, rotation: Rotation, kind: str, restores: str | None) -> Launch:
    """Decide how the kernel is repeated. `kind` is auto, graph or loop. `restores` says why each call needs a setup."""
    harness, notes = checks.harness, []
    if kind == "graph" or (kind == "auto" and harness.device.type == "cuda" and not restores):
        try:
            if restores:
                raise devices.CaptureError(restores)
            return _graph(checks, rotation)
        except (devices.CaptureError, WrongAnswerError) as error:
            reason = first_line(error)
            if kind == "graph":
                problem = f"{harness.implementation.name} cannot be replayed in a CUDA graph: {reason}."
                raise EnergybenchError(f"{problem} Use --energybench-launch=loop or auto.") from None
            notes.append(f"launched in a loop, as no CUDA graph could be captured: {reason}.")
    if restores:
        return _restoring(harness, rotation)
    copies = rotation.affordable_copies()
    cache, cache_notes = rotation.cache_state(copies)
    return Launch(rotation.cycle(copies), "loop", cache, copies, [*cache_notes, *notes])


def _restoring(harness: Harness, rotation: Rotation) -> Launch:
    """Plan a loop that puts the inputs back and binds each call anew, which for a backward pass runs its forward."""
    calls: list[Callable[[], Any]] = []

    def setup() -> None:
        calls.clear()
        rotation.restore()
        calls.append(harness.bound())

    return Launch(lambda: calls[0](), "loop", "warm", 1, [], setup=setup)


def _graph(checks: Checks, rotation: Rotation) -> Launch:
    harness = checks.harness

    def captured(copies: int, calls: int) -> Callable[[], Any]:
        harness.reset()
        with devices.on_capture_stream(harness.device):  # a backward pass runs on the stream that its forward ran on
            call = rotation.cycle(copies)
        return devices.capture_graph(call, calls, harness.device)

    call_s = _check_graph_is_whole(checks, captured(1, 1))
    copies = min(rotation.affordable_copies(), math.ceil(_MAX_GRAPH_S / call_s))
    calls = copies * math.ceil(_GRAPH_S / call_s / copies)
    cache, notes = rotation.cache_state(copies)
    return Launch(captured(copies, calls), "graph", cache, copies, notes, calls)


def _mebibytes(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:,.{3 if size_bytes < 2**20 else 0}f} MiB"


def _size(tensor: torch.Tensor) -> tuple[int, float]:
    """How many elements are finite, and their mean size."""
    finite, total = 0, 0.0
    for piece in tensors.pieces(tensor):
        sizes = piece.double().abs()
        finite += int(sizes.isfinite().sum())
        total += float(sizes.nan_to_num_(0, 0).sum())
    return finite, total / max(finite, 1)


def _check_graph_is_whole(checks: Checks, replay: Callable[[], Any]) -> float:
    """Raise unless `replay` does what a plain call does. Returns the seconds that one replay takes.

    A graph records only what is launched on the capturing stream. A plain <<<grid, block>>> launch goes to the legacy
    stream: it runs once during the capture, and its result lies in memory for every replay to use.
    """
    harness = checks.harness
    checks.replay(replay)
    if all(_is_stale(harness, replay, harness.new_values(f"for a graph, {attempt}")) for attempt in range(_ATTEMPTS)):
        raise devices.CaptureError(f"work escaped the capture, as a replay ignores new input values. {_WAY_OUT}")
    harness.reset()
    replay_s = min(harness.duration_s(replay) for _ in range(2))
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

    def called() -> list[torch.Tensor]:
        return harness.kept_outputs(harness.bound(), values)

    return tensors.differ(harness.kept_outputs(replay, values), called(), called)
