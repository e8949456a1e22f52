"""Measures work that every rank of a job must do together.

Rank 0 leads: it says how many calls come next, and the others make them too. The first rank on each host meters that
host's devices. The hosts take turns at that, each leading for one measurement, and their figures are added up.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.gate.attempts import Alone
from pytest_energybench.gate.expectation import Expectation
from pytest_energybench.measure.bench import Bench
from pytest_energybench.measure.loop import Loop
from pytest_energybench.measure.meter_pool import OtherRanks
from pytest_energybench.measure.record_builder import Measured
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.measure.task import Task, Work
from pytest_energybench.measure.windows import Window
from pytest_energybench.results.intervals import Interval
from pytest_energybench.results.record import Record
from pytest_energybench.system import device
from pytest_energybench.system.ranks import Channel

__tracebackhide__ = True


class Ended(NamedTuple):
    """A rank's test is over, or with no test, its whole run. It says so until every rank does."""

    nodeid: str | None
    outcome: str
    cause: str = ""


class _Begin(NamedTuple):
    work: tuple[object, ...]
    """What must be the same on every rank."""
    host: tuple[str, ...]
    pid: int
    visible_uuids: list[str]
    used_uuids: tuple[str, ...]


class _Run(NamedTuple):
    """Followed by a round in which each rank says that it is done."""

    calls: int
    with_setup: bool
    setups_alone: bool


class _Meter(NamedTuple):
    """That rank leads, until it sends its host's record."""

    rank: int
    limits: Limits


class _Figures(NamedTuple):
    record: Record
    stands: bool = False


class _Followers:
    """The other ranks, as the leader's loop sees them."""

    def __init__(self, ranks: InStep, setups_alone: bool = False) -> None:
        self._ranks, self._setups_alone = ranks, setups_alone

    def start(self, calls: int, with_setup: bool) -> None:
        self._ranks.step(_Run(calls, with_setup, self._setups_alone))

    def wait(self) -> None:
        self._ranks.note_gpus(self._ranks.step(()))

    def of_setups(self) -> _Followers:
        return _Followers(self._ranks, setups_alone=True)


