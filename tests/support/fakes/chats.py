"""The fakes, grouped by provider capability, and a harness that calls a channel as the engine does."""

from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from agent_reach.channels.base import Channel
from agent_reach.core.delivery import Kind, Prompt
from agent_reach.testing.conformance import open_channel, sample_delivery
from support.fakes.dingtalk import FakeDingtalk
from support.fakes.feishu import FakeFeishuApp, FakeFeishuBot
from support.fakes.provider import FakeProvider
from support.fakes.slack import FakeSlack
from support.fakes.telegram import FakeTelegram
from support.fakes.twilio import FakeTwilioSms, FakeTwilioVoice
from support.fakes.wecom import FakeWecomApp, FakeWecomRobot

ROBOTS = [FakeWecomRobot, FakeDingtalk, FakeFeishuBot]
APPS = [FakeWecomApp, FakeFeishuApp, FakeSlack, FakeTelegram]
TEXT_FAKES = [*ROBOTS, *APPS, FakeTwilioSms]
ALL_FAKES = [*TEXT_FAKES, FakeTwilioVoice]

LINK = "https://reach.test/v1/respond/personal_Token-0123456789"


def build_prompt(type="approval", choices=(), round="0.1", link=LINK):
    return Prompt(type, link, round, list(choices))


@dataclass
class ChatHarness:
    fake: FakeProvider
    channel: Channel

    def build_delivery(self, text="Disk full", *, title=None, format=None, **fields):
        payload = {"text": text, "title": title, "format": format}
        return sample_delivery(payload, **{"to": [self.fake.to], **fields})

    async def send_all_parts(self, delivery):
        """Call `send` until its outcome is not `PART`, and return that outcome."""
        for _ in range(102):
            outcome = await self.channel.send(delivery)
            if outcome.kind is not Kind.PART:
                return outcome
            delivery = replace(delivery, progress=outcome.progress)
        raise AssertionError("send still returns PART after 102 calls")

    async def send_text(self, *text, **fields):
        return await self.send_all_parts(self.build_delivery(*text, **fields))

    async def receive_callbacks(self, callback):
        return (await self.channel.receive(callback.to_inbound())).callbacks


@asynccontextmanager
async def open_chat(fake_class, **settings):
    with fake_class() as fake:
        async with open_channel(fake.build_settings(**settings)) as channel:
            yield ChatHarness(fake, channel)
