import json
from dataclasses import replace

import pytest
from support.fakes import chats
from support.fakes.chats import APPS, LINK, TEXT_FAKES, build_prompt, open_chat
from support.fakes.provider import ProviderCallback

from agent_reach.channels.callback_crypto import decrypt_feishu_callback
from agent_reach.channels.interactions import compute_choice_id
from agent_reach.channels.providers import slack
from agent_reach.channels.providers.twilio import common
from agent_reach.core.delivery import Kind
from agent_reach.core.errors import InvalidRequest, Unauthorized
from agent_reach.testing.conformance import open_channel

LONG_TEXT = "这是一段很长的说明。" * 900
NO_CALLBACK_SECRETS = {
    chats.FakeWecomApp: {"token": None, "aes_key": None},
    chats.FakeFeishuApp: {"verification_token": None, "encrypt_key": None},
    chats.FakeSlack: {"signing_secret": None},
    chats.FakeTelegram: {"secret_token": None},
}


def list_references(outcome):
    return [outcome.receipt, *outcome.references]


@pytest.mark.parametrize("format", ["markdown", "text"])
@pytest.mark.parametrize("text", ["Refund 120 EUR?", LONG_TEXT], ids=["short", "long"])
@pytest.mark.parametrize("fake_class", APPS)
async def test_approval_has_buttons_on_last_part_then_shows_outcome(fake_class, text, format):
    async with open_chat(fake_class) as chat:
        delivery = chat.build_delivery(text, format=format, prompt=build_prompt(round="2:a"))
        sent = await chat.send_all_parts(delivery)
        *earlier, card = chat.fake.messages
        assert [*card.buttons] == ["Approve", "Reject"] and not any(message.buttons for message in earlier)
        assert bool(earlier) is (text == LONG_TEXT) and LINK not in "".join(chat.fake.texts)
        for label in card.buttons:
            callback = chat.fake.build_click(card, label, "4242")
            [click] = await chat.receive_callbacks(callback)
            assert (click.kind, click.type, click.round, click.user) == ("click", label.lower(), "2:a", "4242")
            assert click.reference in list_references(sent) and await chat.receive_callbacks(callback) == [click]
        await chat.channel.show_outcome(replace(delivery, prompt=None), sent, "Approved by Li")
        assert not card.buttons and "Approved by Li" in card.edited_text
        assert fake_class is chats.FakeWecomApp or card.text in card.edited_text
        chat.fake.script(500)
        await chat.channel.show_outcome(delivery, sent, "a failed edit raises no error")


@pytest.mark.parametrize("fake_class", APPS)
async def test_click_identifies_choice_and_has_distinct_event_id_per_user(fake_class):
    async with open_chat(fake_class) as chat:
        await chat.send_text(prompt=build_prompt("answer", ["红", "a:b"]))
        await chat.send_text(key="other", prompt=build_prompt("ack"))
        question, notice = chat.fake.messages
        [first_click], [second_click] = [
            await chat.receive_callbacks(chat.fake.build_click(question, "a:b", user)) for user in ("1", "2")
        ]
        [ack] = await chat.receive_callbacks(chat.fake.build_click(notice, "Acknowledge", "1"))
        question.buttons["Forged"] = {"reach": "replay::1"} if fake_class is chats.FakeFeishuApp else "replay::1"
        assert await chat.receive_callbacks(chat.fake.build_click(question, "Forged", "1")) == []
    assert (first_click.type, first_click.data, ack.type) == ("answer", {"choice": compute_choice_id("a:b")}, "ack")
    assert len({first_click.event_id, second_click.event_id, ack.event_id}) == 3


@pytest.mark.parametrize("fake_class", TEXT_FAKES)
async def test_last_part_has_link_without_callback_secret(fake_class):
    async with open_chat(fake_class, **NO_CALLBACK_SECRETS.get(fake_class, {})) as chat:
        assert (await chat.send_text(LONG_TEXT, prompt=build_prompt())).kind is Kind.SENT
    *earlier, last = chat.fake.messages
    assert LINK in last.text and not last.buttons and not any(LINK in message.text for message in earlier)
    assert fake_class is not chats.FakeSlack or last.request["unfurl_links"] is False
    assert fake_class is not chats.FakeTelegram or last.request["disable_web_page_preview"] is True


@pytest.mark.parametrize("choices", [[], ["long " * 20, "b"]])
@pytest.mark.parametrize("fake_class", APPS)
async def test_question_gets_link_if_buttons_cannot_represent_it(fake_class, choices):
    async with open_chat(fake_class) as chat:
        await chat.send_text(prompt=build_prompt("answer", choices))
    assert LINK in chat.fake.texts[0] and not chat.fake.messages[0].buttons


