"""Reads request bodies, with limits on their size, their duration and their total memory."""

import asyncio
from collections import Counter
from typing import Any
from urllib.parse import parse_qsl

from fastapi import Request
from starlette.requests import ClientDisconnect

from ..core.errors import InvalidRequest, TooLarge, Unavailable
from ..core.validation import MAX_ENCODING_OVERHEAD_FACTOR, MAX_REQUEST_BYTES, parse_json
from .auth import ThrottledError

MAX_FORM_FIELD_COUNT = 1000
# The limit is for each caller. All calls without a key share one, so small bodies are exempt.
MAX_IN_FLIGHT_BYTES, SMALL_BODY_BYTES = 100_000_000, 64_000

_in_flight_bytes_by_caller: Counter[object] = Counter()


class BodyTimeoutError(Unavailable):
    """The body did not arrive within `body_timeout`."""

    http_status = 408


class CompressedBodyError(InvalidRequest):
    """The body has a `Content-Encoding`. The gateway never decompresses one."""

    http_status = 415


async def read_body(request: Request, max_bytes: int, overhead_factor: int = 1) -> bytes:
    """Return the body of `request`. Raises `TooLarge`, `CompressedBodyError`, `ThrottledError` or `BodyTimeoutError`.

    The raw body may be `overhead_factor` times `max_bytes`. The caller then checks the decoded size exactly.
    """
    size_error = TooLarge(f"the body is larger than the limit of {max_bytes:,} bytes")
    if (size := request.headers.get("content-length", "")).isdecimal() and float(size) > overhead_factor * max_bytes:
        raise size_error
    if request.headers.get("content-encoding", "").lower() in ("gzip", "deflate", "br", "zstd", "compress"):
        raise CompressedBodyError("the body is compressed; send it uncompressed, with no Content-Encoding")
    body, caller, counted_bytes = bytearray(), getattr(request.state, "caller", None), 0
    timeout_seconds = request.app.state.container.config.body_timeout
    try:
        async with asyncio.timeout(timeout_seconds):
            async for chunk in request.stream():
                body += chunk
                if len(body) > overhead_factor * max_bytes:
                    raise size_error
                if len(body) > SMALL_BODY_BYTES:
                    _in_flight_bytes_by_caller[caller] += len(body) - counted_bytes
                    counted_bytes = len(body)
                    if _in_flight_bytes_by_caller[caller] > MAX_IN_FLIGHT_BYTES:
                        raise ThrottledError(f"the bodies in flight exceed the limit of {MAX_IN_FLIGHT_BYTES:,} bytes")
    except (TimeoutError, ClientDisconnect):
        raise BodyTimeoutError(f"reading the body exceeded the limit of {timeout_seconds:g} s (body_timeout)") from None
    finally:
        _in_flight_bytes_by_caller[caller] -= counted_bytes
    return bytes(body)


async def read_json_object(request: Request, max_bytes: int = MAX_REQUEST_BYTES) -> dict[str, Any]:
    """Return the JSON object in the body. Raises `InvalidRequest` for any other body, and what `read_body` raises."""
    data = parse_json(await read_body(request, max_bytes, MAX_ENCODING_OVERHEAD_FACTOR), "the body", max_bytes)
    if not isinstance(data, dict):
        raise InvalidRequest("the body must be a JSON object")
    return data


async def read_form(request: Request, max_bytes: int, keep_blank_values: bool = False) -> list[tuple[str, str]]:
    """Return the fields of a URL-encoded body. Raises `TooLarge` for too many, and what `read_body` raises."""
    text = (await read_body(request, max_bytes)).decode(errors="replace")
    try:
        return parse_qsl(text, keep_blank_values, max_num_fields=MAX_FORM_FIELD_COUNT)
    except ValueError:
        raise TooLarge(f"the form has more than the limit of {MAX_FORM_FIELD_COUNT:,} fields") from None
