"""The audit log. Each entry is a workflow with an encrypted memo, so writing and reading need no worker."""

import time
import uuid
from dataclasses import dataclass

from temporalio.client import Client, WorkflowExecution

from ..core import names, search_attributes
from ..core.audit_entries import AuditEntry, AuditPage
from ..core.ids import compute_hash, derive_receipt_tag
from ..core.security.encryption import PayloadCipher
from ..core.security.redaction import mask_secrets
from ..core.serialization import convert_to_type
from ..core.views import format_timestamp
from ..stores.temporal.calls import find_workflow, start_workflow_once
from ..stores.temporal.visibility import fetch_execution_page

MAX_DETAIL_LENGTH = 4000
LOOKUP_TIMEOUT_SECONDS = 1.0
ENTRIES_QUERY = f"WorkflowType = '{names.AUDIT_WORKFLOW}'"
_WORKFLOW_ID_PREFIX = "reach:audit:"


def _derive_tags(**fields: str | None) -> list[str]:
    # The visibility index is not encrypted, so it gets hashes. The space keeps them apart from any channel's.
    return [derive_receipt_tag(f"audit {name}", value) for name, value in fields.items() if value]


async def read_entry(execution: WorkflowExecution) -> AuditEntry:
    """Return the entry in the memo of the audit workflow `execution`."""
    return convert_to_type(await execution.memo_value(names.AUDIT_ENTRY_MEMO), AuditEntry)


@dataclass
class AuditLog:
    """An entry says `who` did which `action` to which `target`. Every method raises `Unavailable`."""

    client: Client
    task_queue: str
    cipher: PayloadCipher

    async def record_entry(
        self, who: str, action: str, target: str, detail: str = "", *, dedup_key: object = None
    ) -> None:
        """Store an entry. Call it before acting. Calls with equal arguments and a `dedup_key` store one entry."""
        entry_id = uuid.uuid4().hex if dedup_key is None else compute_hash([who, action, target, dedup_key])
        safe_detail = mask_secrets(detail)[:MAX_DETAIL_LENGTH]
        entry = AuditEntry(entry_id, format_timestamp(time.time()), who, str(action), target, safe_detail)
        await start_workflow_once(
            self.client,
            names.AUDIT_WORKFLOW,
            id=_WORKFLOW_ID_PREFIX + entry_id,
            task_queue=self.task_queue,
            memo={names.AUDIT_ENTRY_MEMO: entry},
            search_attributes={search_attributes.RECEIPT: _derive_tags(who=who, action=entry.action, target=target)},
        )

    async def has_entry(self, who: str, action: str, target: str, *, dedup_key: object) -> bool:
        """Return whether `record_entry` has stored an entry for these arguments. Unlike a list, this never lags."""
        workflow_id = _WORKFLOW_ID_PREFIX + compute_hash([who, action, target, dedup_key])
        return await find_workflow(self.client, workflow_id, LOOKUP_TIMEOUT_SECONDS) is not None

    async def list_entries(
        self,
        who: str | None = None,
        action: str | None = None,
        target: str | None = None,
        limit: int = 100,
        cursor: str | None = None,
    ) -> AuditPage:
        """Return the matching entries, newest first. Raises `InvalidRequest` for an invalid `limit` or `cursor`."""
        conditions = [
            f"{search_attributes.RECEIPT} = '{tag}'" for tag in _derive_tags(who=who, action=action, target=target)
        ]
        query = " AND ".join([ENTRIES_QUERY, *conditions])
        executions, next_cursor = await fetch_execution_page(self.client, self.cipher, query, limit, cursor)
        entries = [await read_entry(execution) for execution in executions]
        return AuditPage(sorted(entries, key=lambda entry: entry.time, reverse=True), next_cursor)
