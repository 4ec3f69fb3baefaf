"""Every channel through one full stack, against the providers' fakes."""

import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from email.message import EmailMessage
from types import SimpleNamespace

import httpx
import pytest
from support.fakes import chats
from support.fakes.long_message import REPORT, assert_report_intact
from support.fakes.provider import ProviderCallback
from support.helpers import extract_link, wait_for_events

from agent_reach.core.errors import InvalidRequest
from agent_reach.core.request import parse_timestamp
from agent_reach.testing.receiver import Answer, MockReceiver
from agent_reach.testing.smtp import SmtpServer
from agent_reach.testing.stack import Stack
from agent_reach.testing.waiting import wait_until

ROBOTS = {"wecom_robot": chats.FakeWecomRobot, "dingtalk": chats.FakeDingtalk, "feishu_bot": chats.FakeFeishuBot}
APPS = {
    "wecom_app": chats.FakeWecomApp,
    "feishu_app": chats.FakeFeishuApp,
    "slack": chats.FakeSlack,
    "telegram": chats.FakeTelegram,
}
FAKES = ROBOTS | APPS | {"sms": chats.FakeTwilioSms, "voice": chats.FakeTwilioVoice}
FAST_SETTINGS = {"rate": "1000/s", "recipient_rate": "1000/s", "retry": ["50ms"] * 3}
TOKEN = "inbound-callback-word"
ADA, BEN = "ada@example.org", "777"


@pytest.fixture(scope="module")
def environment():
    with ExitStack() as servers:
        fakes = {name: servers.enter_context(fake_class()) for name, fake_class in FAKES.items()}
        smtp, api, push = map(servers.enter_context, (SmtpServer(), MockReceiver(), MockReceiver()))
        channels = {name: fake.build_settings(**FAST_SETTINGS) for name, fake in fakes.items()}
        cases = {"type": "http", "url": f"{api.url}/cases", "receipt": "id"}
        verdict = {"verdict": "state", "rejected": ["denied"], "pending": ["queued"]}
        channels |= {
            "mail": {"type": "email", "url": smtp.url, "from": "bot@example.com", "callback": {"token": TOKEN}},
            "push": {"type": "apprise", "url": push.url.replace("http", "json")},
            "with_callback": cases | {"callback": {"token": TOKEN, "receipt": "id", **verdict}},
            "polled": cases | {"poll_every": "50ms", "status": {"url": api.url + "/{{ receipt }}", **verdict}},
        }
        people = {
            "ada": {"addresses": {"mail": ADA} | {name: fake.to for name, fake in fakes.items()}},
            "ben": {"addresses": dict.fromkeys(APPS, BEN)},
            "cy": {"addresses": {"dingtalk": "group"}},
        }
        agents = {"bot": {"approvers": [*people]}}
        stack = servers.enter_context(Stack({"channels": channels, "people": people, "agents": agents}))
        yield ChannelEnvironment(stack=stack, reach=stack.client(), fakes=fakes, smtp=smtp, api=api, push=push)


class ChannelEnvironment(SimpleNamespace):
    """The stack, its client, and the fake servers."""

    def send_message(self, key, channel, text="Disk full", **fields):
        if channel in self.fakes and "approvers" not in fields.get("expect", {}):
            fields["to"] = self.fakes[channel].to
        return self.reach.send(text, key=key, thread_id=key, channel=channel, **fields)

    def send_prompt(self, key, channel, type="approval", **expect_fields):
        sent = self.send_message(key, channel, "Refund?", expect={"type": type, "approvers": ["ada"], **expect_fields})
        assert sent.wait(30).status == "waiting"
        return sent

    def post_callbacks(self, channel, *callbacks):
        for callback in callbacks:
            callback.send(f"{self.stack.url}/v1/callbacks/{channel}").raise_for_status()

    def wait_for_event_types(self, thread_id, count):
        return [(event.type, event.verdict) for event in wait_for_events(self.reach, thread_id, count)]


def wait_until_closed(sent):
    return sent.wait(40, until_closed=True)


@contextmanager
def delay_send_response(fake):
    """Make `fake` accept a message, but respond only when the block ends. Yields a function that waits for it."""

    def delay_response(call):
        response = fake.handle_call(call)
        return replace(response, hang=True) if isinstance(response, Answer) else Answer(json=response, hang=True)

    count, fake.respond = len(fake.messages), delay_response
    try:
        yield lambda: wait_until(lambda: fake.messages[count:], 30)[0]
    finally:
        fake.respond = fake.handle_call
        fake.release()


def build_token_callback(body):
    return ProviderCallback(body if isinstance(body, bytes) else body.encode(), {"authorization": TOKEN})


@pytest.mark.parametrize("name", [*ROBOTS, *APPS, "sms"])
def test_long_text_arrives_intact_and_failure_between_parts_resends_none(environment, name):
    fake, initial_count = environment.fakes[name], len(environment.fakes[name].messages)
    failures = [503]
    fake.respond = lambda call: failures.pop() if failures and fake.messages[initial_count:] else fake.handle_call(call)
    view = wait_until_closed(environment.send_message(f"long-{name}", name, REPORT))
    assert view.status == "delivered" and not failures
    assert view.response["parts"] == len(fake.messages[initial_count:]) == view.attempts - 1
    assert_report_intact(fake.texts[initial_count:])


