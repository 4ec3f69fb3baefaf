"""The console and the Temporal UI in Chromium, and the codec endpoint."""

import json
import re
import subprocess
from pathlib import Path
from urllib.parse import quote

import httpx
import pytest
from playwright.sync_api import expect
from support.helpers import (
    TIMEOUT_SECONDS,
    build_webhook_settings,
    get_receiver_calls,
    http_client,
    make_unique_id,
    post_callback,
    script_receiver_responses,
    wait_for_status,
    wait_until_closed,
)

from agent_reach.gateway.console.filters import mask_personal_data
from agent_reach.testing.stack import Stack
from agent_reach.testing.waiting import wait_until

INJECTED_HTML = "<script>document.title='run'</script><b id=planted>"
PERSONAL = {"email": "zoe.marsh@example.org", "phone": "+4915112345678", "name": "Zoe Marsh"}
RULES = [
    {"match": {"intent": "alert"}, "channel": "pager", "fallback": [{"channel": "hook", "after": "2m"}]},
    {
        "match": {"payload.code": ["007", "7", 'a, "b"'], "payload.amount": {"gte": 10.5, "lt": 99}},
        "channel": "pager",
        "canary": {"channel": "hook", "traffic_ratio": 0.07},
        "approval": {"approvers": ["ben", "ada"], "quorum": 2, "timeout": "90s"},
    },
]


@pytest.fixture(scope="module")
def stack(receiver):
    config = {
        "channels": {
            "hook": build_webhook_settings(script_receiver_responses(receiver)),
            "pager": build_webhook_settings(receiver, "/pager"),
        },
        "default_channel": "hook",
        "people": {name: {"addresses": {"hook": name}} for name in ("ada", "ben")},
        "rules": RULES,
    }
    with Stack(config, ui=True) as running_stack:
        yield running_stack


def sign_in(page, stack, name="ada", path="/console"):
    page.goto(stack.url + path)
    page.get_by_label("Operator key").fill(stack.get_key(name))
    click_button(page, "Sign in")
    return page


def click_button(scope, name):
    with getattr(scope, "page", scope).expect_navigation():
        scope.get_by_role("button", name=name, exact=True).click()


def get_main_text(page):
    return page.locator("main").inner_text()


def create_console_client(stack, name=None, key=None):
    """Sign in over plain HTTP, and return the client, with the attributes `csrf` and `sign_in_response`."""
    client = httpx.Client(base_url=stack.url, timeout=TIMEOUT_SECONDS, verify=False)
    token = next(iter(client.get("/console/sign-in").cookies.values()))
    client.sign_in_response = client.post("/console/sign-in", data={"csrf": token, "key": key or stack.get_key(name)})
    client.csrf = "".join(re.findall(r'name="csrf" value="(.*?)"', client.get("/console/audit").text)[:1])
    return client


def wait_for_audit_entries(stack, count=1, **filters):
    def find_entries():
        entries = stack.client("ada").call("GET", "audit", **filters)["entries"]
        return len(entries) >= count and sorted((entry["who"], entry["action"]) for entry in entries)

    return wait_until(find_entries, TIMEOUT_SECONDS)


def wait_until_listed(stack, key, status):
    wait_until(lambda: key in [row.envelope_id for row in stack.client().list(status=status).requests], TIMEOUT_SECONDS)


def create_dead_letter(stack):
    key = stack.client().send({"text": "Invoice", "answers": [400]}, key=make_unique_id("dead")).envelope_id
    wait_until_listed(stack, key, "dead")
    return key


