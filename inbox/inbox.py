"""Runs a handler once for each delivery, and an undo handler only for a step that was applied."""

import asyncio
import contextvars
import inspect
import random
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ..core.errors import ConfigError, Expired, InvalidRequest, KeyReused, ReachError
from ..core.observability.logs import log_event, log_warning
from ..core.signing import decode_secret
from .layered import LayeredStore
from .message import Message, Reply, parse_signed_message, validate_body_size
from .store import DeliveryInProgress, InboxRecord, InboxStore, InboxTransaction, parse_secrets_setting

if TYPE_CHECKING:
    from sqlalchemy import Engine

Handler = Callable[[Message], Any]
# The event loop on which async handlers run. With None, each runs on a new loop.
_HandlerLoop = asyncio.AbstractEventLoop | None


class Inbox:
    """Verifies each webhook against `secrets`, and deduplicates it by delivery ID in `store`.

    `name` separates the inboxes that share a store. `sees_steps=False` is for a receiver that gets the compensations
    of steps that were sent elsewhere: it runs the undo handler without looking up the step. `log_successes` is the
    fraction of successes to log, and `max_workers` limits the concurrent handlers of the async methods.
    Raises `ConfigError`.
    """

    def __init__(
        self,
        secrets: str | Sequence[str],
        store: InboxStore,
        *,
        name: str = "inbox",
        sees_steps: bool = True,
        log_successes: float = 1.0,
        max_workers: int = 64,
    ) -> None:
        self._secrets = parse_secrets_setting("secrets", secrets)
        try:
            for secret in self._secrets:
                decode_secret(secret)
        except ValueError as error:
            raise ConfigError(f"secrets: {error}") from None
        if not (name.isidentifier() and len(name) <= 64):
            raise ConfigError("name: use up to 64 letters, digits and underscores, starting with a letter")
        self._store = store
        self._name = name
        self._sees_steps = sees_steps
        self._success_log_rate = log_successes
        self._claimed_keys: set[str] = set()
        self._claimed_keys_lock = threading.Lock()
        # A message occupies one thread from lock to commit. In a shared pool, the messages that wait for a lock
        # could take every thread, and starve the one that holds it.
        self._executor = ThreadPoolExecutor(max_workers, thread_name_prefix="inbox")

    @classmethod
    def small_device(
        cls,
        secrets: str | Sequence[str],
        database: "str | Engine",
        *,
        window: str | float = "1m",
        memory_bytes: int = 256_000,
        keep: str | float | None = None,
    ) -> Self:
        """Return an inbox with no Redis, a small cache and sampled logs. After `window`, duplicates read `database`."""
        from .sql import SqlStore

        store = LayeredStore(
            SqlStore(database, keep=keep), window=window, memory_bytes=memory_bytes, bloom_bytes=16_000
        )
        return cls(secrets, store, log_successes=0.05, max_workers=4)

    def receive(self, headers: Mapping[str, str], body: bytes, handler: Handler, undo: Handler | None = None) -> Reply:
        """Run `handler`, or `undo` for a compensation, unless the message is a duplicate. Return the response to send.

        A handler's `ReachError` becomes the response, and other exceptions propagate. Both leave the key unused.
        """
        return self._receive(headers, body, handler, undo, None)

    async def receive_async(
        self, headers: Mapping[str, str], body: bytes, handler: Handler, undo: Handler | None = None
    ) -> Reply:
        """Do as `receive` does, without blocking the event loop."""
        return await self._run_in_executor(partial(self._receive, headers, body, handler, undo))

    async def dependency(self, request: Request) -> "Incoming":
        """Return the verified message in `request`, for FastAPI's `Depends`. Raises `HTTPException` if invalid."""
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                validate_body_size(len(body))
            return Incoming(parse_signed_message(self._secrets, request.headers, bytes(body)), self)
        except ReachError as error:
            raise HTTPException(self._reject_message(error).status, str(error)) from None

    async def _run_in_executor(self, handle: Callable[[_HandlerLoop], Reply]) -> Reply:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._executor, contextvars.copy_context().run, handle, loop)

    def _receive(
        self, headers: Mapping[str, str], body: bytes, handler: Handler, undo: Handler | None, loop: _HandlerLoop
    ) -> Reply:
        try:
            message = parse_signed_message(self._secrets, headers, body)
        except ReachError as error:
            return self._reject_message(error)
        return self._handle_message(message, handler, undo, loop)

    def _handle_message(self, message: Message, handler: Handler, undo: Handler | None, loop: _HandlerLoop) -> Reply:
        key = f"{self._name}:{message.id}"
        step_key = f"{self._name}:{message.compensates}" if message.compensates and self._sees_steps else None
        try:
            if record := self._store.get_record(key):
                return _replay_response(message, record)
            with self._claim_keys({key, step_key or key}), self._store.begin_transaction() as transaction:
                if record := transaction.lock_key(key):
                    return _replay_response(message, record)
                message = replace(message, session=transaction.session)
                run_handler = partial(_run_handler, undo if message.compensates else handler, message, loop)
                reply, records = (
                    _compensate_step(step_key, transaction, run_handler) if step_key else (run_handler(), {})
                )
                if reply.ok:
                    transaction.commit(records | {key: InboxRecord("applied", message.fingerprint, reply)})
        except ReachError as error:
            return self._reject_message(error, message.id)
        if not reply.ok:
            log_warning("inbox_refused", inbox=self._name, delivery_id=message.id, status=reply.status)
        elif random.random() < self._success_log_rate:
            log_event("inbox_handled", inbox=self._name, delivery_id=message.id)
        return reply

    @contextmanager
    def _claim_keys(self, keys: set[str]) -> Iterator[None]:
        """Reject a concurrent duplicate in this process at once. SQLite would make it wait for the write lock."""
        with self._claimed_keys_lock:
            if keys & self._claimed_keys:
                raise DeliveryInProgress()
            self._claimed_keys |= keys
        try:
            yield
        finally:
            with self._claimed_keys_lock:
                self._claimed_keys -= keys

    def _reject_message(self, error: ReachError, delivery_id: str | None = None) -> Reply:
        if not isinstance(error, DeliveryInProgress):
            log_warning("inbox_refused", inbox=self._name, delivery_id=delivery_id, code=error.code)
        return Reply.json({"error": {"code": error.code, "message": str(error)}}, error.http_status)


