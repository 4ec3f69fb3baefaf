"""Unusual and invalid keys and thread IDs, in the API, the SDK, callbacks, the console and the CLI."""

import html
import json
import re
from urllib.parse import quote

import pytest
from support.bad_input import build_auth_header, get_delivery_metadata
from support.helpers import (
    TIMEOUT_SECONDS,
    http_client,
    map_in_parallel,
    post_callback,
    wait_for_events,
    wait_for_status,
    wait_until_closed,
)
from websockets.sync.client import connect

from agent_reach import InvalidRequest
from agent_reach.testing.waiting import wait_until

UNUSUAL_IDENTIFIERS = [
    "/a//b/cancel/",
    "../../v1.2/./...",
    "two  words + more",
    """it's \\ "quoted" OR '1'='1""",
    "50%2F%25?x=1&y#z%",
    "订单 🧾 👩‍👩‍👧",
    "-<b>{{ x }}</b>;_*",
    "长" * 84,
]
ERRORS_BY_INVALID_IDENTIFIER = {
    ".": "'.' or '..'",
    "..": "'.' or '..'",
    " a": "space",
    "a\nb": "control",
    "a\0b": "control",
    "长" * 86: "255 bytes",
}


def extract_links(response):
    assert response.status_code == 200
    return [html.unescape(url) for url in re.findall(r'(?:href|action)="(.*?)"', response.text)]


@pytest.mark.parametrize("identifier", UNUSUAL_IDENTIFIERS)
def test_unusual_identifier_works_in_every_interface(stack, receiver, console, identifier):
    reach, direct, segment = stack.client(), stack.get_direct_client(), quote(identifier, safe="")
    question = {"thread_id": identifier, "task_id": identifier, "expect": {"type": "approval", "approvers": "ada"}}
    assert not reach.send("Go?", key=identifier, **question).duplicate
    assert direct.send("Go?", key=identifier, **question).duplicate
    headers = build_auth_header(stack) | {"idempotency-key": identifier.encode()}
    repeat = http_client.post(f"{stack.url}/v1/reach", json=question | {"payload": {"text": "Go?"}}, headers=headers)
    assert (repeat.json()["envelope_id"], repeat.json()["duplicate"]) == (identifier, True)
    wait_for_status(direct, identifier, "waiting")

    metadata = get_delivery_metadata(receiver, identifier)
    assert metadata["thread_id"] == metadata["task_id"] == identifier
    assert http_client.post(metadata["reply_url"], json="by URL").status_code == 200
    for field in ("thread_id", "envelope_id"):
        assert post_callback(stack, "hook", receiver.secrets, {field: identifier, "data": field}).status_code == 200
    for client in (reach, direct):
        rows = wait_until(
            lambda client=client: client.list(thread_id=identifier, task_id=identifier).requests, TIMEOUT_SECONDS
        )
        assert [(row.envelope_id, row.thread_id, row.task_id) for row in rows] == [(identifier, identifier, identifier)]
        events = [(event.thread_id, event.data) for event in wait_for_events(client, identifier, 3)]
        assert events == [(identifier, "by URL"), (identifier, "thread_id"), (identifier, "envelope_id")]

    page_path, thread_path = f"/console/requests/{segment}", f"/console/threads/bot/{segment}"
    assert console.get("/console/find", params={"q": identifier}).headers["location"] == page_path
    assert {page_path, thread_path} <= {
        *extract_links(console.get("/console/requests", params={"thread_id": identifier}))
    }
    assert f"{page_path}/decision" in extract_links(console.get(page_path))
    assert identifier in html.unescape(console.get(thread_path).text)

    token = reach.call("POST", "threads", identifier, "tokens", body={"user": identifier})["token"]
    with connect(stack.url.replace("http", "ws") + "/v1/socket") as browser:
        browser.send(json.dumps({"type": "join", "token": token}))
        assert json.loads(browser.recv(TIMEOUT_SECONDS))["thread_id"] == identifier

    approved = http_client.post(metadata["prompt"]["link"], data={"action": "approve"}, follow_redirects=True)
    assert approved.status_code == 200 and wait_until_closed(reach, identifier).status == "approved"
    assert reach.cancel(identifier).status == "approved"
    wait_until(lambda: stack.client("ada").call("GET", "audit", target=identifier)["entries"], TIMEOUT_SECONDS)


def test_unusual_identifiers_work_in_batch_and_items(stack):
    reach, key = stack.client(), "batch " + UNUSUAL_IDENTIFIERS[4]
    items = [
        {"envelope_id": f"{n}{identifier}", "thread_id": identifier if n else None}
        for identifier in UNUSUAL_IDENTIFIERS
        for n in (0, 1)
    ]
    assert reach.send_many(items, key=key, payload={}).wait(TIMEOUT_SECONDS).items == {"delivered": len(items)}
    keys = [item["envelope_id"] for item in items]
    assert [item.envelope_id for item in reach.items(key).items] == keys
    assert {reach.status(item_key).status for item_key in keys} == {"delivered"}


def test_unusual_identifier_works_in_cli(stack):
    identifier = " ".join(UNUSUAL_IDENTIFIERS[6::-1])
    sent = stack.run_cli(
        "send", "--key", identifier, "--thread", identifier, "--payload", '{"answers": [400]}', "--json"
    )
    assert json.loads(sent.stdout)["envelope_id"] == identifier, sent.stderr
    wait_until(lambda: stack.client().list(thread_id=identifier, status="dead").requests, TIMEOUT_SECONDS)
    commands = (["status", "--json", "--"], ["events", "--json", "--"], ["list", "--json", "--thread"])
    for result in map_in_parallel(lambda command: stack.run_cli(*command, identifier), commands):
        assert json.dumps(identifier, ensure_ascii=False) in result.stdout, result.stderr
    stack.run_cli("decide", "--", identifier, "drop", name="ada")
    assert wait_until_closed(stack.client(), identifier).status == "dropped"


@pytest.mark.parametrize(
    ("identifier", "expected_message"),
    ERRORS_BY_INVALID_IDENTIFIER.items(),
    ids=map(ascii, range(len(ERRORS_BY_INVALID_IDENTIFIER))),
)
def test_invalid_identifier_is_rejected_in_every_interface_with_cause(
    stack, receiver, console, identifier, expected_message
):
    for client in (stack.client(), stack.get_direct_client()):
        for call in (
            lambda client=client: client.send("Hello", key=identifier),
            lambda client=client: client.send("Hello", thread_id=identifier),
            lambda client=client: client.send_many([{"envelope_id": identifier, "payload": {}}]),
            lambda client=client: client.status(identifier),
            lambda client=client: client.cancel(identifier),
            lambda client=client: client.events(identifier),
            lambda client=client: client.list(thread_id=identifier),
        ):
            with pytest.raises(InvalidRequest, match=re.escape(expected_message)):
                call()
    segment = quote(identifier, safe="").replace(".", "%2E")
    for response in (
        post_callback(stack, "hook", receiver.secrets, {"thread_id": identifier}),
        http_client.get(f"{stack.url}/v1/reach/{segment}", headers=build_auth_header(stack)),
        console.get(f"/console/requests/{segment}"),
    ):
        assert response.status_code == 400 and expected_message in html.unescape(response.text)
