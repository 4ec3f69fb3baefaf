"""Prints the results of commands, as text or as JSON."""

import json
from collections.abc import Iterable
from typing import Any

import click

from ..core.audit_entries import AuditEntry
from ..core.views import Item, RequestView, TimelineEntry


def print_json(value: Any) -> None:
    """Print `value`, which may contain dataclasses, as one line of JSON."""
    from ..core.serialization import to_builtins

    click.echo(json.dumps(to_builtins(value), ensure_ascii=False))


def print_lines(*lines: str) -> None:
    """Print `lines` with non-printable characters escaped, so that untrusted text cannot control the terminal."""
    for line in lines:
        click.echo(line if line.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in line))


def print_result(result: Any, as_json: bool, *lines: str) -> None:
    """Print `result` as JSON if `as_json` is set, and otherwise `lines`."""
    if as_json:
        return print_json(result)
    print_lines(*lines)


def print_page(page: Any, as_json: bool, lines: Iterable[str]) -> None:
    """Print `page` as JSON if `as_json` is set; otherwise print `lines`, and `page.cursor` to standard error."""
    print_result(page, as_json, *lines)
    if page.cursor and not as_json:
        click.echo(f"For the next page, add --cursor {page.cursor}", err=True)


def print_view(view: RequestView, as_json: bool, with_timeline: bool = True) -> None:
    """Print `view` as JSON if `as_json` is set; otherwise print its status, timeline, answer and operator actions."""
    lines = [f"{view.envelope_id}: {view.status}" + (f" ({view.reason})" if view.reason else "")]
    lines += map(format_timeline_entry, view.timeline if with_timeline else [])
    if view.answer is not None:
        lines.append(f"Answer: {json.dumps(view.answer, ensure_ascii=False)}")
    if view.help:
        lines.append(f"An operator can: {', '.join(view.help.actions)}")
    print_result(view, as_json, *lines)


def format_timeline_entry(entry: TimelineEntry) -> str:
    """Return `entry` as an indented line: its time, its event and the details that it has."""
    details = [
        None if entry.step is None else f"step {entry.step}",
        entry.channel,
        entry.attempt and f"attempt {entry.attempt}",
        entry.duration_ms and f"{entry.duration_ms:g} ms",
        entry.detail,
    ]
    return f"  {entry.time[:23]}  {entry.event:<12} {', '.join(str(detail) for detail in details if detail)}"


def format_item(item: Item) -> str:
    """Return the batch item `item` as a line: its key, its status and any detail."""
    return f"{item.envelope_id}: {item.status}" + (f" ({item.detail})" if item.detail else "")


def format_audit_entry(entry: AuditEntry) -> str:
    """Return `entry` as a line: its time, actor, action, target and any detail."""
    detail = f"  ({entry.detail})" if entry.detail else ""
    return f"{entry.time[:19]}  {entry.who:<12} {entry.action:<14} {entry.target}{detail}"
