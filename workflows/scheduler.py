"""Waits and activity calls that replay deterministically, however the events were batched into tasks."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import FailureError

from ..core.serialization import convert_to_type

T = TypeVar("T")

NO_RETRY = RetryPolicy(maximum_attempts=1)
# For internal activities, which fail only while a server is unavailable and must not be abandoned.
RETRY_FOREVER = RetryPolicy(initial_interval=timedelta(milliseconds=200), maximum_interval=timedelta(minutes=1))
FAILURE_BACKOFF_SECONDS = 1.0
# Makes every retry use a timer. The SDK's in-process backoff loses the activity if the workflow is evicted.
_LOCAL_RETRY_THRESHOLD = timedelta(milliseconds=1)
_JITTER_RATIO = 0.2


def add_jitter(seconds: float, minimum_seconds: float = 0.0) -> float:
    """Return `seconds` varied by up to 20% with the workflow's random generator, and at least `minimum_seconds`."""
    return max(seconds * workflow.random().uniform(1 - _JITTER_RATIO, 1 + _JITTER_RATIO), minimum_seconds)


def get_earliest(*timestamps: float | None) -> float | None:
    """Return the smallest of the `timestamps` that are set, or None if none is."""
    return min((timestamp for timestamp in timestamps if timestamp is not None), default=None)


def is_past_deadline(deadline: float | None) -> bool:
    """Return whether workflow time has reached `deadline`. None is no deadline."""
    return deadline is not None and workflow.time() >= deadline


async def run_shielded(coroutine: Coroutine[Any, Any, None], on_cancel: Callable[[], None]) -> None:
    """Run `coroutine` to its end. A cancellation through Temporal calls `on_cancel` instead of interrupting it."""
    task = asyncio.create_task(coroutine)
    while not task.done():
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            on_cancel()
    task.result()


class WorkflowScheduler:
    """Runs each local activity exclusively: no other coroutine of the workflow proceeds until it has ended.

    The SDK delivers local activity results one at a time when live, but together on replay. Coroutines that
    interleaved with them would issue their commands in a different order.
    """

    def __init__(self) -> None:
        self._is_busy = False

    async def execute_local_activity(
        self,
        name: str,
        argument: Any,
        result_type: type[T],
        timeout_seconds: float = 30,
        retry_policy: RetryPolicy = RETRY_FOREVER,
    ) -> T:
        """Run the local activity `name` with `argument`, and return its result as a `result_type`.

        With `RETRY_FOREVER` it never raises, because a failure that escaped would end the workflow. With another
        `retry_policy` it raises `FailureError`.
        """
        while retry_policy is RETRY_FOREVER:
            with suppress(FailureError):
                return await self._execute_exclusively(name, argument, result_type, timeout_seconds, retry_policy)
            await self.sleep(FAILURE_BACKOFF_SECONDS)
        return await self._execute_exclusively(name, argument, result_type, timeout_seconds, retry_policy)

    async def _execute_exclusively(
        self, name: str, argument: Any, result_type: type[T], timeout_seconds: float, retry_policy: RetryPolicy
    ) -> T:
        await self._wait_until_idle()
        self._is_busy = True
        try:
            result = await workflow.execute_local_activity(
                name,
                argument,
                start_to_close_timeout=timedelta(seconds=timeout_seconds),
                retry_policy=retry_policy,
                local_retry_threshold=_LOCAL_RETRY_THRESHOLD,
            )
        except Exception:
            self._is_busy = False
            raise
        self._is_busy = False
        return convert_to_type(result, result_type)

    async def execute_activity(self, name: str, argument: Any, result_type: type[T], timeout_seconds: float) -> T:
        """Run the regular activity `name` at most once, and return its `result_type`. Raises `ActivityError`."""
        timeout = timedelta(seconds=timeout_seconds)
        handle = workflow.start_activity(name, argument, start_to_close_timeout=timeout, retry_policy=NO_RETRY)
        await self.wait_until(handle.done)
        return convert_to_type(handle.result(), result_type)

    async def wait_until(self, condition: Callable[[], object], deadline: float | None = None) -> bool:
        """Wait for `condition` or `deadline`, and return whether `condition` holds. Starts no needless timer."""
        while not condition() and not is_past_deadline(deadline):
            # The server would drop a timer shorter than a millisecond.
            timeout = None if deadline is None else max(deadline - workflow.time(), 0.001)
            with suppress(asyncio.TimeoutError):
                await workflow.wait_condition(lambda: not self._is_busy and bool(condition()), timeout=timeout)
            await self._wait_until_idle()
        return bool(condition())

    async def sleep(self, seconds: float) -> None:
        """Wait for `seconds` on a durable timer."""
        await self.wait_until(lambda: False, workflow.time() + seconds)

    async def _wait_until_idle(self) -> None:
        while self._is_busy:
            await workflow.wait_condition(lambda: not self._is_busy)
