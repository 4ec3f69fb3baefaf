"""Every route with every type of credential, and the rate limits on invalid keys and on calls."""

import json
from dataclasses import replace

import httpx
import pytest
from support.bad_input import (
    ROUTES,
    build_auth_header,
    fill_route,
    get_delivery_metadata,
    make_forwarded_header,
    override_config,
)
from support.helpers import (
    TIMEOUT_SECONDS,
    http_client,
    make_unique_id,
    post_callback,
    wait_for_status,
    wait_until_closed,
)
from websockets.sync.client import connect

from agent_reach import RateLimited
from agent_reach.core.security.tokens import LinkClaims, ReplyClaims, TokenCodec
from agent_reach.core.signing import new_secret
from agent_reach.gateway.routes.websocket_session import SocketClaims

TOOL_ROUTES = [f"POST /v1/tools/{tool}" for tool in ("notify", "ask", "request_approval", "check_request")]
ROUTES_BY_CREDENTIAL = {
    "any key": [
        *("POST /v1/reach", "GET /v1/reach", "POST /v1/route", *TOOL_ROUTES),
        *("GET /v1/threads/{thread_id}/events", "POST /v1/threads/{thread_id}/tokens"),
    ],
    "owner": ["GET /v1/reach/{key}", "GET /v1/reach/{key}/items", "POST /v1/reach/{key}/cancel"],
    "operator": [
        *("POST /v1/reach/{key}/decision", "POST /v1/decisions", "GET /v1/audit", "POST /v1/links/reissue"),
        *("GET /v1/rules", "PUT /v1/rules", "GET /v1/rules/versions"),
        *("POST /v1/rules/rollback", "POST /v1/rules/reset", "GET /v1/channels", "GET /v1/directory"),
        *("GET /v1/agents", "POST /v1/agents/{name}/pause", "POST /v1/agents/{name}/resume"),
        *("PUT /v1/people/{name}", "DELETE /v1/people/{name}"),
        *("PUT /v1/groups/{name}", "DELETE /v1/groups/{name}"),
    ],
    "signature": ["POST /v1/callbacks/{name}", "GET /v1/callbacks/{name}"],
    "token": ["POST /v1/replies/{token}", "GET /a/{token}", "HEAD /a/{token}", "POST /a/{token}"],
    "socket token": ["GET /v1/socket"],
    "session": [
        *(f"GET /console{page}" for page in ("", "/audit", "/find", "/requests", "/queue", "/rules")),
        *("GET /console/requests/{key}", "GET /console/threads/{agent_id}/{thread_id}"),
        *(f"POST /console/requests/{{key}}{suffix}" for suffix in ("", "/decision", "/cancel")),
        *("POST /console/threads/{agent_id}/{thread_id}", "POST /console/agents/{name}/{action}"),
        *("POST /console/rules", "POST /console/rules/roll-back", "POST /console/sign-out"),
    ],
    "sign-in": ["POST /console/sign-in", "POST /codec/{direction}"],
    "none": [
        *("GET /", "GET /console/", "GET /console/sign-in", "OPTIONS /codec/{direction}", "GET /live/thread"),
        *("GET /openapi.json", "GET /openapi-flat.json", "GET /healthz", "GET /metrics"),
        "GET /static/{path}",
    ],
}
KEY = "matrix"
PATH_VALUES = {"key": KEY, "thread_id": KEY, "agent_id": "bot", "action": "pause", "direction": "decode"}
CONFIDENTIAL_TEXT = "what only its agent may read"


@pytest.fixture(scope="module")
def waiting_request(stack):
    stack.client().send(CONFIDENTIAL_TEXT, key=KEY, thread_id=KEY, expect={"type": "approval", "approvers": "ada"})
    return wait_for_status(stack.client(), KEY, "waiting")


@pytest.fixture
def call_route(stack, waiting_request):
    """A function that calls a route. The waiting request must neither appear in a response, nor change."""

    def send_request(route, headers=None, values=None, **options):
        method, path = fill_route(route, **PATH_VALUES | (values or {}))
        options = options or {"json": {}}
        response = http_client.request(
            method, stack.url + path, headers=make_forwarded_header() | (headers or {}), **options
        )
        assert CONFIDENTIAL_TEXT not in response.text
        return response

    yield send_request
    assert stack.client().status(KEY).status == "waiting"


def test_credential_matrix_lists_every_route_once():
    assert sorted(route for routes in ROUTES_BY_CREDENTIAL.values() for route in routes) == sorted(ROUTES)


