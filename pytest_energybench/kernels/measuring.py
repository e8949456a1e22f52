"""The one path of every kernel, from a file or from Python: check, measure, check again."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

import torch

from pytest_energybench.errors import SkipError
from pytest_energybench.estimation.observations import Fault
from pytest_energybench.items import MeasuringTest
from pytest_energybench.kernels import counting, launch
from pytest_energybench.kernels.checking.checks import Checks
from pytest_energybench.kernels.checking.harness import Harness
from pytest_energybench.kernels.checking.variations import Variations
from pytest_energybench.kernels.declare import Declaration
from pytest_energybench.kernels.formats.fields import Tolerance
from pytest_energybench.kernels.gradients import differentiated
from pytest_energybench.kernels.triton_launches import Launches
from pytest_energybench.measure.record_builder import Annotations, Measured, checked_count
from pytest_energybench.measure.task import Site, Task, Work
from pytest_energybench.results.record import INTERPRETED, Subject
from pytest_energybench.system import device as devices

if TYPE_CHECKING:
    from pytest_energybench.options import Options

__tracebackhide__ = True

_COPIES_TO_CHECK = 3  # the problem's own values, the kernel's buffers, and the reference's or new values
_OVERWRITES = "its backward pass overwrites what it reads"
_DRIFTS = "an input that it changes in place would decay to zeros or overflow, and power depends on the data"
_INTERPRETED = "this is the energy of Triton's interpreter, not of the kernel. Unset TRITON_INTERPRET."


def declared_tolerance(declared: Declaration) -> Tolerance:
    return Tolerance(atol=declared.atol, rtol=declared.rtol, matched_ratio=declared.matched_ratio)


def site_of(device: torch.device) -> Site:
    return Site(gpu_uuids=(devices.uuid_of(device),)) if device.type == "cuda" else Site()


def require_room(what: str, problem_bytes: int, available_bytes: int, device: torch.device) -> None:
    """Raise SkipError unless a problem whose inputs and outputs are that large can be checked."""
    if (needed_bytes := _COPIES_TO_CHECK * problem_bytes) > available_bytes:
        needed, free = (f"{size / 2**30:,.1f} GiB" for size in (needed_bytes, available_bytes))
        raise SkipError(
            f"{what} would not fit in memory: it needs {needed} to be checked, and {device} has {free} free."
        )


class Guard(Protocol):
    """What a call from Python adds to the checks, since its arguments may be anything."""

    def checking_first_call(self, checks: Checks) -> AbstractContextManager[None]: ...

    def after_checking(self, harness: Harness, is_measuring: bool) -> str | None:
        """Returns why each measured call needs a setup, if so."""

    def measuring(self) -> AbstractContextManager[None]: ...


def check_and_measure(
    forward: Harness,
    test: MeasuringTest,
    options: Options,
    subject: Subject,
    origin: Annotations | None = None,
    guard: Guard | None = None,
) -> None:
    """Check a kernel, in each pass that its mode has, and measure it. `origin` says where its inputs are from."""
    declared, harness = forward.declared, forward
    checks = _checked(forward, guard, test.has_other_ranks)
    units = {
        unit: checked_count(unit, forward.problem.count(count, forward.call) if callable(count) else count)
        for unit, count in declared.units.items()
    }
    restores = guard.after_checking(forward, test.measuring) if guard else None
    if declared.restore and forward.mutates:
        restores = "restore=True puts inputs back between calls"
    with contextlib.ExitStack() as stack:
        if declared.mode != "forward":
            harness, is_repeatable = differentiated(forward)
            stack.callback(harness.close)
            checks = _checked(harness, None, test.has_other_ranks)
            if not is_repeatable or set(harness.mutates) - set(forward.problem.may_change):
                restores = _OVERWRITES
        if test.measuring:
            _measure(forward, checks, test, options, subject, origin or Annotations(), units, restores, guard)
        else:
            checks.again(lambda: test.measure(Task(Work(harness.bound(), site=site_of(harness.device)))))
            for text in dict.fromkeys([*_blind_spots(forward, harness), *harness.unchecked, *harness.warnings]):
                test.warn(text)  # there is no record to hold them


def _blind_spots(forward: Harness, harness: Harness) -> list[str]:
    """The blind spots of the forward pass's check, and of the measured pass's."""
    return list(dict.fromkeys([*forward.blind_spots, *harness.blind_spots]))


def _is_its_own_answer(harness: Harness) -> bool:
    return harness.is_reference and harness.reference is not None


def _checked(harness: Harness, guard: Guard | None, is_in_step: bool) -> Checks:
    checks, is_its_own_answer = Checks(harness), _is_its_own_answer(harness)
    with guard.checking_first_call(checks) if guard else contextlib.nullcontext():
        harness.prepare()
        if not is_its_own_answer:
            checks.first_call()
    checks.try_zeros()
    if is_its_own_answer:
        return checks
    # How many calls these take depends on the values, so a collective would hang.
    variations = Variations(checks) if harness.expected and not is_in_step else None
    if variations:
        variations.check_incoming_gradients()
    checks.new_values("before it is measured")
    if variations:
        variations.check_inputs()
    checks.forget_probes()
    return checks


def _measure(
    forward: Harness,
    checks: Checks,
    test: MeasuringTest,
    options: Options,
    subject: Subject,
    origin: Annotations,
    given_units: dict[str, float],
    restores: str | None,
    guard: Guard | None,
) -> None:
    harness = checks.harness
    with (launches := Launches()).watched():
        if _is_its_own_answer(harness):
            harness.first_call()
        else:
            checks.again(harness.call)
    units = counting.with_counted_work(harness, given_units)
    if harness.mutates and not restores and launch.Rotation(harness, cold=False).degenerates_soon():
        restores = _DRIFTS
    rotation = launch.Rotation(harness, cold=options.cache == "cold" and not (restores or harness.problem.own_memory))
    is_in_step = test.has_other_ranks  # then no call may depend on a clock, as the checks of a graph do
    plan = launch.plan(checks, rotation, "loop" if is_in_step else options.launch, restores)
    rotation.reset()
    mode, drawn_scalars = harness.declared.mode, forward.problem.drawn_scalars.items()

    def annotations() -> Annotations:
        added = Annotations(warnings=list(dict.fromkeys(harness.warnings)), notes=[*plan.notes, *harness.notes])
        added.blind_spots, added.unchecked = _blind_spots(forward, harness), list(dict.fromkeys(harness.unchecked))
        if launches.were_interpreted:
            added.warnings.append(_INTERPRETED)
        if restores in (_OVERWRITES, _DRIFTS):
            again = "the inputs are put back" + (" and the forward pass is run" if mode == "backward" else "")
            added.notes.append(f"{restores}, so {again} before each call, which is left out of the figures.")
        added.versions |= {
            name: str(sys.modules[name].__version__) for name in ("torch", "triton") if name in sys.modules
        }
        added.details.update(correctness=harness.correctness, input_copies=plan.copies, device=str(harness.device))
        added.details.update(
            {name: value for name, value in (("units", units), ("autotuned", launches.autotuned)) if value}
        )
        added.notes += [f"{name} has no default, so it is random: {value}." for name, value in drawn_scalars]
        added.notes += origin.notes
        added.details |= origin.details
        return added

    in_one_launch = {unit: count * plan.calls for unit, count in units.items()}
    work = Work(plan.call, harness.wait, plan.setup, in_one_launch, batch=plan.calls, site=site_of(harness.device))
    method = {"launch": plan.kind, "cache": plan.cache} | ({} if mode == "forward" else {"mode": mode})
    method |= INTERPRETED if launches.were_interpreted else {}
    with guard.measuring() if guard else contextlib.nullcontext():
        measured: Measured | None = test.begin(Task(work, harness.fingerprint(), subject, method))
        while measured:
            added = annotations()
            if harness.mutates and not plan.setup:
                drifts = rotation.drifts()
                added.faults += [Fault(str(drift)) for drift in drifts if drift.is_degenerate]
                added.warnings += [str(drift) for drift in drifts if not drift.is_degenerate]
                rotation.reset()  # the gate may measure again
            measured = test.submit(added)
        if not _is_its_own_answer(harness):
            checks.measured(test.result)
    if not _is_its_own_answer(harness):
        checks.new_values("after it was measured")
        if not is_in_step:
            checks.not_memoised()
    test.profile(_one_plain_call(harness))


def _one_plain_call(harness: Harness) -> Work:
    """Make work of one call, with no graph and no rotation.

    Binding is its setup, since that runs a backward pass's forward.
    """
    bound: list[Callable[[], Any]] = []

    def setup() -> None:
        harness.reset()
        bound.append(harness.bound())

    return Work(lambda: bound.pop()(), harness.wait, setup)
