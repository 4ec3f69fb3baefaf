"""The workflow that stores the operators' changes, and wakes the requests of a resumed agent."""

from datetime import timedelta
from typing import Any

from temporalio import workflow

from ..core import names
from ..core.control_state import ControlChange, ControlState, apply_change
from ..core.serialization import convert_to_type, parse_signal_argument
from ..core.validation import DAY_SECONDS
from .scheduler import RETRY_FOREVER, WorkflowScheduler, is_past_deadline

# Every process reads the whole history of the current run, so a run is kept short.
CONTINUE_AS_NEW_CHANGE_COUNT = 50


@workflow.defn(name=names.CONTROL_WORKFLOW)
class ControlWorkflow:
    """Never closes. A daily continue-as-new encrypts the state with the current payload key, so old keys can go."""

    def __init__(self) -> None:
        self._changes: list[ControlChange] = []

    @workflow.signal(name=names.CONTROL_CHANGE)
    def handle_change(self, *args: Any) -> None:
        """Queue a `ControlChange`."""
        if change := parse_signal_argument(args, ControlChange):
            self._changes.append(change)

    @workflow.run
    async def run(self, stored: Any = None) -> None:
        """Apply changes to the `stored` state until it is time to continue-as-new."""
        state = convert_to_type(stored, ControlState) if stored else ControlState()
        scheduler, continue_at, change_count = WorkflowScheduler(), workflow.time() + DAY_SECONDS, 0
        while self._changes or not (is_past_deadline(continue_at) or change_count >= CONTINUE_AS_NEW_CHANGE_COUNT):
            await scheduler.wait_until(lambda: self._changes, continue_at)
            changes, self._changes = self._changes, []
            for change in changes:
                state, change_count = apply_change(state, change), change_count + 1
            if agent_ids := sorted({change.name for change in changes if change.kind == "resume"}):
                await workflow.execute_activity(
                    names.WAKE_HELD_REQUESTS,
                    agent_ids,
                    start_to_close_timeout=timedelta(minutes=5),
                    retry_policy=RETRY_FOREVER,
                )
        workflow.continue_as_new(args=[state] if state.revision else [])
