import asyncio
import gzip
import socket
import ssl
import time
from contextlib import asynccontextmanager, suppress
from email.utils import formatdate
from functools import partialmethod

import aiohttp
import pytest
import trustme
import uvloop

from agent_reach.channels.classify import classify
from agent_reach.channels.transport import MAX_BODY_BYTES, MAX_WIRE_BYTES, HttpClient, HttpResponse, TransportFault
from agent_reach.core.delivery import Kind
from agent_reach.core.security.redaction import register_secrets
from agent_reach.testing.conformance import reserve_closed_port
from agent_reach.testing.receiver import Answer, MockReceiver

OK_RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"


@pytest.fixture
async def http():
    client = HttpClient([])
    yield client
    await client.close()


@pytest.fixture
def receiver():
    with MockReceiver() as server:
        yield server


@asynccontextmanager
async def run_raw_server(respond, tls_context=None):
    """Call `respond(writer)` for each request. Yield the URL, and a list with the connection of each request."""
    requests, handlers = [], []

    async def handle_connection(reader, writer):
        handlers.append(asyncio.current_task())
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while await reader.readuntil(b"\r\n\r\n"):
                requests.append(writer)
                await respond(writer)
        writer.transport.abort()

    async with await asyncio.start_server(handle_connection, "127.0.0.1", 0, ssl=tls_context) as server:
        yield f"http{'s' if tls_context else ''}://127.0.0.1:{server.sockets[0].getsockname()[1]}/", requests
        for handler in handlers:
            handler.cancel()
        await asyncio.gather(*handlers)


def create_responder(data, should_close=False):
    async def respond(writer):
        writer.write(data)
        if should_close:
            writer.close()

    return respond


async def get_failure(http, url, **options):
    with pytest.raises(TransportFault) as exc_info:
        await http.request("POST", url, **{"timeout": 5} | options)
    return exc_info.value.outcome.kind, exc_info.value.outcome.code


async def test_json_form_and_params_are_encoded(http, receiver):
    await http.request("PUT", receiver.url + "/a?x=1", timeout=5, json={"t": "磁盘"}, params={"y": "a&b"})
    await http.request("POST", receiver.url, timeout=5, form={"t": ["a b", "c&d"]})
    first, second = receiver.calls
    assert (first.method, first.query, first.json) == ("PUT", {"x": "1", "y": "a&b"}, {"t": "磁盘"})
    assert first.headers["content-type"] == "application/json"
    assert (second.body, second.headers["content-type"]) == (b"t=a+b&t=c%26d", "application/x-www-form-urlencoded")


