"""The tests of the functions that a user's test module declares, such as with @kernel."""

from __future__ import annotations

import functools
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.items import ItemKind, UserModule
from pytest_energybench.plugin.collect.data_module import declared_functions, warn_of
from pytest_energybench.plugin.collect.functions import function_for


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
