"""Offers each data file to the kinds of item, and calls them at pytest's hooks."""

from __future__ import annotations

import fnmatch
import functools
import os
import types
from collections.abc import Generator, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_energybench.errors import first_names
from pytest_energybench.items import DataFile, ItemKind, PassedOver
from pytest_energybench.plugin.data_tests import DataModule, collected_item, declared_functions, items_in, warn_of
from pytest_energybench.plugin.options import BEGAN, usage_errors
from pytest_energybench.plugin.problem_item import ProblemItem
from pytest_energybench.plugin.runner import say
from pytest_energybench.reports.text import printable

_BY_CONTENT = (".json", ".jsonl")
_BY_NAME = (".yaml", ".yml", ".toml")
_NAMED: pytest.StashKey[set[Path]] = pytest.StashKey()


class Collection:
    def __init__(self, config: pytest.Config, began_s: float) -> None:
        self._config, self._began_s = config, began_s
        self._kinds: list[ItemKind[Any]] = []
        self._out_of_reach: list[tuple[Path, str, object]] = []
        self._uncollected: list[Path] = []
        """Files that look like ours, and that are neither named nor matched."""
        self._bad_files = 0
        self._modules_done: set[tuple[pytest.Module, int]] = set()

    def add_kinds(self, kinds: Sequence[ItemKind[Any]]) -> None:
        """Add kinds of item, which are offered each file before those that were added earlier."""
        self._kinds[:0] = kinds
        for kind in kinds:
            self._config.add_cleanup(kind.close)

    @pytest.fixture
    def energybench_config(self, request: pytest.FixtureRequest) -> Any:
        """The settings of the model item that is running, for a fixture that starts its server."""
        if not (ours := collected_item(request.node)) or ours.spec.config is None:
            pytest.fail("energybench_config is for the items of a model config.", pytrace=False)
        return ours.spec.config

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[BEGAN] = self._began_s

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
        suffix = file_path.suffix.lower()
        if suffix not in _BY_CONTENT + _BY_NAME:
            return None
        is_named = file_path in _named_paths(self._config)
        file = DataFile(file_path, parent.session.isinitpath(file_path), _matches(file_path, self._config))
        if suffix in _BY_NAME and not (is_named or file.is_matched):
            self._uncollected += [file_path] if any(kind.would_claim(file) for kind in self._kinds) else []
            return None
        kind = next((kind for kind in self._kinds if kind.claims(file)), None)
        return DataModule.from_parent(parent, path=file_path, file=file, kind=kind) if kind or is_named else None

    def pytest_collection_finish(self) -> None:
        if self._uncollected and getattr(self._config, "workerinput", {}).get("workerid", "gw0") == "gw0":
            names = [printable(os.path.relpath(path, self._config.invocation_params.dir)) for path in self._uncollected]
            say(
                self._config,
                f"not collected, though it looks like a model config: {first_names(names)}. Name it "
                "like chat.energy.yaml or on the command line, or leave it out with --ignore.",
            )

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Collector, name: str, obj: object) -> list[Any] | None:
        """The first declared function of a module brings the tests of all of them."""
        for kind in self._kinds if isinstance(obj, types.FunctionType) else ():
            if isinstance(collector, pytest.Module) and vars(obj).keys() & set(kind.module_decorators):
                is_first = (collector, id(kind)) not in self._modules_done
                self._modules_done.add((collector, id(kind)))
                return items_in(collector, kind, sorted(_named_paths(self._config))) if is_first else []
            if kind.decorator in vars(obj):
                self._out_of_reach.append((collector.path, name, obj))
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        self._modules_done.clear()
        report = yield
        self._bad_files += report.failed and isinstance(collector, DataModule)
        return report

    def _passed_over(self) -> Iterator[PassedOver]:
        declared = functools.partial(declared_functions, self._config, None)
        for kind in self._kinds:
            yield from kind.passed_over(declared)
        plugins = (one for one in self._config.pluginmanager.get_plugins() if isinstance(one, types.ModuleType))
        in_plugins = {id(value) for plugin in plugins for value in vars(plugin).values()}
        for path, name, function in self._out_of_reach:
            if id(function) not in in_plugins:
                problem = (
                    "is declared in a test module or class, where no dataset or config can see it, so it never runs."
                )
                yield PassedOver(f"{path}: {name} {problem} Move it to a conftest.py, or import it in one.", path)

    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        if items and session.testsfailed <= self._bad_files:  # a bad data file spoils only its own tests
            self._config.option.continue_on_collection_errors = True
        errors: dict[Path, list[str]] = {}
        for problem, path in () if session.testsfailed else self._passed_over():  # a bad file explains more
            if path:
                errors.setdefault(path, []).append(problem)
            else:
                warn_of(self._config.rootpath, problem)
        for path, problems in errors.items():
            nodeid = f"{Path(os.path.relpath(path, self._config.rootpath)).as_posix()}::passed_over"
            items.append(ProblemItem.of(session, nodeid, "\n".join(problems)))
        ours = {item: found for item in items if (found := collected_item(item))}
        unwanted: set[object] = set()
        with usage_errors():
            for kind in self._kinds:
                own = [found.spec for found in ours.values() if found.kind is kind]
                unwanted.update(kind.deselected(own, collection_failed=bool(session.testsfailed)))
        if deselected := {item: None for item, found in ours.items() if found.spec in unwanted}:
            self._config.hook.pytest_deselected(items=list(deselected))
        groups: dict[Hashable, list[pytest.Item]] = {}  # each item moves up behind the first of its group
        for item in items:
            if item not in deselected:
                groups.setdefault(_group_of(item) or id(item), []).append(item)
        items[:] = [item for group in groups.values() for item in group]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        option = self._config.option
        if option.collectonly or (session.testsfailed and not option.continue_on_collection_errors):
            return
        for item in session.items:
            if (ours := collected_item(item)) and not item.get_closest_marker("skip"):
                ours.kind.prefetch(ours.spec.job)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if ours := collected_item(item):
            defined = {"request", *item._fixtureinfo.name2fixturedefs}  # type: ignore[attr-defined]
            ours.kind.set_up(ours.spec.job, [name for name in ours.fixture_names if name not in defined])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, nextitem: pytest.Item | None) -> Generator[None]:
        self.keep_only_for(nextitem)  # first, while the item still holds its sensor's lock
        return (yield)

    def keep_only_for(self, item: pytest.Item | None) -> None:
        for kind in self._kinds:
            kind.keep_only(_group_of(item))


def _group_of(item: pytest.Item | None) -> Hashable:
    return ours.kind.group_of(ours.spec.job) if (ours := collected_item(item)) else None


def _named_paths(config: pytest.Config) -> set[Path]:
    """The paths on the command line, from its arguments: pytest 9 forgets a named file whose folder is named too."""
    if _NAMED not in config.stash:
        paths = (config.invocation_params.dir / argument.partition("::")[0] for argument in config.args)
        config.stash[_NAMED] = {Path(os.path.abspath(path)) for path in paths}
    return config.stash[_NAMED]


def _matches(path: Path, config: pytest.Config) -> bool:
    """Whether the path matches one of the globs.

    A glob may start in any folder below the root, and its * crosses folders.
    """
    inside = path.relative_to(config.rootpath.parent) if path.is_relative_to(config.rootpath) else path
    globs = (
        glob.removeprefix("./").removeprefix("**/").replace("**/", "*") for glob in config.getini("energybench_files")
    )
    return any(fnmatch.fnmatch(f"/{inside.as_posix().lower()}", f"*/{glob.lower()}") for glob in globs)
