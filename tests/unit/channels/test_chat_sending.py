import asyncio
import json
import re
from dataclasses import asdict, replace

import pytest
from support.fakes import chats
from support.fakes.chats import ALL_FAKES, APPS, LINK, ROBOTS, TEXT_FAKES, build_prompt, open_chat
from support.fakes.long_message import REPORT, REPORT_FRAGMENTS, assert_report_intact

from agent_reach.channels.providers import dingtalk
from agent_reach.channels.providers.feishu import channel as feishu
from agent_reach.core.delivery import Kind
from agent_reach.core.errors import ConfigError
from agent_reach.core.security.redaction import mask_secrets
from agent_reach.testing.conformance import open_channel, sample_delivery
from agent_reach.testing.receiver import Answer, MockReceiver

ACCESS_TOKEN_FAKES = [chats.FakeWecomApp, chats.FakeFeishuApp]


@pytest.mark.parametrize("format", ["markdown", "text"])
@pytest.mark.parametrize("fake_class", TEXT_FAKES)
async def test_20_kb_of_chinese_markdown_arrives_intact_and_in_order(fake_class, format):
    async with open_chat(fake_class, max_parts=20) as chat:
        outcome = await chat.send_text(REPORT, format=format)
    assert outcome.kind is Kind.SENT and outcome.response["parts"] == len(chat.fake.messages) > 1
    assert_report_intact(chat.fake.texts)
    assert format == "text" or all(text.count("```") % 2 == 0 for text in chat.fake.texts)


@pytest.mark.parametrize("fake_class", TEXT_FAKES)
async def test_other_worker_resumes_at_next_part_after_failure(fake_class):
    async with open_chat(fake_class, max_parts=20) as chat:
        delivery = chat.build_delivery(REPORT)
        first = await chat.channel.send(delivery)
        assert first.kind is Kind.PART and len(chat.fake.messages) == 1
        chat.fake.script(503)
        failed = await chat.channel.send(replace(delivery, progress=first.progress))
        assert (failed.kind, failed.progress) == (Kind.RETRY, first.progress)
        async with open_channel(chat.fake.build_settings(max_parts=20)) as other_channel:
            stored = json.loads(json.dumps(failed.progress))
            assert (
                await chats.ChatHarness(chat.fake, other_channel).send_all_parts(replace(delivery, progress=stored))
            ).kind == "sent"
    assert_report_intact(chat.fake.texts)


async def test_resume_is_refused_if_settings_change_part_boundaries():
    async with open_chat(chats.FakeSlack) as chat:
        first = await chat.channel.send(chat.build_delivery(REPORT))
        async with open_channel(chat.fake.build_settings(template="Note: {{ body }}")) as changed_channel:
            outcome = await changed_channel.send(chat.build_delivery(REPORT, progress=first.progress))
    assert (outcome.kind, outcome.code, len(chat.fake.messages)) == (Kind.REFUSED, "text_changed", 1)


@pytest.mark.parametrize(
    "text, limit", [(REPORT, "max_parts of 4"), ("[" * 1_400_000, "200,000")], ids=["report", "huge"]
)
async def test_text_over_limit_is_refused_before_sending(text, limit):
    async with open_chat(chats.FakeWecomRobot, max_parts=4) as chat:
        outcome = await chat.send_text(text)
    assert (outcome.kind, outcome.code, chat.fake.calls) == (Kind.REFUSED, "too_long", [])
    assert limit in outcome.detail


@pytest.mark.parametrize(
    "fake_class, retry_after_seconds", zip(ALL_FAKES, [60, 600, 60, 60, 7, 7, 7, 1, 1], strict=True)
)
async def test_rate_limit_error_sets_retry_after(fake_class, retry_after_seconds):
    async with open_chat(fake_class) as chat:
        chat.fake.quota = (1, 60)
        assert (await chat.send_text(key="one")).kind is Kind.SENT
        outcome = await chat.send_text(key="two")
        assert chat.channel.settings.rate or chat.channel.settings.recipient_rate
    assert (outcome.kind, outcome.retry_after) == (Kind.THROTTLED, retry_after_seconds)


