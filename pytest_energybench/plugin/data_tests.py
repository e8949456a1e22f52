"""Makes test functions of a data file, or of what a test module declares, so that fixtures and marks work on them."""

from __future__ import annotations

import functools
import inspect
import keyword
import types
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import pytest

from pytest_energybench.errors import EnergybenchError, InputError, SkipError
from pytest_energybench.formats import text
from pytest_energybench.items import DataFile, FunctionSpec, ItemKind, ItemSpec, UserModule
from pytest_energybench.plugin.isolation import TORCH_STATE
from pytest_energybench.plugin.measured_call import FixtureTest
from pytest_energybench.system import garbage

_OWN_PARAMETERS = ("workload", "implementation", "entry")
_RESERVED = {*_OWN_PARAMETERS, "request", "energybench", "benchmark"}
_ITEMS = "energybench_items"
"""A test function's items, by its `entry` parameter. Parameters are saved with the run, so they hold only names."""


class DataModule(pytest.Module):
    def __init__(self, *, file: DataFile, kind: ItemKind[Any] | None, **arguments: Any) -> None:
        """`kind` is None for a file that was named on the command line and that no kind claims."""
        super().__init__(**arguments)
        self._file, self._kind = file, kind

    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        # All that is made here stays alive, and the garbage collector's passes over it would be a third of the time.
        with garbage.collector_paused():
            try:
                self.obj = self._module()
            except SkipError as error:
                pytest.skip(str(error), allow_module_level=True)
            except EnergybenchError as error:
                raise self.CollectError(str(error)) from None
            return super().collect()

    def _module(self) -> types.ModuleType:
        if self._kind is None:
            raise self._unrecognised()
        module = types.ModuleType(self.path.stem)
        module.__file__ = str(self.path)
        declared = functools.partial(declared_functions, self.config, self.path)
        for spec in self._kind.functions(self._file, declared, functools.partial(warn_of, self.path)):
            defined = [
                name for name in spec.optional_fixtures if self.session._fixturemanager.getfixturedefs(name, self)
            ]
            setattr(module, spec.name, function_for(spec, self._kind, self.path, defined))
            self.extra_keyword_matches.update(item.workload for item in spec.items)
        return module

    def _unrecognised(self) -> InputError:
        if self.path.suffix.lower() == ".jsonl":
            next(text.read_json_lines(self.path), None)  # a fault in the text is the likelier cause
        else:
            text.read_document(self.path)
        return InputError(
            self.path,
            None,
            "not recognised as a workload dataset (with `workload` and `entries`), a workload trace or a model "
            "config (with `model` or `dataset`). Check those keys. A prompt file is named by a config's `dataset`.",
        )


def warn_of(path: Path, problem: str) -> None:
    warnings.warn_explicit(problem, pytest.PytestCollectionWarning, str(path), 1)


def declared_functions(config: pytest.Config, seen_from: Path | None, attribute: str) -> dict[str, Any]:
    """Functions that a decorator gave `attribute`, found as fixtures are: in plugins, and in each conftest.py from
    the root down to that file's folder, or else in all of them. The nearest one of a name wins."""
    visible: list[tuple[int, types.ModuleType]] = []
    for plugin in config.pluginmanager.get_plugins():
        if isinstance(plugin, types.ModuleType):
            source = Path(plugin.__dict__.get("__file__") or "")
            if source.name != "conftest.py":
                visible.append((0, plugin))
            elif seen_from is None or source.parent in seen_from.parents:
                visible.append((len(source.parts), plugin))
    visible.sort(key=lambda pair: (pair[0], pair[1].__name__))
    return {
        name: value
        for _, module in visible
        for name, value in vars(module).items()
        if isinstance(value, types.FunctionType) and attribute in value.__dict__
    }


def items_in(collector: pytest.Module, kind: ItemKind[Any], run_paths: Sequence[Path]) -> list[Any]:
    above = functools.partial(declared_functions, collector.config, collector.path)

    def own(attribute: str) -> dict[str, Any]:
        functions = {name: one for name, one in vars(collector.obj).items() if isinstance(one, types.FunctionType)}
        theirs = above(attribute).values()  # which run as the datasets' items
        return {name: one for name, one in functions.items() if attribute in vars(one) and one not in theirs}

    if not any(map(own, kind.module_decorators)):
        return []
    module = UserModule(collector.path, own, run_paths, functools.partial(_is_ignored, collector.session))
    warn = functools.partial(warn_of, collector.path)
    try:
        specs = kind.functions_in_module(module, lambda attribute: above(attribute) | own(attribute), warn)
    except EnergybenchError as error:
        raise collector.CollectError(str(error)) from None
    items: list[Any] = []
    for spec in specs:
        test = function_for(spec, kind, collector.path)
        with mock.patch.object(collector.obj, spec.name, test, create=True):  # pytest looks it up there, once
            made = collector.ihook.pytest_pycollect_makeitem(collector=collector, name=spec.name, obj=test)
        for item in made:
            item.extra_keyword_matches.add(item.callspec.params.get("workload", ""))
        items += made
    return items


