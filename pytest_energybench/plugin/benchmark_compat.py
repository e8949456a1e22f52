"""All use of pytest-benchmark's private names."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import time
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import pytest
from pytest_benchmark import __version__
from pytest_benchmark.fixture import BenchmarkFixture
from pytest_benchmark.stats import Metadata, normalize_stats
from pytest_benchmark.utils import safe_dumps

from pytest_energybench.measure.repeats import FirstCall
from pytest_energybench.plugin.options import STOCK_FIELDS

BenchmarkRow = dict[str, Any]
"""One test's row as plain JSON, so that it can cross from an xdist worker and go into the journal."""
_HAS_RECORD = "energybench_measured"
_TABLE_FLAGS = tuple(
    f"--benchmark-{name}"
    for name in ("columns", "sort", "group-by", "name", "time-unit", "histogram", "cprofile", "verbose")
)


class OnlyUnderXdist:
    """Lets --benchmark-only work with -n, which pytest-benchmark refuses because its own fixture is off there."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        config.option.benchmark_only = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        session = self._config._benchmarksession  # type: ignore[attr-defined]
        session.only, session.skip = True, False
        self._config.option.benchmark_only = True


def mark_used(benchmark: Any) -> None:
    """Silence "Benchmark fixture was not used", and leave it usable. Another plugin may have replaced it."""
    if hasattr(benchmark, "_mode"):
        benchmark._mode = benchmark._mode or "energybench"


def is_stock_fixture(value: object) -> bool:
    return isinstance(value, BenchmarkFixture)


def was_timed(benchmark: object) -> bool:
    """Whether the test called pytest-benchmark's own fixture."""
    return str(getattr(benchmark, "_mode", "")).startswith("benchmark")