@pytest.mark.parametrize("to", [["nobody"], []])
@pytest.mark.parametrize("fake_class", [*APPS, chats.FakeTwilioSms, chats.FakeTwilioVoice])
async def test_missing_or_unknown_recipient_is_refused(fake_class, to):
    async with open_chat(fake_class) as chat:
        outcome = await chat.send_text(to=to)
    assert outcome.kind is Kind.REFUSED and outcome.detail and not chat.fake.messages


@pytest.mark.parametrize("to", ["@all", " @ALL", "a|b"])
async def test_wecom_refuses_multi_member_recipient(to):
    async with open_chat(chats.FakeWecomApp) as chat:
        assert (await chat.send_text(to=[to])).code == "bad_recipient" and not chat.fake.calls


@pytest.mark.parametrize(
    "fake_class, secret_name",
    zip(ALL_FAKES, "key secret secret secret app_secret token token auth_token auth_token".split(), strict=True),
)
async def test_wrong_credentials_are_refused_with_provider_error(fake_class, secret_name):
    async with open_chat(fake_class) as chat:
        setattr(chat.fake, secret_name, "changed")
        outcome = await chat.send_text()
        assert fake_class in ROBOTS or await chat.channel.available() == outcome.detail
    assert outcome.kind is Kind.REFUSED and not outcome.code.startswith("http")


@pytest.mark.parametrize("fake_class", ALL_FAKES)
async def test_availability_check_sends_no_message(fake_class):
    async with open_chat(fake_class) as chat:
        assert await chat.channel.available() is None and not chat.fake.messages


@pytest.mark.parametrize(
    "fake_class, response, expected",
    [
        (chats.FakeWecomRobot, {"errcode": -1}, Kind.RETRY),
        (chats.FakeWecomRobot, {}, Kind.UNKNOWN),
        (chats.FakeWecomRobot, Answer(json=[0]), Kind.UNKNOWN),
        (chats.FakeDingtalk, {"errcode": "0"}, Kind.SENT),
        (chats.FakeFeishuBot, {"StatusCode": 0}, Kind.SENT),
        (chats.FakeSlack, {"ok": False, "error": "internal_error"}, Kind.UNKNOWN),
        (chats.FakeSlack, {"ok": True}, Kind.UNKNOWN),
        (chats.FakeTelegram, Answer(502, {"ok": False, "error_code": 502}), Kind.UNKNOWN),
        (chats.FakeTwilioSms, Answer(500, {"code": 20500}), Kind.UNKNOWN),
    ],
)
async def test_response_body_determines_outcome_kind(fake_class, response, expected):
    async with open_chat(fake_class) as chat:
        chat.fake.script(response)
        assert (await chat.send_text()).kind is expected


async def test_telegram_refusal_reports_migrated_chat_id():
    async with open_chat(chats.FakeTelegram) as chat:
        chat.fake.script(Answer(400, {"error_code": 400, "parameters": {"migrate_to_chat_id": -100777}}))
        outcome = await chat.send_text()
    assert outcome.kind is Kind.REFUSED and "-100777" in outcome.detail


@pytest.mark.parametrize("fake_class", [*ACCESS_TOKEN_FAKES, chats.FakeDingtalk])
async def test_provider_deduplicates_retry_but_not_intentional_repeat(fake_class):
    async with open_chat(fake_class) as chat:
        for key in ("first", "first", "second"):
            await chat.send_text("Disk full", key=key)
        assert len(chat.fake.messages) == 2
        await chat.send_text("同" * 15_000, key="parts that are alike")
        assert (chat.channel.settings.dedup_window > 0) is (fake_class in ACCESS_TOKEN_FAKES)
    assert "".join(chat.fake.texts).count("同") == 15_000


async def test_wecom_text_has_no_dedup_suffix_without_dedup_window():
    async with open_chat(chats.FakeWecomApp, dedup_window=0) as chat:
        await chat.send_text("Disk full", key="first")
        await chat.send_text("Disk full", key="second")
    assert chat.fake.texts == ["Disk full"] * 2


@pytest.mark.parametrize("fake_class", ACCESS_TOKEN_FAKES)
async def test_concurrent_sends_share_one_token_fetch_and_one_refresh(fake_class):
    async with open_chat(fake_class) as chat:
        for fetch_count in (1, 2):
            outcomes = await asyncio.gather(*(chat.send_text(key=f"{fetch_count}-{index}") for index in range(20)))
            assert {outcome.kind for outcome in outcomes} == {Kind.SENT}
            assert sum("token" in call.path for call in chat.fake.calls) == fetch_count
            assert mask_secrets(chat.fake.token) == "***"
            chat.fake.expire_token()
    assert len(chat.fake.messages) == 40