def _is_ignored(session: pytest.Session, path: Path) -> bool:
    """Whether --ignore, `norecursedirs` or a plugin keeps the file or a folder above it out of the run."""
    root = session.config.rootpath
    places = (one for one in (path, *path.parents) if root in one.parents and not session.isinitpath(one))
    return any(
        session.gethookproxy(one.parent).pytest_ignore_collect(collection_path=one, config=session.config)
        for one in places
    )


class CollectedItem(NamedTuple):
    kind: ItemKind[Any]
    spec: ItemSpec[Any]
    fixture_names: Sequence[str]


def collected_item(item: pytest.Item | None) -> CollectedItem | None:
    """The kind and the spec behind a test. None for a test that is not from a data file."""
    items: Mapping[object, CollectedItem] | None = getattr(getattr(item, "function", None), _ITEMS, None)
    return items[item.callspec.params["entry"]] if items and isinstance(item, pytest.Function) else None


def function_for(
    spec: FunctionSpec[Any], kind: ItemKind[Any], path: Path, fixtures: Sequence[str] = ()
) -> Callable[..., object]:
    """Make the test function.

    Its signature is what the declared function asks of pytest, with these `fixtures`. Its marks are that function's.
    """
    marks = list(getattr(spec.declared, "pytestmark", []))
    parametrised = [name for mark in marks if mark.name == "parametrize" for name in _argument_names(mark)]
    asked = [name for name, is_fixture in spec.parameters.items() if is_fixture or name in parametrised]
    by_entry = {item.entry: CollectedItem(kind, item, asked) for item in spec.items}

    def test(**arguments: Any) -> None:
        __tracebackhide__ = True
        running = _RunningTest(arguments["request"], arguments["entry"], {name: arguments[name] for name in asked})
        try:
            kind.run(by_entry[arguments["entry"]].spec.job, running)
        except SkipError as error:
            raise pytest.skip.Exception(str(error), _use_item_location=True) from None

    axes = [name for name in spec.axes if name.isidentifier() and not keyword.iskeyword(name)]
    axes = [name for name in axes if name not in _RESERVED and name not in parametrised]
    own = [name for name in _OWN_PARAMETERS if name not in parametrised]
    rows = [_row(item, own, axes) for item in spec.items]
    names = dict.fromkeys(["request", "energybench", *own, *axes, *asked, *fixtures])
    test.__name__ = test.__qualname__ = spec.name
    test.__dict__.update(
        {_ITEMS: by_entry},
        __test__=True,  # so that the name needs no test_ prefix
        place_as=spec.declared or _placed_in(path),
        __signature__=inspect.Signature([inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]),
        pytestmark=[*marks, pytest.mark.parametrize((*own, *axes), rows).mark],  # last, so that ids end in the entry
    )
    return test


class _RunningTest(FixtureTest):
    def __init__(self, request: pytest.FixtureRequest, entry: str, fixtures: Mapping[str, Any]) -> None:
        super().__init__(request.node)
        self._request, self.fixtures = request, fixtures
        self.torch_state = request.node.stash[TORCH_STATE]
        self.variant: str = request.node.callspec.id.replace(entry, "").strip("-")

    def optional_fixture(self, name: str) -> Any:
        try:
            return self._request.getfixturevalue(name)
        except pytest.FixtureLookupError as error:
            if error.argname != name:
                raise
        return None

    def has_used(self, fixture: str) -> bool:
        return fixture in self._request.fixturenames

    def add_finalizer(self, finalizer: Callable[[], object]) -> None:
        self._request.addfinalizer(finalizer)

    def add_property(self, name: str, value: object) -> None:
        self._request.node.user_properties.append((name, value))


def _row(item: ItemSpec[Any], own: Sequence[str], axes: Sequence[str]) -> Any:
    marks = [pytest.mark.skip(item.skip_reason)] if item.skip_reason else []
    if item.mark_arguments is not None:
        marks.append(pytest.mark.energybench(**item.mark_arguments))
    return pytest.param(*(getattr(item, name) for name in own), *map(item.axes.get, axes), id=item.entry, marks=marks)


def _placed_in(path: Path) -> Callable[[], None]:
    """A function that seems to be in that file. pytest reports a test, and its skips, where its `place_as` is."""

    def stand_in() -> None: ...

    stand_in.__code__ = stand_in.__code__.replace(co_filename=str(path), co_firstlineno=1)
    return stand_in


def _argument_names(mark: pytest.Mark) -> Iterable[str]:
    names: str | Sequence[str] = mark.args[0] if mark.args else mark.kwargs.get("argnames", ())
    return names.replace(",", " ").split() if isinstance(names, str) else names
