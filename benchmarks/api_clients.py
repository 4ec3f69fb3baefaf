"""Adapters that give the SDK, plain HTTP and the CLI one interface. A single status is returned as a JSON object."""

import asyncio
import json
import os
import subprocess
from typing import Any

from harness import BenchmarkHarness

from agent_reach import AsyncReach
from agent_reach.core.serialization import to_builtins
from agent_reach.devstack.services import CLI_COMMAND

WAIT_SECONDS = 50


class SdkAdapter:
    def __init__(self, agent: AsyncReach, operator: AsyncReach) -> None:
        self._agent, self._operator = agent, operator

    async def send_request(self, request: dict) -> dict:
        return to_builtins(await (await self._agent.submit(request)).wait(WAIT_SECONDS))

    async def send_batch(self, key: str, messages: list[dict]) -> dict:
        return to_builtins(await (await self._agent.send_many(messages, key=key)).wait(WAIT_SECONDS))

    async def approve_request(self, key: str) -> dict:
        return to_builtins(await self._operator.decide(key, "approve"))

    async def get_status(self, key: str) -> dict:
        return to_builtins(await self._agent.status(key))

    async def cancel_request(self, key: str) -> dict:
        return to_builtins(await self._agent.cancel(key))

    async def list_requests(self, limit: int) -> list:
        return (await self._agent.list(limit=limit)).requests

    async def list_items(self, key: str, limit: int) -> list:
        return (await self._agent.items(key, limit=limit)).items

    async def list_events(self, thread_id: str) -> list:
        return (await self._agent.events(thread_id)).events


class HttpAdapter:
    def __init__(self, harness: BenchmarkHarness) -> None:
        self._stack, self._http = harness.stack, harness.http

    async def _call_api(self, path: str, body: dict | None = None, caller: str = "bot", **query: Any) -> Any:
        method, url = "GET" if body is None else "POST", f"{self._stack.url}/v1/{path}"
        headers = {"authorization": f"Bearer {self._stack.get_key(caller)}"}
        async with self._http.request(method, url, json=body, params=query, headers=headers) as response:
            return await response.json()

    async def send_request(self, request: dict) -> dict:
        await self._call_api("reach", request)
        return await self._call_api(f"reach/{request['envelope_id']}", wait=WAIT_SECONDS)

    async def send_batch(self, key: str, messages: list[dict]) -> dict:
        return await self.send_request({"envelope_id": key, "messages": messages})

    async def approve_request(self, key: str) -> dict:
        return await self._call_api(f"reach/{key}/decision", {"action": "approve"}, caller="ada")

    async def get_status(self, key: str) -> dict:
        return await self._call_api(f"reach/{key}")

    async def cancel_request(self, key: str) -> dict:
        return await self._call_api(f"reach/{key}/cancel", {})

    async def list_requests(self, limit: int) -> list:
        return (await self._call_api("reach", limit=limit))["requests"]

    async def list_items(self, key: str, limit: int) -> list:
        return (await self._call_api(f"reach/{key}/items", limit=limit))["items"]

    async def list_events(self, thread_id: str) -> list:
        return (await self._call_api(f"threads/{thread_id}/events"))["events"]


async def run_command(*command: str, stdin: str = "", **env: str) -> str:
    """Return the stdout of `command`. Raises `AssertionError` if it writes to stderr."""
    result = await asyncio.to_thread(
        subprocess.run, command, input=stdin, env=os.environ | env, capture_output=True, text=True
    )
    if result.stderr:
        raise AssertionError(result.stderr)
    return result.stdout


class CliAdapter:
    """Starts a new process for each call."""

    def __init__(self, harness: BenchmarkHarness) -> None:
        self._stack = harness.stack

    async def _run_cli(self, *args: str, stdin: str = "", caller: str = "bot") -> list:
        env = {"REACH_URL": self._stack.url, "REACH_API_KEY": self._stack.get_key(caller)}
        stdout = await run_command(*CLI_COMMAND, *args, "--json", stdin=stdin, **env)
        return [json.loads(line) for line in stdout.split("\n") if line]

    async def send_request(self, request: dict) -> dict:
        return (await self._run_cli("send", "--wait", str(WAIT_SECONDS), stdin=json.dumps(request)))[0]

    async def send_batch(self, key: str, messages: list[dict]) -> dict:
        json_lines = "\n".join(map(json.dumps, messages))
        return (await self._run_cli("send", "--key", key, "--wait", str(WAIT_SECONDS), stdin=json_lines))[0]

    async def approve_request(self, key: str) -> dict:
        return (await self._run_cli("decide", key, "approve", caller="ada"))[0]

    async def get_status(self, key: str) -> dict:
        return (await self._run_cli("status", key))[0]

    async def cancel_request(self, key: str) -> dict:
        return (await self._run_cli("cancel", key))[0]

    async def list_requests(self, limit: int) -> list:
        return (await self._run_cli("list", "--limit", str(limit)))[0]["requests"]

    async def list_items(self, key: str, limit: int) -> list:
        return (await self._run_cli("items", key, "--limit", str(limit)))[0]["items"]

    async def list_events(self, thread_id: str) -> list:
        return await self._run_cli("events", thread_id)


ApiClient = SdkAdapter | HttpAdapter | CliAdapter
