"""A plug-in channel that leaks its payload into exception messages."""

from agent_reach.channels.base import Channel
from agent_reach.core.channel_settings import ChannelSettings
from agent_reach.core.delivery import Kind, Outcome


class RaisingChannel(Channel):
    Settings = ChannelSettings

    async def send(self, delivery):
        if not delivery.prompt:
            raise ValueError(delivery.payload)
        return Outcome(Kind.SENT)

    async def status(self, delivery, last):
        raise ValueError(delivery.payload)

    async def show_outcome(self, delivery, sent, text):
        raise RuntimeError(delivery.payload) from ValueError(delivery.payload)