def test_operator_finds_request_with_masked_data_and_reveals_it(stack, page):
    key, violations = make_unique_id("订单/7 ?#%'"), []
    page.on("request", lambda request: request.url.startswith(stack.url) or violations.append(request.url))
    page.on("console", lambda message: message.type == "error" and violations.append(message.text))
    payload = {"text": f"{INJECTED_HTML} call {PERSONAL['phone']}", "buyer": PERSONAL, "answers": [503]}
    stack.client().send(payload, key=key)
    assert stack.client().send(payload, key=key).duplicate
    wait_until_closed(stack.client(), key)

    sign_in(page, stack)
    wait_until(lambda: page.reload() and page.locator(".plot rect.bad").count() and page.locator("rect.plain").count())
    expect(page.get_by_role("row", name="hook webhook")).to_contain_text("healthy")
    with page.expect_navigation():
        page.get_by_role("searchbox").fill(key)
        page.keyboard.press("Enter")
    assert re.search("Accepted.*Failed.*503.*Delivered", page.locator(".timeline").inner_text(), re.DOTALL)
    assert INJECTED_HTML in get_main_text(page) and not page.locator("#planted").count()
    assert not [value for value in PERSONAL.values() if value in page.content()]

    click_button(page, "Reveal personal data")
    assert all(value in get_main_text(page) for value in PERSONAL.values())
    assert wait_for_audit_entries(stack, target=key) == [("ada", "reveal")]
    page.goto(page.url)
    assert PERSONAL["email"] not in page.content()
    assert violations == []  # no cross-origin request, and no Content-Security-Policy error


def test_approval_from_queue_and_callback_appear_in_conversation(stack, page, receiver):
    bot, thread, approval_key = stack.client(), make_unique_id("chat/1"), make_unique_id("refund")
    wait_until_closed(bot, bot.send("Opening a case", key=make_unique_id(), thread_id=thread).envelope_id)
    callback = {"thread_id": thread, "type": "noted", "data": {"text": f"Case 12, {PERSONAL['email']}"}}
    post_callback(stack, "hook", receiver.secrets, callback).raise_for_status()
    bot.send("Refund 120 EUR?", key=approval_key, thread_id=thread, expect={"type": "approval", "approvers": ["ada"]})
    wait_until_listed(stack, approval_key, "waiting")

    sign_in(page, stack, path="/console/queue?kind=questions")
    page.locator("article", has_text="Refund 120 EUR?").get_by_role("link", name="Review").click()
    page.get_by_label("Comment").fill("within policy")
    click_button(page, "Approve")
    view = wait_until_closed(bot, approval_key)
    assert (view.status, view.decision.by, view.decision.comment) == ("approved", "ada", "within policy")

    page.get_by_role("link", name=thread).click()
    expected_order = "Opening a case.*Case 12.*Refund 120 EUR.*ada: approve.*ended approved"
    expect(page.locator(".chat")).to_contain_text(re.compile(expected_order, re.DOTALL), use_inner_text=True)
    assert PERSONAL["email"] not in page.content()


def test_replay_requires_two_operators(stack, browser, receiver):
    key = create_dead_letter(stack)
    ada, ben = (sign_in(browser.new_page(), stack, name, "/console/queue") for name in ("ada", "ben"))
    click_button(ada.locator("article", has_text=key), "Replay")
    assert "A second operator must agree" in get_main_text(ada)
    assert (stack.client().status(key).status, len(get_receiver_calls(receiver, key))) == ("dead", 1)

    ben.reload()
    click_button(ben.locator("article", has_text=key), "Second the replay")
    assert wait_until_closed(stack.client(), key).status == "delivered"
    assert wait_for_audit_entries(stack, 2, target=key) == [("ada", "replay"), ("ben", "replay")]


def test_stale_page_cannot_second_unseen_replay_corrections(stack):
    key, ben = create_dead_letter(stack), create_console_client(stack, "ben")
    state_hash = re.search(r'name="seen" value="(\w+)"', ben.get(f"/console/requests/{key}").text)[1]
    stack.client("ada").decide(key, "replay", channel="pager")
    response = ben.post(
        f"/console/requests/{key}/decision", data={"csrf": ben.csrf, "seen": state_hash, "action": "replay"}
    )
    assert response.status_code == 409 and "has changed" in response.text
    assert stack.client().status(key).status == "dead"

    ben.post(f"/console/requests/{key}/cancel", data={"csrf": ben.csrf})
    assert wait_until_closed(stack.client(), key).status == "cancelled"
    assert ("ben", "cancel") in wait_for_audit_entries(stack, 2, target=key)