@pytest.mark.parametrize("credential", ["any key", "owner", "operator"])
def test_api_requires_authorized_key_and_ignores_session(stack, console, call_route, credential):
    session = {"cookie": "; ".join(f"{name}={value}" for name, value in console.cookies.items())}
    for route in ROUTES_BY_CREDENTIAL[credential]:
        for headers in (None, {"authorization": "Bearer not-a-key"}, session):
            assert call_route(route, headers).status_code == 401, route
        if credential == "operator":
            assert call_route(route, build_auth_header(stack)).status_code == 403, route
        if credential == "owner":
            assert call_route(route, build_auth_header(stack, "other")).status_code == 404, route


def test_other_agent_cannot_read_request_by_list_thread_or_tool(stack, receiver, call_route):
    assert (
        http_client.post(get_delivery_metadata(receiver, KEY)["reply_url"], json=CONFIDENTIAL_TEXT).status_code == 200
    )
    assert stack.client().events(KEY, wait=30).events
    other_headers, filters = build_auth_header(stack, "other"), {"agent_id": "bot", "thread_id": KEY}
    assert call_route("GET /v1/reach", other_headers, params=filters).json()["requests"] == []
    assert call_route("GET /v1/threads/{thread_id}/events", other_headers, params=filters).json()["events"] == []
    tool_arguments = {"text": "Hi", "conversation_id": KEY, "turn": 1}
    notification = call_route("POST /v1/tools/notify", build_auth_header(stack), json=tool_arguments)
    handle = {"handle": notification.json()["handle"]}
    checks = [
        call_route("POST /v1/tools/check_request", headers, json=handle)
        for headers in (build_auth_header(stack), other_headers)
    ]
    assert [check.status_code for check in checks] == [200, 404]
    for route in ("POST /v1/reach", "POST /v1/route"):
        body = filters | {"envelope_id": make_unique_id(), "payload": {}}
        assert call_route(route, other_headers, json=body).status_code == 403


def test_callback_requires_channel_signature_and_ignores_keys(stack, call_route):
    body = {"thread_id": KEY}
    for route in ROUTES_BY_CREDENTIAL["signature"]:
        for headers in (None, build_auth_header(stack), build_auth_header(stack, "ada")):
            assert call_route(route, headers, {"name": "hook"}, json=body).status_code == 401
    assert post_callback(stack, "hook", [new_secret()], body).status_code == 401


def test_token_must_be_authentic_unexpired_and_match_type_and_request(stack, receiver, waiting_request, call_route):
    tokens, wrong_key_codec = TokenCodec(stack.config["link_keys"]), TokenCodec(stack.config["payload_keys"])
    link, reply = LinkClaims(KEY, "ada", waiting_request.open_question.round), ReplyClaims("bot", KEY, KEY, "hook", 0)
    expired_key = stack.client().send("Too late", expect={"type": "approval", "timeout": "1ms"}).envelope_id
    assert wait_until_closed(stack.client(), expired_key).status == "expired"
    expired_link = LinkClaims(expired_key, "ada", stack.client().status(expired_key).steps[0].question.round)
    for route in ROUTES_BY_CREDENTIAL["token"]:
        claims, other_type = (reply, link) if "replies" in route else (link, reply)
        expected_errors = {
            "x": 401,
            stack.get_key("ada"): 401,
            wrong_key_codec.encode(claims): 401,
            tokens.encode(other_type): 401,
        }
        expected_errors[tokens.encode(replace(claims, envelope_id="gone"))] = 410
        if claims is link:
            expected_errors |= {
                tokens.encode(replace(link, envelope_id=expired_key)): 410,
                tokens.encode(expired_link): 410,
            }
        body = {"json": {}} if claims is reply else {"data": {"action": "approve"}}
        for token, status in expected_errors.items():
            response = call_route(route, build_auth_header(stack, "ada"), {"token": token}, **body)
            assert response.status_code == status, route


def test_websocket_requires_unexpired_socket_token(stack):
    tokens, expired_claims = TokenCodec(stack.config["link_keys"]), SocketClaims("web", "bot", KEY, "li", 1)
    expected_errors = {stack.get_key(): "unauthorized", tokens.encode(LinkClaims(KEY, "ada", "1")): "unauthorized"}
    for token, error in (expected_errors | {tokens.encode(expired_claims): "expired"}).items():
        with connect(stack.url.replace("http", "ws") + "/v1/socket") as socket:
            socket.send(json.dumps({"type": "join", "token": token}))
            assert json.loads(socket.recv(TIMEOUT_SECONDS))["error"] == error


