"""Notifies the operators of escalated requests, with one notice for all that accumulated since the previous one."""

from typing import Any

from temporalio import workflow

from ..core import names
from ..core.escalation import EscalationItem, EscalationNotice
from ..core.serialization import parse_signal_argument
from .scheduler import WorkflowScheduler

FIRST_NOTICE_DELAY_SECONDS = 1.0
MAX_EXAMPLES, MAX_LABELS = 10, 20
CONTINUE_AS_NEW_HISTORY_LENGTH = 2000


@workflow.defn(name=names.ESCALATION_WORKFLOW)
class EscalationWorkflow:
    """The one workflow that all escalations are signalled to."""

    def __init__(self) -> None:
        self._items: list[EscalationItem] = []

    @workflow.signal(name=names.ESCALATION_ITEM)
    def handle_item(self, *args: Any) -> None:
        """Queue an `EscalationItem` for the next notice."""
        if item := parse_signal_argument(args, EscalationItem):
            self._items.append(item)

    @workflow.run
    async def run(self, notice: EscalationNotice) -> None:
        """Send `notice` and its successors at growing intervals. Close after an interval with no escalation."""
        scheduler = WorkflowScheduler()
        notice.due_at = notice.due_at or workflow.time() + FIRST_NOTICE_DELAY_SECONDS
        while True:
            await scheduler.wait_until(self._is_history_long, notice.due_at)
            self._drain_items(notice)
            if self._is_history_long():
                workflow.continue_as_new(notice)
            if not notice.counts:
                return
            notice.id = f"{workflow.info().run_id}:{notice.number}"
            interval_seconds = await scheduler.execute_local_activity(names.SEND_NOTICE, notice, float)
            notice = EscalationNotice(number=notice.number + 1, due_at=workflow.time() + interval_seconds)

    def _is_history_long(self) -> bool:
        return workflow.info().get_current_history_length() > CONTINUE_AS_NEW_HISTORY_LENGTH

    def _drain_items(self, notice: EscalationNotice) -> None:
        for item in self._items:
            label = f"{item.status} on {item.channel or 'no channel'}"
            if label not in notice.counts and len(notice.counts) >= MAX_LABELS:
                label = "elsewhere"
            notice.counts[label] = notice.counts.get(label, 0) + 1
        notice.examples = [*notice.examples, *self._items][:MAX_EXAMPLES]
        self._items.clear()