def test_rules_are_edited_dry_run_saved_and_rolled_back(stack, page):
    def send_and_get_channel():
        return wait_until_closed(
            stack.client(), stack.client().send({"amount": 500}, intent="alert").envelope_id
        ).channel

    original = stack.client("ada").call("GET", "rules")["rules"]
    sign_in(page, stack, path="/console/rules")
    assert "file's rules are in force" in get_main_text(page)
    click_button(page.locator(".rule").nth(1), "Edit")
    click_button(page, "Put in the draft")
    assert json.loads(page.locator("[name=draft]").input_value()) == original

    click_button(page, "Add a rule")
    page.get_by_label("Field 1").fill("payload.amount")
    page.get_by_label("Comparison 1").select_option(label="is more than")
    page.get_by_label("Value 1").fill("lots")
    page.get_by_role("checkbox", name="hook").check()
    click_button(page, "Put in the draft")
    assert "takes a number" in page.get_by_role("alert").inner_text()
    page.get_by_label("Value 1").fill("100")
    click_button(page, "Put in the draft")
    click_button(page.locator(".rule").nth(2), "Move up")
    click_button(page.locator(".rule").nth(1), "Move up")

    page.locator("[name=try_intent]").fill("alert")
    page.get_by_label("Message, as text or JSON").fill('{"amount": 500}')
    click_button(page, "Where would it go?")
    assert "With the draft: hook" in get_main_text(page) and "With the rules in force: pager" in get_main_text(page)

    click_button(page, "Save and put in force")
    assert "Saved version 1 is in force" in get_main_text(page)
    wait_until(lambda: send_and_get_channel() == "hook", TIMEOUT_SECONDS)
    click_button(page, "Return to the file's rules")
    assert stack.client("ada").call("GET", "rules")["rules"] == original
    click_button(page, "Roll back to version 1")
    assert "Saved version 3 is in force" in get_main_text(page)
    assert wait_for_audit_entries(stack, 3, action="rules") == [("ada", "rules")] * 3


def test_agent_is_paused_and_resumed(stack):
    ada = create_console_client(stack, "ada")
    ada.post("/console/agents/other/pause", data={"csrf": ada.csrf})
    assert "paused by ada" in ada.get("/console").text
    ada.post("/console/agents/other/resume", data={"csrf": ada.csrf})
    assert wait_for_audit_entries(stack, 2, target="other") == [("ada", "pause"), ("ada", "resume")]


def test_temporal_ui_decrypts_for_signed_in_operator_with_one_audit_entry(stack, page):
    key = stack.client().send("plain for operators", key=make_unique_id()).envelope_id
    wait_until_closed(stack.client(), key)
    with page.expect_response(lambda response: response.request.method == "POST" and "/codec/" in response.url) as call:
        page.goto(f"{stack.temporal.ui_url}/namespaces/default/workflows/{key}", timeout=TIMEOUT_SECONDS * 1000)
    assert call.value.status == 401

    sign_in(page, stack, "ben", f"/console/requests/{key}")
    page.get_by_role("link", name="History in Temporal").click()
    expect(page.get_by_text("plain for operators").first).to_be_visible(timeout=TIMEOUT_SECONDS * 1000)
    # There are two entries only if the test crossed the end of a 15-minute audit interval.
    assert len(wait_for_audit_entries(stack, who="ben", action="decode")) <= 2


def test_temporal_cli_decrypts_only_with_operator_key(stack):
    key = stack.client().send("plain for the shell", key=make_unique_id()).envelope_id
    wait_until_closed(stack.client(), key)

    def show_history_as(name):
        command = ["workflow", "show", "-w", key, "--detailed", "--address", stack.temporal.address]
        codec = ["--codec-endpoint", f"{stack.url}/codec", "--codec-auth", f"Bearer {stack.get_key(name)}"]
        env = {"HOME": str(stack.directory)}
        return subprocess.run([stack.temporal.command[0], *command, *codec], env=env, capture_output=True).stdout

    assert b"plain for the shell" in show_history_as("ada")
    agent_headers = {"authorization": f"Bearer {stack.get_key('bot')}"}
    assert (
        http_client.post(f"{stack.url}/codec/decode", json={"payloads": []}, headers=agent_headers).status_code == 401
    )


