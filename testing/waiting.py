"""Polling for a condition, instead of sleeping for a fixed time."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(predicate: Callable[[], T | None], timeout: float = 15.0, interval: float = 0.05) -> T:
    """Call `predicate` every `interval` seconds, and return its first truthy result.

    Raises `AssertionError` after `timeout` seconds. It blocks, so async code calls it with `asyncio.to_thread`.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise AssertionError(f"predicate still returned {value!r} after {timeout} s")
        time.sleep(interval)
    return value
