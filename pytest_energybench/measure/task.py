"""What a caller asks the engine to measure. The fixtures load it with measuring off, so it imports nothing heavy."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.measure.lazy import Finisher
from pytest_energybench.measure.repeats import FirstCall, Repeats
from pytest_energybench.measure.work import Count, Work, shapes_fingerprint

if TYPE_CHECKING:
    from pytest_energybench.results.record import Subject


@dataclasses.dataclass(frozen=True)
class Task:
    work: Work
    fingerprint: str = ""
    subject: Subject | None = None
    method: Mapping[str, str] = dataclasses.field(default_factory=dict)
    parts: Mapping[str, Work] = dataclasses.field(default_factory=dict)
    """Other work, measured on the same meter after each measurement of the whole."""
    recipe: str | None = None
    """A hash of what generated inputs were made from, where they depend on the implementation too."""

    @classmethod
    def of_function(
        cls,
        function: Callable[..., object],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        setup: Callable[[], Any] | None,
        sync: Callable[[], object] | None,
        units: Mapping[str, Count] | None,
        fingerprint: str | None,
        cycle: int = 1,
        timed: FirstCall | None = None,
    ) -> Task:
        """Make a task of the arguments that `energybench.pedantic` and `measure_energy` share.

        `timed` is the quickest call that pytest-benchmark has made of it.
        """
        if isinstance(cycle, bool) or not isinstance(cycle, numbers.Integral) or cycle < 1:
            raise EnergybenchError(f"cycle is {cycle!r}. Give the number of calls after which they repeat, 1 or more.")
        kwargs = kwargs or {}
        call = functools.partial(function, *args, **kwargs) if args or kwargs else function
        if setup:
            call, setup = _fed_by(setup, function, call)
        if fingerprint is None:
            fingerprint = shapes_fingerprint([*args, *(kwargs[name] for name in sorted(kwargs))])
        repeats = None if setup else Repeats([*args, *kwargs.values()], timed)
        return cls(Work(call, sync, setup, units or {}, cycle=int(cycle), repeats=repeats), fingerprint)


def candidate_tasks(
    candidates: Mapping[str, Callable[..., object]],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    sync: Callable[[], object] | None,
    units: Mapping[str, Count] | None,
    cycle: int,
) -> dict[str, Task]:
    """Make tasks of the arguments that `energybench.compare` and `compare_energy` share."""
    example = 'as in {"eager": eager, "fused": fused}.'
    if (
        not isinstance(candidates, Mapping)
        or len(candidates) < 2
        or not all(isinstance(one, str) for one in candidates)
    ):
        raise EnergybenchError(f"a comparison takes two or more functions by name, {example}")
    for name, function in candidates.items():
        if not callable(function):
            raise EnergybenchError(f"{name!r} is a {type(function).__name__}. Pass the function itself, {example}")
    return {
        name: Task.of_function(function, args, kwargs, None, sync, units, None, cycle)
        for name, function in candidates.items()
    }


@contextlib.contextmanager
def with_teardown(
    setup: Callable[[], Any] | None,
    teardown: Callable[..., object] | None,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
) -> Iterator[Callable[[], Any] | None]:
    """A setup that first tears the last call down, with that call's arguments. The end of the context does too."""
    due: list[Any] = []

    def tear_down() -> None:
        if due and teardown:
            own_args, own_kwargs = due.pop()
            teardown(*own_args, **own_kwargs)

    def prepare() -> Any:
        tear_down()
        given = setup() if setup else None
        due.append(given if _is_arguments(given) else (args, kwargs or {}))
        return given

    try:
        yield prepare if teardown else setup
    finally:
        tear_down()


def _is_arguments(given: Any) -> bool:
    return isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[1], Mapping)


def _fed_by(
    setup: Callable[[], Any], function: Callable[..., object], call: Callable[[], object]
) -> tuple[Callable[[], object], Callable[[], None]]:
    """The call and its setup, where the setup may return the call's `(args, kwargs)`."""

    finish = Finisher()

    def prepare() -> None:
        nonlocal call
        given = setup()
        given = finish(given) if isinstance(given, Awaitable) else given
        if _is_arguments(given):
            call = functools.partial(function, *given[0], **given[1])

    return lambda: call(), prepare
