"""Bounded concurrency for calls to a server."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")

MAX_CONCURRENT_CALLS = 16


async def run_concurrently(items: Iterable[T], call: Callable[[T], Awaitable[object]]) -> None:
    """Await `call(item)` for each of `items`, at most `MAX_CONCURRENT_CALLS` at a time.

    After a call raises, no further call starts, and its exception is raised once the running ones have ended.
    """
    remaining = list(items)[::-1]

    async def run_worker_loop() -> None:
        try:
            while remaining:
                await call(remaining.pop())
        finally:
            remaining.clear()

    workers = [run_worker_loop() for _ in remaining[:MAX_CONCURRENT_CALLS]]
    for result in await asyncio.gather(*workers, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