@pytest.mark.parametrize("name", ["User-Agent", "user-agent"])
async def test_request_header_replaces_default_header(http, name):
    request_heads = []

    async def handle_connection(reader, writer):
        request_heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(OK_RESPONSE)
        writer.close()

    async with await asyncio.start_server(handle_connection, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        await http.request("GET", url, timeout=5, headers={name: "shop"})
    header_lines = request_heads[0].lower().splitlines()
    assert [line for line in header_lines if line.startswith(b"user-agent")] == [b"user-agent: shop"]


async def test_cookies_are_not_stored(http, receiver):
    receiver.script(Answer(headers={"Set-Cookie": "session=1"}))
    for _ in range(2):
        await http.request("GET", receiver.url.replace("127.0.0.1", "localhost"), timeout=5)
    assert "cookie" not in receiver.calls[1].headers


async def test_concurrency_is_not_limited_to_100_connections(http, receiver):
    receiver.respond = lambda call: Answer(hang=True)
    responses = asyncio.gather(*(http.request("POST", receiver.url, timeout=20) for _ in range(120)))
    await asyncio.to_thread(receiver.wait_for, 120)
    receiver.release()
    assert {response.status for response in await responses} == {200}


async def test_connection_is_reused(http):
    async with run_raw_server(create_responder(OK_RESPONSE)) as (url, requests):
        for _ in range(3):
            await http.request("GET", url, timeout=5)
    assert len(requests) == 3 and len(set(requests)) < 3


async def test_pooled_connection_closed_by_server_is_not_reused(http):
    async with run_raw_server(create_responder(OK_RESPONSE)) as (url, requests):
        await http.request("POST", url, timeout=5)
        # No await follows, so the event loop has not seen the close when the next request starts.
        requests[0].get_extra_info("socket").shutdown(socket.SHUT_RDWR)
        assert (await http.request("POST", url, timeout=5)).status == 200
    assert len(set(requests)) == 2


async def test_unsolicited_response_on_idle_connection_is_discarded(http):
    async with run_raw_server(create_responder(OK_RESPONSE)) as (url, requests):
        await http.request("POST", url, timeout=5)
        requests[0].write(b"HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n")
        assert (await http.request("POST", url, timeout=5)).status == 200


async def test_response_buffered_on_idle_connection_is_discarded(http):
    async with run_raw_server(create_responder(OK_RESPONSE)) as (url, requests):
        await http.request("POST", url, timeout=5)
        requests[0].write(b"HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n")
        await asyncio.sleep(0.05)  # the event loop reads it, so the socket is no longer readable
        assert (await http.request("POST", url, timeout=5)).status == 200


@pytest.mark.parametrize("method", ["POST", "PUT", "GET"])
async def test_reset_on_reused_connection_is_unknown_without_resending(http, receiver, method):
    receiver.script(200, Answer(reset=True))
    await http.request(method, receiver.url, timeout=5)
    with pytest.raises(TransportFault) as exc_info:
        await http.request(method, receiver.url, timeout=5)
    assert (exc_info.value.outcome.kind, len(receiver.calls)) == (Kind.UNKNOWN, 2)


async def test_non_http_response_is_unknown(http):
    async with run_raw_server(create_responder(b"220 mail ready\r\n\r\n")) as (url, _):
        assert await get_failure(http, url) == (Kind.UNKNOWN, "bad_reply")


async def test_connect_failure_is_retryable_after_earlier_sent_request(http, receiver):
    await http.request("POST", receiver.url, timeout=5)
    with reserve_closed_port() as port:
        assert await get_failure(http, f"http://127.0.0.1:{port}/") == (Kind.RETRY, "connect_failed")


async def test_dns_failure_is_retryable(http, monkeypatch):
    def fail_lookup(*args, **kwargs):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", fail_lookup)
    assert await get_failure(http, "http://gone.test/") == (Kind.RETRY, "dns_failed")


async def test_tls_handshake_timeout_is_retryable(http):
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        url = f"https://127.0.0.1:{silent_server.getsockname()[1]}/"
        assert await get_failure(http, url, timeout=0.1) == (Kind.RETRY, "connect_timeout")


def create_server_context(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context


def trust_authority(monkeypatch, authority):
    """Make connectors that are created from now on trust `authority`."""
    context = ssl.create_default_context()
    authority.configure_trust(context)
    monkeypatch.setattr(aiohttp.TCPConnector, "__init__", partialmethod(aiohttp.TCPConnector.__init__, ssl=context))


async def test_tls_certificate_is_verified(http, monkeypatch):
    authority = trustme.CA()
    async with run_raw_server(create_responder(OK_RESPONSE), create_server_context(authority)) as (url, requests):
        assert await get_failure(http, url) == (Kind.RETRY, "tls_failed")
        assert "not trusted" in await http.reachable(url, 5)
        assert not requests
        await http.close()
        trust_authority(monkeypatch, authority)
        statuses = [(await http.request("POST", url, timeout=5)).status for _ in range(2)]
    assert statuses == [200, 200]


@pytest.mark.filterwarnings("ignore:Sending a large body")
async def test_timeout_aborts_without_flushing_request_body(http):
    body = b"x" * 30_000_000
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        assert await get_failure(http, url, body=body, timeout=1) == (Kind.UNKNOWN, "timeout")
        reader, writer = await asyncio.open_connection(sock=server.accept()[0])
        with suppress(ConnectionResetError):
            assert len(await reader.read()) < len(body)
        writer.close()


@pytest.mark.parametrize("url", ["", "ftp://127.0.0.1/x", "http://", "http://127.0.0.1:99999/", "http://[::1"])
async def test_invalid_url_is_refused(http, url):
    assert await get_failure(http, url) == (Kind.REFUSED, "bad_url")


@pytest.mark.parametrize("headers", [{"a": "b\r\nX-Evil: 1"}, {"a": "b\x00"}, {"a b": "c"}, {"a\n": "c"}])
async def test_invalid_header_is_refused_without_sending(http, receiver, headers):
    assert await get_failure(http, receiver.url, headers=headers) == (Kind.REFUSED, "bad_header")
    assert not receiver.calls


async def test_oversized_body_is_truncated_and_status_is_kept(http):
    async def write_oversized_response(writer):
        writer.write(b"HTTP/1.1 201 Created\r\nTransfer-Encoding: chunked\r\n\r\n")
        for _ in range(10_000):
            writer.write(b"ffff\r\n" + b"x" * 0xFFFF + b"\r\n")
            await writer.drain()

    async with run_raw_server(write_oversized_response) as (url, _):
        response = await http.request("POST", url, timeout=20)
    assert (response.status, len(response.body), response.json()) == (201, MAX_BODY_BYTES, None)


@pytest.mark.parametrize("prefix", [b"", b"Transfer-Encoding: chunked\r\n\r\n0\r\n"], ids=["headers", "trailers"])
async def test_oversized_headers_abort_connection(http, prefix):
    written_chunks = []

    async def write_oversized_response(writer):
        writer.write(b"HTTP/1.1 200 OK\r\n" + prefix)
        for index in range(1000):
            writer.write((b"name: " + b"x" * 1000 + b"\r\n") * 100)
            await writer.drain()
            written_chunks.append(index)

    async with run_raw_server(write_oversized_response) as (url, _):
        with suppress(TransportFault):
            await http.request("POST", url, timeout=5)
    assert 0 < len(written_chunks) < 500


@pytest.mark.parametrize("loop_factory", [asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("uses_tls", [False, True])
def test_size_limit_applies_to_each_response_on_reused_connection(monkeypatch, loop_factory, uses_tls):
    authority = trustme.CA()
    trust_authority(monkeypatch, authority)
    header = b"name: " + b"x" * 992 + b"\r\n"
    header_counts = [MAX_WIRE_BYTES // len(header) + excess for excess in (-1, -1, 1)]

    async def respond(writer):
        writer.write(b"HTTP/1.1 200 OK\r\n" + header * header_counts.pop(0) + b"Content-Length: 2\r\n\r\n{}")

    async def send_requests():
        http = HttpClient()
        async with run_raw_server(respond, create_server_context(authority) if uses_tls else None) as (url, requests):
            assert [(await http.request("POST", url, timeout=20)).status for _ in range(2)] == [200, 200]
            assert await get_failure(http, url, timeout=20) == (Kind.UNKNOWN, "connection_lost")
        await http.close()
        assert len(set(requests)) == 1

    with asyncio.Runner(loop_factory=loop_factory) as runner:
        runner.run(send_requests())


@pytest.mark.parametrize("should_close", [True, False])
async def test_status_is_kept_when_body_is_incomplete_or_stalls(http, should_close):
    async with run_raw_server(create_responder(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{", should_close)) as (
        url,
        _,
    ):
        assert (await http.request("POST", url, timeout=1)).status == 200


async def test_compression_is_neither_requested_nor_decoded(http, receiver):
    compressed_body = gzip.compress(b"0" * 5_000_000)
    receiver.script(Answer(body=compressed_body, headers={"Content-Encoding": "gzip"}))
    assert (await http.request("POST", receiver.url, timeout=5)).body == compressed_body
    assert receiver.calls[0].headers["accept-encoding"] == "identity"


async def test_reachable_connects_without_sending(http, receiver):
    assert await http.reachable(receiver.url, 5) is None
    assert not receiver.calls
    with reserve_closed_port() as port:
        error_message = await http.reachable(f"http://user:hunter2@127.0.0.1:{port}/key-in-path", 5)
    assert error_message == "no connection was made: Connection refused"


@pytest.mark.parametrize("body", [b"", b"<html>", b"\xff", b"[NaN]", b'"\\ud800"', b"[" * 100_000], ids=len)
def test_json_returns_none_for_unstorable_body(body):
    assert HttpResponse(200, {}, body).json() is None


def test_retry_after_parses_seconds_and_dates_and_is_capped():
    def parse_retry_after(value):
        return HttpResponse(429, {"Retry-After": value}, b"").retry_after

    assert [parse_retry_after(value) for value in ("7", "0.5", "9" * 400, formatdate(0))] == [7, 0.5, 86400, 0]
    assert parse_retry_after(formatdate(time.time() + 600, usegmt=True)) == pytest.approx(600, abs=30)
    assert {parse_retry_after(value) for value in ("", "soon", "-1", "nan", "inf")} == {None}


def test_classify_maps_statuses_to_kinds():
    statuses_by_kind = {
        Kind.SENT: [200, 202, 204],
        Kind.THROTTLED: [429],
        Kind.RETRY: [408, 503],
        Kind.REFUSED: [301, 307, 400, 401, 404, 410],
        Kind.UNKNOWN: [101, 500, 502, 504, 999],
    }
    for kind, statuses in statuses_by_kind.items():
        assert {classify(HttpResponse(status, {}, b"")).kind for status in statuses} == {kind}
    assert classify(HttpResponse(500, {}, b""), server_error_kind=Kind.RETRY).kind is Kind.RETRY
    assert classify(HttpResponse(503, {"Retry-After": "9"}, b"")).retry_after == 9


def test_envoy_503_is_unknown_after_upstream_reset():
    body_prefix = b"upstream connect error or disconnect/reset before headers. reset reason: connection "
    assert classify(HttpResponse(503, {}, body_prefix + b"termination")).kind is Kind.UNKNOWN
    assert classify(HttpResponse(503, {}, body_prefix + b"failure")).kind is Kind.RETRY


def test_detail_truncation_leaves_no_partial_secret():
    register_secrets(["half-cut-credential"])
    detail = classify(HttpResponse(400, {}, b"x" * 290 + b"half-cut-credential" + b"y" * 9000)).detail
    assert "half" not in detail and len(detail) < 320