def test_email_and_apprise_deliver_long_text_intact(environment):
    handles = [
        environment.send_message("long-mail", "mail", REPORT, to=ADA),
        environment.send_message("long-push", "push", REPORT),
    ]
    assert [wait_until_closed(handle).status for handle in handles] == ["delivered"] * 2
    assert_report_intact([environment.smtp.messages[-1].text])
    assert_report_intact(call.json["message"] for call in environment.push.calls)


@pytest.mark.parametrize("name", APPS)
def test_only_named_approver_click_counts_and_card_shows_outcome(environment, name):
    fake, sent = environment.fakes[name], environment.send_prompt(f"click-{name}", name)
    card = fake.messages[-1]
    non_approver_clicks = [fake.build_click(card, "Reject", user) for user in ("666", BEN)]
    approval = fake.build_click(card, "Approve", fake.to)
    environment.post_callbacks(name, *non_approver_clicks)
    wait_until(lambda: [entry.event for entry in sent.wait(0).timeline].count("ignored") == 2, 30)
    environment.post_callbacks(name, approval, approval)
    view = wait_until_closed(sent)
    assert (view.status, view.decision.by) == ("approved", "ada")
    assert "Approved by ada" in card.edited_text and not card.buttons
    assert environment.wait_for_event_types(f"click-{name}", 1) == [("approved", None)]


@pytest.mark.parametrize("name", APPS)
def test_click_selects_choice(environment, name):
    fake = environment.fakes[name]
    sent = environment.send_prompt(f"choice-{name}", name, "answer", choices=["红", "a:b"])
    environment.post_callbacks(name, fake.build_click(fake.messages[-1], "a:b", fake.to))
    assert wait_until_closed(sent).answer == "a:b"


def test_channel_without_buttons_sends_approver_link(environment):
    sent = environment.send_prompt("link-sms", "sms")
    httpx.post(extract_link(environment.fakes["sms"].messages[-1]), data={"action": "reject"})
    assert (wait_until_closed(sent).status, wait_until_closed(sent).decision.by) == ("rejected", "ada")


@pytest.mark.parametrize("name", ROBOTS)
def test_approval_routed_to_group_goes_to_personal_address(environment, name):
    initial_count = len(environment.fakes[name].calls)
    sent = environment.send_prompt(f"group-{name}", name)
    mail = environment.smtp.messages[-1]
    httpx.post(extract_link(mail), data={"action": "approve"})
    assert wait_until_closed(sent).status == "approved" and mail.recipients == [ADA]
    assert len(environment.fakes[name].calls) == initial_count
    with pytest.raises(InvalidRequest, match="no private address"):
        environment.send_prompt(f"nowhere-{name}", name, approvers=["cy"])


@pytest.mark.parametrize("name", [*APPS, "sms"])
def test_reply_repeated_after_newer_message_is_one_event(environment, name):
    fake, first = environment.fakes[name], environment.send_message(f"reply-{name}", name, expect={"type": "answer"})
    assert first.wait(30).status == "waiting"
    wait_until(lambda: environment.reach.list(thread_id=f"reply-{name}", status="waiting").requests)
    reply = fake.build_reply(fake.messages[-1], "好 <&>", fake.to)
    environment.post_callbacks(name, reply)
    assert wait_until_closed(first).answer == "好 <&>"
    environment.send_message(f"later-{name}", name, expect={"type": "answer"})
    wait_until(lambda: environment.reach.list(thread_id=f"later-{name}", status="waiting").requests)
    environment.post_callbacks(name, reply, fake.build_reply(fake.messages[-1], "then", fake.to))
    assert wait_for_events(environment.reach, f"later-{name}", 1)[0].data == {"text": "then"}
    assert environment.wait_for_event_types(f"reply-{name}", 2) == [("reply", None), ("answered", None)]


def test_receipt_reply_and_click_before_send_response_count_once(environment):
    sms, slack, telegram = (environment.fakes[name] for name in ("sms", "slack", "telegram"))
    with delay_send_response(sms) as wait_for_message:
        environment.send_message("early-receipt", "sms")
        environment.post_callbacks("sms", receipt := sms.build_receipt(wait_for_message(), "delivered"), receipt)
    with delay_send_response(slack) as wait_for_message:
        question = environment.send_message("early-reply", "slack", expect={"type": "answer"})
        environment.post_callbacks("slack", reply := slack.build_reply(wait_for_message(), "yes", slack.to), reply)
    with delay_send_response(telegram) as wait_for_message:
        approval = environment.send_message(
            "early-click", "telegram", expect={"type": "approval", "approvers": ["ada"]}
        )
        environment.post_callbacks("telegram", telegram.build_click(wait_for_message(), "Approve", telegram.to))
    assert (wait_until_closed(question).answer, wait_until_closed(approval).status) == ("yes", "approved")
    assert environment.wait_for_event_types("early-reply", 2) == [("reply", None), ("answered", None)]
    wait_for_events(environment.reach, "early-receipt", 1)
    environment.post_callbacks("sms", receipt, sms.build_receipt(sms.messages[-1], "read"))
    assert environment.wait_for_event_types("early-receipt", 2) == [("receipt", "delivered"), ("receipt", "read")]


