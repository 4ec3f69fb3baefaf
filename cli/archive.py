"""`agent-reach archive`. Its subcommands access Temporal and the archive directly, and need no worker."""

import getpass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from ..core import names, search_attributes
from ..core.audit_entries import AuditEntry
from ..core.errors import NotFound
from ..core.views import RequestView
from .options import config_option, json_option, run_with_asyncio
from .output import format_audit_entry, print_json, print_result, print_view


def _assume_utc(context: click.Context, option: click.Parameter, day: datetime | None) -> datetime | None:
    return day.replace(tzinfo=UTC) if day else None


_DATE = click.DateTime(["%Y-%m-%d"])
_since_option = click.option("--since", type=_DATE, callback=_assume_utc, help="Closed on or after this day (UTC).")
_until_option = click.option("--until", type=_DATE, callback=_assume_utc, help="Closed before this day (UTC).")


@click.group("archive")
def archive_group() -> None:
    """Archive closed requests, read them, and restore their keys."""


@archive_group.command("run")
@config_option
@json_option
@run_with_asyncio
async def run_archiver(config_path: Path, as_json: bool) -> None:
    """Archive all that is not archived yet. It is safe to run concurrently with the schedule."""
    from ..core.config_file import load_config
    from ..services.archive.archiver import Archiver
    from ..stores.archive.records import AUDIT_COLLECTION, REQUEST_COLLECTION
    from ..stores.temporal.client import connect_to_temporal

    config = load_config(config_path)
    counts = await Archiver(config, await connect_to_temporal(config)).run()
    print_result(
        counts,
        as_json,
        f"Archived. New requests: {counts[REQUEST_COLLECTION]}; new audit entries: {counts[AUDIT_COLLECTION]}",
    )


@archive_group.command("restore")
@click.argument("keys", nargs=-1)
@_since_option
@_until_option
@config_option
@json_option
@run_with_asyncio
async def restore_keys(config_path: Path, keys: tuple[str, ...], as_json: bool, **date_range: Any) -> None:
    """Restore archived keys to Temporal permanently: all of them, or KEYS. Sends nothing."""
    from ..core.config_file import load_config
    from ..services.archive.restorer import KeyRestorer, list_archived_keys
    from ..services.container import Container
    from ..stores.archive.records import REQUEST_COLLECTION, Archive

    config = load_config(config_path)
    archive, missing_keys = Archive(config), set(keys)
    container = await Container.open(config)
    restorer = KeyRestorer(container.client, config.temporal.task_queue)
    try:
        bounds = ", ".join(f"{name} {day:%Y-%m-%d}" for name, day in date_range.items() if day)
        detail = f"keys: {', '.join(keys) or 'all'} {bounds}".strip()
        await container.audit.record_entry(f"shell:{getpass.getuser()}", "restore", "archive", detail)
        for record in archive.iterate_records(REQUEST_COLLECTION, **date_range):
            if keys and record.key not in keys and record.type != names.BATCH_WORKFLOW:
                continue
            archived_keys = list_archived_keys(record, archive.decode_content(record))
            selected_keys = [entry for entry in archived_keys if not keys or {entry.key, record.key} & {*keys}]
            missing_keys -= {entry.key for entry in selected_keys}
            await restorer.restore_keys(selected_keys)
    finally:
        await container.close()
    if missing_keys:
        raise NotFound(f"the archive has no request {', '.join(map(repr, sorted(missing_keys)))}")
    counts = dict(restorer.counts)
    print_result(counts, as_json, f"Keys restored: {counts['restored']}; already in use: {counts['skipped']}")


@archive_group.command("show")
@click.argument("key", required=False)
@click.option("--audit", "show_audit", is_flag=True, help="Show audit entries; with KEY, those of that request.")
@_since_option
@_until_option
@config_option
@json_option
def show_records(config_path: Path, key: str | None, show_audit: bool, as_json: bool, **date_range: Any) -> None:
    """List the archived requests, or show the one with KEY. --json prints a line for each."""
    from ..core.config_file import load_config
    from ..core.serialization import convert_to_type
    from ..stores.archive.records import AUDIT_COLLECTION, REQUEST_COLLECTION, Archive

    archive = Archive(load_config(config_path))
    records = archive.iterate_records(AUDIT_COLLECTION if show_audit else REQUEST_COLLECTION, **date_range)
    if show_audit:
        for record in records:
            entry = convert_to_type(archive.decode_content(record), AuditEntry)
            if key in (None, entry.target):
                print_result(entry, as_json, format_audit_entry(entry))
    elif key:
        if not (match := next((record for record in records if record.key == key), None)):
            raise NotFound(f"the archive has no request {key!r}")
        content = archive.decode_content(match)
        print_json(content) if as_json else print_view(convert_to_type(content["view"], RequestView), as_json)
    else:
        for record in records:
            status = "".join(record.index.get(search_attributes.STATUS, []))
            row = {"envelope_id": record.key, "status": status, "closed_at": record.time}
            print_result(row, as_json, f"{record.time[:19]}  {status:<12} {record.key}")
