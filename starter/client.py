"""The asynchronous SDK client. `Reach` runs this same client on a background thread."""

import math
import os
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, cast

from ..core.errors import DuplicateItemKey, InvalidRequest, KeyReused, Unavailable
from ..core.serialization import convert_to_type
from ..core.status import Status
from ..core.threads import EventList
from ..core.views import ItemPage, RequestPage, RequestView
from .approval_gate import ToolT, wrap_with_approval
from .backends.base import MAX_WAIT_SECONDS, Backend
from .batching import OutgoingBatch, format_datetimes, merge_batch_views, split_into_batches

T = TypeVar("T")
HandleT = TypeVar("HandleT", bound="RequestHandle")
Content = str | Mapping[str, Any]

DEFAULT_URL = "http://127.0.0.1:8080"
DEFAULT_RETRY_SECONDS = 15.0
# A long wait, as in `approve` or `ask`, retries for this long, so that it survives a restart of the servers.
_MAX_WAIT_RETRY_SECONDS = 600.0
# The `expect` fields that `approve` and `ask` take as keyword arguments, besides `choices`.
EXPECT_FIELDS = ("timeout", "approvers", "quorum", "remind_every", "escalate")


class Response(RequestView):
    """The closed request of `approve` or `ask`. It is truthy only if it was approved or answered."""

    def __bool__(self) -> bool:
        return self.status in (Status.APPROVED, Status.ANSWERED)


@dataclass
class RequestHandle:
    """The fields of `Sent` and `AsyncSent`."""

    envelope_id: str
    duplicate: bool
    _client: "AsyncReach"
    count: int = 1


class AsyncSent(RequestHandle):
    """An accepted request.

    `envelope_id` is its key, `duplicate` is whether it had been accepted before, and `count` is its number of
    messages, which is 1 except for a batch.
    """

    async def wait(self, timeout: float | None = None, *, until_closed: bool = False) -> RequestView:
        """Return the request once it has settled or, with `until_closed`, closed. See `AsyncReach.status`.

        After `timeout` seconds it returns the current view, and raises nothing. None waits indefinitely.
        """
        wait_seconds = math.inf if timeout is None else timeout
        return await self._client.status(self.envelope_id, wait=wait_seconds, until_closed=until_closed)


@dataclass
class BatchHandles(Generic[HandleT]):
    """The members of `SentMany` and `AsyncSentMany`. Iterating over it yields `batches`."""

    batches: list[HandleT]

    def __iter__(self) -> Iterator[HandleT]:
        return iter(self.batches)

    @property
    def envelope_id(self) -> str:
        """The key of the first batch, or an empty string if there were no messages."""
        return self.batches[0].envelope_id if self.batches else ""

    @property
    def count(self) -> int:
        """The number of messages in all batches."""
        return sum(batch.count for batch in self.batches)

    @property
    def duplicate(self) -> bool:
        """Whether every batch had been accepted before. False if there were no messages."""
        return bool(self.batches) and all(batch.duplicate for batch in self.batches)


class AsyncSentMany(BatchHandles[AsyncSent]):
    """The accepted batches of one `send_many` call."""

    async def wait(self, timeout: float | None = None, *, until_closed: bool = False) -> RequestView:
        """Wait for every batch as `AsyncSent.wait` does, for `timeout` seconds in total.

        Returns the view of the first batch, with the status and the `items` counts of all batches.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        views = [await batch.wait(_get_remaining_seconds(deadline), until_closed=until_closed) for batch in self]
        return merge_batch_views(views)


def _get_remaining_seconds(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)


def build_request(content: Content | None, fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` as an API request: `content`, `title` and `format` go into `payload`, and None is omitted."""
    text_fields = {name: fields.pop(name) for name in ("title", "format") if fields.get(name) is not None}
    payload = {"text": content} if isinstance(content, str) else content
    if (payload is None and text_fields) or isinstance(payload, Mapping):
        payload = {**fields.get("payload", {}), **(payload or {}), **text_fields}
    request = fields | ({} if payload is None else {"payload": payload})
    return {name: value for name, value in format_datetimes(request).items() if value is not None}


