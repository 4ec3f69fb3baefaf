"""The `websocket` channel: its tokens, its frames, presence, and the live page in Chromium."""

import json
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect
from support.helpers import wait_for_events
from support.redis_connection import run_with_redis
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from agent_reach.channels.providers.websocket import STREAM_OWNER_ID, derive_stream_id
from agent_reach.core.errors import Forbidden, InvalidRequest, ReachError
from agent_reach.stores.redis.presence import Presence
from agent_reach.testing.stack import Stack
from agent_reach.testing.waiting import wait_until


@pytest.fixture(scope="module")
def stack(receiver):
    hook = {"type": "webhook", "url": receiver.url, "secrets": receiver.secrets}
    config = {"channels": {"web": {"type": "websocket"}, "hook": hook}, "default_channel": "web"}
    config["people"] = {"ada": {"addresses": {"web": "ada", "hook": "ada"}}}
    with Stack(config, gateways=2) as running_stack:
        yield running_stack


def mint_token(stack, thread_id, user="li", agent="bot", **options):
    return stack.client(agent).call("POST", "threads", thread_id, "tokens", body={"user": user, **options})


def send_message(stack, thread_id, text, agent="bot", **fields):
    return stack.client(agent).send(text, thread_id=thread_id, **fields).wait(30)


class Browser:
    def __init__(self, socket):
        self.socket = socket

    def send_frame(self, frame_type, **fields):
        self.socket.send(json.dumps({"type": frame_type, **fields}))

    def receive_frame(self, timeout=30):
        return json.loads(self.socket.recv(timeout))

    def read_frames(self, count):
        frames = []
        for _ in range(count):
            frames.append(self.receive_frame())
            self.send_frame("ack", cursor=frames[-1]["cursor"])
        return frames

    def read_texts(self, count):
        return [frame["payload"]["text"] for frame in self.read_frames(count)]

    def wait_for_close_code(self):
        with pytest.raises(ConnectionClosed) as closed:
            while True:
                self.receive_frame()
        return closed.value.rcvd.code


@contextmanager
def open_browser(stack, token, gateway=0, **options):
    with connect(stack.urls[gateway].replace("http", "ws") + "/v1/socket") as socket:
        browser = Browser(socket)
        browser.send_frame("join", token=token, **options)
        yield browser


@contextmanager
def join_thread(stack, thread_id, user="li", agent="bot", **options):
    with open_browser(stack, mint_token(stack, thread_id, user, agent)["token"], **options) as browser:
        assert browser.receive_frame()["type"] == "joined"
        yield browser


def test_frames_wait_for_ack_survive_redis_flush_and_resume_on_other_gateway(stack):
    assert send_message(stack, "resume", "one").status == "delivered"
    with join_thread(stack, "resume") as browser:
        first = browser.receive_frame()
        send_message(stack, "resume", "two")
        with pytest.raises(TimeoutError):
            browser.receive_frame(0.3)
        browser.send_frame("ack", cursor=first["cursor"])
        assert browser.receive_frame()["payload"] == {"text": "two"}
    send_message(stack, "resume", "three")
    stack.redis.erase_data()
    with join_thread(stack, "resume", gateway=1, after=first["cursor"]) as browser:
        assert browser.read_texts(2) == ["two", "three"]
    with join_thread(stack, "resume") as browser:
        assert browser.read_texts(3) == ["one", "two", "three"]


def test_browser_receives_only_own_agents_thread_and_own_users_messages(stack):
    send_message(stack, "shared", "from another agent", agent="other")
    send_message(stack, "shared", "for wang", to="wang")
    send_message(stack, "shared", "for wang too", target_user="wang")
    send_message(stack, "shared", "for all")
    with join_thread(stack, "shared") as li, join_thread(stack, "shared", "wang") as wang:
        assert (li.read_texts(1), wang.read_texts(3)) == (["for all"], ["for wang", "for wang too", "for all"])
    assert stack.client().events("shared").events == []
    try:
        stream = derive_stream_id("web", "bot", "shared")
        assert not stack.client("other").call("GET", "threads", stream, "events", agent_id=STREAM_OWNER_ID)["events"]
    except ReachError as error:
        assert error.http_status in (400, 403, 404)


def test_reply_is_deduplicated_and_answers_only_question_sent_to_its_user(stack):
    view = send_message(stack, "ask", "Which?", to="wang", key="which", expect={"type": "answer"})
    assert view.status == "waiting"
    with join_thread(stack, "ask") as li, join_thread(stack, "ask", "wang", gateway=1) as wang:
        [question] = wang.read_frames(1)
        li.send_frame("reply", id="1", text="mine", reply_to=question["reply_to"])
        assert "reply_to" in li.receive_frame()["detail"]
        for browser, text in ((li, "hello"), (wang, "红"), (wang, "红")):
            browser.send_frame("reply", id="1", text=text)
            assert browser.receive_frame() == {"type": "stored", "id": "1"}
    assert stack.client().status("which", wait=30, until_closed=True).answer == "红"
    assert [(e.type, e.user, e.envelope_id) for e in wait_for_events(stack.client(), "ask", 3)] == [
        ("reply", "li", None),
        ("reply", "wang", "which"),
        ("answered", None, "which"),
    ]


