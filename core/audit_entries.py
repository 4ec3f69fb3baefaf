"""The entries of the audit log. Memos and archives store the field names, which must never change."""

from dataclasses import dataclass


@dataclass
class AuditEntry:
    """An entry of the audit log: `who` did `action` to `target` at `time`."""

    id: str
    time: str
    who: str
    action: str
    target: str
    detail: str = ""


@dataclass
class AuditPage:
    """One page of audit entries, newest first."""

    entries: list[AuditEntry]
    cursor: str | None = None  # set if there is another page
