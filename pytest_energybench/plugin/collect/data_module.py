"""A data file collected as a module of tests, so that fixtures, marks and parametrisation work on its items."""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pytest

from pytest_energybench import garbage
from pytest_energybench.errors import EnergybenchError, InputError, SkipError
from pytest_energybench.formats import text
from pytest_energybench.items import DataFile, ItemKind
from pytest_energybench.plugin.collect.functions import function_for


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
