"""Runs a lazy result to its end. A generator or a coroutine costs nothing until it is consumed."""

from __future__ import annotations

import io
import itertools
import sys
import weakref
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import TYPE_CHECKING, Any

from pytest_energybench.errors import EnergybenchError, option
from pytest_energybench.system.clock import now_s

if TYPE_CHECKING:
    import asyncio

__tracebackhide__ = True

_MOST_ITEMS = 10_000_000
_LEAST_PATIENCE_S, _PATIENCE_CAPS = 10.0, 6


class Yielded(list[Any]):
    """All that a generator yielded. It can still be stepped through, as the generator could."""

    _stepped = 0

    def __next__(self) -> Any:
        if self._stepped >= len(self):
            raise StopIteration
        self._stepped += 1
        return self[self._stepped - 1]

    async def __aiter__(self) -> AsyncIterator[Any]:
        for item in self:
            yield item


def is_lazy(result: object) -> bool:
    futures = sys.modules.get("concurrent.futures")
    if futures and isinstance(result, futures.Future):
        return True
    return isinstance(result, Iterator | AsyncIterator | Awaitable) and not isinstance(result, io.IOBase | Yielded)


def awaits_its_caller(result: object) -> bool:
    """Whether it is asynchronous, and we were called from a running event loop, which nothing here can advance."""
    asyncio = sys.modules.get("asyncio")
    return bool(isinstance(result, AsyncIterator | Awaitable) and asyncio and asyncio._get_running_loop())


class Finisher:
    def __init__(self, max_s: float = 0) -> None:
        """An iterator that outlasts the measurement's cap many times over is taken to be endless."""
        self._patience_s = max(_LEAST_PATIENCE_S, _PATIENCE_CAPS * max_s)
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._has_seen_an_end = False

    def __call__(self, result: Any) -> Any:
        """An awaitable's value, or an iterator's items. Anything else as it is."""
        if not is_lazy(result):
            return result
        if isinstance(result, Awaitable | AsyncIterator):
            return self(self._run(result))
        if not isinstance(result, Iterator):
            result.result()  # a future of a thread or a process
            return result
        if self._has_seen_an_end:  # so that the watch for an endless one is not in the figures
            return Yielded(itertools.islice(result, _MOST_ITEMS))
        items, began_s = Yielded(), now_s()
        for item in result:
            self._add(items, item, began_s)
        self._has_seen_an_end = True
        return items

    def _add(self, items: Yielded, item: object, began_s: float) -> None:
        items.append(item)
        if len(items) >= _MOST_ITEMS or now_s() - began_s > self._patience_s:
            raise EnergybenchError(
                f"the work returned an iterator that had not ended after {len(items):,} items and "
                f"{now_s() - began_s:.0f} s. Measure a function that consumes as much of it as one call should, "
                f"or raise {option('max_time')}."
            )

    async def _items_of(self, iterator: AsyncIterator[Any]) -> Yielded:
        items, began_s = Yielded(), now_s()
        async for item in iterator:
            self._add(items, item, began_s)
        return items

    def _run(self, result: Any) -> Any:
        import asyncio

        if awaits_its_caller(result):
            getattr(result, "close", lambda: None)()
            raise EnergybenchError(
                "the work is asynchronous, and cannot be run to its end from inside a running event loop. Measure it "
                "from a plain function, or in a notebook from a thread: `await asyncio.to_thread(...)`."
            )
        if isinstance(result, asyncio.Future):
            return result.get_loop().run_until_complete(result)
        if self._event_loop is None:  # one for all calls, since clients and locks stay bound to the first
            self._event_loop = asyncio.new_event_loop()
            weakref.finalize(self, self._event_loop.close)
        return self._event_loop.run_until_complete(result if isinstance(result, Awaitable) else self._items_of(result))
