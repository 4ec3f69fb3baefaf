"""The backend that calls Temporal directly. The gateway also creates one for each authenticated caller."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ...core.batch import parse_batch
from ...core.config.models import ClientConfig
from ...core.errors import AgentKeyRequired, Forbidden, InvalidRequest
from ...core.fields import parse_identifier
from ...core.request import Request, parse_request
from ...core.serialization import to_builtins
from ...core.threads import EventList
from ...core.views import ItemPage, RequestPage, RequestView, SubmitResult
from ...services.request_services import RequestServices
from ...stores.temporal.client import connect_to_temporal, create_payload_cipher


def validate_identifier(value: object, name: str) -> str:
    """Return `value` as an identifier. Raises `InvalidRequest`, naming the parameter `name`, if it is not one."""
    try:
        return parse_identifier(value)
    except ValueError as error:
        raise InvalidRequest(f"{name}: {error}") from None


@dataclass
class LazyRequestServices:
    """Builds the `RequestServices` for `config` on first use, since a Temporal client needs a running event loop."""

    config: ClientConfig
    _services: RequestServices | None = None

    async def get_services(self) -> RequestServices:
        """Return the cached services, creating the Temporal client on the first call."""
        if not self._services:
            client, cipher = await connect_to_temporal(self.config), create_payload_cipher(self.config)
            self._services = RequestServices(client, self.config.temporal.task_queue, cipher)
        return self._services


@dataclass
class TemporalBackend:
    """A `Backend` that acts as the agent `agent_id` or, if that is None, as an operator, who sees all requests."""

    get_services: Callable[[], Awaitable[RequestServices]]
    agent_id: str | None
    name: str  # of the agent or operator
    validate_request: Callable[[Request], Awaitable[None]] | None = None  # raises to reject a single request

    async def submit(self, request: dict[str, Any]) -> SubmitResult:
        """Validate and submit `request`. Raises `Forbidden` for an operator, or for another agent's `agent_id`."""
        if not self.agent_id:
            raise AgentKeyRequired("an operator's key cannot send; use an agent's key")
        if request.get("agent_id") not in (None, "", self.agent_id):
            raise Forbidden(f"agent_id: this key belongs to {self.agent_id!r}; omit agent_id")
        request = request | {"agent_id": self.agent_id}
        if request.get("messages") is not None:
            batch_request, batch = parse_batch(request)
            return await (await self.get_services()).submitter.submit_batch(batch_request, batch)
        request.pop("messages", None)
        parsed_request = parse_request(request)
        if self.validate_request:
            await self.validate_request(parsed_request)
        return await (await self.get_services()).submitter.submit_request(parsed_request)

    async def get_status(self, key: str, wait_seconds: float, until_closed: bool) -> RequestView:
        """Return the request `key` after waiting up to `wait_seconds`. Raises `NotFound`, also for another agent's."""
        queries = (await self.get_services()).queries
        return await queries.get_status(validate_identifier(key, "key"), self.agent_id, wait_seconds, until_closed)

    async def list_requests(self, filters: dict[str, str | None], limit: int, cursor: str | None) -> RequestPage:
        """Return up to `limit` requests that match `filters`, starting at `cursor`. An agent gets only its own."""
        filters = {name: validate_identifier(value, name) if value else None for name, value in filters.items()}
        owner_filter = {"agent_id": self.agent_id} if self.agent_id else {}
        return await (await self.get_services()).index.list_requests(filters | owner_filter, limit, cursor)

    async def list_items(
        self, key: str, status: str | None = None, limit: int = 100, cursor: str | None = None
    ) -> ItemPage:
        """Return up to `limit` items of the batch `key` that have `status`, starting at `cursor`."""
        batches = (await self.get_services()).batches
        return await batches.list_items(validate_identifier(key, "key"), self.agent_id, status, limit, cursor)

    async def cancel(self, key: str) -> RequestView:
        """Cancel the request `key` on behalf of `name`. Raises `NotFound`, also for another agent's request."""
        submitter = (await self.get_services()).submitter
        return await submitter.cancel_request(validate_identifier(key, "key"), self.agent_id, self.name)

    async def read_events(
        self, thread_id: str, after: str | None, wait_seconds: float, owner_agent_id: str | None = None
    ) -> EventList:
        """Return the events of `thread_id` that follow the cursor `after`, waiting up to `wait_seconds` for one.

        An operator must name the thread's agent in `owner_agent_id`, and marks no event as read.
        """
        if not (agent_id := self.agent_id or owner_agent_id):
            raise InvalidRequest(
                "agent_id: is required with an operator's key, because each thread belongs to an agent"
            )
        thread_id, agent_id = validate_identifier(thread_id, "thread_id"), validate_identifier(agent_id, "agent_id")
        threads = (await self.get_services()).threads
        return await threads.read_events(agent_id, thread_id, after, wait_seconds, bool(self.agent_id))

    async def call(self, method: str, *path: str, body: Any = None, **query: Any) -> Any:
        """Serve `GET /v1/reach/{key}/items`. Raises `Forbidden` for any other route, which needs the gateway."""
        match method, path:
            case "GET", ("reach", key, "items"):
                return to_builtins(await self.list_items(key, **query))
        raise Forbidden("this call requires the gateway; use Reach(url, api_key=...)")

    async def close(self) -> None:
        """Do nothing: a Temporal client cannot be closed."""
