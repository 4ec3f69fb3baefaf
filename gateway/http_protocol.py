"""Uvicorn's HTTP protocol, with two limits that it lacks: on a request's head, and on its total duration."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from ..core.errors import InvalidRequest, ReachError, TooLarge
from .dependencies import build_error_response

MAX_HEAD_BYTES = 64_000


class BoundedHttpProtocol(HttpToolsProtocol):
    """Rejects a head over `MAX_HEAD_BYTES`, and closes a connection whose request takes twice `body_timeout`."""

    _remaining_head_bytes = MAX_HEAD_BYTES  # counts all but the body, since the parser buffers all of that
    _is_idle = True  # no request is being received
    _close_timer: asyncio.TimerHandle

    def connection_made(self, transport: Any) -> None:
        """Close the connection if it stays unused for the keep-alive timeout, which is longer than a proxy's."""
        super().connection_made(transport)
        self._close_timer = self.loop.call_later(self.timeout_keep_alive, transport.close)

    def data_received(self, data: bytes) -> None:
        """Start the timer for a new request, and pass `data` to the parser in slices that fit the head limit."""
        if self._is_idle:
            self._close_timer.cancel()
            # The route's own timeout expires first, and the client has time to read that response.
            timeout_seconds = 2 * self.config.app.state.container.config.body_timeout  # type: ignore[union-attr]
            self._close_timer, self._is_idle = self.loop.call_later(timeout_seconds, self.transport.close), False
        offset = 0
        while offset < len(data) and not self.transport.is_closing():
            chunk = data[offset : offset + self._remaining_head_bytes]
            offset += len(chunk)
            self._remaining_head_bytes -= len(chunk)
            super().data_received(chunk)
            if not self._remaining_head_bytes and not self.transport.is_closing():
                self._send_error(431, TooLarge(f"the URL and headers exceed the limit of {MAX_HEAD_BYTES:,} bytes"))

    def send_400_response(self, msg: str) -> None:
        """Report a parser error in the API's JSON format."""
        self._send_error(400, InvalidRequest("this is not valid HTTP; check the URL and headers for illegal bytes"))

    def _send_error(self, status_code: int, error: ReachError) -> None:
        response = build_error_response(error)
        headers = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
        self.transport.write(STATUS_LINE[status_code] + headers + b"connection: close\r\n\r\n" + response.body)
        self.transport.close()

    def on_headers_complete(self) -> None:
        """Reset the head limit, which applies to chunk headers and trailers too."""
        self._remaining_head_bytes = MAX_HEAD_BYTES
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        """Reset the head limit, so that `body` does not count against it."""
        self._remaining_head_bytes = MAX_HEAD_BYTES
        super().on_body(body)

    def on_message_complete(self) -> None:
        """Cancel the timer, and reset the head limit for the next request."""
        self._remaining_head_bytes, self._is_idle = MAX_HEAD_BYTES, True
        self._close_timer.cancel()
        super().on_message_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        """Cancel the timer."""
        self._close_timer.cancel()
        super().connection_lost(exc)
