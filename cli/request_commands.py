"""The commands on submitted requests: `agent-reach status`, `events`, `list`, `items` and `cancel`."""

import math
from typing import TYPE_CHECKING, Any

import click

from .client_options import pass_client
from .options import cursor_option, json_option, limit_option, wait_option, watch_option
from .output import format_item, print_page, print_result, print_view
from .polling import follow_request

if TYPE_CHECKING:
    from ..starter.sync_client import Reach


@click.command("status")
@click.argument("key")
@wait_option
@watch_option
@json_option
@pass_client()
def show_status(reach: "Reach", key: str, wait_seconds: float | None, watch: bool, as_json: bool) -> None:
    """Show a request's status and timeline."""
    if wait_seconds or watch:
        follow_request(reach, key, wait_seconds or math.inf, watch, as_json)
    print_view(reach.status(key), as_json)


@click.command("events")
@click.argument("thread")
@click.option("--after", metavar="CURSOR", help="Continue after this event, and mark the events up to it as read.")
@click.option("--follow", is_flag=True, help="Wait for more events, and mark the printed ones as read.")
@json_option
@pass_client()
def print_events(reach: "Reach", thread: str, after: str | None, follow: bool, as_json: bool) -> None:
    """Print a thread's events: answers, callbacks and outcomes."""
    while True:
        page = reach.events(thread, after=after, wait=30 if follow else 0)
        for event in page.events:
            print_result(event, as_json, f"{event.cursor}  {event.type:<12} {event.envelope_id or '-'}  {event.data}")
        if not follow:
            return
        after = page.cursor


@click.command("list")
@click.option("--status")
@click.option("--thread", "thread_id")
@click.option("--task", "task_id")
@click.option("--channel")
@click.option("--priority")
@click.option("--agent", "agent_id", help="For operators.")
@limit_option
@cursor_option
@json_option
@pass_client()
def list_requests(reach: "Reach", as_json: bool, **options: Any) -> None:
    """List requests, newest first."""
    page = reach.list(**options)
    lines = (f"{r.accepted_at[:19]}  {r.status:<12} {r.channel or '-':<16} {r.envelope_id}" for r in page.requests)
    print_page(page, as_json, lines)


@click.command("items")
@click.argument("key")
@click.option("--status")
@limit_option
@cursor_option
@json_option
@pass_client()
def list_items(reach: "Reach", key: str, as_json: bool, **options: Any) -> None:
    """List a batch's items, in batch order."""
    page = reach.items(key, **options)
    print_page(page, as_json, map(format_item, page.items))


@click.command("cancel")
@click.argument("key")
@json_option
@pass_client()
def cancel_request(reach: "Reach", key: str, as_json: bool) -> None:
    """Cancel a request, and compensate what can be compensated."""
    print_view(reach.cancel(key), as_json)
