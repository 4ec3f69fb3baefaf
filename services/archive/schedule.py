"""The Temporal schedule that runs the archive."""

from contextlib import suppress
from datetime import timedelta

from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleIntervalSpec,
    ScheduleSpec,
    ScheduleUpdate,
    ScheduleUpdateInput,
)

from ...core import names
from ...core.config.models import Config
from ...core.errors import NotFound
from ...core.ids import ARCHIVE_SCHEDULE_ID
from ...stores.archive.storage import open_storage
from ...stores.temporal.calls import guard_temporal_call

SCHEDULE_TIMEOUT_SECONDS = 60.0


async def sync_archive_schedule(client: Client, config: Config) -> None:
    """Create, update or delete the schedule to match `config.archive`. Raises `ConfigError` or `Unavailable`."""
    handle = client.get_schedule_handle(ARCHIVE_SCHEDULE_ID)
    if not config.archive:
        with suppress(NotFound):
            async with guard_temporal_call("schedule", SCHEDULE_TIMEOUT_SECONDS):
                await handle.delete()
        return
    open_storage(config.archive)  # so that a missing library stops the worker now, and not at the first run
    action = ScheduleActionStartWorkflow(
        names.ARCHIVE_WORKFLOW, id=ARCHIVE_SCHEDULE_ID, task_queue=config.temporal.task_queue
    )
    spec = ScheduleSpec(intervals=[ScheduleIntervalSpec(timedelta(seconds=round(config.archive.every)))])

    def build_update(current: ScheduleUpdateInput) -> ScheduleUpdate:
        # Keeping the state lets an operator's pause survive a deployment.
        return ScheduleUpdate(Schedule(action, spec, state=current.description.schedule.state))

    async with guard_temporal_call("schedule", SCHEDULE_TIMEOUT_SECONDS):
        try:
            await client.create_schedule(handle.id, Schedule(action, spec), trigger_immediately=True)
        except ScheduleAlreadyRunningError:
            await handle.update(build_update)