def test_approval_link_never_enters_stream(stack, receiver):
    view = send_message(stack, "links", "Refund?", expect={"type": "approval", "approvers": ["ada"]})
    assert view.channel == "hook" and "/a/" in receiver.calls[-1].json["reach"]["prompt"]["link"]
    send_message(stack, "links", "Seen?", expect={"type": "ack"})
    with join_thread(stack, "links", "ada") as browser:
        [frame] = browser.read_frames(1)
    assert frame["payload"] == {"text": "Seen?"} and "/a/" not in json.dumps(frame)


def test_user_is_online_while_any_browser_is_connected(stack):
    def is_online(*agent):
        return run_with_redis(stack.redis, lambda redis: Presence(redis).is_online("zhao", *agent))

    with join_thread(stack, "here", "zhao") as remaining_browser:
        wait_until(is_online, 30)  # the gateway may still be recovering from the Redis flush
        with join_thread(stack, "there", "zhao", gateway=1):
            assert is_online("bot") and not is_online("other")
        remaining_browser.send_frame("reply", id="1", text="still here")
        assert remaining_browser.receive_frame()["type"] == "stored" and is_online("bot")
    wait_until(lambda: not is_online())


def test_invalid_or_expired_token_closes_connection(stack):
    token = mint_token(stack, "short", ttl="500ms")["token"]
    for join_token, options, code in [
        (token, {}, 4410),
        (token, {}, 4410),
        (token[:-4], {}, 4401),
        (token, {"after": "x"}, 4400),
    ]:
        with open_browser(stack, join_token, **options) as browser:
            assert browser.wait_for_close_code() == code


def test_invalid_input_is_rejected_with_cause_and_connection_stays_open(stack):
    for options, expected_message in [
        ({"ttl": "2h"}, "max_ttl"),
        ({"channel": "hook"}, "web"),
        ({"user": None}, "user"),
    ]:
        with pytest.raises(InvalidRequest, match=expected_message):
            mint_token(stack, "bad", **options)
    with pytest.raises(Forbidden):
        mint_token(stack, "bad", agent="ada")
    assert "thread_id" in send_message(stack, None, "to nobody").reason
    assert "256,000" in send_message(stack, "bad", "x" * 300_000).reason
    with join_thread(stack, "bad") as browser:
        for raw, expected_message in [
            ("{", "JSON"),
            ("[]", "object"),
            ("x" * 70_000, "limit"),
            ('{"type":"ack"}', "cursor"),
        ]:
            browser.socket.send(raw)
            assert expected_message in browser.receive_frame()["detail"]
    assert "Traceback" not in stack.read_logs()


def test_live_page_renders_messages_as_text_and_survives_gateway_restart(stack, page, tmp_path):
    markup = '<img src=x onerror="document.title=1"> <b>bold</b>'
    page_errors, requested_urls = [], []
    page.on("pageerror", lambda error: page_errors.append(error))
    page.on("console", lambda line: "Content Security" in line.text and page_errors.append(line.text))
    page.on("request", lambda request: requested_urls.append(request.url))
    send_message(stack, "order-1042", "Looking up order 1042", title="Step 1")
    response = page.goto(mint_token(stack, "order-1042")["page_url"])
    assert "script-src 'self'" in response.headers["content-security-policy"]
    send_message(stack, "order-1042", {"title": markup, "text": markup, "refund": {"EUR": 120}})
    expect(page.locator("#messages p")).to_have_text(["Looking up order 1042", markup], timeout=30_000)
    stack.gateways[0].kill()
    expect(page.locator("#state")).to_have_text("Reconnecting…")
    page.fill("#reply-text", "Please hurry")
    page.click("text=Send")
    stack.client(gateway=1).send("Refund booked", thread_id="order-1042", title="Step 3")
    stack.gateways[0].start()
    expected_texts = ["Looking up order 1042", markup, "Please hurry", "Refund booked"]
    expect(page.locator("#messages p")).to_have_text(expected_texts, timeout=30_000)
    expect(page.locator(".own .note")).to_have_text("You · sent", timeout=30_000)
    page.screenshot(path=tmp_path / "live.png", full_page=True, caret="initial")  # hiding it injects a style
    assert [event.data for event in wait_for_events(stack.client(), "order-1042", 1)] == [{"text": "Please hurry"}]
    assert not page_errors and not page.locator("#messages img, #messages b").count()
    assert all(url.startswith(stack.url) for url in requested_urls)
    page.goto(f"{stack.url}/live/thread#wrong")
    expect(page.locator("#error")).to_have_text("This link is not valid.")
