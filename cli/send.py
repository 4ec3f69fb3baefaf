"""`agent-reach send`."""

import math
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..core.errors import InvalidRequest
from ..core.validation import parse_json
from ..core.views import MAX_PAGE_SIZE, Item
from .client_options import pass_client
from .exit_codes import EXIT_REQUEST_FAILED
from .options import DURATION, json_option, wait_option, watch_option
from .output import format_item, print_result
from .polling import FAILURE_STATUSES, follow_request, get_exit_code, wait_for_batches
from .request_file import LocatedRequests, read_requests

if TYPE_CHECKING:
    from ..starter.sync_client import Reach, SentMany

_FILE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".yaml", ".yml")
# The flags that set a member of a nested object, by the request field that holds the object.
_NESTED_FLAGS = {
    "payload": ("text", "title", "format"),
    "expect": ("type", "approvers", "choices", "quorum", "timeout", "remind_every"),
}


@click.command("send")
@click.argument("text", required=False)
@click.option("--file", "-f", type=click.Path(allow_dash=True, path_type=Path), help="JSON, YAML or JSON Lines.")
@click.option("--key", "envelope_id", help="The idempotency key. Without one, every run sends a new request.")
@click.option("--title")
@click.option("--format", help="The format of TEXT: markdown or text.")
@click.option("--payload", metavar="JSON", help="Any JSON object, instead of TEXT or in addition to it.")
@click.option("--channel", help="Send on this channel, instead of routing by the rules.")
@click.option("--to", multiple=True, help="A recipient. Repeatable.")
@click.option("--user", "target_user", help="A person in the configuration.")
@click.option("--target-type", help="Matched by the routing rules.")
@click.option("--intent", help="Matched by the routing rules.")
@click.option("--priority", help="P0 (most urgent) to P3.")
@click.option("--thread", "thread_id", help="The thread, whose requests are delivered in order.")
@click.option("--task", "task_id")
@click.option("--sequence", type=int, help="The sequence number within the thread and task.")
@click.option("--unordered", "ordered", flag_value=False, default=None, help="Ignore the thread's order.")
@click.option("--send-at", metavar="TIME", help="Such as 2023-07-01T09:00:00+08:00.")
@click.option("--expires-at", metavar="TIME", help="Expire the request if it is unsent at this time.")
@click.option("--callback-url", help="The URL to which the request's events are pushed.")
@click.option("--on-failure", type=click.Choice(["compensate", "escalate"]), help="For a saga.")
@click.option("--expect", "type", type=click.Choice(["approval", "answer", "ack", "callback"]))
@click.option("--approver", "approvers", multiple=True, help="A person to ask. Repeatable.")
@click.option("--choice", "choices", multiple=True, help="A possible answer. Repeatable.")
@click.option("--quorum", type=int, help="The number of approvals required.")
@click.option("--timeout", type=DURATION, help="The time until the question expires.  [default: 30m]")
@click.option("--remind-every", type=DURATION)
@wait_option
@watch_option
@json_option
@pass_client()
def send_requests(
    reach: "Reach", text: str | None, file: Path | None, wait_seconds: float, watch: bool, as_json: bool, **flags: Any
) -> None:
    """Send TEXT, or the requests in a file or on standard input. Flags override a file's fields."""
    flags = {name: value for name, value in flags.items() if value not in (None, ())}
    if text == "-" or (text is None and not (file or "payload" in flags or sys.stdin.isatty())):
        file = Path("-")
    elif text:
        if text.lower().endswith(_FILE_SUFFIXES) and len(text) < 255 and Path(text).is_file():
            raise click.UsageError(f"{text} is a file; to send its content, pass --file {text}")
        flags["text"] = text
    elif not (file or "payload" in flags):
        raise click.UsageError("pass TEXT, --payload or --file")
    document = read_requests(file) if file else {}
    wait_seconds = wait_seconds or (math.inf if watch else 0)
    if isinstance(document, list):
        return _send_batches(reach, document, flags, wait_seconds, as_json)
    sent = reach.submit(_apply_flags(document, flags))
    if wait_seconds:
        follow_request(reach, sent.envelope_id, wait_seconds, watch, as_json)
    result = {"envelope_id": sent.envelope_id, "status": "accepted", "duplicate": sent.duplicate}
    print_result(result, as_json, f"{sent.envelope_id}: {'already accepted' if sent.duplicate else 'accepted'}")