async def test_link_stays_in_separate_part_when_retry_has_shorter_link():
    async with open_chat(chats.FakeTwilioSms) as chat:
        first = await chat.channel.send(chat.build_delivery("x" * 1560, prompt=build_prompt()))
        last = await chat.send_text("x" * 1560, prompt=build_prompt(link="https://r.test/a"), progress=first.progress)
        assert (await chat.send_text(prompt=build_prompt(link=LINK * 40))).code == "link_too_long"
    assert (first.kind, last.kind) == (Kind.PART, Kind.SENT)
    assert chat.fake.texts == ["x" * 1560, "Approve or reject: https://r.test/a"]


@pytest.mark.parametrize("fake_class", [*APPS, chats.FakeTwilioSms])
async def test_reply_to_any_part_references_send(fake_class):
    async with open_chat(fake_class) as chat:
        sent = await chat.send_text(LONG_TEXT)
        first, user = chat.fake.messages[0], chat.fake.to
        callbacks = [chat.fake.build_reply(first, "好 <&>", user)]
        if fake_class not in (chats.FakeWecomApp, chats.FakeTwilioSms):
            callbacks.append(chat.fake.build_reply(first, "好 <&>", user, is_quoting=False))
        for callback in callbacks:
            [reply] = await chat.receive_callbacks(callback)
            assert (reply.kind, reply.data) == ("reply", {"text": "好 <&>"})
            assert reply.reference in list_references(sent)
            assert reply.user == (None if fake_class is chats.FakeTwilioSms else user)


async def test_trusted_sms_sender_matches_number_normalized_by_twilio():
    async with open_chat(chats.FakeTwilioSms, trust_sender=True) as chat:
        sent = await chat.send_text(to=["+1 415 555 0123"])
        [reply] = await chat.receive_callbacks(chat.fake.build_reply(chat.fake.messages[0], "yes", "+14155550123"))
    assert reply.user == "+14155550123" and reply.reference in list_references(sent)


async def test_bot_messages_and_unrelated_group_messages_are_not_replies():
    async with open_chat(chats.FakeSlack) as chat:
        await chat.send_text()
        for overrides in ({"bot_id": "B1"}, {"subtype": "message_changed"}, {"channel_type": "channel"}):
            callback = chat.fake.build_reply(chat.fake.messages[0], "hi", "U1", False, **overrides)
            assert await chat.receive_callbacks(callback) == []
    async with open_chat(chats.FakeTelegram) as chat:
        await chat.send_text(to=["-100"])
        callback = chat.fake.build_reply(chat.fake.messages[0], "hi", "1", is_quoting=False)
        assert await chat.receive_callbacks(callback) == []


@pytest.mark.parametrize("fake_class", [*APPS, chats.FakeTwilioSms])
async def test_callback_with_wrong_secret_is_rejected(fake_class):
    async with open_chat(fake_class) as chat:
        await chat.send_text()
        valid = chat.fake.build_reply(chat.fake.messages[0], "yes", "4242")
        invalid = [
            replace(valid, headers={}, query={}),
            ProviderCallback(b"\xff<"),
            ProviderCallback(b"[]", method="GET"),
        ]
        if fake_class is not chats.FakeTelegram:  # Telegram does not sign the body
            invalid.append(replace(valid, body=valid.body[:30] + valid.body[31:]))
        for name in ("callback_token", "encrypt_key", "signing_secret", "secret_token", "auth_token"):
            setattr(chat.fake, name, "é someone else's")
        for callback in (*invalid, chat.fake.build_reply(chat.fake.messages[0], "yes", "4242")):
            with pytest.raises(Unauthorized):
                await chat.receive_callbacks(callback)


@pytest.mark.parametrize("fake_class", APPS)
async def test_channel_without_callback_secret_rejects_callbacks(fake_class):
    async with open_chat(fake_class, **NO_CALLBACK_SECRETS[fake_class]) as chat:
        await chat.send_text()
        with pytest.raises(Unauthorized, match="cannot verify"):
            await chat.receive_callbacks(chat.fake.build_reply(chat.fake.messages[0], "yes", "4242"))


@pytest.mark.parametrize("fake_class", [chats.FakeFeishuApp, chats.FakeSlack])
async def test_url_verification_echoes_challenge(fake_class):
    async with open_chat(fake_class) as chat:
        received = await chat.channel.receive(chat.fake.build_handshake("c-1").to_inbound())
    assert json.loads(received.body) == {"challenge": "c-1"} and not received.callbacks


