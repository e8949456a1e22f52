"""Makes the test function that stands for one implementation in a data file."""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_energybench.errors import SkipError
from pytest_energybench.items import FunctionSpec, ItemKind, ItemSpec
from pytest_energybench.plugin.fixtures import FixtureTest
from pytest_energybench.plugin.isolation import TORCH_STATE

_OWN_PARAMETERS = ("workload", "implementation", "entry")
_RESERVED = {*_OWN_PARAMETERS, "request", "energybench", "benchmark"}
_ITEMS = "energybench_items"
"""A test function's items, by its `entry` parameter. Parameters are saved with the run, so they hold only names."""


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
    if item.limits is not None:
        marks.append(pytest.mark.energybench(**item.limits))
    return pytest.param(*(getattr(item, name) for name in own), *map(item.axes.get, axes), id=item.entry, marks=marks)


def _placed_in(path: Path) -> Callable[[], None]:
    """A function that seems to be in that file. pytest reports a test, and its skips, where its `place_as` is."""

    def stand_in() -> None: ...

    stand_in.__code__ = stand_in.__code__.replace(co_filename=str(path), co_firstlineno=1)
    return stand_in


def _argument_names(mark: pytest.Mark) -> Iterable[str]:
    names: str | Sequence[str] = mark.args[0] if mark.args else mark.kwargs.get("argnames", ())
    return names.replace(",", " ").split() if isinstance(names, str) else names
