"""The interface between the SDK and its transport."""

from typing import Any, Protocol

from ...core.threads import EventList
from ...core.views import RequestPage, RequestView, SubmitResult

# The maximum duration of one long poll. It is below the timeouts of common proxies.
MAX_WAIT_SECONDS = 55.0


class Backend(Protocol):
    """A transport. Each method makes one attempt, and raises a `ReachError` if it fails."""

    async def submit(self, request: dict[str, Any]) -> SubmitResult:
        """Submit `request`, which may be a batch, and return once it is stored."""

    async def get_status(self, key: str, wait_seconds: float, until_closed: bool) -> RequestView:
        """Return the request `key`, waiting up to `wait_seconds` for it to settle or, with `until_closed`, to close."""

    async def list_requests(self, filters: dict[str, str | None], limit: int, cursor: str | None) -> RequestPage:
        """Return up to `limit` requests that match `filters`, starting at `cursor`."""

    async def cancel(self, key: str) -> RequestView:
        """Cancel the request `key`, and return its view."""

    async def read_events(self, thread_id: str, after: str | None, wait_seconds: float) -> EventList:
        """Return the events of `thread_id` that follow the cursor `after`, waiting up to `wait_seconds` for one."""

    async def call(self, method: str, *path: str, body: Any = None, **query: Any) -> Any:
        """Call the HTTP API route `method` `/v1/path` with the JSON `body` and `query`, and return its JSON."""

    async def close(self) -> None:
        """Release the connections."""
