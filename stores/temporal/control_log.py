"""The control workflow's state, which each process reads from that workflow's history and keeps current."""

import asyncio
from contextlib import suppress

from temporalio.client import Client
from temporalio.exceptions import WorkflowAlreadyStartedError

from ...core import names
from ...core.control_state import CONTROL_WORKFLOW_ID, ControlChange, ControlState, apply_change
from ...core.errors import NotFound, ReachError
from ...core.observability.logs import log_exception
from ...core.serialization import convert_to_type, parse_signal_argument
from .calls import CALL_TIMEOUT_SECONDS, guard_temporal_call, signal_with_retry


class ControlLog:
    """`state` is the latest `ControlState` that this process has read. Reading it needs no worker."""

    def __init__(self, client: Client, task_queue: str) -> None:
        self._client = client
        self._task_queue = task_queue
        self._position = (0, 0)  # the run's start time and the revision, so that a slow read cannot revert `state`
        self._is_loaded = False
        self.state = ControlState()

    async def ensure_loaded(self) -> None:
        """Read `state` unless that has been done. Raises `Unavailable`, because an unread state could hide a pause."""
        if not self._is_loaded:
            await self.refresh_state()

    async def refresh_state(self) -> ControlState:
        """Read and return the current state. Raises `Unavailable`."""
        with suppress(NotFound):
            while await self._read_history(wait_for_events=False):
                pass
        self._is_loaded = True
        return self.state

    async def append_change(self, change: ControlChange) -> bool:
        """Signal `change`, and return whether it took effect. Call `refresh_state` first. Raises `Unavailable`."""
        await self._start_workflow(change)
        return change.id in (await self.refresh_state()).applied_change_ids

    async def watch_changes(self) -> None:
        """Keep `state` current, and the control workflow running, until cancelled."""
        while True:
            try:
                await self.refresh_state()
                with suppress(WorkflowAlreadyStartedError):
                    await self._start_workflow()
                while await self._read_history(wait_for_events=True):
                    pass
            except Exception as error:
                # Retry after any error, because a process that stopped watching would miss the next pause.
                if not isinstance(error, ReachError):
                    log_exception("control_not_read")
                await asyncio.sleep(0.5)

    async def _start_workflow(self, change: ControlChange | None = None) -> None:
        """Start the workflow, and signal `change` if given. Passing `state` restores it after a termination."""
        async with guard_temporal_call("namespace"):
            await signal_with_retry(
                self._client.start_workflow,
                names.CONTROL_WORKFLOW,
                args=[self.state] if self.state.revision else [],
                id=CONTROL_WORKFLOW_ID,
                task_queue=self._task_queue,
                start_signal=names.CONTROL_CHANGE if change else None,
                start_signal_args=[change] if change else [],
            )

    async def _read_history(self, wait_for_events: bool) -> bool:
        """Apply the history of the latest run to `state`. Return whether that run has continued-as-new."""
        decode, state, started_at_ns = self._client.data_converter.decode, ControlState(), 0
        handle = self._client.get_workflow_handle(CONTROL_WORKFLOW_ID)
        async with guard_temporal_call("control record", None if wait_for_events else CALL_TIMEOUT_SECONDS):
            async for event in handle.fetch_history_events(wait_new_event=wait_for_events):
                signal = event.workflow_execution_signaled_event_attributes
                if event.HasField("workflow_execution_started_event_attributes"):
                    started_at_ns = event.event_time.ToNanoseconds()
                    if payloads := event.workflow_execution_started_event_attributes.input.payloads:
                        state = convert_to_type((await decode(payloads))[0], ControlState)
                elif signal.signal_name == names.CONTROL_CHANGE:
                    if change := parse_signal_argument(tuple(await decode(signal.input.payloads)), ControlChange):
                        state = apply_change(state, change)
                elif event.HasField("workflow_execution_continued_as_new_event_attributes"):
                    return True
                if (started_at_ns, state.revision) > self._position:
                    self._position, self.state = (started_at_ns, state.revision), state
        return False
