import asyncio

from agent_reach.core.delivery import Kind
from agent_reach.testing.conformance import open_channel, sample_delivery
from agent_reach.testing.smtp import SmtpServer

LOGIN = ("agent", "a password")


def open_email_channel(server):
    settings = {"type": "email", "url": server.url, "from": "agent@example.com", "to": "ann@example.com"}
    return open_channel(settings | {"username": LOGIN[0], "password": LOGIN[1]})


async def test_consecutive_messages_share_connection_until_failure():
    with SmtpServer(login=LOGIN) as smtp:
        async with open_email_channel(smtp) as channel:
            smtp.data_replies = [250, 451, 250]
            kinds = [(await channel.send(sample_delivery())).kind for _ in range(3)]
    assert (kinds, len(smtp.login_attempts)) == ([Kind.SENT, Kind.RETRY, Kind.SENT], 2)


async def test_connection_dropped_by_server_is_replaced_within_attempt():
    with SmtpServer(login=LOGIN) as smtp:
        async with open_email_channel(smtp) as channel:
            await channel.send(sample_delivery())
            smtp._loop.call_soon_threadsafe(smtp._drop_connections)
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asyncio.sleep(0), smtp._loop))
            outcome = await channel.send(sample_delivery())
    assert (outcome.kind, len(smtp.messages), len(smtp.login_attempts)) == (Kind.SENT, 2, 2)
