"""Runs the workers of the two Temporal baselines: `TextbookWorkflow` and `EmptyWorkflow`."""

import asyncio
import os
import socket
from email.message import EmailMessage

import aiohttp
import aiosmtplib
import uvloop
from payloads import HOST, build_signed_request
from redis.asyncio import Redis
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker
from textbook_workflow import TextbookWorkflow

from agent_reach.worker import NONSTICKY_POLL_RATIO, POLL_COUNT

HTTP_PORT, SMTP_PORT = int(os.environ["BENCH_HTTP_PORT"]), int(os.environ["BENCH_SMTP_PORT"])
_udp_socket = socket.socket(type=socket.SOCK_DGRAM)


@workflow.defn
class EmptyWorkflow:
    """The upper bound on throughput. It is unsandboxed, and reports its run by UDP, which adds no server load."""

    @workflow.run
    async def run(self, message: dict) -> None:
        _udp_socket.sendto(message["key"].encode(), (HOST, HTTP_PORT))


class TextbookActivities:
    def __init__(self) -> None:
        self._http = aiohttp.ClientSession(raise_for_status=True)
        self._redis = Redis.from_url(os.environ["BENCH_REDIS"])

    @activity.defn
    async def route_message(self, message: dict) -> str:
        return message["channel"]

    @activity.defn
    async def send_hook(self, message: dict) -> None:
        body, headers = build_signed_request(message["key"], message["payload"])
        async with self._http.post(f"http://{HOST}:{HTTP_PORT}/hook", data=body, headers=headers) as response:
            await response.read()

    @activity.defn
    async def send_mail(self, message: dict) -> None:
        email = EmailMessage()
        email["From"], email["To"] = "agent@example.com", "ops@example.com"
        email["Subject"] = message["payload"]["title"]
        email.set_content(message["payload"]["text"])
        await aiosmtplib.send(email, hostname=HOST, port=SMTP_PORT, local_hostname="bench", start_tls=False)

    @activity.defn
    async def record_delivery(self, key: str) -> None:
        await self._redis.set(key, "sent", ex=3600)


async def run_workers() -> None:
    client, textbook = await Client.connect(os.environ["BENCH_TEMPORAL"]), TextbookActivities()
    activities = [textbook.route_message, textbook.send_hook, textbook.send_mail, textbook.record_delivery]
    polling = {"max_concurrent_workflow_task_polls": POLL_COUNT, "nonsticky_to_sticky_poll_ratio": NONSTICKY_POLL_RATIO}
    unsandboxed = UnsandboxedWorkflowRunner()
    async with (
        Worker(client, task_queue="TextbookWorkflow", workflows=[TextbookWorkflow], activities=activities, **polling),
        Worker(client, task_queue="EmptyWorkflow", workflows=[EmptyWorkflow], workflow_runner=unsandboxed, **polling),
    ):
        print("ready", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.install()
    asyncio.run(run_workers())
