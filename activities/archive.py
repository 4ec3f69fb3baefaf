"""The archive activity."""

from dataclasses import dataclass

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError

from ..core import names
from ..core.errors import ReachError
from ..core.observability.logs import log_warning
from ..services.archive.archiver import Archiver
from ..services.live_config import LiveConfig


@dataclass
class ArchiveActivities:
    """The activity `archive`."""

    client: Client
    live_config: LiveConfig

    @activity.defn(name=names.ARCHIVE)
    async def archive_records(self) -> dict[str, int]:
        """Copy new records to the archive, and return their counts. Raises `ApplicationError` with the error code."""
        try:
            return await Archiver(self.live_config.config, self.client, activity.heartbeat).run()
        except ReachError as error:
            log_warning("archive_failed", error=str(error))
            raise ApplicationError(str(error), type=error.code) from None