async def test_token_rejected_twice_is_not_fetched_third_time():
    async with open_chat(chats.FakeWecomApp) as chat:
        chat.fake.respond = lambda call: chat.fake.handle_call(call) if "token" in call.path else {"errcode": 40014}
        assert (await chat.send_text()).kind is Kind.RETRY and len(chat.fake.calls) == 4


@pytest.mark.parametrize("response", [500, Answer(reset=True), Answer(hang=True), {"errcode": 0, "code": 0}])
@pytest.mark.parametrize("fake_class", ACCESS_TOKEN_FAKES)
async def test_failed_token_fetch_is_retryable_and_never_unknown(fake_class, response):
    async with open_chat(fake_class, timeout=0.5) as chat:
        chat.fake.script(response)
        outcome = await chat.send_text()
    assert outcome.kind is Kind.RETRY and "no access token" in outcome.detail


@pytest.mark.parametrize("fake_class", ACCESS_TOKEN_FAKES)
async def test_wrong_secret_is_sent_only_once(fake_class):
    async with open_chat(fake_class) as chat:
        chat.fake.secret = chat.fake.app_secret = "changed"
        outcomes = await asyncio.gather(*(chat.send_text(key=str(index)) for index in range(20)))
    assert {outcome.kind for outcome in outcomes} == {Kind.REFUSED} and len(chat.fake.calls) == 1


@pytest.mark.parametrize("fake_class", APPS)
async def test_recall_deletes_every_part_and_is_idempotent(fake_class):
    async with open_chat(fake_class) as chat:
        delivery = chat.build_delivery(REPORT)
        sent = await chat.send_all_parts(delivery)
        chat.fake.script(500)
        kinds = [(await chat.channel.recall(delivery, sent)).kind for _ in range(3)]
    assert kinds == [Kind.RETRY, Kind.SENT, Kind.SENT]
    assert [message.is_recalled for message in chat.fake.messages] == [True] * sent.response["parts"]


async def test_recall_reports_no_receipt_for_part_with_unknown_id():
    async with open_chat(chats.FakeSlack) as chat:
        first = await chat.channel.send(chat.build_delivery(REPORT))
        chat.fake.script(Answer(reset=True))
        unknown = await chat.send_text(REPORT, progress=first.progress)
        assert (await chat.channel.recall(chat.build_delivery(REPORT), unknown)).code == "no_receipt"
    assert chat.fake.messages[0].is_recalled


@pytest.mark.parametrize("fake_class", [*ROBOTS, chats.FakeTwilioSms])
async def test_channel_without_recall_refuses_recall(fake_class):
    async with open_chat(fake_class) as chat:
        assert not chat.channel.can("recall") and not chat.channel.can("show_outcome")
        assert (await chat.channel.recall(chat.build_delivery(), await chat.send_text())).code == "no_recall"


@pytest.mark.parametrize("format", ["markdown", "text"])
@pytest.mark.parametrize(
    "fake_class, mention",
    [
        (chats.FakeWecomRobot, "<@zhangsan>"),
        (chats.FakeWecomRobot, "@all"),
        (chats.FakeDingtalk, "@all"),
        (chats.FakeFeishuBot, '<at user_id="all"></at>'),
        (chats.FakeSlack, "<!channel>"),
        (chats.FakeSlack, "<@U123>"),
        (chats.FakeTelegram, "@durov"),
    ],
)
async def test_mention_is_active_only_with_allow_mentions(fake_class, mention, format):
    for allow_mentions in (False, True):
        async with open_chat(fake_class, allow_mentions=allow_mentions) as chat:
            await chat.send_text(f"看 {mention} now", title=mention, format=format)
        message = chat.fake.messages[0]
        assert (mention in message.text) is allow_mentions
        mentions_all = re.search(r'"mentioned_list": \["@all"|"isAtAll": true', json.dumps(message.request))
        assert bool(mentions_all) is (allow_mentions and mention == "@all")


async def test_sms_is_plain_text():
    async with open_chat(chats.FakeTwilioSms) as chat:
        await chat.send_text("**R&D** <b> 'x' [doc](https://x.test/?a=1&b=2)", title="Q&A")
    assert chat.fake.texts == ["Q&A\n\nR&D <b> 'x' doc (https://x.test/?a=1&b=2)"]


