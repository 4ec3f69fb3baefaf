"""Provider-specific responses and callbacks, as the providers' documentation and servers define them."""

import json
import logging
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from support.fakes import chats
from support.fakes.chats import LINK, build_prompt, open_chat

from agent_reach.channels.base import Inbound
from agent_reach.channels.providers.apprise import _OutcomeLogHandler
from agent_reach.core.delivery import Kind
from agent_reach.core.errors import Unauthorized
from agent_reach.routing.targets import find_link_address
from agent_reach.testing.conformance import open_channel, sample_delivery
from agent_reach.testing.receiver import Answer, MockReceiver

GROUP_ADDRESSES = [(chats.FakeSlack, "C0123"), (chats.FakeTelegram, "-100"), (chats.FakeFeishuApp, "oc_1")]


@pytest.mark.parametrize(
    "fake_class, response, expected",
    [
        (chats.FakeDingtalk, {"errcode": 660026}, Kind.THROTTLED),
        (chats.FakeFeishuBot, {"code": 11233}, Kind.THROTTLED),
        (chats.FakeFeishuBot, {"code": 11247}, Kind.THROTTLED),
        (chats.FakeFeishuBot, {"code": 2200}, Kind.UNKNOWN),
        (chats.FakeFeishuApp, Answer(400, {"code": 1500}), Kind.UNKNOWN),
        (chats.FakeFeishuApp, Answer(400, {"code": 230049}), Kind.UNKNOWN),
        (chats.FakeFeishuApp, Answer(429, {"code": 99991403}), Kind.REFUSED),
        (chats.FakeFeishuApp, Answer(400, {"code": 99991665}), Kind.SENT),  # with a new token
        (chats.FakeSlack, {"ok": False, "error": "team_added_to_org"}, Kind.RETRY),
        (chats.FakeSlack, {"ok": False, "error": "message_limit_exceeded"}, Kind.THROTTLED),
        (chats.FakeTwilioSms, Answer(400, {"code": 21611}), Kind.THROTTLED),
        (chats.FakeTwilioVoice, Answer(400, {"code": 22005}), Kind.THROTTLED),
        (chats.FakeWecomApp, {"errcode": 0}, Kind.SENT),
        (chats.FakeWecomApp, {"errcode": 0, "msgid": "m", "unlicenseduser": "zhangsan"}, Kind.REFUSED),
    ],
)
async def test_provider_error_code_determines_outcome_kind(fake_class, response, expected):
    async with open_chat(fake_class) as chat:
        await chat.channel.available()  # fetches the token
        chat.fake.script(response)
        assert (await chat.send_text()).kind is expected


@pytest.mark.parametrize("response", [Answer(403, body=b"Forbidden"), {"code": 2200}])
async def test_only_refused_secret_is_cached_for_minutes(response, monkeypatch):
    monkeypatch.setattr("agent_reach.channels.access_tokens.ERROR_CACHE_SECONDS", 0)
    async with open_chat(chats.FakeFeishuApp) as chat:
        chat.fake.script(response)
        assert [(await chat.send_text()).kind is Kind.SENT for _ in range(2)] == [False, True]


@pytest.mark.parametrize("fake_class, group", GROUP_ADDRESSES)
async def test_person_with_group_address_is_prompted_without_link(fake_class, group):
    with fake_class() as fake:
        async with open_channel(fake.build_settings(), people={"ada": {"addresses": {"main": group}}}) as channel:
            prompts = [build_prompt(), build_prompt("answer"), build_prompt("answer", ["long " * 20, "b"])]
            for index, prompt in enumerate(prompts):
                await chats.ChatHarness(fake, channel).send_text(to=[group], prompt=prompt, key=str(index))
            assert not channel.is_shared(group)
    approval, free_text, choice = fake.messages
    assert approval.buttons and LINK not in "".join(fake.texts)
    assert free_text.text.endswith("in a reply to this message.") and choice.text.endswith("long \nb")


@pytest.mark.parametrize("fake_class, group", GROUP_ADDRESSES)
async def test_group_address_gets_no_personal_link_without_callback_secret(fake_class, group):
    callback_secret_names = ("signing_secret", "secret_token", "verification_token", "encrypt_key")
    with fake_class() as fake:
        settings = {key: value for key, value in fake.build_settings().items() if key not in callback_secret_names}
        people = {"ada": {"addresses": {"main": group}}, "ben": {"addresses": {"main": fake.to}}}
        async with open_channel(settings, people=people) as channel:
            container = SimpleNamespace(config=channel.services.config, channels={"main": channel})
            assert [find_link_address(container, person, "main") for person in people] == [None, fake.to]


async def receive_reply_texts(fake_class, **fields):
    async with open_chat(fake_class) as chat:
        sent = await chat.send_text()
        replies = await chat.receive_callbacks(chat.fake.build_reply(chat.fake.messages[0], "yes", "4242", **fields))
    assert all(reply.reference in (sent.receipt, *sent.references) for reply in replies)
    return [reply.data["text"] for reply in replies]