async def test_wecom_url_verification_matches_known_vector_and_every_padding_length():
    query = {
        "timestamp": "1411443780",
        "nonce": "437374425",
        "msg_signature": "dd6b9c95b495b3f7e2901bfbc76c664930ffdb96",
        "echostr": "4ByGGj+sVCYcvGeQYhaKIk1o0pQRNbRjxybjTGblXrBaXlTXeOo1+bXFXDQQb1o6co6Yh9Bv41n7hOchLF6p+Q==",
    }
    async with open_chat(chats.FakeWecomApp, token="123456") as chat:
        received = await chat.channel.receive(ProviderCallback(query=query, method="GET").to_inbound())
        assert received.body == b"5927782489442352469"
        chat.fake.callback_token = "123456"
        for echo in ("x" * length for length in range(1, 34)):
            assert (await chat.channel.receive(chat.fake.build_handshake(echo).to_inbound())).body == echo.encode()
        chat.fake.corp_id = "another company"
        with pytest.raises(Unauthorized):
            await chat.receive_callbacks(chat.fake.build_handshake("x"))


def test_callback_signatures_match_known_vectors():
    assert decrypt_feishu_callback("test key", "P37w+VZImNgPEO1RBhJ6RtKl7n6zymIbEG1pReEzghk=") == b"hello world"
    fields = {"To": "+18005551212", "From": "+14158675309", "Caller": "+14158675309", "Digits": "1234"}
    fields["CallSid"] = "CA1234567890ABCDE"
    url = "https://mycompany.com/myapp.php?foo=1&bar=2"
    assert common.compute_signature("12345", url, fields.items()) == "RSOYDt4T1cUTdK1PDd93/VVr8B8="
    body = (
        b"token=xyzz0WbapA4vBCDEFasx0q6G&team_id=T1DC2JH3J&team_domain=testteamnow&channel_id=G8PSS9T3V"
        b"&channel_name=foobar&user_id=U2CERLKJA&user_name=roadrunner&command=%2Fwebhook-collect&text="
        b"&response_url=https%3A%2F%2Fhooks.slack.com%2Fcommands%2FT1DC2JH3J%2F397700885554%2F96rGlfmibIGlgc"
        b"ZRskXaIFfN&trigger_id=398738663015.47445629121.803a0bc887a14d10d2c447fce8b6703c"
    )
    expected = "v0=a2114d57b48eac39b9ad189dd8316235a7b4a8d21a10bd27519666489c69b503"
    assert slack.compute_signature("8f742231b10e8888abcd99yyyzzz85a5", "1531420618", body) == expected


async def test_slack_rejects_stale_callback_and_handles_malformed_payloads():
    async with open_chat(chats.FakeSlack) as chat:
        with pytest.raises(Unauthorized, match="clock"):
            await chat.receive_callbacks(chat.fake.build_signed_callback(b"{}", age_seconds=600))
        with pytest.raises(InvalidRequest):
            await chat.receive_callbacks(chat.fake.build_signed_callback(b"payload=[]"))
        assert await chat.receive_callbacks(chat.fake.build_signed_callback(b'{"event": [1]}')) == []


async def test_telegram_click_response_answers_callback_query():
    async with open_chat(chats.FakeTelegram) as chat:
        await chat.send_text(prompt=build_prompt())
        received = await chat.channel.receive(chat.fake.build_click(chat.fake.messages[0], "Reject", "1").to_inbound())
    assert json.loads(received.body) == {"method": "answerCallbackQuery", "callback_query_id": "q1"}


async def test_feishu_legacy_and_current_click_formats_are_one_event():
    async with open_chat(chats.FakeFeishuApp) as chat:
        await chat.send_text(prompt=build_prompt())
        click = (chat.fake.messages[0], "Approve", "ou_1")
        legacy = chat.fake.build_legacy_click(*click)
        assert await chat.receive_callbacks(legacy) == await chat.receive_callbacks(chat.fake.build_click(*click)) != []
        chat.fake.encrypt_key = None
        for unsigned in (replace(legacy, headers={}), chat.fake.build_click(*click)):
            with pytest.raises(Unauthorized):
                await chat.receive_callbacks(unsigned)


