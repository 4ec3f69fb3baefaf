"""A scriptable HTTP receiver for tests. With secrets, it also checks that senders follow the webhook contract."""

import asyncio
import json
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from ..core import signing
from ..core.errors import Unauthorized
from .background import BackgroundServer

DELIVERY_ID_HEADERS = ("webhook-id", "idempotency-key", "x-idempotency-key")


@dataclass
class Answer:
    """How the receiver responds to one call."""

    status: int = 200
    json: Any = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes | None = None  # sent unchanged, instead of `json`
    delay: float = 0.0  # in seconds
    hang: bool = False  # respond only after `release()`
    reset: bool = False  # reset the connection instead of responding


@dataclass
class RecordedCall:
    """One HTTP request that the receiver got."""

    method: str
    path: str
    query: dict[str, str]
    headers: dict[str, str]  # names in lower case
    body: bytes
    json: Any  # None if the body is not JSON
    delivery_id: str | None
    time: float  # `time.monotonic()` on arrival
    status: int | None = None  # of the response; None for a connection reset


# A status, the JSON body of a 200, an `Answer`, or None for a 200 with the body `{}`.
AnswerSpec = int | dict[str, Any] | Answer | None


def _convert_to_answer(spec: AnswerSpec) -> Answer:
    if isinstance(spec, Answer):
        return spec
    return Answer(spec) if isinstance(spec, int) else Answer(json=spec or {})


def _extract_stable_content(call: RecordedCall) -> Any:
    """Return the content that must be equal on every attempt. Links are not: they change with the link key."""
    if isinstance(call.json, dict) and isinstance(call.json.get("reach"), dict):
        return call.json | {"reach": call.json["reach"] | {"reply_url": None, "prompt": None}}
    return call.body


class MockReceiver(BackgroundServer):
    """A context manager that runs an HTTP server at `url`. With `secrets`, it rejects and records `violations`.

    Responses come from `script()`, then from `respond`, and are otherwise 200. `respond` runs on the server's thread
    and must not block: return an `Answer` with `delay` or `hang`.
    """

    def __init__(self, secrets: Sequence[str] = ()) -> None:
        self.secrets = list(secrets)
        self.respond: Callable[[RecordedCall], AnswerSpec] | None = None
        self.calls: list[RecordedCall] = []
        # The first call of each delivery ID that got a 2xx, even if the sender never received the response.
        self.effects: list[RecordedCall] = []
        self.violations: list[str] = []
        self._scripted_answers: deque[AnswerSpec] = deque()
        self._first_calls_by_id: dict[str, RecordedCall] = {}
        self._applied_ids: set[str | None] = set()
        self._calls_changed = threading.Condition()
        self._release_event = asyncio.Event()
        self._respond_error: Exception | None = None

    def script(self, *answers: AnswerSpec) -> None:
        """Queue `answers`, one for each of the next calls."""
        self._scripted_answers.extend(answers)

    def release(self) -> None:
        """Respond to every call that is currently hanging."""
        with self._calls_changed:
            release_event, self._release_event = self._release_event, asyncio.Event()
        self._loop.call_soon_threadsafe(release_event.set)

    def wait_for(
        self, count_or_predicate: int | Callable[[RecordedCall], object], timeout: float = 10.0
    ) -> list[RecordedCall]:
        """Wait for a number of calls and return all calls, or for a call that matches and return those that match.

        Raises `TimeoutError` after `timeout` seconds. In an async test whose event loop does the sending, use
        `await asyncio.to_thread(receiver.wait_for, 1)`.
        """
        count, predicate = (1, count_or_predicate) if callable(count_or_predicate) else (count_or_predicate, None)
        matches: list[RecordedCall] = []
        scanned_count = 0

        def has_enough_matches() -> bool:
            nonlocal scanned_count
            matches.extend(filter(predicate, self.calls[scanned_count:]))
            scanned_count = len(self.calls)
            return len(matches) >= count

        with self._calls_changed:
            if not self._calls_changed.wait_for(has_enough_matches, timeout):
                expected = "a matching call" if predicate else f"{count} calls"
                raise TimeoutError(f"timed out after {timeout} s waiting for {expected}; received {scanned_count}")
        return matches

    @property
    def url(self) -> str:
        """The base URL. The server accepts any path under it."""
        return f"http://127.0.0.1:{self.port}"

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        if self._respond_error:
            raise self._respond_error

    async def _create_listener(self) -> asyncio.Server:
        self._http_server = web.Server(self._serve_request, access_log=None)
        return await self._loop.create_server(self._http_server, "127.0.0.1", 0, backlog=2048)

    def _drop_connections(self) -> None:
        for connection in self._http_server.connections:
            connection.force_close()

    async def _serve_request(self, request: web.BaseRequest) -> web.StreamResponse:
        body = await request.content.read()
        headers = {name.lower(): value for name, value in request.headers.items()}
        delivery_id = next((headers[name] for name in DELIVERY_ID_HEADERS if name in headers), None)
        call = RecordedCall(
            request.method, request.path, {**request.query}, headers, body, None, delivery_id, time.monotonic()
        )
        with suppress(ValueError):
            call.json = json.loads(body)
        with self._calls_changed:
            answer, release_event = self._record_call(call), self._release_event
            self._calls_changed.notify_all()
        if answer.hang:
            await release_event.wait()
        if answer.delay:
            await asyncio.sleep(answer.delay)
        if answer.reset and request.transport:
            no_linger = struct.pack("ii", 1, 0)
            request.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
            request.transport.abort()
        response_body = json.dumps(answer.json).encode() if answer.body is None else answer.body
        response = web.Response(status=answer.status, body=response_body, headers=answer.headers)
        response.headers.setdefault("Content-Type", "application/json")
        return response

    def _record_call(self, call: RecordedCall) -> Answer:
        self.calls.append(call)
        answer = self._check_contract(call) or self._choose_answer(call)
        call.status = None if answer.reset else answer.status
        if call.status in range(200, 300) and (call.delivery_id is None or call.delivery_id not in self._applied_ids):
            self._applied_ids.add(call.delivery_id)
            self.effects.append(call)
        return answer

    def _choose_answer(self, call: RecordedCall) -> Answer:
        if self._scripted_answers:
            return _convert_to_answer(self._scripted_answers.popleft())
        try:
            return _convert_to_answer(self.respond(call) if self.respond else None)
        except Exception as error:
            # `__exit__` raises it, so that a failed assertion in `respond` fails its test.
            self._respond_error = self._respond_error or error
            return Answer(500)

    def _check_contract(self, call: RecordedCall) -> Answer | None:
        """Return the rejection of `call` if it violates the webhook contract."""
        if not self.secrets:
            return None
        try:
            delivery_id = signing.verify_signature(self.secrets, call.headers, call.body)
        except Unauthorized as error:
            return self._record_violation(call, 401, str(error))
        if any(call.headers.get(name) != delivery_id for name in DELIVERY_ID_HEADERS):
            return self._record_violation(call, 400, f"{', '.join(DELIVERY_ID_HEADERS)} must all equal the delivery ID")
        first_call = self._first_calls_by_id.setdefault(delivery_id, call)
        if _extract_stable_content(first_call) != _extract_stable_content(call):
            return self._record_violation(call, 422, "the delivery ID was already used with a different body")
        return None

    def _record_violation(self, call: RecordedCall, status: int, message: str) -> Answer:
        self.violations.append(f"{call.delivery_id or 'no ID'}: {message}")
        return Answer(status, {"error": message})