class AsyncReach:
    """A client of the gateway at `url`, authenticated by `api_key`. It is an async context manager.

    `url` and `api_key` default to the environment variables REACH_URL and REACH_API_KEY; if either is malformed,
    the constructor raises `ConfigError`. `backend` replaces both with another transport.

    While a server is unavailable, each method except `decide` and `call` retries with the same key for `retry_for`
    seconds, and then raises `Unavailable`. Any call can also raise `Unauthorized` for an unknown API key, or
    `RateLimited`. A failed delivery is a status, and raises nothing.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        retry_for: float = DEFAULT_RETRY_SECONDS,
        backend: Backend | None = None,
    ) -> None:
        if backend is None:
            from .backends.http import HttpBackend

            url = url or os.environ.get("REACH_URL") or DEFAULT_URL
            backend = HttpBackend(url, api_key or os.environ.get("REACH_API_KEY") or "")
        self._backend = backend
        self._retry_seconds = retry_for

    @classmethod
    def temporal(cls, config: str | Path, *, agent_id: str, retry_for: float = DEFAULT_RETRY_SECONDS) -> Self:
        """Return a client that connects directly to Temporal as the agent `agent_id`, and retries for `retry_for` s.

        It reads only `temporal` and `payload_keys` from the file `config`. Raises `ConfigError` if they are invalid.
        """
        from ..core.config_file import load_client_config
        from .backends.temporal import LazyRequestServices, TemporalBackend

        backend = TemporalBackend(LazyRequestServices(load_client_config(config)).get_services, agent_id, agent_id)
        return cls(retry_for=retry_for, backend=backend)

    async def _call_with_retry(self, call: Callable[[], Awaitable[T]], min_retry_seconds: float = 0) -> T:
        try:
            return await call()
        except Unavailable:
            import tenacity

            retrying = tenacity.AsyncRetrying(
                retry=tenacity.retry_if_exception_type(Unavailable),
                wait=tenacity.wait_random_exponential(0.1, max=3),
                stop=tenacity.stop_after_delay(max(self._retry_seconds, min_retry_seconds)),
                reraise=True,
            )
            return cast(T, await retrying(call))

    async def submit(self, request: Mapping[str, Any]) -> AsyncSent:
        """Submit `request`, which has the format of the HTTP API, and return its handle once it is stored.

        A missing `envelope_id` is generated. Raises `InvalidRequest` if `request` is malformed or too large,
        `KeyReused` if its key belongs to other content or another agent, and `Forbidden` if the caller may not send it.
        """
        key = request.get("envelope_id")
        body = {**request, "envelope_id": str(uuid.uuid4()) if key is None else key}
        try:
            result = await self._call_with_retry(lambda: self._backend.submit(body))
        except Unavailable as error:
            raise Unavailable(f"{error}; it is safe to repeat with the key {body['envelope_id']!r}") from None
        return AsyncSent(result.envelope_id, result.duplicate, self)

    async def send(self, /, content: Content | None = None, *, key: str | None = None, **fields: Any) -> AsyncSent:
        """Send `content`, which is text or any JSON object, and return the request's handle once it is stored.

        `key` is the idempotency key; a generated one covers only the client's own retries. `fields` are the request
        fields, plus `title` and `format`. Raises the exceptions of `submit`.
        """
        return await self.submit(build_request(content, {"envelope_id": key, **fields}))

    async def send_many(
        self, /, messages: Iterable[Mapping[str, Any]], *, key: str | None = None, **fields: Any
    ) -> AsyncSentMany:
        """Send any number of `messages` in batches, and return the batches' handles once all are stored.

        Each message needs its own `envelope_id`, and inherits `fields`. The batches' keys are `key`, `key.2` and so
        on; without `key`, they derive from the content. Raises the exceptions of `submit`, in which case the earlier
        batches stay accepted.
        """
        batches = split_into_batches(messages, key, build_request(None, fields))
        return AsyncSentMany([await self._submit_batch(batch) for batch in batches])

    async def _submit_batch(self, batch: OutgoingBatch) -> AsyncSent:
        """Submit `batch`, skipping each derived key that belongs to another agent or to a cancelled batch."""
        for key in batch.iterate_candidate_keys():
            try:
                sent = await self.submit(batch.body | {"envelope_id": key})
            except InvalidRequest as error:
                if batch.start_index:
                    raise type(error)(f"{error} (indexed after the {batch.start_index:,} accepted so far)") from None
                raise
            except KeyReused as error:
                # If the conflict is between the items' keys, no other batch key resolves it.
                if batch.key or isinstance(error, DuplicateItemKey):
                    raise
            else:
                if batch.key or not sent.duplicate or (await self.status(key)).status is not Status.CANCELLED:
                    sent.count = len(batch.body["messages"])
                    return sent
        raise KeyReused("this batch was sent and cancelled under every derived key; pass `key`")

    async def items(
        self, key: str, *, status: str | None = None, limit: int = 100, cursor: str | None = None
    ) -> ItemPage:
        """Return up to `limit` items of the batch `key`, in batch order; with `status`, only those that have it.

        Pass the result's `cursor` to get the next page. Raises `NotFound` if the caller has no such batch.
        """
        query = {"status": status, "limit": limit, "cursor": cursor}
        page = await self._call_with_retry(lambda: self.call("GET", "reach", key, "items", **query))
        return convert_to_type(page, ItemPage)

    async def saga(self, /, steps: Sequence[Mapping[str, Any]], *, key: str | None = None, **fields: Any) -> AsyncSent:
        """Start a saga, which runs `steps` in order and compensates the completed ones if one fails.

        `key`, `fields`, the result and the exceptions are those of `send`.
        """
        return await self.send(key=key, steps=list(steps), **fields)

    async def approve(self, /, content: Content, *, key: str | None = None, **fields: Any) -> Response:
        """Request an approval of `content`, and wait until the approvers decide or the request's `timeout` expires.

        Returns a `Response` that is truthy only if it was approved. A repeat with the same `key` returns the same
        decision. `fields` are those of `send`, plus `timeout`, `approvers`, `quorum`, `remind_every` and `escalate`.
        Raises the exceptions of `submit`.
        """
        return await self._request_response("approval", content, key, fields)

    async def ask(self, /, content: Content, *, key: str | None = None, **fields: Any) -> Response:
        """Ask the question `content`, and wait for free text or, if `fields` has `choices`, for one of those.

        Returns a `Response` that is truthy only if it was answered, and holds the answer in `answer`. `key`, the other
        `fields` and the exceptions are those of `approve`.
        """
        return await self._request_response("answer", content, key, fields)

    async def _request_response(self, type: str, content: Content, key: str | None, fields: dict[str, Any]) -> Response:
        expect = {name: value for name in (*EXPECT_FIELDS, "choices") if (value := fields.pop(name, None)) is not None}
        sent = await self.send(content, key=key, expect={"type": type, **expect}, **fields)
        return Response(**vars(await sent.wait(until_closed=True)))

    def requires_approval(self, question: str | None = None, **fields: Any) -> Callable[[ToolT], ToolT]:
        """Return a decorator that makes each call of an async function wait for an approval, or raise `NotApproved`.

        The approver sees every argument, and `question` with its `{argument}` placeholders filled in. `fields` are
        those of `approve`. A call's `key=` is the key of its approval; without one, each call requests a new approval.
        A repeat with the same key gets the same decision and runs the function again, so a function that has a `key`
        parameter receives the key. The decorator raises `TypeError` if the function is not async.
        """
        return lambda tool: wrap_with_approval(tool, self.approve, None, question, fields)

    async def status(self, key: str, *, wait: float = 0, until_closed: bool = False) -> RequestView:
        """Return the request `key`, waiting up to `wait` seconds for it to settle or, with `until_closed`, to close.

        A request has settled when it has closed, or cannot progress without an answer or a person. When `wait` expires,
        the current view is returned. Raises `NotFound` if there is no such request, or it is another agent's.
        """
        deadline = time.monotonic() + wait

        def poll_status() -> Awaitable[RequestView]:
            return self._backend.get_status(key, min(_get_remaining_seconds(deadline), MAX_WAIT_SECONDS), until_closed)

        while True:
            retry_seconds = min(_get_remaining_seconds(deadline), _MAX_WAIT_RETRY_SECONDS)
            view = await self._call_with_retry(poll_status, retry_seconds)
            if (view.closed if until_closed else view.is_settled) or time.monotonic() >= deadline:
                return view

    async def list(self, /, *, limit: int = 100, cursor: str | None = None, **filters: str | None) -> RequestPage:
        """Return up to `limit` requests: the open ones, newest first, then the most recently closed.

        `filters` are `status`, `thread_id`, `task_id`, `channel`, `priority` and, for operators, `agent_id`. Pass the
        result's `cursor` to get the next page. Raises `InvalidRequest` for a malformed filter value or cursor.
        """
        return await self._call_with_retry(lambda: self._backend.list_requests(filters, limit, cursor))

    async def cancel(self, key: str) -> RequestView:
        """Cancel the request `key`, compensating what can be compensated, and return its view.

        A closed request is unchanged. Raises `NotFound` if there is no such request, or it is another agent's.
        """
        return await self._call_with_retry(lambda: self._backend.cancel(key))

    async def events(self, thread_id: str, *, after: str | None = None, wait: float = 0) -> EventList:
        """Return the events of `thread_id` that follow the cursor `after`, waiting up to `wait` (at most 55) seconds.

        Passing the previous result's `cursor` as `after` marks the events up to it as read. Raises `InvalidRequest`
        for a malformed `thread_id` or cursor.
        """
        wait_seconds = min(wait, MAX_WAIT_SECONDS)
        return await self._call_with_retry(lambda: self._backend.read_events(thread_id, after, wait_seconds))

    async def decide(self, /, key: str, action: str, **fields: Any) -> RequestView:
        """Apply `action` to the request `key`, and return its view. It needs the gateway and an operator's API key.

        `fields` are `comment`, `answer` and, for a replay, the corrected `channel` and `to`. Raises `NotFound`,
        `Forbidden` if the caller may not decide, and `Conflict` if the request's state does not allow `action`.
        """
        view = await self.call("POST", "reach", key, "decision", body={"action": action, **fields})
        return convert_to_type(view, RequestView)

    async def call(self, /, method: str, *path: str, body: Any = None, **query: Any) -> Any:
        """Call the gateway's route `method` `/v1/path` with the JSON `body` and `query`, and return the JSON response.

        It is not retried, because not every route is idempotent. Raises the `ReachError` that the response names.
        """
        return await self._backend.call(method, *path, body=body, **query)

    async def close(self) -> None:
        """Close the client's connections. This is optional, and a later call opens new ones."""
        await self._backend.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
