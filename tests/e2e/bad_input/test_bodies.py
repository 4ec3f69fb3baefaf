"""Bodies that are too large, too deeply nested, too slow or malformed, at every route that reads one."""

import gzip
import json
import socket
from contextlib import ExitStack, contextmanager, suppress
from select import select

import pytest
from support.bad_input import (
    ROUTES,
    assert_memory_growth_under,
    build_auth_header,
    fill_route,
    get_delivery_metadata,
    override_config,
)
from support.helpers import TIMEOUT_SECONDS, http_client, make_unique_id, wait_for_status, wait_until_closed
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from agent_reach import InvalidRequest
from agent_reach.core.signing import build_signed_headers

REQUEST_LIMIT_BYTES, CALLBACK_LIMIT_BYTES = 1_500_000, 256_000
JSON_LIMITS = {
    **dict.fromkeys(("POST /v1/reach", "POST /v1/route", "PUT /v1/rules"), REQUEST_LIMIT_BYTES),
    **dict.fromkeys(("POST /v1/rules/rollback", "POST /v1/rules/reset"), REQUEST_LIMIT_BYTES),
    **dict.fromkeys(("PUT /v1/people/{name}", "PUT /v1/groups/{name}"), REQUEST_LIMIT_BYTES),
    **{route: REQUEST_LIMIT_BYTES for route in ROUTES if "/tools/" in route},
    **dict.fromkeys(("POST /v1/reach/{key}/decision", "POST /v1/decisions"), 64_000),
    "POST /v1/threads/{thread_id}/tokens": 4000,
    "POST /v1/replies/{token}": CALLBACK_LIMIT_BYTES,
    "POST /v1/callbacks/{name}": 10_000_000,
}
FORM_LIMITS = {
    **{route: 1_000_000 for route in ROUTES if route.startswith("POST /console")},
    "POST /console/sign-in": 8000,
    "POST /a/{token}": 128_000,
}
LIMITS = JSON_LIMITS | FORM_LIMITS | {"POST /codec/{direction}": 16_000_000}
ROUTES_WITHOUT_BODY = {
    *("POST /v1/reach/{key}/cancel", "POST /v1/links/reissue"),
    *("POST /v1/agents/{name}/pause", "POST /v1/agents/{name}/resume"),
}
ERRORS_BY_INVALID_JSON = {
    b"[" * 3000: "limit of 64 levels",
    b'{"a":' * 65 + b"1" + b"}" * 65: "limit of 64 levels",
    b'{"a": NaN}': "not JSON",
    b'{"a": -1e999}': "not JSON",
    b'{"a": 1' + b"0" * 5000 + b"}": "limit (4300 digits)",
    b'{"a": "\\ud83d"}': "surrogate",
    b'{"\\udc00": 1}': "surrogate",
    b'{"a": "\xed\xa0\xbd"}': "surrogate",
    b'{"a": "\xff"}': "not valid JSON",
    b'{"a": "\x00"}': "not valid JSON",
    b"": "not valid JSON",
}


@pytest.fixture(scope="module")
def prepare_request(stack, receiver, console):
    """A function that returns the method, path and headers that make a route read its body."""
    key = stack.client().send("Go?", expect={"type": "approval", "approvers": "ada"}).envelope_id
    wait_for_status(stack.client(), key, "waiting")
    urls = {
        "/a/": get_delivery_metadata(receiver, key)["prompt"]["link"],
        "/replies/": get_delivery_metadata(receiver, key)["reply_url"],
    }
    cookies = {"cookie": "; ".join(f"{name}={value}" for name, value in console.cookies.items())}

    def build_request_head(route, body=b""):
        token = next((url.rpartition("/")[2] for part, url in urls.items() if part in route), "")
        caller_name = "bot" if route == "POST /v1/reach" or "/tools/" in route or "/tokens" in route else "ada"
        headers = (
            build_auth_header(stack, caller_name)
            | cookies
            | build_signed_headers(receiver.secrets, make_unique_id(), body)
        )
        return *fill_route(route, key=key, token=token, name="hook", direction="decode"), headers

    return build_request_head


@pytest.fixture
def send_body(stack, prepare_request):
    def send_request(route, body, **extra_headers):
        method, path, headers = prepare_request(route, body)
        return http_client.request(method, stack.url + path, content=body, headers=headers | extra_headers)

    return send_request


@contextmanager
def open_connection(stack):
    with socket.create_connection(("127.0.0.1", int(stack.url.rpartition(":")[2])), TIMEOUT_SECONDS) as connection:
        yield connection