class InStep(Alone):
    """The evidence source of one call, on every rank. Only rank 0 has a baseline, and asks for more."""

    def __init__(self, expected: Expectation, bench: Bench, join: Callable[[], Channel | None]) -> None:
        """`join` gives None where this process turns out to be alone."""
        super().__init__(expected, bench)
        self._join = join
        self._channel: Channel | None = None
        self._hosts: list[list[int]] = []
        """The ranks of each."""
        self._task: Task | None = None
        self._loop: Loop | None = None
        self._has_metered = False

    @property
    def result(self) -> object:
        return self._loop.result if self._loop and self._loop.calls_made else self.bench.result

    @property
    def has_other_ranks(self) -> bool:
        self._channel = self._channel or self._join()
        return self._channel is not None

    def measure(self, task: Task) -> Measured:
        if not self.has_other_ranks:
            return super().measure(task)
        work = task.work
        if task.parts or work.warm_up or (work.site and work.site.external):
            raise EnergybenchError("a model's config cannot be measured by several ranks. Run it in one pytest.")
        self._begin((work.cycle, work.batch, work.setup is not None), work)
        self._task = dataclasses.replace(task, work=dataclasses.replace(work, followers=_Followers(self)))
        self._loop = Loop.of(work, self.bench.limits.max_s)
        return _as_measured(self._follow().record) if self._rank else self._lead(self.bench.limits)

    def settle(self, record: Record, faults_may_pass: bool) -> Measured | Record:
        if not self._channel:
            return super().settle(record, faults_may_pass)
        if self._rank:
            figures = self._follow()
            return figures.record if figures.stands else _as_measured(figures.record)
        if limits := self._attempts.add(self.evidence(record), faults_may_pass):
            return self._lead(limits)
        self.step(_Figures(self._attempts.last.record, stands=True))
        return self._attempts.last.record

    @contextlib.contextmanager
    def window(self, window: Window) -> Iterator[None]:
        """Open and close it on every rank at once. The hosts' meters all watch this one run of the work."""
        self._begin(("window",), None)
        own_sync = window.sync or device.synchronize

        def sync() -> None:
            own_sync()
            self.note_gpus(self.step(device.uuids_in_use()))

        window.sync = sync
        with self.bench.window(window) if self._is_meterer else _between(sync):
            self.step(None)  # no rank starts before every meter is open
            yield
        window.record = self.total_of([window])

    def total_of(self, windows: Sequence[Window]) -> Record:
        return _over_hosts(self.step(self.bench.total_of(windows) if self._is_meterer else None), len(self._ranks))

    def step(self, message: object) -> list[Any]:
        """Exchange messages with the other ranks. Raises if one of them has left the test."""
        assert self._channel is not None
        said = self._channel.exchange(message)
        for rank, one in enumerate(said):
            if isinstance(one, Ended):
                what = f"this test {one.outcome}" if one.nodeid else "the run ended"
                cause = f": {one.cause}" if one.cause else ". Every rank must make the same measured calls."
                raise EnergybenchError(f"on rank {rank}, {what} before it was measured{cause}")
        return said

    def note_gpus(self, used_by_rank: Sequence[Sequence[str]]) -> None:
        others = self.bench.meters.other_ranks
        others.used_uuids.update(uuid for rank in self._own_host for uuid in used_by_rank[rank])

    @property
    def _rank(self) -> int:
        return self._channel.place.rank if self._channel else 0

    @property
    def _ranks(self) -> list[int]:
        return [rank for host in self._hosts for rank in host]

    @property
    def _own_host(self) -> list[int]:
        return next(host for host in self._hosts if self._rank in host)

    @property
    def _is_meterer(self) -> bool:
        return self._own_host[0] == self._rank

    def _begin(self, form: tuple[object, ...], work: Work | None) -> None:
        """Check that the ranks are at the same call, and find which of them share a host."""
        meters = self.bench.meters
        meters.other_ranks = OtherRanks()
        used = work.site.gpu_uuids if work and work.site else device.uuids_in_use()
        host = tuple(gpu.uuid for gpu in meters.all_gpus) or (socket.gethostname(),)  # containers may share the cards
        own = _Begin((self.expected.nodeid, *form), host, os.getpid(), [gpu.uuid for gpu in meters.usable_gpus()], used)
        said: list[_Begin] = self.step(own)
        if others := [rank for rank, one in enumerate(said) if one.work != said[0].work]:
            raise EnergybenchError(
                f"rank 0 is measuring {said[0].work[0]}, and rank {others[0]} {said[others[0]].work[0]}, and the two "
                "are not alike. Every rank must make the same measured calls, with a setup on all or on none."
            )
        hosts = dict.fromkeys(one.host for one in said)
        self._hosts = [[rank for rank, one in enumerate(said) if one.host == host] for host in hosts]
        here = [said[rank] for rank in self._own_host]
        meters.other_ranks = OtherRanks(
            pids=[one.pid for one in here if one is not said[self._rank]],
            visible_uuids={uuid for one in here for uuid in one.visible_uuids},
            used_uuids={uuid for one in here for uuid in one.used_uuids},
        )
        if self._is_meterer and self._rank:  # its cards work while other hosts are metered, too
            self.bench.locks.hold([gpu.uuid for gpu in meters.visible_gpus()] or meters.likely_sensors(None))

    def _lead(self, limits: Limits) -> Measured:
        measured = self._meter(limits)
        records = [measured.record]
        for first, *_ in self._hosts[1:]:
            self.step(_Meter(first, limits))
            records.append(self._follow().record)
        self.step(_Figures(record := _over_hosts(records, len(self._ranks))))
        return dataclasses.replace(measured, record=record)

    def _meter(self, limits: Limits) -> Measured:
        """Measure this host, with every other rank following."""
        assert self._task is not None
        with contextlib.nullcontext() if self._has_metered else self.bench.warmed_up(self._task):
            self._has_metered = True
            return self.bench.measure(limits)

    def _follow(self) -> _Figures:
        """Do as the leader says, until there are figures for this rank."""
        loop, is_first, is_another_hosts = self._loop, True, False
        assert loop is not None
        while True:
            order = next(one for one in self.step(None) if one is not None)
            if isinstance(order, _Run):
                (loop.of_setups() if order.setups_alone else loop).run(order.calls, order.with_setup)
                loop.calls_made += order.calls
                if is_first:
                    loop.keep_to_gpus_in_use()
                self.step(device.uuids_in_use() if is_first and not loop.work.site else ())
                is_first = False
            elif isinstance(order, _Meter):
                is_another_hosts = order.rank != self._rank
                if not is_another_hosts:
                    self.step(_Figures(self._meter(order.limits).record))
            elif is_another_hosts:
                is_another_hosts = False
            else:
                figures: _Figures = order
                return figures


@contextlib.contextmanager
def _between(sync: Callable[[], None]) -> Iterator[None]:
    """Wait where a metered window does."""
    sync()
    yield
    sync()


def _as_measured(record: Record) -> Measured:
    return Measured(record, {}, 0.0, None)


def _over_hosts(by_rank: Sequence[Record | None], ranks: int) -> Record:
    """The first host's record, with every host's devices, energy, power and remarks."""
    first, *others = records = [record for record in by_rank if record]
    if any(one.meter.kind != first.meter.kind for one in others):
        kinds = " and ".join(dict.fromkeys(one.meter.kind for one in records))
        raise EnergybenchError(
            f"the hosts were metered by {kinds}, which do not add up. Name one with --energybench-meter."
        )
    metrics = {
        name: metric if name == "time" else Interval.total(one.metrics[name] for one in records).in_unit(metric.unit)
        for name, metric in first.metrics.items()
        if all(name in one.metrics for one in others)
    }
    sources = sorted({source for one in records for source in one.meter.source.split("+")})
    remarks = {
        kind: list(dict.fromkeys(text for one in records for text in getattr(one, kind)))
        for kind in ("faults", "warnings", "blind_spots", "notes")
    }
    return first.replaced(
        metrics=metrics,
        meter=first.meter.replaced(
            devices=[each for one in records for each in one.meter.devices], source="+".join(sources)
        ),
        method=first.method | {"ranks": str(ranks)},
        trace=None if others else first.trace,
        **remarks,
    )