def _apply_flags(request: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `request` in which `flags` override the fields."""
    flags = {name: list(value) if isinstance(value, tuple) else value for name, value in flags.items()}
    if "payload" in flags:
        flags["payload"] = parse_json(flags["payload"].encode(errors="surrogateescape"), "--payload")
    nested = {
        field: {name: flags.pop(name) for name in names if name in flags} for field, names in _NESTED_FLAGS.items()
    }
    request = request | flags
    for field, overrides in nested.items():
        if overrides and isinstance(current_value := request.get(field) or {}, dict):
            request[field] = current_value | overrides
    if nested["expect"] and isinstance(request["expect"], dict) and "type" not in request["expect"]:
        raise InvalidRequest("the response type is missing; add --expect approval, answer, ack or callback")
    return request


def _build_messages(requests: LocatedRequests, batch_key: str, flags: dict[str, Any]) -> list[dict[str, Any]]:
    """Validate all `requests` before any is sent. Request N gets the key `batch_key-N` if it has none."""
    from ..core.request import parse_request

    messages, first_uses_by_key = [], dict[str, tuple[str, dict[str, Any]]]()
    for number, (location, request) in enumerate(requests, 1):
        message = _apply_flags(request, flags)
        if message.get("envelope_id") in (None, ""):
            message["envelope_id"] = f"{batch_key}-{number}"
        try:
            item_key = parse_request(message | {"agent_id": "any"}).envelope_id
        except InvalidRequest as error:
            raise InvalidRequest(f"{location}: {error}\nNothing was sent.") from None
        first_location, first_message = first_uses_by_key.setdefault(item_key, (location, message))
        if first_message != message:
            raise InvalidRequest(f"{location}: its key is already used for other content at {first_location}")
        messages.append(message)
    return messages


def _send_batches(
    reach: "Reach", requests: LocatedRequests, flags: dict[str, Any], wait_seconds: float, as_json: bool
) -> None:
    from tqdm import tqdm

    key = flags.pop("envelope_id", None) or str(uuid.uuid4())
    sent = reach.send_many(tqdm(_build_messages(requests, key, flags), "Submitting", unit="", disable=None), key=key)
    batch_keys = [batch.envelope_id for batch in sent]
    result = {"batches": batch_keys, "count": sent.count, "duplicate": sent.duplicate, "status": "accepted"}
    summary = f"{', '.join(batch_keys)}: {sent.count:,} {'already accepted' if sent.duplicate else 'accepted'}"
    if not wait_seconds:
        return print_result(result, as_json, summary)
    view = wait_for_batches(sent, wait_seconds)
    counts = view.items or {}
    failures = [item for status in counts if status in FAILURE_STATUSES for item in _list_items(reach, sent, status)]
    result |= {"status": view.status, "items": counts, "failed": failures}
    summary += f"; {', '.join(f'{count:,} {status}' for status, count in counts.items())}"
    print_result(result, as_json, summary, *map(format_item, failures))
    raise SystemExit(EXIT_REQUEST_FAILED if failures else get_exit_code(view))


def _list_items(reach: "Reach", sent: "SentMany", status: str) -> Iterator[Item]:
    for batch in sent:
        page = reach.items(batch.envelope_id, status=status, limit=MAX_PAGE_SIZE)
        yield from page.items
        while page.cursor:
            page = reach.items(batch.envelope_id, status=status, limit=MAX_PAGE_SIZE, cursor=page.cursor)
            yield from page.items