def test_key_press_is_receipt_and_settles_ack_request(environment):
    voice = environment.fakes["voice"]
    assert wait_until_closed(environment.send_message("call", "voice")).status == "delivered"
    environment.post_callbacks("voice", key_press := voice.build_key_press(voice.messages[-1]), key_press)
    page = environment.send_prompt("page", "voice", "ack")
    environment.post_callbacks("voice", key_press := voice.build_key_press(voice.messages[-1]))
    assert wait_until_closed(page).decision.by == "ada"
    environment.post_callbacks("voice", key_press)
    assert environment.wait_for_event_types("call", 1) == [("receipt", "ack")]
    assert environment.wait_for_event_types("page", 2) == [("receipt", "ack"), ("answered", None)]


def test_email_reply_and_bounce_are_one_event_each(environment):
    sent = environment.send_message("mail", "mail", to=[ADA, "gone@example.org"], expect={"type": "answer"})
    assert sent.wait(30).status == "waiting"
    message_id = environment.smtp.messages[-1]["Message-ID"]
    bounce = (
        "Content-Type: multipart/report; report-type=delivery-status; boundary=B\n\n"
        "--B\nContent-Type: message/delivery-status\n\nReporting-MTA: dns; mx.example.org\n\n"
        "Final-Recipient: rfc822; gone@example.org\nAction: failed\nStatus: 5.1.1\n\n"
        f"--B\nContent-Type: message/rfc822\n\nMessage-ID: {message_id}\n\nDisk full\n--B--\n"
    )
    environment.post_callbacks("mail", build_token_callback(bounce), build_token_callback(bounce))
    assert wait_for_events(environment.reach, "mail", 1)[0].data["recipient"] == "gone@example.org"
    reply = EmailMessage()
    reply["From"], reply["In-Reply-To"] = ADA, message_id
    reply.set_content("On it\n\n> Disk full")
    environment.post_callbacks("mail", build_token_callback(reply.as_bytes()), build_token_callback(reply.as_bytes()))
    assert wait_until_closed(sent).answer == "On it"
    bounced, *others = environment.wait_for_event_types("mail", 3)
    assert bounced == ("receipt", "bounced") and [type for type, _ in others] == ["reply", "answered"]


@pytest.mark.parametrize("name", APPS)
def test_saga_step_is_compensated_by_recalling_every_part(environment, name):
    fake, initial_count = environment.fakes[name], len(environment.fakes[name].messages)
    step = {"channel": name, "to": fake.to, "payload": {"text": "很长的说明。" * 800}}
    view = wait_until_closed(environment.reach.saga([step, step | {"to": "nobody"}]))
    assert (view.status, view.not_undone) == ("compensated", [])
    assert len(parts := fake.messages[initial_count:]) > 1 and all(part.is_recalled for part in parts)


def test_http_callback_before_send_response_matches_request_by_receipt(environment):
    environment.api.script(Answer(json={"id": "case-1"}, hang=True))
    sent = environment.send_message("case", "with_callback", expect={"type": "callback"})
    environment.api.wait_for(lambda call: call.path == "/cases", 30)
    environment.post_callbacks(
        "with_callback", verdict := build_token_callback('{"id": "case-1", "state": "denied"}'), verdict
    )
    environment.api.release()
    assert (wait_until_closed(sent).status, wait_until_closed(sent).answer["state"]) == ("rejected", "denied")
    assert environment.wait_for_event_types("case", 2) == [("callback", "rejected"), ("rejected", None)]


def test_http_api_without_callbacks_is_polled_until_verdict(environment):
    environment.api.script({"id": "case-2"}, {"state": "queued"}, 503, {"state": "granted"})
    view = wait_until_closed(environment.send_message("poll", "polled", expect={"type": "callback"}))
    assert (view.status, view.answer) == ("answered", {"state": "granted"})
    assert [call.path for call in environment.api.calls[-4:]] == ["/cases", *["/case-2"] * 3]


def test_clicks_during_worker_outage_count_after_deadline_passes(environment):
    slack, [worker] = environment.fakes["slack"], environment.stack.workers
    choice = environment.send_prompt("down-choice", "slack", "answer", choices=["a", "b"])
    approval = environment.send_prompt("down-approval", "slack", timeout="5s")
    deadline = parse_timestamp(approval.wait(0).open_question.expires_at)
    wait_until(lambda: environment.reach.list(thread_id="down-approval", status="waiting").requests)
    worker.kill()
    try:
        question, card = slack.messages[-2:]
        environment.post_callbacks(
            "slack", slack.build_click(card, "Approve", slack.to), slack.build_click(question, "b", slack.to)
        )
        wait_until(lambda: time.time() > deadline)
    finally:
        worker.start()
    assert (wait_until_closed(approval).status, wait_until_closed(choice).answer) == ("approved", "b")
    assert "Approved by ada" in card.edited_text
