"""What a caller asks the engine to measure. The fixtures load it with measuring off, so it imports nothing heavy."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import numbers
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.measure import lazy
from pytest_energybench.measure.lazy import Finisher
from pytest_energybench.measure.repeats import FirstCall, Repeats
from pytest_energybench.measure.stopping import DEFAULT_MAX_S
from pytest_energybench.system import device
from pytest_energybench.system.clock import now_s

if TYPE_CHECKING:
    from pytest_energybench.results.record import Subject

Count = float | Callable[[Any], float]


@dataclasses.dataclass(frozen=True)
class Site:
    """Where work runs, which decides the meter. The default is this process, on the CPU."""

    gpu_uuids: tuple[str, ...] = ()
    external: bool = False
    """Another process does the work. Unless GPUs are named, those that the warm-up wakes are metered."""
    server_pid: int | None = None
    """That process, if known. Needed to estimate its energy on a CPU."""


class Load(NamedTuple):
    """A load on a server that a search has found."""

    key: str
    """concurrency or request_rate."""
    amount: float
    requests: int
    """In one pass."""


class EarlierLoad(NamedTuple):
    """The load at which the other side of a comparison was measured."""

    load: Load
    is_binding: bool
    """Whether this side's figures are only for that comparison, and so are wanted at no other load."""


class MeterTap:
    """Lets a call read a CPU's meter as it goes, since no other process watches that meter."""

    def __init__(self) -> None:
        self.joules_so_far: Callable[[], float] | None = None
        """Set while a CPU is metered."""
        self.readings: list[tuple[float, float]] = []
        """(time, joules). Two readings can be subtracted if they are from one call."""

    def read(self) -> None:
        if self.joules_so_far:
            self.readings.append((now_s(), self.joules_so_far()))


class Followers(Protocol):
    """Other processes that must make the same calls, as the ranks of a collective do."""

    def start(self, calls: int, with_setup: bool) -> None: ...

    def wait(self) -> None: ...

    def of_setups(self) -> Followers:
        """The same processes, running the setup alone."""


@dataclasses.dataclass(frozen=True)
class Work:
    call: Callable[[], Any]
    sync: Callable[[], object] | None = None
    """Waits for the device. None suits torch."""
    setup: Callable[[], object] | None = None
    """Runs before every call, and is left out of the figures."""
    units: Mapping[str, Count] = dataclasses.field(default_factory=dict)
    """How many of each unit one call does: a number, or a function of the call's result."""
    batch: int = 1
    """How many calls of the measured thing one `call` makes, as a CUDA graph does. Figures are for one."""
    warm_up: Callable[[], object] | None = None
    """Stands in for the unmeasured first call, so that a long call need run only once."""
    site: Site | None = None
    """None finds it from torch, after the first call."""
    cycle: int = 1
    """Calls differ, and repeat after this many. Only whole cycles are measured."""
    idles_by_design: bool = False
    """Its pauses are part of it, as a server's between requests are. It never settles, so its energy is integrated."""
    repeats: Repeats | None = None
    """For a user's function: tells whether its later calls do the work of the first."""
    followers: Followers | None = None
    tap: MeterTap = dataclasses.field(default_factory=MeterTap)

    @property
    def calls_in_one(self) -> int:
        """How many calls of the measured thing the loop makes for each one that it counts."""
        return self.batch * self.cycle

    def run_once(self) -> Any:
        """Make one unmeasured call, and return its result."""
        __tracebackhide__ = True
        if self.setup:
            self.setup()
        if not lazy.awaits_its_caller(result := self.call()):
            result = lazy.Finisher(DEFAULT_MAX_S)(result)
        (self.sync or device.synchronize)()
        return result


def shapes_fingerprint(arguments: Iterable[Any]) -> str:
    """A hash of the shapes and dtypes of the arguments that are arrays. Their values may be random on each run."""
    arrays = [one for one in arguments if isinstance(getattr(one, "shape", None), tuple) and hasattr(one, "dtype")]
    return hashlib.sha256(repr([(tuple(one.shape), str(one.dtype)) for one in arrays]).encode()).hexdigest()[:16]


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
    load: Load | None = None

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
