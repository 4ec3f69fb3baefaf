"""The blocking SDK client, and the background event loop on which it runs `AsyncReach`."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from cachetools import cached

from ..core.views import RequestView
from .approval_gate import ToolT, wrap_with_approval
from .backends.base import Backend
from .batching import split_into_batches
from .client import (
    DEFAULT_RETRY_SECONDS,
    AsyncReach,
    AsyncSent,
    AsyncSentMany,
    BatchHandles,
    RequestHandle,
    build_request,
)

P = ParamSpec("P")
T = TypeVar("T")


@cached({}, lock=threading.Lock())
def _get_background_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Start one loop for each process, since its thread does not survive a fork. Racing threads get the same loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="agent-reach", daemon=True).start()
    return loop


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on the background loop, and block until it returns its result or raises."""
    future = asyncio.run_coroutine_threadsafe(coroutine, _get_background_loop(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()  # stops the coroutine after a KeyboardInterrupt


async def run_in_background(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on the background loop, which owns the connections of `Reach`, and await its result."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, _get_background_loop(os.getpid())))


class Sent(RequestHandle):
    """An accepted request.

    `envelope_id` is its key, `duplicate` is whether it had been accepted before, and `count` is its number of
    messages, which is 1 except for a batch.
    """

    def wait(self, timeout: float | None = None, *, until_closed: bool = False) -> RequestView:
        """Return the request once it has settled or, with `until_closed`, closed. See `Reach.status`.

        After `timeout` seconds it returns the current view, and raises nothing. None waits indefinitely.
        """
        return run_blocking(AsyncSent(**vars(self)).wait(timeout, until_closed=until_closed))


class SentMany(BatchHandles[Sent]):
    """The accepted batches of one `send_many` call."""

    def wait(self, timeout: float | None = None, *, until_closed: bool = False) -> RequestView:
        """Wait for every batch as `Sent.wait` does, for `timeout` seconds in total.

        Returns the view of the first batch, with the status and the `items` counts of all batches.
        """
        batches = AsyncSentMany([AsyncSent(**vars(batch)) for batch in self])
        return run_blocking(batches.wait(timeout, until_closed=until_closed))


def _wrap_method(
    method: Callable[Concatenate[AsyncReach, P], Coroutine[Any, Any, T]]
) -> Callable[Concatenate["Reach", P], T]:
    @wraps(method)
    def call_blocking(self: "Reach", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(method(self._client, *args, **kwargs))

    return call_blocking


def _wrap_submit_method(
    method: Callable[Concatenate[AsyncReach, P], Coroutine[Any, Any, AsyncSent]]
) -> Callable[Concatenate["Reach", P], Sent]:
    @wraps(method)
    def call_blocking(self: "Reach", /, *args: P.args, **kwargs: P.kwargs) -> Sent:
        return Sent(**vars(run_blocking(method(self._client, *args, **kwargs))))

    return call_blocking


class Reach:
    """A blocking client with the parameters, methods and exceptions of `AsyncReach`.

    It is a context manager, and any number of threads can share one instance.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        retry_for: float = DEFAULT_RETRY_SECONDS,
        backend: Backend | None = None,
    ) -> None:
        self._client = AsyncReach(url, api_key=api_key, retry_for=retry_for, backend=backend)

    @classmethod
    def temporal(cls, config: str | Path, *, agent_id: str, retry_for: float = DEFAULT_RETRY_SECONDS) -> Self:
        """Return a client that connects directly to Temporal as the agent `agent_id`, and retries for `retry_for` s.

        It reads only `temporal` and `payload_keys` from the file `config`. Raises `ConfigError` if they are invalid.
        """
        return cls(retry_for=retry_for, backend=AsyncReach.temporal(config, agent_id=agent_id)._backend)

    submit = _wrap_submit_method(AsyncReach.submit)
    send = _wrap_submit_method(AsyncReach.send)
    saga = _wrap_submit_method(AsyncReach.saga)
    _submit_batch = _wrap_submit_method(AsyncReach._submit_batch)
    approve = _wrap_method(AsyncReach.approve)
    ask = _wrap_method(AsyncReach.ask)
    status = _wrap_method(AsyncReach.status)
    list = _wrap_method(AsyncReach.list)
    items = _wrap_method(AsyncReach.items)
    cancel = _wrap_method(AsyncReach.cancel)
    events = _wrap_method(AsyncReach.events)
    decide = _wrap_method(AsyncReach.decide)
    call = _wrap_method(AsyncReach.call)
    close = _wrap_method(AsyncReach.close)

    def send_many(self, /, messages: Iterable[Mapping[str, Any]], *, key: str | None = None, **fields: Any) -> SentMany:
        """Send any number of `messages` in batches, and return the batches' handles once all are stored.

        `key`, `fields` and the exceptions are those of `AsyncReach.send_many`. `messages` is iterated on the calling
        thread, as a database cursor requires.
        """
        batches = split_into_batches(messages, key, build_request(None, fields))
        return SentMany([self._submit_batch(batch) for batch in batches])

    def requires_approval(self, question: str | None = None, **fields: Any) -> Callable[[ToolT], ToolT]:
        """Return a decorator that makes each call of a function wait for an approval, or raise `NotApproved`.

        The function may be sync or async. `question`, `fields` and a call's `key=` are as in
        `AsyncReach.requires_approval`.
        """

        async def approve_async(**approval_fields: Any) -> RequestView:
            return await run_in_background(self._client.approve(**approval_fields))

        return lambda tool: wrap_with_approval(tool, approve_async, self.approve, question, fields)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