async def test_slack_reply_text_is_restored_as_typed():
    mrkdwn = "<@UBOT> <mailto:a@x.test|a@x.test> <http://x.test|x.test> <https://x.test/?a&amp;b> <@U2>"
    mrkdwn += " <https://x.test/d|doc> &lt;http://y&gt;"
    typed = "a@x.test x.test https://x.test/?a&b <@U2> doc (https://x.test/d) <http://y>"
    assert await receive_reply_texts(chats.FakeSlack, mrkdwn=mrkdwn) == [typed]


async def test_feishu_reply_text_is_restored_as_typed():
    mentions = [{"key": "@_user_1", "name": "Bot"}, {"key": "@_user_2", "name": "李四"}]
    group = {"chat_type": "group", "mentions": mentions}
    content = json.dumps({"text": "@_user_1 ask @_user_2"})
    assert await receive_reply_texts(chats.FakeFeishuApp, content=content, **group) == ["ask @李四"]
    rows = [[{"tag": "at", "user_id": "@_user_1"}, {"tag": "text", "text": " 1. see "}]]
    rows += [[{"tag": "img"}, {"tag": "a", "text": "doc", "href": "https://x.test"}]]
    post = {"message_type": "post", "content": json.dumps({"title": "", "content": rows})}
    assert await receive_reply_texts(chats.FakeFeishuApp, **post, **group) == ["1. see \ndoc (https://x.test)"]


@pytest.mark.parametrize(
    "fields, expected",
    [
        ({"text": None, "caption": "this one"}, ["this one"]),
        ({"text": "/start"}, []),
        ({"reply_to_message": {"message_id": 5, "from": {"is_bot": False}, "text": "mine"}}, ["yes"]),
    ],
)
async def test_telegram_caption_is_reply_and_start_command_is_ignored(fields, expected):
    async with open_chat(chats.FakeTelegram) as chat:
        sent = await chat.send_text()
        message = json.loads(chat.fake.build_reply(chat.fake.messages[0], "yes", "4242").body)["message"]
        replies = await chat.receive_callbacks(chat.fake.build_update(message=message | fields))
    assert [reply.data["text"] for reply in replies] == expected
    assert all(reply.reference in (sent.receipt, *sent.references) for reply in replies)


async def test_replayed_old_reply_is_rejected():
    with pytest.raises(Unauthorized, match="a day old"):
        await receive_reply_texts(chats.FakeFeishuApp, create_time="1609073151345")
    async with open_chat(chats.FakeWecomApp) as chat:
        chat.fake.callback_age_seconds = 2 * 3600
        with pytest.raises(Unauthorized, match="clock"):
            await chat.receive_callbacks(chat.fake.build_reply(None, "yes", "ZhangSan"))


async def test_wecom_user_id_is_case_insensitive():
    people = {"ada": {"addresses": {"main": "zhangsan"}}}
    with chats.FakeWecomApp() as fake:
        async with open_channel(fake.build_settings(), people=people) as channel:
            callback = fake.build_reply(None, "yes", "ZhangSan")
            [reply] = await chats.ChatHarness(fake, channel).receive_callbacks(callback)
    assert reply.user == "zhangsan"


@pytest.mark.parametrize("length, has_buttons", [(10, True), (11, False)])
async def test_wecom_button_label_limit_is_ten_chinese_characters(length, has_buttons):
    async with open_chat(chats.FakeWecomApp) as chat:
        await chat.send_text(prompt=build_prompt("answer", ["字" * length, "b"]))
    assert bool(chat.fake.messages[0].buttons) is has_buttons


async def test_twilio_signature_covers_encoded_channel_name_and_get_callbacks():
    async with open_chat(chats.FakeTwilioSms) as chat:
        chat.channel.name = "短信"
        await chat.send_text()
        decoded_url = "http://127.0.0.1:8080/v1/callbacks/短信"
        receipt = chat.fake.build_receipt(chat.fake.messages[0], "delivered")
        assert (await chat.channel.receive(receipt.to_inbound(decoded_url))).callbacks
        fields = {"MessageSid": "SM1", "From": chat.fake.to, "Body": "yes"}
        headers = chat.fake.build_signed_callback(f"{chat.channel.callback_url}?{urlencode(fields)}").headers
        received = await chat.channel.receive(
            Inbound("GET", f"{decoded_url}?{urlencode(fields)}", fields, headers, b"")
        )
    assert received.callbacks[0].data == {"text": "yes"}


@pytest.mark.parametrize("code, expected", [(42901, Kind.THROTTLED), (40301, Kind.REFUSED), (50001, Kind.UNKNOWN)])
async def test_apprise_classifies_ntfy_error_codes(code, expected):
    with MockReceiver() as ntfy:
        ntfy.script(Answer(code // 100, {"code": code, "error": "no"}))
        url = ntfy.url.replace("http", "ntfy") + "/alerts?mode=private"
        async with open_channel({"type": "apprise", "url": url}) as channel:
            assert (await channel.send(sample_delivery())).kind is expected and len(ntfy.calls) == 1


def test_apprise_keeps_unknown_outcome_of_earlier_call():
    logger = logging.Logger("service")
    logger.addHandler(handler := _OutcomeLogHandler())
    try:
        raise ConnectionResetError
    except OSError:
        logger.warning("A Connection error occurred")
    logger.warning("Failed to send: error=429.")
    assert handler.outcome.kind is Kind.UNKNOWN