async def test_template_formats_message_and_template_error_is_refusal():
    async with open_chat(chats.FakeSlack, template="**{{ payload.title.upper() }}** {{ body }}") as chat:
        await chat.send_text("_fine_", title="<!here>")
        assert (await chat.send_text("no title")).code == "bad_message"
    assert chat.fake.texts == ["*&lt;!HERE&gt;* _fine_"]


async def test_every_part_contains_robot_keyword():
    async with open_chat(chats.FakeDingtalk, keyword="告警") as chat:
        chat.fake.keyword = "告警"
        assert (await chat.send_text(REPORT)).kind is Kind.SENT


def test_robot_signatures_match_known_vectors():
    signature = dingtalk.compute_signature("this is secret", "1700000000000")
    assert signature == "sSFWELbV2YwjdDQhWZwTcWlX5BWUx5J6TPpsZmuPii0="
    assert feishu.compute_signature("xxx", "1661860880") == "QnWVTSBe6FmQDE0bG6X0mURbI+DnvVyu1h+j5dHOjrU="


@pytest.mark.parametrize("fake_class", TEXT_FAKES)
async def test_personal_link_appears_in_no_outcome(fake_class):
    async with open_chat(fake_class) as chat:
        outcomes = [await chat.send_text(prompt=build_prompt("answer"))]
        description = f"bad text: {LINK}"
        fields = {"errmsg": description, "msg": description, "description": description, "message": description}
        for echo in (fields, fields | dict.fromkeys(("errcode", "code", "error_code"), 9)):
            chat.fake.script(Answer(400, echo))
            outcomes.append(await chat.send_text(prompt=build_prompt("answer")))
    assert LINK in chat.fake.texts[0] and "bad text" in outcomes[2].detail
    assert "personal_Token" not in json.dumps([asdict(outcome) for outcome in outcomes])


@pytest.mark.parametrize(
    "settings, expected_error",
    [
        ({"type": "wecom_robot", "url": "qyapi?key=1"}, "url: must be a URL"),
        ({"type": "wecom_robot", "url": "http://127.0.0.1/", "max_parts": 101}, "max_parts"),
        ({"type": "wecom_robot", "url": "http://127.0.0.1/", "template": "{{ x"}, "template"),
        ({"type": "wecom_app", "corp_id": "c", "agent_id": 1, "secret": "s", "token": "t"}, "set both"),
        ({"type": "wecom_app", "corp_id": "c", "agent_id": 1, "secret": "s", "dedup_window": "5h"}, "under 4h"),
        ({"type": "feishu", "app_id": "a"}, "app_id and app_secret"),
        ({"type": "feishu", "url": "http://127.0.0.1/", "encrypt_key": "k"}, "cannot be combined with url"),
        ({"type": "feishu", "url": "http://127.0.0.1/", "dedup_window": "1m"}, "a bot does not deduplicate"),
        ({"type": "telegram", "token": "a/b"}, "BotFather"),
        ({"type": "apprise", "url": "nonsense"}, "not an Apprise URL"),
    ],
)
async def test_invalid_settings_error_describes_fix(settings, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        async with open_channel(settings):
            pass


async def test_apprise_splits_at_service_limit_and_escapes_text():
    with MockReceiver() as service:
        url = service.url.replace("http", "json")
        async with open_channel({"type": "apprise", "url": url}) as channel:
            delivery = sample_delivery({"title": "周报", "text": f"@everyone\n\n{REPORT * 3}"})
            assert (await chats.ChatHarness(service, channel).send_all_parts(delivery)).kind is Kind.SENT
        bodies = [call.json["message"] for call in service.calls]
        assert len(bodies) == 2 and service.calls[0].json["title"] == "周报" and "@everyone" not in bodies[0]
        assert re.findall("|".join(map(re.escape, REPORT_FRAGMENTS)), "\0".join(bodies)) == REPORT_FRAGMENTS * 3
        async with open_channel({"type": "apprise", "url": url + "?format=html"}) as channel:
            await channel.send(sample_delivery({"text": "<i>\nx", "title": "<u>"}))
        assert service.calls[-1].json["message"] == "&lt;u&gt;<br/><br/>&lt;i&gt;<br/>x"