def test_codec_accepts_cookie_only_from_temporal_ui_origin(stack):
    ada, ui_origin = create_console_client(stack, "ada"), {"origin": stack.temporal.ui_url}
    plain = {"payloads": [{"metadata": {"encoding": "anNvbi9wbGFpbg=="}, "data": "ImhpIg=="}]}
    encrypted = ada.post("/codec/encode", json=plain, headers=ui_origin).json()
    assert encrypted != plain and ada.post("/codec/decode", json=encrypted, headers=ui_origin).json() == plain
    rejected = ada.post("/codec/decode", json=encrypted, headers={"origin": "http://127.0.0.1:1"})
    assert rejected.status_code == 403 and "access-control-allow-origin" not in rejected.headers
    assert ada.post("/codec/decode", json={"payloads": 5}, headers=ui_origin).status_code == 400


def test_documented_visibility_queries_find_workflows(stack):
    bot, document = stack.client(), (Path(__file__).parents[3] / "docs/temporal-ui.md").read_text()
    wait_until_closed(bot, bot.send("x", key="refund-42", thread_id="chat-9", task_id="task-7").envelope_id)
    bot.send({"answers": [400]}, key=make_unique_id(), channel="hook", priority="P0")
    wait_for_status(bot, bot.send("x", expect={"type": "callback"}).envelope_id, "waiting")
    create_console_client(stack, "ada")
    filters = re.findall(r"^\|.*\| `(.*[=(].*)` \|$", document.partition("## Workflows")[0], re.MULTILINE)
    assert len(filters) >= 8
    for query in filters:
        url = f"{stack.temporal.ui_url}/api/v1/namespaces/default/workflows?query={quote(query)}"
        assert wait_until(lambda url=url: http_client.get(url).json().get("executions")), query


def test_pages_require_session_and_forms_require_csrf_token(stack):
    key = create_dead_letter(stack)
    ada, agent = create_console_client(stack, "ada"), create_console_client(stack, "bot")
    assert agent.sign_in_response.status_code == 401
    get_paths = ["", "/requests", f"/requests/{key}", "/queue", "/rules", "/audit", "/find?q=x", "/threads/bot/x"]
    for path in get_paths:
        assert agent.get(f"/console{path}").headers["location"].startswith("/console/sign-in")
    post_paths = [f"/requests/{key}{suffix}" for suffix in ("", "/decision", "/cancel")]
    for path in (*post_paths, "/rules", "/rules/roll-back", "/agents/bot/pause", "/threads/bot/x", "/sign-out"):
        assert agent.post(f"/console{path}").headers["location"] == "/console/sign-in"
        assert ada.post(f"/console{path}", data={"csrf": "stale", "action": "drop"}).status_code == 403
    assert ada.post("/console/sign-in", data={"key": stack.get_key("ada")}).status_code == 403
    assert stack.client().status(key).status == "dead"

    copied_cookies = httpx.Cookies(ada.cookies)
    ada.post("/console/sign-out", data={"csrf": ada.csrf})
    assert httpx.get(f"{stack.url}/console", cookies=copied_cookies).status_code == 303
    stack.redis.erase_data()
    assert httpx.get(f"{stack.url}/console", cookies=copied_cookies).status_code == 303


def test_failed_sign_ins_are_rate_limited_without_blocking_operators(stack):
    ada = create_console_client(stack, "ada")
    status_codes = [create_console_client(stack, key="mistyped").sign_in_response.status_code for _ in range(11)]
    assert (status_codes[0], status_codes[-1]) == (401, 429)
    assert create_console_client(stack, "ben").sign_in_response.status_code == 303
    assert ada.get("/console/queue").status_code == 200


@pytest.mark.parametrize(
    "value, expected",
    [
        (
            {"items": [{"customerName": "Zoe Marsh"}], "total": 12},
            {"items": [{"customerName": "Z***"}], "total": 12},
        ),
        ("write to zoe@example.org", "write to z***@example.org"),
        ({"address": {"line": "5 Elm Road"}}, {"address": {"line": "5***"}}),
        ({"contact": 13812345678, "api_key": "abc"}, {"contact": "***78", "api_key": "***"}),
    ],
)
def test_personal_fields_are_masked_at_any_depth(value, expected):
    assert mask_personal_data(value) == expected
