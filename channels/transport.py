"""The HTTP client that all channels share. It tells a request that was not sent from one that may have been."""

import asyncio
import os
import re
import select
import socket
import ssl
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from functools import lru_cache
from json import JSONEncoder
from typing import Any
from urllib.parse import urlencode

import aiohttp
from yarl import URL

from ..core.delivery import Kind, Outcome
from ..core.errors import InvalidRequest
from ..core.validation import DAY_SECONDS, parse_json
from .address_guard import Network, is_address_allowed

MAX_BODY_BYTES = 256_000
MAX_WIRE_BYTES = 8 * MAX_BODY_BYTES  # of a whole response, with its headers and trailers
# A request that races the server's close of an idle connection has an unknown outcome. Servers wait 2 s or more.
KEEP_ALIVE_SECONDS = 1.0

HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
INVALID_HEADER_CHARACTER = re.compile("[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")
# Covers every host that aiohttp connects to without its resolver, `127.0.0.01` included.
# Other numeric forms, such as `127.1` and `2130706433`, go through the resolver.
_IP_LITERAL = re.compile(r":|^(\d{1,3}\.){3}\d{1,3}$")
_DEFAULT_HEADERS = {"Accept-Encoding": "identity", "User-Agent": "agent-reach"}
_FORM_CONTENT_TYPE = "application/x-www-form-urlencoded"
_JSON_ENCODER = JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
_REQUEST_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError)

# The transport that this task's request has acquired. While it is None, no byte can have been sent.
_acquired_transport: ContextVar[asyncio.Transport | None] = ContextVar("acquired_transport")


class TransportFault(Exception):
    """A request got no response. `outcome` says whether it may have been sent, and quotes no URL or header."""

    def __init__(self, kind: Kind, code: str, detail: str) -> None:
        super().__init__(detail)
        self.outcome = Outcome(kind, code, detail)


@dataclass(slots=True)
class HttpResponse:
    """A response with case-insensitive `headers`. `body` is truncated at `MAX_BODY_BYTES`, or by the timeout."""

    status: int
    headers: Mapping[str, str]
    body: bytes

    def json(self) -> Any:
        """Return the parsed body, or None if it is not JSON that can be stored."""
        with suppress(InvalidRequest):
            return parse_json(self.body, "the response") if self.body else None

    @property
    def retry_after(self) -> float | None:
        """The `Retry-After` header in seconds, capped at a day, or None if it is missing or invalid."""
        value = self.headers.get("Retry-After", "").strip()
        with suppress(ValueError, OverflowError):
            if re.fullmatch(r"\d+(\.\d+)?", value):
                return min(float(value), DAY_SECONDS)
            if date := parsedate_tz(value):
                return min(max(mktime_tz(date) - time.time(), 0.0), DAY_SECONDS)
        return None


@dataclass
class _SizeLimitedProtocol:
    """Wraps aiohttp's protocol to abort an oversized response: aiohttp buffers any number of headers and trailers."""

    protocol: Any
    transport: asyncio.Transport
    received_bytes: int = 0

    def data_received(self, data: bytes) -> None:
        self.received_bytes += len(data)
        if self.received_bytes > MAX_WIRE_BYTES:
            self.transport.abort()
        else:
            self.protocol.data_received(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.protocol, name)


class _TrackingConnector(aiohttp.TCPConnector):
    """Skips stale pooled connections, limits the size of responses, and sets `_acquired_transport`."""

    async def connect(self, *args: Any, **kwargs: Any) -> Any:
        while True:
            connection: Any = await super().connect(*args, **kwargs)
            if connection.closed:  # it is a new one, since the pool returns only open connections
                connection.close()
                raise ConnectionResetError
            transport = connection.transport
            protocol = transport.get_protocol()
            if not isinstance(protocol, _SizeLimitedProtocol):  # first use
                transport.set_protocol(_SizeLimitedProtocol(protocol, transport))
            elif protocol.should_close or _is_readable(transport):
                connection.close()
                continue
            else:
                protocol.received_bytes = 0
            _acquired_transport.set(transport)
            return connection


def _is_readable(transport: asyncio.Transport) -> bool:
    """Return whether the server has closed or written to an idle `transport`, before the event loop notices."""
    poller = select.poll()
    poller.register(transport.get_extra_info("socket"), select.POLLIN)
    return bool(poller.poll(0))