async def test_feishu_verifies_token_without_encrypt_key():
    async with open_chat(chats.FakeFeishuApp, encrypt_key=None) as chat:
        chat.fake.encrypt_key = None
        await chat.send_text()
        assert await chat.receive_callbacks(chat.fake.build_reply(chat.fake.messages[0], "yes", "ou_1"))
        chat.fake.verification_token = "another"
        for callback in (chat.fake.build_reply(chat.fake.messages[0], "yes", "ou_1"), chat.fake.build_handshake("c")):
            with pytest.raises(Unauthorized):
                await chat.receive_callbacks(callback)


@pytest.mark.parametrize("fake_class, status", [(chats.FakeTwilioSms, "undelivered"), (chats.FakeTwilioVoice, "busy")])
async def test_twilio_receipt_references_send_and_has_event_id_per_status(fake_class, status):
    async with open_chat(fake_class) as chat:
        sent = await chat.send_text()
        [first], [second] = [
            await chat.receive_callbacks(chat.fake.build_receipt(chat.fake.messages[0], name))
            for name in ("queued", status)
        ]
    assert (second.kind, second.type, second.reference) == ("receipt", status, sent.receipt)
    assert first.event_id != second.event_id


async def test_twilio_signature_may_include_default_port():
    async with open_chat(chats.FakeTwilioSms) as chat:
        callback = chat.fake.build_signed_callback("https://r.test:443/cb", MessageSid="S", MessageStatus="sent")
        assert (await chat.channel.receive(callback.to_inbound("https://r.test/cb"))).callbacks


@pytest.mark.parametrize("prompt", [None, build_prompt("ack", round="3&x")])
async def test_voice_call_omits_links_and_key_press_acknowledges(prompt):
    text = "**Disk** <Dial>1</Dial> &\x07 [graph](https://x.test/g) https://x.test/a `https://x.test/b`"
    async with open_chat(chats.FakeTwilioVoice) as chat:
        sent = await chat.send_text(text, prompt=prompt)
        [call] = chat.fake.messages
        [press] = await chat.receive_callbacks(chat.fake.build_key_press(call, "#"))
    assert call.text == "Disk <Dial>1</Dial> &  graph (a link) (a link)\nPress any key to acknowledge."
    assert (press.kind, press.type, press.user, press.reference) == ("click", "ack", call.to, sent.receipt)
    assert press.round == (prompt and prompt.round)


async def test_voice_call_refuses_unsupported_prompts_and_long_text():
    async with open_chat(chats.FakeTwilioVoice) as chat:
        assert (await chat.send_text(prompt=build_prompt())).code == "cannot_prompt"
        assert (await chat.send_text(prompt=build_prompt("answer", ["a"]))).code == "cannot_prompt"
        assert (await chat.send_text(LONG_TEXT)).code == "too_long"
        assert not chat.fake.calls


@pytest.mark.parametrize("letter, max_length", [("x", 2968), ("字", 495)])
async def test_voice_call_over_say_limit_is_refused(letter, max_length):
    async with open_chat(chats.FakeTwilioVoice) as chat:
        codes = [
            (await chat.send_text(letter * count, prompt=build_prompt("ack"))).code
            for count in (max_length, max_length + 5)
        ]
    assert codes == ["ok", "too_long"] and letter * max_length in chat.fake.texts[0]
    assert '?round=0.1#rc=3&amp;rp=5xx,ct,rt"' in chat.fake.messages[0].request["Twiml"]


@pytest.mark.parametrize("host", ["127.0.0.1:8080", "gateway", "10.0.0.5", "my_reach.test", "reach.local"])
async def test_twilio_callback_url_is_omitted_for_private_public_url(host):
    settings = {"type": "twilio_sms", "account_sid": "AC1", "auth_token": "a-token", "from": "+14155550100"}
    settings["base_url"] = "https://twilio.invalid"
    async with open_channel(settings, public_url=f"http://{host}") as channel:
        assert channel.callback_url is None
    async with open_channel(settings, public_url="https://r.test") as channel:
        assert channel.callback_url == "https://r.test/v1/callbacks/main"


@pytest.mark.parametrize(
    "status_before, status_after, code",
    [("ringing", "canceled", "recalled"), ("in-progress", "completed", "already_heard")],
)
async def test_recall_ends_voice_call_and_reports_whether_it_was_answered(status_before, status_after, code):
    async with open_chat(chats.FakeTwilioVoice) as chat:
        sent = await chat.send_text()
        chat.fake.call_status = status_before
        codes = [(await chat.channel.recall(chat.build_delivery(), sent)).code for _ in range(2)]
    assert (codes, chat.fake.call_status) == ([code, code], status_after)
