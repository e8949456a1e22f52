"""Keeps a test from changing the next one's result through torch's settings."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from pytest_energybench.system.torch_state import TorchState

TORCH_STATE: pytest.StashKey[TorchState] = pytest.StashKey()


class TorchSettings:
    """Puts torch's settings back after each test.

    They are saved after the fixtures that tests share, whose changes must last as long as they do.
    """

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if isinstance(request.node, pytest.Item):
            _save_once(request.node)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        yield
        _save_once(item)


def _save_once(item: pytest.Item) -> None:
    def put_back() -> None:
        state = item.stash[TORCH_STATE]
        del item.stash[TORCH_STATE]
        state.close()

    if TORCH_STATE not in item.stash:
        item.stash[TORCH_STATE] = TorchState()
        item.addfinalizer(put_back)
