"""The long-running commands that submit requests from another protocol: `agent-reach consume` and `mcp`."""

import signal
import sys
import threading
from typing import TYPE_CHECKING, Any, TextIO

import click

from .client_options import pass_client
from .options import DURATION, drop_empty_options, run_with_asyncio

if TYPE_CHECKING:
    from ..starter.sync_client import Reach


def _parse_properties(file: TextIO) -> dict[str, str]:
    properties = {}
    for line_number, line in enumerate(map(str.strip, file), 1):
        if line and not line.startswith("#"):
            name, separator, value = line.partition("=")
            if not separator:
                raise click.UsageError(f"{file.name}, line {line_number}: expected NAME=VALUE")
            properties[name.strip()] = value.strip()
    return properties


@click.command("consume")
@click.option("--stream", help="The Redis Stream to read.")
@click.option("--redis", metavar="URL", envvar="REACH_STREAM_URL", show_envvar=True, help="The stream's server.")
@click.option("--topic", help="The Kafka topic to read.")
@click.option("--brokers", metavar="HOST:PORT,...", help="The topic's cluster.")
@click.option(
    "--kafka-options",
    type=click.File(encoding="utf-8-sig", errors="replace"),
    help="A file of librdkafka's NAME=VALUE settings, such as credentials.",
)
@click.option("--group", default="agent-reach", show_default=True, help="The consumer group.")
@pass_client()
def consume_queue(
    reach: "Reach",
    stream: str | None,
    redis: str | None,
    topic: str | None,
    brokers: str | None,
    kafka_options: TextIO | None,
    group: str,
) -> None:
    """Submit the requests in a Redis Stream or a Kafka topic, until stopped."""
    from ..core.observability.logs import setup_logging

    setup_logging()
    stop = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop.set())
    if stream and redis and not topic:
        from ..starter.redis_stream import consume_stream

        consume_stream(reach, redis, stream, group=group, stop=stop)
    elif topic and brokers and not stream:
        from ..starter.kafka import consume_topic

        options = _parse_properties(kafka_options) if kafka_options else {}
        consume_topic(reach, brokers, topic, group=group, options=options, stop=stop)
    else:
        raise click.UsageError("pass --stream and --redis, or --topic and --brokers")


@click.command("mcp")
@click.option("--thread", help="The conversation's thread ID.  [default: a new one for each run]")
@click.option("--channel", help="Send on this channel, instead of routing by the rules.")
@click.option("--to", multiple=True, help="A recipient. Repeatable.")
@click.option("--approver", "approvers", multiple=True, help="A person to ask. Repeatable.")
@click.option("--timeout", type=DURATION, help="The time until a question expires.  [default: 30m]")
@click.option("--wait", type=DURATION, default="25s", show_default=True, help="The time until a call returns a handle.")
@pass_client()
@run_with_asyncio
async def serve_mcp(reach: "Reach", thread: str | None, wait: float, **fields: Any) -> None:
    """Serve the tools to an MCP client, on standard input and output."""
    from ..starter.mcp import McpServer
    from ..starter.tools import Tools

    # A separate file object, because Python aborts at exit if a thread is still reading from `sys.stdin`.
    lines = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
    await McpServer(Tools(reach, wait=wait, **drop_empty_options(fields)), thread).serve_lines(lines, click.echo)
