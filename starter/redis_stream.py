"""Consumes requests from a Redis Stream."""

import re
import threading
from itertools import chain
from typing import Any

import redis

from ..core.errors import ConfigError
from ..core.observability.logs import log_event, log_warning
from ..stores.redis.clients import create_sync_client
from .intake import PAGE_SIZE, RETRY_DELAY_SECONDS, QueueMessage, submit_page
from .sync_client import Reach

_REQUEST_FIELD = b"request"
# All processes share one consumer name, and each starts from the oldest pending entry. So none can overtake another
# within a thread, and the entries of a crashed process need no XCLAIM. The requests' keys deduplicate the repeats.
_CONSUMER_NAME = "agent-reach"

# Copies an entry to the dead-letter stream and acknowledges it, unless another process already has.
# KEYS: the stream, the dead-letter stream. ARGV: the group, the entry ID, then the dead letter's fields and values.
_DEAD_LETTER_SCRIPT = """
if #redis.call('XPENDING', KEYS[1], ARGV[1], ARGV[2], ARGV[2], 1) == 0 then return 0 end
redis.call('XADD', KEYS[2], '*', unpack(ARGV, 3))
return redis.call('XACK', KEYS[1], ARGV[1], ARGV[2])
"""
_MAX_DEAD_LETTER_FIELD_COUNT = 1000
# Transient errors that are unrelated to the stream: a slow script, exhausted memory or disk, a failover.
_TRANSIENT_ERROR_PATTERN = re.compile(r"\b(BUSY|MISCONF|MASTERDOWN|NOREPLICAS)\b|maxmemory|read only replica")


def consume_stream(
    reach: Reach, url: str, stream: str, *, group: str = "agent-reach", stop: threading.Event | None = None
) -> None:
    """Submit the entries of `stream` on the server `url` to `reach`, as the consumer `group`, until `stop` is set.

    A rejected entry goes to the dead-letter stream `STREAM:parked`. Outages are retried. Raises `ConfigError` if
    `url`, its password or `stream` is unusable, and `Unauthorized` or `Forbidden` if the API key is not an agent's.
    """
    stop = stop or threading.Event()
    try:
        client = create_sync_client(url, timeout=10)
    except ValueError:
        raise ConfigError("the Redis URL must look like redis://127.0.0.1:6379/0") from None
    log_event("intake_ready", stream=stream, group=group)
    with client:
        while not stop.is_set():
            try:
                _process_page(reach, client, stream, group, stop)
            except redis.AuthenticationError:
                raise ConfigError("Redis authentication failed; check the password in its URL") from None
            except (redis.ConnectionError, redis.TimeoutError, redis.ResponseError) as error:
                if isinstance(error, redis.ResponseError) and not _TRANSIENT_ERROR_PATTERN.search(str(error)):
                    raise ConfigError(f"Redis rejected a command on the stream {stream!r}: {error}") from None
                log_warning("intake_queue_down", stream=stream, error=type(error).__name__)
                stop.wait(RETRY_DELAY_SECONDS)


def _read_pending_entries(client: Any, stream: str, group: str) -> dict[bytes, dict[bytes, bytes]]:
    """Return the oldest pending entries by ID. If there are none, make new ones pending, or create the group."""
    try:
        if not (entries := client.xreadgroup(group, _CONSUMER_NAME, {stream: "0"}, PAGE_SIZE)[0][1]):
            client.xreadgroup(group, _CONSUMER_NAME, {stream: ">"}, PAGE_SIZE, block=500)
        return dict(entries)
    except redis.ResponseError as error:
        if not str(error).startswith(("NOGROUP", "UNBLOCKED")):
            raise
    try:
        client.xgroup_create(stream, group, id="0", mkstream=True)
    except redis.ResponseError as error:
        if not str(error).startswith("BUSYGROUP"):
            raise
    return {}


def _process_page(reach: Reach, client: Any, stream: str, group: str, stop: threading.Event) -> None:
    entries, messages = _read_pending_entries(client, stream, group), {}
    for entry_id, fields in entries.items():
        messages[entry_id] = QueueMessage(f"{stream}/{group}/{entry_id.decode()}", fields.get(_REQUEST_FIELD, b""))
        if not fields:
            messages[entry_id].permanent_error = "the entry was trimmed or deleted before it was acknowledged"
        elif _REQUEST_FIELD not in fields:
            messages[entry_id].permanent_error = "the entry has no field `request`; put the request's JSON there"
    submit_page(reach, messages.values(), stop)
    if accepted_ids := [entry_id for entry_id, message in messages.items() if message.is_accepted]:
        client.xack(stream, group, *accepted_ids)
    for entry_id, message in messages.items():
        if message.permanent_error:
            pairs = [*entries[entry_id].items()][:_MAX_DEAD_LETTER_FIELD_COUNT]
            arguments = chain(*pairs, ("reach-error", message.permanent_error, "reach-id", entry_id))
            if client.eval(_DEAD_LETTER_SCRIPT, 2, stream, f"{stream}:parked", group, entry_id, *arguments):
                log_warning("intake_parked", place=message.source_offset, parked_in=f"{stream}:parked")
