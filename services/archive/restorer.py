"""Restores archived keys, each as a workflow that never closes, so that late duplicates are still deduplicated."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from temporalio.client import Client
from temporalio.common import WorkflowIDReusePolicy

from ...core import names, search_attributes
from ...core.batch import Batch, BatchItems, ItemGroup
from ...core.concurrency import run_concurrently
from ...core.ids import RESERVED_PREFIX, compute_hash
from ...core.plan import Ownership
from ...core.serialization import convert_to_type, to_builtins
from ...core.status import Status
from ...core.views import RequestView
from ...stores.archive.records import ArchiveRecord
from ...stores.temporal.calls import find_workflow, start_workflow_once
from .archiver import TIMEOUT_SECONDS


class ArchivedKey(NamedTuple):
    """A `key` in the archive, the `record` that contains it, and the `content` to restore under it."""

    key: str
    record: ArchiveRecord
    content: dict[str, Any]


def list_archived_keys(record: ArchiveRecord, content: dict[str, Any]) -> Iterator[ArchivedKey]:
    """Yield the key of `record`, whose decoded content is `content`, and for a batch, those delivered in bulk."""
    if record.key.startswith(RESERVED_PREFIX) or not content["owner"]:
        return
    yield ArchivedKey(record.key, record, content)
    if record.type == names.BATCH_WORKFLOW:
        items = BatchItems(Batch(content["request"], content["messages"]))
        for group in convert_to_type(content["view"]["groups"], list[ItemGroup]):
            for index in group.items if group.status is Status.DELIVERED and not group.has_workflow else ():
                item = items[index]
                key, stored = item.envelope_id, item.to_stored_dict()
                owner = Ownership(item.agent_id, compute_hash(stored), item.thread_id, item.callback_url)
                view = RequestView(key, group.status, item.agent_id, channel=group.channel, closed=True)
                view.accepted_at, view.reason = content["view"]["accepted_at"], f"sent in the batch {record.key}"
                yield ArchivedKey(key, record, to_builtins({"request": stored, "view": view, "owner": owner}))


class KeyRestorer:
    """`counts` says how many keys it has `restored`, and how many it has `skipped` because they were taken."""

    def __init__(self, client: Client, task_queue: str) -> None:
        self._client = client
        self._task_queue = task_queue
        self.counts = Counter(restored=0, skipped=0)

    async def restore_keys(self, archived_keys: list[ArchivedKey]) -> None:
        """Restore each of `archived_keys`, and update `counts`. Raises `Unavailable`."""

        async def restore_and_count(archived_key: ArchivedKey) -> None:
            outcome = "restored" if await self._restore_key(*archived_key) else "skipped"
            self.counts[outcome] += 1

        await run_concurrently(archived_keys, restore_and_count)

    async def _restore_key(self, key: str, record: ArchiveRecord, content: dict[str, Any]) -> bool:
        """Return False if `key` is already restored, or belongs to a later request."""
        if existing := await find_workflow(self._client, key, TIMEOUT_SECONDS):
            # A request would lose its key when retention ends. A batch is kept, because it can list its items.
            is_same_request = existing.run_id == record.run_id and record.type == names.REQUEST_WORKFLOW
            is_released_key = existing.workflow_type == names.RESTORED_KEY_WORKFLOW and existing.close_time
            if not (is_same_request or is_released_key):
                return False
        reuse_policy = WorkflowIDReusePolicy.ALLOW_DUPLICATE if existing else WorkflowIDReusePolicy.REJECT_DUPLICATE
        owner, status = content["owner"], content["view"]["status"]
        run_id = await start_workflow_once(
            self._client,
            names.RESTORED_KEY_WORKFLOW,
            {name: value for name, value in content.items() if name != "owner"},
            timeout=TIMEOUT_SECONDS,
            id=key,
            task_queue=self._task_queue,
            id_reuse_policy=reuse_policy,
            memo={names.OWNER_MEMO: owner, names.CLOSED_AT_MEMO: datetime.fromisoformat(record.time).timestamp()},
            search_attributes={search_attributes.STATUS: [status], search_attributes.AGENT: [owner["agent_id"]]},
        )
        return run_id is not None
