"""Keeps a test from affecting the next: through torch's settings, a CUDA fault, or the memory of its fixtures."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from pytest_energybench import device
from pytest_energybench.errors import EnergybenchError
from pytest_energybench.torch_state import TorchState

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


class CudaFaults:
    """An illegal access leaves CUDA unusable for the rest of the process. This blames the test that made it."""

    def __init__(self, is_worker: bool) -> None:
        self._is_worker = is_worker
        self.found = False

    @contextlib.contextmanager
    def blamed_on(self, item: pytest.Item) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        finally:
            if not self.found and (cause := device.context_error()):
                raise self._blame(item, cause)

    def after_test(self) -> None:
        if self.found and self._is_worker:
            os._exit(1)  # before xdist hears that the test is over, so that it blames this one and not the next

    def before_sending(self, report: pytest.TestReport) -> None:
        if self.found and self._is_worker:
            if report.when == "teardown" and report.passed:
                os._exit(1)  # the controller makes xdist's report of the crash stand for this one
            report.energybench_cuda_fault = True  # type: ignore[attr-defined]

    def _blame(self, item: pytest.Item, cause: str) -> EnergybenchError:
        self.found, way_on = True, "Its worker is replaced."
        if not self._is_worker:
            way_on = f"To go on, add --deselect '{item.nodeid}', or -n 1 to have the process replaced."
            item.session.shouldfail = f"the CUDA context is poisoned. {way_on}"
        return EnergybenchError(
            f"this test poisoned the CUDA context, so its process can run no more: {cause}. {way_on}"
        )


# A paired run tears fixtures down out of their usual turn, which pytest has no public way to do.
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