@contextmanager
def start_request(stack, prepare_request, route, **extra_headers):
    """Yield a connection on which the request line and headers for `route` have been sent."""
    method, path, headers = prepare_request(route)
    lines = [f"{name.replace('_', '-')}: {value}" for name, value in (headers | extra_headers).items()]
    with open_connection(stack) as connection:
        connection.sendall("\r\n".join([f"{method} {path} HTTP/1.1", "host: here", *lines, "", ""]).encode())
        yield connection


def read_status_code(connection, expected_message):
    """Read from `connection` until `expected_message` has arrived, and return the HTTP status code."""
    received = b""
    while expected_message.encode() not in received:
        assert (data := connection.recv(65536)), received
        received += data
    return int(received.split()[1])


def send_until_response(connection, chunk):
    """Send `chunk` repeatedly until a response is readable, up to 200 MB."""
    with suppress(ConnectionError):
        for _ in range(200_000_000 // len(chunk)):
            if select([connection], [], [], 0)[0]:
                return
            connection.sendall(chunk)
        pytest.fail("the gateway accepted 200 MB without responding")


def test_body_limits_cover_all_post_and_put_routes():
    assert {route for route in ROUTES if route.startswith(("POST", "PUT"))} == LIMITS.keys() | ROUTES_WITHOUT_BODY


def test_content_length_over_limit_is_rejected_before_body_is_sent(stack, prepare_request):
    for route, limit in LIMITS.items():
        with start_request(stack, prepare_request, route, content_length=10**12) as connection:
            assert read_status_code(connection, f"limit of {limit:,} bytes") == 413, route


def test_oversized_chunked_body_is_rejected_in_bounded_memory(stack, prepare_request):
    with assert_memory_growth_under(stack.gateways[0], 100):
        for route, limit in LIMITS.items():
            with start_request(stack, prepare_request, route, transfer_encoding="chunked") as connection:
                send_until_response(connection, b"10000\r\n" + b" " * 0x10000 + b"\r\n")
                assert read_status_code(connection, f"limit of {limit:,} bytes") == 413, route


def test_body_of_empty_lists_is_rejected_before_parsing(stack, send_body):
    with assert_memory_growth_under(stack.gateways[0], 70):
        for route, size in (("POST /v1/reach", 4_400_000), ("POST /v1/callbacks/{name}", 9_900_000)):
            assert send_body(route, b"[" + b"[]," * (size // 3) + b"0]").status_code == 413
        response = send_body("POST /codec/{direction}", b'{"payloads":[' + b"{}," * 3_000_000 + b"{}]}")
        assert response.status_code == 413 and "30,000 fields" in response.text


def test_compressed_body_is_rejected_without_decompression(send_body):
    compressed = gzip.compress(b" " * 3_000_000)
    for route in LIMITS:
        response = send_body(route, compressed, **{"content-encoding": "gzip"})
        assert response.status_code == 415 and "no Content-Encoding" in response.text, route


def test_invalid_json_is_rejected_with_cause(send_body):
    for route in LIMITS.keys() - FORM_LIMITS.keys():
        for body, expected_message in ERRORS_BY_INVALID_JSON.items():
            response = send_body(route, body)
            assert response.status_code == 400 and expected_message in response.json()["detail"], (route, response.text)
    for body in (b"1", b"[[]]", b'"payloads"', b'{"payloads": [{"data": 1, "metadata": []}]}'):
        assert send_body("POST /codec/{direction}", body).status_code == 400


def test_malformed_forms_cause_no_server_error(send_body, console):
    names = ("action", "comment", "choice", "answer", "key", "draft", "version", "to", "step", "seen")
    for route in FORM_LIMITS.keys() - {"POST /console/sign-out", "POST /console/requests/{key}/cancel"}:
        assert "limit of 1,000 fields" in send_body(route, b"a&" * 2000).text, route
        for value in (b"%00", b"%ED%A0%BD", b"\xff", b"NaN", b"9" * 700, b"[" * 700):
            body = b"&".join([f"csrf={console.csrf}".encode(), *(n.encode() + b"=" + value for n in names)])
            assert send_body(route, body).status_code < 500, route


def test_unusual_valid_json_round_trips(stack, receiver):
    nested = json.loads("[" * 60 + "]" * 60)
    payload = {
        "nul\0": "a\0b",
        "big": 10**400,
        "small": -(2**64),
        "tiny": 5e-324,
        "deep": nested,
        "": "\U0010ffff",
    }
    key = stack.client().send(payload | {"answers": [{"json": payload}]}, expect={"type": "callback"}).envelope_id
    assert http_client.post(get_delivery_metadata(receiver, key)["reply_url"], json=payload).status_code == 200
    view = wait_until_closed(stack.client(), key)
    assert view.response == view.answer == stack.client().events(key).events[0].data == payload


def test_slow_body_gets_408_and_incomplete_request_is_disconnected(stack, prepare_request):
    with override_config(stack, body_timeout="1s"), ExitStack() as exit_stack:
        slow_connections = [
            exit_stack.enter_context(start_request(stack, prepare_request, route, content_length=100))
            for route in LIMITS
        ]
        incomplete_head = exit_stack.enter_context(open_connection(stack))
        incomplete_head.sendall(b"POST /v1/reach HTTP/1.1\r\n")
        with start_request(stack, prepare_request, "POST /v1/reach", content_length=100) as aborted:
            aborted.sendall(b"{")
        for connection in slow_connections:
            assert read_status_code(connection, "limit of 1 s") == 408
        assert incomplete_head.recv(1) == b""
        while slow_connections[0].recv(65536):
            pass


@pytest.mark.parametrize("prefix", [b"GET /", b"GET / HTTP/1.1\r\nname: "], ids=["url", "header"])
def test_oversized_request_head_gets_431(stack, prefix):
    with open_connection(stack) as connection:
        connection.sendall(prefix.ljust(64_000, b"a"))
        assert read_status_code(connection, "limit of 64,000 bytes") == 431


def test_unauthenticated_bodies_share_memory_limit_that_exempts_agents_and_small_callbacks(
    stack, prepare_request, send_body
):
    route, size = "POST /v1/callbacks/{name}", 9_500_000
    with assert_memory_growth_under(stack.gateways[0], 200), ExitStack() as exit_stack:
        connections = [
            exit_stack.enter_context(start_request(stack, prepare_request, route, content_length=size + 1))
            for _ in range(25)
        ]
        for connection in connections:
            connection.sendall(b" " * size)
        rejected = select(connections, [], [], TIMEOUT_SECONDS)[0][0]
        assert read_status_code(rejected, "limit of 100,000,000 bytes") == 429
        assert send_body("POST /v1/replies/{token}", b"1").status_code == 200
        assert stack.client().send("x" * 1_400_000, send_at="2099-01-01T00:00Z").envelope_id


def test_websocket_frame_size_is_limited_despite_compression(stack):
    token = stack.client().call("POST", "threads", make_unique_id(), "tokens", body={"user": "li"})["token"]
    with connect(stack.url.replace("http", "ws") + "/v1/socket") as browser:
        browser.send(json.dumps({"type": "join", "token": token}))
        browser.recv(TIMEOUT_SECONDS)
        for frame, expected_message in (ERRORS_BY_INVALID_JSON | {b" " * 64_001: "limit of 64,000 bytes"}).items():
            browser.send(frame)
            assert expected_message in json.loads(browser.recv(TIMEOUT_SECONDS))["detail"]
        with assert_memory_growth_under(stack.gateways[0], 20), pytest.raises(ConnectionClosed) as closed:
            browser.send(b" " * 40_000_000)
            browser.recv(TIMEOUT_SECONDS)
        assert closed.value.rcvd.code == 1009


def make_addresses(count):
    return [f"{number}@example.com".rjust(1000, "a") for number in range(count)]


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"steps": [{"payload": {}}] * 51}, "at most 50"),
        ({"steps": [{"payload": {}, "retry": [1] * 31}]}, "at most 30"),
        ({"messages": [{"envelope_id": n} for n in range(10_001)]}, "the limit is 10,000"),
        ({"to": make_addresses(101)}, "the limit is 100 recipients"),
        ({"steps": [{"payload": {}, "to": make_addresses(70)}] * 2}, "limit of 128,000 bytes"),
        ({"steps": [{"payload": {}, "to": [*range(11)]}] * 50}, "limit of 500 copies"),
        ({"expect": {"type": "approval", "approvers": ["ada"] * 101}}, "approvers: the limit is 100"),
        ({"expect": {"type": "answer", "choices": ["x" * 201]}}, "200 characters"),
        ({"expect": {"type": "answer", "choices": [*range(21)]}}, "the limit is 20"),
        ({"expect": {"type": "ack", "timeout": 10**400}}, "3650d"),
        ({"callback_url": "https://example.com/" + "x" * 2000}, "limit of 2,000 bytes"),
        ({"expires_at": "9999-12-31T23:59:59.999999Z"}, "the year 2100"),
        ({"thread_id": "t", "sequence": 1.5}, "sequence: must be a whole number"),
        ({"expect": {"type": "approval", "quorum": 1.9}}, "quorum: must be a whole number"),
        ({"x" * 1_000_000: 1}, "unknown key"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_request_over_limit_is_rejected_with_short_message_naming_limit(stack, fields, expected_message):
    with pytest.raises(InvalidRequest, match=expected_message) as error:
        stack.client().submit({"payload": {}} | fields)
    assert len(str(error.value)) < 500
