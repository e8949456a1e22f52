"""The proof that a call on copies is the call that the user wrote: the same output, launches and time.

Copies keep all that they can of their tensors. But a kernel may go by anything, such as a table of addresses.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_energybench.errors import EnergybenchError, first_names
from pytest_energybench.kernels import copies, counting, structure, tensors
from pytest_energybench.kernels.checking.harness import Harness
from pytest_energybench.kernels.tensors import Values
from pytest_energybench.kernels.triton_launches import Launches
from pytest_energybench.results.units import readable
from pytest_energybench.system import device as devices

__tracebackhide__ = True

_ATTEMPTS = 4  # so many must show a difference, since a kernel may draw random numbers
_FEWEST_TIMINGS, _MOST_TIMINGS, _LONG_CALL_S = 2, 12, 0.2
_SLOWER, _LEAST_GAP_S = 1.5, 1e-4
_COLD_BYTES_PER_S = {"cuda": 1e11, "cpu": 2e9}  # below what any card or core gets from its memory
_OF_POINTING = "aten._has_compatible_shallow_copy_type"  # our own, as a tensor is pointed at other memory


class OtherCallError(Exception):
    """The copies make another call than the user's own tensors do. The text says how."""


class Comparison:
    def __init__(self, on_copies: Harness, on_own: Harness) -> None:
        """Each harness has made a call already. The memory of `on_own` is where `on_copies` has its values."""
        self._copies, self._own = on_copies, on_own
        self._bytes = sum(tensor.nbytes for tensor in on_copies.rotating.values())

    def require_same_output(self) -> None:
        own, others = self._own, self._copies

        def outputs(harness: Harness) -> list[torch.Tensor]:
            with tensors.forked_rng(harness.device):
                try:
                    return harness.kept_outputs(harness.call)
                finally:
                    own.reset()

        if all(tensors.differ(outputs(others), outputs(own), lambda: outputs(own)) for _ in range(_ATTEMPTS)):
            raise OtherCallError("it gives another output for them")

    def require_same_launches(self) -> None:
        def launches() -> tuple[_Launched, _Launched]:
            return self._launches(self._own), self._launches(self._copies)

        first = launches()
        if first[0].elements < first[1].elements:
            require_no_growth(self._copies)
        own, others = (one.counts for one in first)
        if own == others or any([one.counts for one in launches()] != [own, others] for _ in range(_ATTEMPTS - 1)):
            return
        names = sorted({*(own - others), *(others - own)})
        raise OtherCallError(f"it makes other launches for them: {first_names(names)}")

    def require_same_time(self) -> None:
        """The quickest of each is compared, as a stall only adds time."""
        own_s = others_s = math.inf
        cold_s = self._bytes / _COLD_BYTES_PER_S[self._own.device.type]
        for timings in range(1, _MOST_TIMINGS + 1):
            own_s = min(own_s, self._seconds(self._own))
            others_s = min(others_s, self._seconds(self._copies))
            is_alike = (own_s - _LEAST_GAP_S) / _SLOWER <= others_s <= _SLOWER * own_s + _LEAST_GAP_S + cold_s
            if is_alike and (timings >= _FEWEST_TIMINGS or own_s > _LONG_CALL_S):
                return
        raise OtherCallError(f"it takes {readable(others_s, 's')} for them, and {readable(own_s, 's')} for yours")

    @contextlib.contextmanager
    def _afresh(self, harness: Harness) -> Iterator[Values]:
        """The buffers for one call, after which the user's tensors are put back.

        Copies are new, as a cache that is keyed on its tensors will find most of them to be.
        """
        harness.reset()
        needs_copies = harness is self._copies and devices.available_bytes(harness.device) > 2 * self._bytes
        try:
            yield copies.copied(harness.rotating) if needs_copies else {}
        finally:
            self._own.reset()

    def _launches(self, harness: Harness) -> _Launched:
        with self._afresh(harness) as buffers:
            return _Launched.by(harness.bound(buffers))

    def _seconds(self, harness: Harness) -> float:
        with self._afresh(harness) as buffers:
            return harness.duration_s(harness.bound(buffers))


def require_no_growth(harness: Harness) -> None:
    """Raise if each call works on more than the last, as one that appends to a cache out of our reach does."""

    def elements() -> int:
        harness.reset()
        return _Launched.by(harness.bound()).elements

    sizes = itertools.pairwise(elements() for _ in range(_ATTEMPTS + 2))
    if all(earlier < later for earlier, later in sizes):
        raise EnergybenchError(
            f"{harness.implementation.name} works on larger tensors in each call, as with a KV cache that grows, so "
            "no two calls are alike. Pass that state as an argument, and it is put back for each call."
        )


class _Launched(counting.Watcher):
    """The operators and Triton kernels of one call."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts: collections.Counter[str] = collections.Counter()
        self.elements = 0
        """Of all its operators' outputs."""

    @classmethod
    def by(cls, call: Callable[[], Any]) -> _Launched:
        """Empty for a call that cannot be watched."""
        launched = cls()
        with (triton := Launches()).watched():
            if not launched.can_watch(call):
                return cls()
        launched.counts += triton.counts
        return launched

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not getattr(func, "is_view", False) and (name := counting.name_of(func)) != _OF_POINTING:
            self.counts[name] += 1
            self.elements += sum(tensor.numel() for tensor in structure.tensors_of(result))
        return result