def follow_timing(benchmark: Any, measure: Callable[..., bool]) -> None:
    """Once the fixture has timed a function as it always does, call `measure`.

    That gets the quickest timed call and the arguments of `pedantic`, and says whether it measured.
    If so, the record goes into the fixture's own row.
    """
    if hasattr(benchmark, _HAS_RECORD):  # a user's fixture of the same name has passed it on
        return
    time_call, time_pedantic = benchmark._raw, benchmark._raw_pedantic

    def quickest(result: object, only_call_s: float | None = None) -> FirstCall | None:
        """The quickest timed call. Under xdist the fixture times nothing, and makes one call."""
        seconds = benchmark.stats.stats.min if benchmark.stats else only_call_s
        return FirstCall.of(seconds, result) if seconds else None

    def call(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        __tracebackhide__ = True
        result = time_call(function, *args, **kwargs)
        setattr(benchmark, _HAS_RECORD, measure(quickest(result), function, args, kwargs))
        return result

    def pedantic(target: Callable[..., object], **arguments: Any) -> object:
        __tracebackhide__ = True
        began_s, result = time.perf_counter(), time_pedantic(target, **arguments)
        is_one_shot = arguments.get("rounds", 1) == 1 and not arguments.get("warmup_rounds")
        timed = quickest(result, time.perf_counter() - began_s if is_one_shot else None)
        setattr(benchmark, _HAS_RECORD, measure(timed, target, **arguments | {"warmup_rounds": 0}))
        return result

    vars(benchmark).update({_HAS_RECORD: False}, _raw=call, _raw_pedantic=pedantic)


def group_marked(item: pytest.Item) -> object:
    mark = item.get_closest_marker("benchmark")
    return mark and mark.kwargs.get("group")


def make_row(
    item: pytest.Item, call: str | None, benchmark: Any, seconds_per_call: list[float], iterations: int
) -> BenchmarkRow:
    def plain(value: object) -> Any:
        try:
            return json.loads(safe_dumps(value), parse_constant=str)
        except (TypeError, ValueError):
            return f"UNSERIALIZABLE[{value!r}]"

    from pytest_energybench.results.scope import call_id  # not at the top, for the reason given in `preload`

    callspec = getattr(item, "callspec", None)
    return {
        "name": call_id(item.name, call),
        "fullname": call_id(item.nodeid, call),
        "group": call_id(str(benchmark.group), call) if call and benchmark.group else plain(benchmark.group),
        "param": callspec and callspec.id,
        "params": callspec and {name: plain(value) for name, value in callspec.params.items()},
        "extra_info": {str(name): plain(value) for name, value in benchmark.extra_info.items()},
        "data": seconds_per_call,
        "iterations": iterations,
    }


class Session:
    """pytest-benchmark's session, once it has been configured."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._session = config._benchmarksession  # type: ignore[attr-defined]

    def stop_timing(self) -> None:
        """Have the stock fixture make one plain call, as under xdist. While it times, it switches tracers off."""
        self._session.disabled = True

    @property
    def folder(self) -> Path | None:
        """Where this platform's runs are saved. None for storage that is not files."""
        path = getattr(self._session.storage, "path", None)
        return Path(path, self._session.machine_id) if path else None

    @property
    def save_name(self) -> str | None:
        return self._session.save or self._session.autosave or None

    @property
    def saves(self) -> bool:
        return bool(self.save_name or self._session.json)

    def saved_runs(self, pattern: str = "[0-9][0-9][0-9][0-9]_") -> list[Path]:
        """The paths of the saved runs, oldest first."""
        with contextlib.suppress(ValueError, OSError):
            return list(self._session.storage.query(pattern)) if self.folder else []
        return []

    def save_with(self, save: Callable[[str, str], Path | None]) -> None:
        """Replace the stock save, which is neither atomic nor locked. `save` takes the name and the text."""
        logger = self._session.logger

        class Storage(type(self._session.storage)):  # type: ignore[misc]
            location = property(str)  # the stock one crashes outside the working directory

            def save(self, output_json: Any, name: str) -> None:
                if path := save(name, safe_dumps(output_json, ensure_ascii=True, indent=4)):
                    logger.info(f"Saved benchmark data in: {path}")

        self._session.storage.__class__ = Storage

    def write_json_with(self, write: Callable[[Path, str], bool]) -> None:
        """Replace the stock --benchmark-json, which writes in place. Old versions hold it open, and keep theirs."""

        def save_json(output_json: Any) -> None:
            if write(path, safe_dumps(output_json, ensure_ascii=True, indent=4)):
                self._session.logger.info(f"Wrote benchmark data in: {path}", purple=True)

        if isinstance(self._session.json, Path):
            path = self._config.invocation_params.dir / self._session.json
            self._session.save_json = save_json

    def write_json_without_rows(self) -> None:
        """With no row, the stock --benchmark-json writes nothing, and an earlier run's file passes for this one's."""
        if self._session.json and not self._session.benchmarks:
            header, hook = self.header(), self._config.hook
            about = {name: header[name] for name in ("machine_info", "commit_info")}
            document = hook.pytest_benchmark_generate_json(
                config=self._config, benchmarks=[], include_data=True, **about
            )
            hook.pytest_benchmark_update_json(config=self._config, benchmarks=[], output_json=document)
            self._session.save_json(document)
            self._session.json = None  # so that it does not warn that nothing was written

    def preload(self, path: Path) -> None:
        """Read a saved run for pytest-benchmark, whose own reader takes only plain UTF-8 and checks nothing."""
        # Not at the top: the fixtures import this file without --energybench too.
        from pytest_energybench.errors import InputError
        from pytest_energybench.formats.text import read_json

        document = {"machine_info": {}} | read_json(path)
        for row in document["benchmarks"]:
            for name in (*STOCK_FIELDS, "rounds"):
                if not isinstance(row["stats"].get(name), int | float):
                    raise InputError(path, row["fullname"], f"its stats have no number for {name}.")
            normalize_stats(row["stats"])
        self._session.storage._cache[path] = document

    def compare_with(self, pattern: str | bool) -> None:
        self._session.compare = pattern
        self._session.handle_loading()

    def hush_xdist_warning(self) -> None:
        """Silence pytest-benchmark's warning under xdist.

        It says that benchmarks are off under xdist, which ours are not.
        """
        self._session.xdist_benchmark_found = False

    def add(self, rows: Iterable[BenchmarkRow]) -> None:
        """Give pytest-benchmark our rows. A test that the stock fixture has timed keeps that row, and its timings."""
        timed = {one.fullname: one for one in self._session.benchmarks if getattr(one.fixture, _HAS_RECORD, False)}
        for row in rows:
            if row["fullname"] in timed:
                timed[row["fullname"]].extra_info.update(row["extra_info"])
            else:
                self._session.benchmarks.append(self._metadata(row))

    def header(self) -> dict[str, Any]:
        """What a saved run says of its machine and its commit."""
        self._session.get_machine_info = functools.cache(self._session.get_machine_info)  # each call takes a second
        commit = self._config.hook.pytest_benchmark_generate_commit_info(config=self._config)
        header = {"machine_info": self._session.get_machine_info(), "commit_info": commit, "version": __version__}
        return dict(json.loads(safe_dumps(header)))

    def commit_info(self) -> dict[str, Any]:
        return dict(self._config.hook.pytest_benchmark_generate_commit_info(config=self._config))

    def hide_table_unless_wanted(self, our_rows: Collection[str]) -> None:
        """The stock table only repeats ours, unless the stock fixture ran, or one of its options was given."""
        config = self._config
        words = [
            *config.invocation_params.args,
            *config.getini("addopts"),
            *os.environ.get("PYTEST_ADDOPTS", "").split(),
        ]
        is_asked = self._session.compare_fail or any(str(word).startswith(_TABLE_FLAGS) for word in words)
        rows = self._session.benchmarks
        if not is_asked and all(one.fullname in our_rows and not was_timed(one.fixture) for one in rows):
            self._session.display = lambda _: None

    def as_saved(self, rows: list[BenchmarkRow]) -> Iterator[dict[str, Any]]:
        return (self._metadata(row).as_dict(include_data=False) for row in rows)

    def _metadata(self, row: BenchmarkRow) -> Any:
        stand_in = types.SimpleNamespace(**row, cprofile_stats=None, has_error=False)
        options = {"disable_gc": False, "timer": "perf_counter", "min_rounds": 1, "warmup": True}
        metadata = Metadata(stand_in, iterations=row["iterations"], options=options)
        for seconds in row["data"]:
            metadata.update(seconds * row["iterations"])
        return metadata
