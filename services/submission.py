"""Starts the workflow of a request or a batch, once for each key, and cancels one."""

import logging
from contextlib import suppress
from dataclasses import dataclass

from temporalio.client import Client

from ..core import names, search_attributes
from ..core.batch import Batch, BatchItems
from ..core.concurrency import run_concurrently
from ..core.delivery import Kind
from ..core.errors import KeyReused, NotFound
from ..core.ids import compute_hash, encode_canonical_json
from ..core.observability.logs import log_event
from ..core.observability.metrics import SUBMITS
from ..core.observability.tracing import get_current_traceparent, start_span
from ..core.plan import Ownership, Submission
from ..core.request import Request
from ..core.security.encryption import PayloadCipher
from ..core.status import Status
from ..core.threads import QueueEntry, ThreadUpdate
from ..core.views import RequestView, SubmitResult
from ..stores.temporal.calls import signal_request, start_workflow_once
from ..stores.temporal.threads import ThreadStore
from .batch_queries import BatchQueries
from .request_queries import RequestQueries

_logger = logging.getLogger(__name__)


@dataclass
class BatchHandover:
    """Marks a request as a batch's item that gets its own workflow."""

    batch_run_id: str
    outcome_unknown_since: float | None = None


@dataclass
class Submitter:
    """A submission raises `KeyReused` if its key has other content or another agent, and `Unavailable`."""

    client: Client
    task_queue: str
    cipher: PayloadCipher
    threads: ThreadStore
    queries: RequestQueries
    batches: BatchQueries

    async def submit_request(
        self, request: Request, resend_of: str | None = None, handover: BatchHandover | None = None
    ) -> SubmitResult:
        """Store `request`, and fix its position in its thread. `resend_of` is the key that it sends again."""
        key, stored = request.envelope_id, request.to_stored_dict()
        with start_span("submit", key=key, agent=request.agent_id):
            unknown_since = handover.outcome_unknown_since if handover else None
            submission = Submission(stored, resend_of, unknown_since, get_current_traceparent())
            run_id, is_duplicate = await self._start_workflow(names.REQUEST_WORKFLOW, request, submission, stored)
            if run_id and request.is_ordered and request.thread_id and not (request.send_at or resend_of):
                entry = QueueEntry(key, run_id, task_id=request.task_id, sequence=request.sequence)
                entry.batch_run_id = handover.batch_run_id if handover else None
                await self.threads.signal_thread(ThreadUpdate(request.agent_id, request.thread_id, entry))
        # An agent's own process seldom logs this, and the fingerprint reads the whole payload.
        if _logger.isEnabledFor(logging.INFO):
            fingerprint = self.cipher.compute_fingerprint(encode_canonical_json(request.payload))
            outcome = "deduplicated" if is_duplicate else "accepted"
            log_event("submit", key=key, agent=request.agent_id, outcome=outcome, fingerprint=fingerprint)
        return SubmitResult(key, is_duplicate)

    async def submit_batch(self, header: Request, batch: Batch) -> SubmitResult:
        """Store `batch`, whose own fields are `header`, and reserve a position in each thread of its items."""
        key, agent_id = header.envelope_id, header.agent_id
        with start_span("submit", key=key, agent=agent_id):
            batch.traceparent, content = get_current_traceparent(), [batch.request, batch.messages]
            run_id, is_duplicate = await self._start_workflow(names.BATCH_WORKFLOW, header, batch, content)
            if run_id:
                # For a duplicate, only the threads whose last item has no workflow yet need the placeholder.
                last_keys = {
                    thread_id: BatchItems(batch).get_key(indexes[-1]) for thread_id, indexes in batch.threads.items()
                }
                started = (
                    await self.batches.find_item_workflows(agent_id, [*last_keys.values()]) if is_duplicate else {}
                )
                placeholder = QueueEntry(key, run_id, batch_run_id=run_id)
                updates = [
                    ThreadUpdate(agent_id, thread_id, placeholder)
                    for thread_id, last_key in last_keys.items()
                    if last_key not in started
                ]
                await run_concurrently(updates, self.threads.signal_thread)
        outcome = "deduplicated" if is_duplicate else "accepted"
        log_event("submit", key=key, agent=agent_id, outcome=outcome, items=len(batch.messages))
        return SubmitResult(key, is_duplicate)

    async def cancel_request(self, key: str, agent_id: str | None, cancelled_by: str) -> RequestView:
        """Cancel the request `key` if it is open, and return its view. Raises `NotFound` if `agent_id` has none."""
        await self.queries.get_record(key, agent_id)
        with suppress(NotFound):
            await signal_request(self.client, key, names.CANCEL, cancelled_by)
        return await self.queries.get_status(key, agent_id, wait=1, until_closed=True)

    async def _start_workflow(
        self, workflow: str, request: Request, argument: object, content: object
    ) -> tuple[str | None, bool]:
        """Return the run ID, if that run may still lack its entry in a thread, and whether the key is a duplicate."""
        key, agent_id = request.envelope_id, request.agent_id
        owner = Ownership(
            agent_id, compute_hash(content), request.thread_id, request.callback_url, get_current_traceparent()
        )
        if item := await self.queries.items.find_by_key(key, agent_id):
            _validate_duplicate(key, owner, compute_hash(item.request.to_stored_dict()))
            if item.ledger_record.state == Kind.SENT:
                return None, True
        attributes = {
            search_attributes.STATUS: Status.PENDING.value,
            search_attributes.AGENT: agent_id,
            search_attributes.THREAD: request.thread_id,
            search_attributes.TASK: request.task_id,
            search_attributes.PRIORITY: request.priority,
        }
        encoded_attributes = {
            name: [search_attributes.encode_search_value(value)] for name, value in attributes.items() if value
        }
        if run_id := await start_workflow_once(
            self.client,
            workflow,
            argument,
            id=key,
            task_queue=self.task_queue,
            memo={names.OWNER_MEMO: owner},
            search_attributes=encoded_attributes,
        ):
            SUBMITS.add(outcome="accepted")
            return run_id, False
        original = None
        with suppress(NotFound):
            original = await self.queries.get_workflow_record(key, agent_id)
        _validate_duplicate(key, owner, original.owner.content_hash if original else None)
        SUBMITS.add(outcome="deduplicated")
        if original and not original.closed_at and (original.is_batch or original.summary.status is Status.PENDING):
            return original.run_id, True
        return None, True


def _validate_duplicate(key: str, owner: Ownership, original_content_hash: str | None) -> None:
    if original_content_hash != owner.content_hash:
        log_event("submit", key=key, agent=owner.agent_id, outcome="key_reused")
        SUBMITS.add(outcome="key_reused")
        raise KeyReused(f"the key {key!r} is taken by another request; use a new key for new content")
