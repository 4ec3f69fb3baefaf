"""Combines a burst of messages into one. Items arrive as signals from workflows, which Temporal sends once."""

import asyncio
from contextlib import suppress
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ChildWorkflowError, FailureError

from ..core import names
from ..core.digests import DigestItem, DigestResult, DigestState, SummarySubmission
from ..core.serialization import encode_json, parse_signal_argument
from ..core.status import Status
from ..core.validation import MINUTE_SECONDS
from .scheduler import WorkflowScheduler, is_past_deadline

MAX_SUMMARY_ITEMS, MAX_SUMMARY_BYTES = 200, 300_000
CONTINUE_AS_NEW_HISTORY_LENGTH = 1000


async def _signal_result(item: DigestItem, delivered: bool, detail: str) -> None:
    # The signal fails if the item's workflow was terminated.
    with suppress(FailureError):
        handle = workflow.get_external_workflow_handle(item.envelope.envelope_id)
        await handle.signal(names.DIGEST_RESULT, DigestResult(item.delivery_id, delivered, detail))


def _select_summary_items(items: list[DigestItem]) -> list[DigestItem]:
    """Return the first of `items` that fit into one summary, and at least one."""
    size_bytes = 0
    for index, item in enumerate(items):
        if (size_bytes := size_bytes + len(encode_json(item))) > MAX_SUMMARY_BYTES or index == MAX_SUMMARY_ITEMS:
            return items[: max(index, 1)]
    return [*items]


@workflow.defn(name=names.DIGEST_WORKFLOW)
class DigestWorkflow:
    """Collects the items for one agent, channel and recipient."""

    def __init__(self) -> None:
        self._signals: list[tuple[str, DigestItem]] = []

    @workflow.signal(name=names.JOIN_DIGEST)
    def handle_join(self, *args: Any) -> None:
        """Queue a `DigestItem` to add."""
        if item := parse_signal_argument(args, DigestItem):
            self._signals.append((names.JOIN_DIGEST, item))

    @workflow.signal(name=names.LEAVE_DIGEST)
    def handle_leave(self, *args: Any) -> None:
        """Queue a `DigestItem` to withdraw."""
        if item := parse_signal_argument(args, DigestItem):
            self._signals.append((names.LEAVE_DIGEST, item))

    @workflow.run
    async def run(self, state: DigestState) -> None:
        """Start a summary whenever the items of `state` are due or fill one. Close after a minute with no item."""
        scheduler = WorkflowScheduler()
        while (
            await scheduler.wait_until(lambda: self._signals, state.due_at or workflow.time() + MINUTE_SECONDS)
            or state.items
        ):
            while self._signals:
                await self._apply_signal(state, *self._signals.pop(0))
            while state.items and (is_past_deadline(state.due_at) or _select_summary_items(state.items) != state.items):
                await self._start_summary(state)
            if not state.items:
                state.due_at = None
            if not self._signals and workflow.info().get_current_history_length() > CONTINUE_AS_NEW_HISTORY_LENGTH:
                workflow.continue_as_new(state)

    async def _apply_signal(self, state: DigestState, name: str, item: DigestItem) -> None:
        other_items = [other for other in state.items if other.delivery_id != item.delivery_id]
        is_member = len(other_items) < len(state.items)
        if name == names.JOIN_DIGEST and not is_member and item.delivery_id not in state.removed_delivery_ids:
            state.items.append(item)
            state.due_at = state.due_at or workflow.time() + (item.target.digest_window_seconds or 0)
        elif name == names.LEAVE_DIGEST and is_member:
            state.items = other_items
            await _signal_result(item, False, "withdrawn from its digest")

    async def _start_summary(self, state: DigestState) -> None:
        items = _select_summary_items(state.items)
        del state.items[: len(items)]
        state.removed_delivery_ids += [item.delivery_id for item in items]
        del state.removed_delivery_ids[: -2 * MAX_SUMMARY_ITEMS]
        await workflow.start_child_workflow(
            names.SUMMARY_WORKFLOW,
            DigestState(items),
            id=f"{workflow.info().workflow_id}:{workflow.uuid4().hex}",
            parent_close_policy=workflow.ParentClosePolicy.ABANDON,
        )


@workflow.defn(name=names.SUMMARY_WORKFLOW)
class SummaryWorkflow:
    """Sends one summary of a digest."""

    @workflow.run
    async def run(self, state: DigestState) -> None:
        """Send the items of `state` as one request, and signal its outcome to the request of each item."""
        summary = await WorkflowScheduler().execute_local_activity(names.WRITE_SUMMARY, state, SummarySubmission)
        key = summary.submission.request["envelope_id"]
        try:
            view = await workflow.execute_child_workflow(
                names.REQUEST_WORKFLOW,
                summary.submission,
                id=key,
                memo={names.OWNER_MEMO: summary.owner},
                search_attributes=summary.search_attributes,
            )
            status = view["status"]
        except ChildWorkflowError:
            status = Status.DROPPED
        detail = f"its summary {key}, of {len(state.items)}, is {status}"
        await asyncio.gather(*(_signal_result(item, status == Status.DELIVERED, detail) for item in state.items))
