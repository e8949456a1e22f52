"""Tears fixtures down out of their usual turn. pytest has no public way to."""

from __future__ import annotations

import gc
from typing import Any

import pytest

from pytest_energybench import device


def keep_only_for(session: pytest.Session, item: pytest.Item) -> None:
    """Tear down the fixtures of every module and class that this test is not in."""
    session._setupstate.teardown_exact(item)


def release_everything(session: pytest.Session, running: pytest.Item | None = None) -> None:
    """Tear down every fixture, and free the models and the GPU's memory. Later tests set up their own again."""
    arguments = getattr(running, "funcargs", {})
    arguments.update({name: None for name in arguments if name not in ("request", "benchmark")})
    collection: Any = session.config.pluginmanager.get_plugin("energybench-collect")
    collection.keep_only_for(None)
    session._setupstate.teardown_exact(None)
    gc.collect()
    device.free_memory()
