"""What the queue consumers share: each message is submitted in its thread's order, or marked as a dead letter."""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ..core.errors import PERMANENT_ERRORS, AgentKeyRequired, ConfigError, InvalidRequest, ReachError, Unauthorized
from ..core.ids import compute_hash
from ..core.observability.logs import log_warning
from ..core.validation import MAX_REQUEST_BYTES, parse_json
from .sync_client import Reach

PAGE_SIZE = 100
RETRY_DELAY_SECONDS = 1.0
_MAX_CONCURRENT_THREADS = 8


@dataclass
class QueueMessage:
    """A message read from a queue, and the result of submitting it."""

    source_offset: str  # its position in the queue; the key of a request without one derives from this
    body: bytes
    is_accepted: bool = False
    permanent_error: str | None = None  # set if it can never be accepted

    @property
    def is_processed(self) -> bool:
        """Whether the message was accepted, or is a dead letter."""
        return self.is_accepted or self.permanent_error is not None


def _parse_message(message: QueueMessage) -> dict[str, Any]:
    if not isinstance(request := parse_json(message.body, "the message", MAX_REQUEST_BYTES), dict):
        raise InvalidRequest('the message must be a JSON object, such as {"payload": {"text": "Hello"}}')
    if request.get("envelope_id") in (None, ""):
        body_hash = hashlib.sha256(message.body).hexdigest()
        request["envelope_id"] = "queue-" + compute_hash([message.source_offset, body_hash])
    return request


def submit_page(reach: Reach, page: Iterable[QueueMessage], stop: threading.Event) -> None:
    """Submit the messages of `page` to `reach`, retrying through outages until each is processed or `stop` is set.

    Raises `Unauthorized`, `AgentKeyRequired` or `ConfigError` if `reach` cannot submit any request.
    """
    requests_by_thread: dict[str, list[tuple[QueueMessage, dict[str, Any]]]] = defaultdict(list)
    for message in page:
        try:
            if not message.is_processed:
                request = _parse_message(message)
                requests_by_thread[str(request.get("thread_id") or request["envelope_id"])].append((message, request))
        except InvalidRequest as error:
            message.permanent_error = str(error)

    def submit_thread(requests: list[tuple[QueueMessage, dict[str, Any]]]) -> None:
        for message, request in requests:
            while not (message.is_processed or stop.is_set()):
                try:
                    reach.submit(request)
                    message.is_accepted = True
                except (Unauthorized, AgentKeyRequired, ConfigError):
                    raise  # the consumer is misconfigured, so the message must not become a dead letter
                except PERMANENT_ERRORS as error:
                    message.permanent_error = str(error)
                except ReachError as error:
                    log_warning("intake_delayed", place=message.source_offset, code=error.code)
                    stop.wait(RETRY_DELAY_SECONDS)

    with ThreadPoolExecutor(_MAX_CONCURRENT_THREADS, thread_name_prefix="intake") as pool:
        list(pool.map(submit_thread, requests_by_thread.values()))