@dataclass
class Incoming:
    """A verified message that has not been handled yet."""

    message: Message
    _inbox: Inbox

    async def once(self, handler: Handler, undo: Handler | None = None) -> Response:
        """Handle the message as `Inbox.receive` does, commit, and return the response for the endpoint to return."""
        reply = await self._inbox._run_in_executor(partial(self._inbox._handle_message, self.message, handler, undo))
        return Response(reply.body, reply.status, reply.headers)


def _run_handler(handler: Handler | None, message: Message, loop: _HandlerLoop) -> Reply:
    if handler is None:
        raise InvalidRequest("this receiver cannot compensate a step; pass an undo handler to its inbox")
    result = handler(message)
    if inspect.isawaitable(result):
        # A query that waits for a row lock blocks `loop`, which the holder of that lock may need in order to finish.
        if loop and message.session and message.session.get_bind().dialect.name == "postgresql":
            message.session.connection().exec_driver_sql("SET LOCAL lock_timeout = '1s'")
        coroutine = asyncio.wait_for(result, timeout=None)  # the calls below accept no other awaitable
        result = asyncio.run_coroutine_threadsafe(coroutine, loop).result() if loop else asyncio.run(coroutine)
    return Reply.from_handler_result(result)


def _replay_response(message: Message, record: InboxRecord) -> Reply:
    if record.reply is None:
        raise Expired("this step was compensated before it arrived, and will not be applied")
    if record.fingerprint != message.fingerprint:
        raise KeyReused("this webhook-id was already used with different content; use a unique one for each message")
    return replace(record.reply, headers=record.reply.headers | {"idempotent-replayed": "true"})


def _compensate_step(
    step_key: str, transaction: InboxTransaction, run_undo: Callable[[], Reply]
) -> tuple[Reply, dict[str, InboxRecord]]:
    """Call `run_undo` if the step is applied. Return the reply, and the step's new record under `step_key`."""
    record = transaction.lock_key(step_key)
    if record is None and transaction.may_have_expired(step_key):
        record = InboxRecord("forgotten")
        transaction.commit({step_key: record})
    record = record or InboxRecord("blocked")
    if record.state == "forgotten":
        raise Expired("the step's record may have expired from this inbox; check the step, and undo it manually")
    if record.state == "applied":
        return run_undo(), {step_key: replace(record, state="undone")}
    reason = "already_undone" if record.state == "undone" else "never_applied"
    return Reply.json({"skipped": reason}), {step_key: record}