class _GuardedResolver(aiohttp.ThreadedResolver):
    """Returns only public and allowed addresses. aiohttp connects to exactly these, so DNS rebinding has no effect."""

    def __init__(self, allowed_networks: list[Network]) -> None:
        super().__init__()
        self._allowed_networks = allowed_networks

    async def resolve(self, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
        records = await super().resolve(*args, **kwargs)
        records = [record for record in records if is_address_allowed(record["host"], self._allowed_networks)]
        if not records:
            raise _create_address_error()
        return records


class HttpClient:
    """Sends each request once: no redirects, cookies, proxies or retries. TLS is verified."""

    def __init__(self, allowed_networks: Iterable[Any] = ()) -> None:
        self._allowed_networks: list[Network] = list(allowed_networks)
        # By `guarded`. The pools are separate, so that a guarded request never reuses an unchecked connection.
        self._sessions: dict[bool, aiohttp.ClientSession] = {}

    async def request(
        self,
        method: str,
        url: str,
        *,
        timeout: float,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        json: Any = None,
        form: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
        guarded: bool = False,
    ) -> HttpResponse:
        """Send a request with `body`, `json` or `form`. Raises `TransportFault` without a status in `timeout` seconds.

        Set `guarded` for a `url` that an agent supplied: it may reach only public addresses and `allowed_networks`.
        """
        # A session would copy its default headers twice for each request. Names match case-insensitively in aiohttp.
        headers = {**_DEFAULT_HEADERS, **(headers or {})}
        if INVALID_HEADER_CHARACTER.search("".join(headers.values())) or not _are_header_names(*headers):
            raise TransportFault(Kind.REFUSED, "bad_header", "a header contains a line break or control character")
        payload = _encode_body(body, json, form)
        _acquired_transport.set(None)
        response, received = None, bytearray()
        try:
            parsed_url = _parse_url(url)
            host = parsed_url.raw_host or ""
            if guarded and _IP_LITERAL.search(host) and not is_address_allowed(host, self._allowed_networks):
                raise _create_address_error()
            async with asyncio.timeout(timeout):
                response = await self._get_session(guarded).request(
                    method, parsed_url, params=params, headers=headers, data=payload, allow_redirects=False
                )
                while not response.content.at_eof() and len(received) < MAX_BODY_BYTES:
                    received += await response.content.read(MAX_BODY_BYTES - len(received))
        except _REQUEST_ERRORS as error:
            if response is None:
                create_error = _create_unknown_error if _acquired_transport.get() else _create_unsent_error
                raise create_error(error) from None
        finally:
            if response is None and (transport := _acquired_transport.get()):
                transport.abort()  # close() would flush the rest of the request
            elif response and not response.closed:  # a body read to its end has returned the connection to the pool
                response.close()
        return HttpResponse(response.status, response.headers, bytes(received))

    async def reachable(self, url: str, timeout: float) -> str | None:
        """Connect to `url`, with TLS for https, and send nothing. Return the error message, or None on success."""
        try:
            async with _TrackingConnector() as connector, asyncio.timeout(timeout):
                request = aiohttp.ClientRequest("GET", _parse_url(url))
                (await connector.connect(request, [], aiohttp.ClientTimeout())).close()
        except _REQUEST_ERRORS as error:
            return _create_unsent_error(error).outcome.detail
        return None

    async def close(self) -> None:
        """Close all pooled connections."""
        while self._sessions:
            await self._sessions.popitem()[1].close()

    def _get_session(self, guarded: bool) -> aiohttp.ClientSession:
        if guarded not in self._sessions:
            resolver = _GuardedResolver(self._allowed_networks) if guarded else None
            self._sessions[guarded] = aiohttp.ClientSession(
                connector=_TrackingConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS, resolver=resolver),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(),
                auto_decompress=False,  # aiohttp would decompress without a size limit
            )
        return self._sessions[guarded]


@lru_cache(maxsize=256)
def _parse_url(url: str) -> URL:
    parsed_url = URL(url)
    if parsed_url.scheme not in ("http", "https"):
        raise ValueError
    return parsed_url


@lru_cache(maxsize=256)
def _are_header_names(*names: str) -> bool:
    return all(map(HEADER_NAME.fullmatch, names))


def _encode_body(body: bytes | None, json: Any, form: Mapping[str, Any] | None) -> aiohttp.Payload | None:
    try:
        if json is not None:
            return aiohttp.JsonPayload(json, dumps=_JSON_ENCODER.encode)
        if form is not None:
            return aiohttp.BytesPayload(urlencode(form, doseq=True).encode(), content_type=_FORM_CONTENT_TYPE)
        return None if body is None else aiohttp.BytesPayload(body)
    except (TypeError, ValueError):
        raise TransportFault(Kind.REFUSED, "bad_body", "the body contains a value that is not JSON") from None


def describe_connect_error(error: BaseException) -> tuple[str, str]:
    """Return an outcome code and detail for a connection `error`, whose own message can quote a URL."""
    while error.__cause__:
        error = error.__cause__
    if isinstance(error, ssl.SSLCertVerificationError):
        return "tls_failed", f"the server's certificate is not trusted: {error.verify_message}"
    if isinstance(error, ssl.SSLError):
        return "tls_failed", f"the TLS handshake failed: {error.reason}"
    if isinstance(error, socket.gaierror):
        return "dns_failed", f"the host name was not resolved: {error.strerror}"
    if isinstance(error, TimeoutError | asyncio.CancelledError):
        return "connect_timeout", "no connection was made in time"
    errno = getattr(error, "errno", None)
    return "connect_failed", f"no connection was made: {os.strerror(errno) if errno else 'it was closed'}"


def _create_address_error() -> TransportFault:
    detail = "the URL resolves to an address that is not public; an operator can add it to allowed_networks"
    return TransportFault(Kind.REFUSED, "address_not_allowed", detail)


def _create_unsent_error(error: Exception) -> TransportFault:
    if isinstance(error, OSError | aiohttp.ClientConnectionError):
        return TransportFault(Kind.RETRY, *describe_connect_error(error))
    detail = "the URL must be http:// or https:// with a valid host, and no credentials if Authorization is set"
    return TransportFault(Kind.REFUSED, "bad_url", detail)


def _create_unknown_error(error: Exception) -> TransportFault:
    if isinstance(error, TimeoutError):
        return TransportFault(
            Kind.UNKNOWN, "timeout", "the request was sent, and no response arrived before the timeout"
        )
    if isinstance(error, OSError | aiohttp.ClientConnectionError):
        return TransportFault(Kind.UNKNOWN, "connection_lost", "the connection closed before a response arrived")
    return TransportFault(Kind.UNKNOWN, "bad_reply", "the request was sent, and the response was not valid HTTP")
