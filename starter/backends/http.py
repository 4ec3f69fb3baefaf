"""The backend that calls the HTTP gateway."""

import asyncio
import io
import json
import sys
from typing import Any
from urllib.parse import quote, urlencode
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.payload import TOO_LARGE_BYTES_BODY
from yarl import URL

from ...core.errors import ConfigError, InvalidRequest, ReachError, Unavailable, create_error
from ...core.serialization import convert_to_type, encode_json
from ...core.threads import EventList
from ...core.validation import parse_web_url, validate_json
from ...core.views import RequestPage, RequestView, SubmitResult

_TIMEOUT_SECONDS = 30.0
# Below the gateway's keep-alive timeout of 5 s, so that no call uses a connection that the gateway is closing.
_KEEP_ALIVE_SECONDS = 4.0


def _get_trace_headers() -> dict[str, str]:
    """Skip the slow import of OpenTelemetry unless the program has loaded it: otherwise there is no span."""
    if "opentelemetry.trace" not in sys.modules:
        return {}
    from ...core.observability.tracing import build_trace_headers

    return build_trace_headers()


def _get_proxy_url(url: URL) -> str | None:
    """Replace aiohttp's `trust_env`, which rereads the environment and `.netrc` on every call."""
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(url.raw_authority):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


class _LoopBoundConnector(aiohttp.TCPConnector):
    def __init__(self) -> None:
        super().__init__(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
        self.loop = asyncio.get_running_loop()

    def __del__(self, _warnings: Any = None) -> None:
        """Neither warn nor close: closing a client is optional, and after a fork the parent owns the connections."""


class HttpBackend:
    """A `Backend` for the gateway at `url`. Raises `ConfigError` if `url` or `api_key` is malformed."""

    def __init__(self, url: str, api_key: str) -> None:
        try:
            gateway_url = URL(parse_web_url(url))
            if gateway_url.user or gateway_url.password:
                raise ValueError("must not contain credentials; pass api_key instead")
        except ValueError as error:
            raise ConfigError(f"the gateway's address {error}") from None
        if not (api_key := api_key.strip()) or not (api_key.isascii() and api_key.isprintable()):
            raise ConfigError("the API key is missing or malformed; pass api_key, or set REACH_API_KEY")
        self._headers = {"authorization": f"Bearer {api_key}", "content-type": "application/json"}
        self._url, self._proxy_url = str(gateway_url).rstrip("/"), _get_proxy_url(gateway_url)
        self._connector: _LoopBoundConnector | None = None

    async def submit(self, request: dict[str, Any]) -> SubmitResult:
        """Check that `request` is JSON within the size limit, and post it to `/v1/reach`."""
        validate_json(request, "the request")
        return convert_to_type(await self.call("POST", "reach", body=request), SubmitResult)

    async def get_status(self, key: str, wait_seconds: float, until_closed: bool) -> RequestView:
        """Long-poll `GET /v1/reach/{key}` for up to `wait_seconds`."""
        until = "closed" if until_closed else None
        return convert_to_type(await self.call("GET", "reach", key, wait=wait_seconds, until=until), RequestView)

    async def list_requests(self, filters: dict[str, str | None], limit: int, cursor: str | None) -> RequestPage:
        """Call `GET /v1/reach` with `filters`, `limit` and `cursor` as the query."""
        return convert_to_type(await self.call("GET", "reach", **filters, limit=limit, cursor=cursor), RequestPage)

    async def cancel(self, key: str) -> RequestView:
        """Call `POST /v1/reach/{key}/cancel`."""
        return convert_to_type(await self.call("POST", "reach", key, "cancel"), RequestView)

    async def read_events(self, thread_id: str, after: str | None, wait_seconds: float) -> EventList:
        """Long-poll `GET /v1/threads/{thread_id}/events` for up to `wait_seconds`."""
        page = await self.call("GET", "threads", thread_id, "events", after=after, wait=wait_seconds)
        return convert_to_type(page, EventList)

    async def call(self, method: str, *path: str, body: Any = None, **query: Any) -> Any:
        """Call `method` `/v1/path`, omitting falsy `query` values, and return the JSON of a 200 response.

        Raises the `ReachError` that an error response names, or `Unavailable` if the gateway is unreachable.
        """
        if any(str(segment) in ("", ".", "..") for segment in path):
            raise InvalidRequest("a key or thread ID cannot be empty, '.' or '..'")
        url = "/".join([self._url, "v1", *(quote(str(segment), safe="") for segment in path)])
        url += "?" + urlencode({name: value for name, value in query.items() if value}, doseq=True)
        data = None if body is None else encode_json(body)
        # A connector belongs to one event loop, and a client can outlive that loop.
        if self._connector is None or self._connector.loop is not asyncio.get_running_loop():
            self._connector = _LoopBoundConnector()
        session = aiohttp.ClientSession(connector=self._connector, connector_owner=False)
        try:
            async with session, session.request(
                method,
                URL(url, encoded=True),
                data=io.BytesIO(data) if data and len(data) > TOO_LARGE_BYTES_BODY else data,
                headers=self._headers | _get_trace_headers(),
                allow_redirects=False,
                proxy=self._proxy_url,
                timeout=aiohttp.ClientTimeout(_TIMEOUT_SECONDS + (query.get("wait") or 0), connect=5),
            ) as response:
                response_body = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(f"cannot reach the gateway at {self._url}: {type(error).__name__}") from None
        try:
            result = json.loads(response_body)
            if response.status == 200:
                return result
            raise create_error(result["error"], result["detail"], result.get("reason"))
        except (ValueError, KeyError, TypeError):
            error_class = Unavailable if response.status >= 500 else ReachError
            raise error_class(f"{self._url} returned HTTP {response.status} without the gateway's JSON body") from None

    async def close(self) -> None:
        """Discard the connection pool, and close it if it belongs to the running event loop."""
        connector, self._connector = self._connector, None
        if connector is not None and connector.loop is asyncio.get_running_loop():
            await connector.close()