def test_console_requires_session_and_forms_require_csrf_token(stack, console, call_route):
    for route in ROUTES_BY_CREDENTIAL["session"]:
        for headers in (None, build_auth_header(stack), build_auth_header(stack, "ada")):
            assert call_route(route, headers).headers["location"].startswith("/console/sign-in"), route
        if route.startswith("POST"):
            path, other_origin = fill_route(route, **PATH_VALUES)[1], {"sec-fetch-site": "cross-site"}
            assert console.post(path, data={"csrf": "stale"}).status_code == 403, route
            assert console.post(path, data={"csrf": console.csrf}, headers=other_origin).status_code == 403


def sign_in(stack, key, headers):
    with httpx.Client(base_url=stack.url, headers=headers, verify=False) as client:
        token = next(iter(client.get("/console/sign-in").cookies.values()))
        return client.post("/console/sign-in", data={"csrf": token, "key": key})


def test_only_operator_can_sign_in_or_decode(stack, call_route):
    assert sign_in(stack, stack.get_key(), make_forwarded_header()).status_code == 401
    assert call_route("POST /console/sign-in", data={"key": stack.get_key("ada")}).status_code == 403
    for headers, status in ((None, 401), (build_auth_header(stack), 401), (build_auth_header(stack, "ada"), 200)):
        assert call_route("POST /codec/{direction}", headers).status_code == status


def test_public_routes_need_no_credential(call_route):
    for route in ROUTES_BY_CREDENTIAL["none"]:
        assert call_route(route, values={"path": "link.css"}).status_code in (200, 204, 303), route


def test_invalid_key_limit_is_shared_by_endpoints_and_never_blocks_valid_keys(stack):
    forwarded_header = make_forwarded_header()

    def call_endpoints(key):
        headers = forwarded_header | {"authorization": f"Bearer {key}"}
        yield http_client.get(f"{stack.url}/v1/reach", headers=headers)
        yield http_client.post(f"{stack.url}/codec/decode", json={}, headers=headers)
        yield sign_in(stack, key, forwarded_header)

    rejections = [response for _ in range(5) for response in call_endpoints(make_unique_id("guess"))]
    assert [response.status_code for response in rejections] == [401] * 10 + [429] * 5
    assert "10 in 5 minutes" in rejections[-3].text and rejections[-3].headers["retry-after"] == "300"
    assert [response.status_code for response in call_endpoints(stack.get_key("ada"))] == [200, 200, 303]
    assert (
        http_client.get(f"{stack.url}/v1/reach", headers=forwarded_header | build_auth_header(stack)).status_code == 200
    )
    other_address = make_forwarded_header() | {"authorization": "Bearer guess"}
    assert http_client.get(f"{stack.url}/v1/reach", headers=other_address).status_code == 401


def test_calls_over_call_rate_get_429_without_affecting_other_callers(stack, receiver, console, waiting_request):
    reach, key = stack.client(), make_unique_id()
    sent_key = stack.client().send("Reply to me", thread_id=key).wait(TIMEOUT_SECONDS).envelope_id
    reply_url, link = (
        get_delivery_metadata(receiver, sent_key)["reply_url"],
        get_delivery_metadata(receiver, KEY)["prompt"]["link"],
    )
    senders = [
        lambda: http_client.get(f"{stack.url}/v1/reach", headers=build_auth_header(stack)),
        lambda: http_client.post(reply_url, json=1),
        lambda: http_client.get(link),
        lambda: post_callback(stack, "hook", receiver.secrets, {"thread_id": key}),
        lambda: console.get("/console/audit"),
    ]
    with override_config(stack, call_rate="3/d"):
        for _ in range(5):
            assert post_callback(stack, "hook", [new_secret()], {"thread_id": key}).status_code == 401
        for send_call in senders:
            responses = [send_call() for _ in range(4)]
            assert [response.status_code for response in responses[:2]] == [200, 200]
            assert responses[-1].status_code == 429 and "limit of 3 in 86400 s" in responses[-1].text
        assert 0 < int(senders[0]().headers["retry-after"]) <= 86400 / 3
        with pytest.raises(RateLimited, match="call_rate"):
            reach.send("Refused", key=key)
        assert stack.client("other").send("Goes", key=key).duplicate is False
    assert [send_call().status_code for send_call in senders] == [200] * len(senders)
