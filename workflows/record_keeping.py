"""The workflows of the audit log, the archive and the health check. Temporal's retention spares open workflows."""

from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy

from ..core import names


@workflow.defn(name=names.AUDIT_WORKFLOW)
class AuditWorkflow:
    """Holds one audit entry in its memo."""

    def __init__(self) -> None:
        self._is_archived = False

    @workflow.run
    async def run(self) -> None:
        """Stay open until the archive contains the entry."""
        await workflow.wait_condition(lambda: self._is_archived)

    @workflow.signal(name=names.ARCHIVED)
    def handle_archived(self, *args: Any) -> None:
        """Let the workflow close."""
        self._is_archived = True


@workflow.defn(name=names.RESTORED_KEY_WORKFLOW)
class RestoredKeyWorkflow:
    """Occupies the key of an archived request, so that a resubmission is still deduplicated."""

    def __init__(self) -> None:
        self._view: Any = None

    @workflow.run
    async def run(self, archived: dict[str, Any]) -> None:
        """Hold the `archived` record, and never close."""
        self._view = archived["view"]
        await workflow.wait_condition(lambda: False)

    @workflow.query(name=names.STATUS_QUERY)
    def get_status(self) -> Any:
        """Return the archived request's final view."""
        return self._view


@workflow.defn(name=names.ARCHIVE_WORKFLOW)
class ArchiveWorkflow:
    """One run of the archive schedule. If it fails, the next run does its work too."""

    @workflow.run
    async def run(self) -> Any:
        """Run the `archive` activity, and return its record counts."""
        return await workflow.execute_activity(
            names.ARCHIVE,
            start_to_close_timeout=timedelta(hours=12),
            heartbeat_timeout=timedelta(minutes=5),
            retry_policy=RetryPolicy(initial_interval=timedelta(seconds=5), maximum_attempts=4),
        )


@workflow.defn(name=names.PROBE_WORKFLOW)
class ProbeWorkflow:
    """The target of the worker health check. Only a live worker can answer its query, and a query stores nothing."""

    @workflow.run
    async def run(self) -> None:
        """Close at once."""

    @workflow.query(name=names.STATUS_QUERY)
    def get_status(self) -> bool:
        """Return True, which proves that a worker is running."""
        return True
