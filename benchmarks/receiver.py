"""A low-overhead loopback receiver for HTTP, SMTP and UDP: `python receiver.py HTTP_PORT SMTP_PORT`.

It records when each distinct message arrives. `GET /arrivals?count=N` blocks until at least N are recorded, then
returns and clears them.
"""

import asyncio
import json
import sys
import time

import httptools
import uvloop

RESPONSE_TEMPLATE = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s"
EMPTY_RESPONSE = RESPONSE_TEMPLATE % (2, b"{}")
SMTP_COMMAND_TERMINATOR, SMTP_DATA_TERMINATOR = b"\r\n", b"\r\n.\r\n"


class ArrivalLog:
    def __init__(self) -> None:
        self._arrivals: dict[bytes, tuple[float, bytes]] = {}
        self._expected_count = 0
        self._waiter: asyncio.Transport | None = None

    def record_arrival(self, dedup_key: bytes, body: bytes = b"") -> None:
        self._arrivals.setdefault(dedup_key, (time.monotonic(), body))
        self._respond_if_complete()

    def register_waiter(self, waiter: asyncio.Transport, expected_count: int) -> None:
        self._waiter, self._expected_count = waiter, expected_count
        self._respond_if_complete()

    def _respond_if_complete(self) -> None:
        if self._waiter and len(self._arrivals) >= self._expected_count:
            content = json.dumps([(arrived_at, body.decode()) for arrived_at, body in self._arrivals.values()]).encode()
            self._waiter.write(RESPONSE_TEMPLATE % (len(content), content))
            self._arrivals, self._waiter = {}, None


arrival_log = ArrivalLog()


class HttpReceiverProtocol(asyncio.Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport, self._parser = transport, httptools.HttpRequestParser(self)
        self._url = self._webhook_id = self._body = b""

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if name == b"webhook-id":
            self._webhook_id = value

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        if self._url.startswith(b"/arrivals?count="):
            arrival_log.register_waiter(self._transport, int(self._url.partition(b"=")[2]))
        else:
            self._transport.write(EMPTY_RESPONSE)
            arrival_log.record_arrival(self._webhook_id, self._body)
        self._url = self._webhook_id = self._body = b""


class SmtpReceiverProtocol(asyncio.Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport, self._buffer, self._terminator = transport, b"", SMTP_COMMAND_TERMINATOR
        transport.write(b"220 receiver\r\n")

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        while self._terminator in self._buffer:
            frame, _, self._buffer = self._buffer.partition(self._terminator)
            response = b"250 ok\r\n"
            if self._terminator == SMTP_DATA_TERMINATOR:
                arrival_log.record_arrival(frame)
                self._terminator = SMTP_COMMAND_TERMINATOR
            elif frame.upper() == b"DATA":
                response, self._terminator = b"354 send data\r\n", SMTP_DATA_TERMINATOR
            elif frame.upper() == b"QUIT":
                response = b"221 bye\r\n"
            self._transport.write(response)


class UdpReceiverProtocol(asyncio.DatagramProtocol):
    def datagram_received(self, data: bytes, address: object) -> None:
        arrival_log.record_arrival(data)


async def run_servers(http_port: int, smtp_port: int) -> None:
    loop = asyncio.get_running_loop()
    await loop.create_server(HttpReceiverProtocol, "127.0.0.1", http_port, backlog=1024)
    await loop.create_server(SmtpReceiverProtocol, "127.0.0.1", smtp_port, backlog=1024)
    await loop.create_datagram_endpoint(UdpReceiverProtocol, ("127.0.0.1", http_port))
    print("ready", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.install()
    asyncio.run(run_servers(*map(int, sys.argv[1:])))
