"""Measures the latency of each feature through every client, and prints a Markdown table. See docs/performance.md."""

import asyncio
import base64
import json
import os
import platform
import random
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter, itemgetter
from statistics import median
from typing import Any

import click
import uvloop
from api_clients import WAIT_SECONDS, ApiClient, CliAdapter, HttpAdapter, SdkAdapter, run_command
from harness import BenchmarkHarness, open_harness, submit_concurrently
from payloads import build_payload

from agent_reach import AsyncReach
from agent_reach.core.views import RequestView
from agent_reach.devstack.services import CLI_COMMAND
from agent_reach.testing.stack import merge_config

SDK_TEMPORAL, SDK_GATEWAY, PLAIN_HTTP, CLI = COLUMNS = ("SDK to Temporal", "SDK to the gateway", "Plain HTTP", "CLI")
APPROVAL_FIELDS = {"channel": "mail", "expect": {"type": "approval", "approvers": ["ada"], "timeout": "1d"}}
# A table cell takes at least `--rounds` samples, and more until it reaches either limit.
MAX_SAMPLING_SECONDS, MAX_SAMPLE_COUNT = 0.15, 15

# Takes a client, and the result of the case's `setup` or None.
Operation = Callable[[ApiClient, Any], Awaitable[Any]]


@dataclass
class FeatureCase:
    """One table row. Only `operation` is timed, and `extract_actual` of its result must equal `expected`."""

    label: str
    operation: Operation
    expected: object
    extract_actual: Callable[[Any], object] = itemgetter("status")
    setup: Callable[[], Awaitable[Any]] | None = None  # runs before each sample
    columns: tuple[str, ...] = COLUMNS  # the clients that the case applies to

    async def measure_median_ms(self, client: ApiClient, min_samples: int) -> float:
        samples_ms, deadline = [], time.monotonic() + MAX_SAMPLING_SECONDS
        while len(samples_ms) < min_samples or (len(samples_ms) < MAX_SAMPLE_COUNT and time.monotonic() < deadline):
            setup_result = await self.setup() if self.setup else None
            started_at = time.monotonic()
            result = await self.operation(client, setup_result)
            samples_ms.append(1000 * (time.monotonic() - started_at))
            if (actual := self.extract_actual(result)) != self.expected:
                raise AssertionError(f"{self.label}: expected {self.expected}, got {actual}")
        return median(samples_ms)


class FeatureCaseGenerator:
    """Each public method prepares the data for one feature, and yields its cases."""

    def __init__(self, harness: BenchmarkHarness, scale: float, seed: int) -> None:
        self._harness, self._scale, self._rng = harness, scale, random.Random(seed)
        letters = "etaoinshrdlcumwfgypbvk" * 4 + "äéß订单"
        self._vocabulary = ["".join(self._rng.choices(letters, k=2 + n % 8)) for n in range(5000)]

    def _scale_size(self, size: int) -> int:
        return max(round(size * self._scale), 2)

    def _generate_text(self, word_count: int) -> str:
        return " ".join(self._rng.choices(self._vocabulary, k=word_count))

    def _build_steps(self, count: int) -> list[dict]:
        return [{"payload": build_payload(n), "compensate": {"payload": {"undo": n}}} for n in range(count)]

    def _build_messages(self, count: int) -> list[dict]:
        prefix = self._harness.make_unique_id()
        return [{"envelope_id": f"{prefix}-{n}", "payload": {"text": self._generate_text(4)}} for n in range(count)]

    def _build_send_case(self, label: str, expected_status: str = "delivered", **fields: Any) -> FeatureCase:
        def send_request(client: ApiClient, _: None) -> Awaitable[dict]:
            return client.send_request({"envelope_id": self._harness.make_unique_id(), **fields})

        return FeatureCase(label, send_request, expected_status)

    async def _create_settled_request(self, **fields: Any) -> str:
        """Send a request, and return its key once it has closed or, with `expect`, is waiting for the response."""
        sent = await self._harness.reach.send(key=self._harness.make_unique_id(), **fields)
        await sent.wait(WAIT_SECONDS, until_closed="expect" not in fields)
        return sent.envelope_id

    def _create_open_approval(self) -> Awaitable[str]:
        return self._create_settled_request(payload=build_payload(0), **APPROVAL_FIELDS)

    async def generate_startup_cases(self) -> AsyncIterator[FeatureCase]:
        def build_command_operation(*command: str) -> Operation:
            return lambda client, _: run_command(*command)

        def build_python_operation(code: str) -> Operation:
            return build_command_operation(sys.executable, "-P", "-c", f"{code}; print('ok')")

        stack = self._harness.stack
        import_code, send_template = "import agent_reach", "from agent_reach import Reach; {}.send('Hello')"
        gateway_code = send_template.format(f"Reach({stack.url!r}, api_key={stack.get_key()!r})")
        temporal_code = send_template.format(f"Reach.temporal({str(stack.config_path)!r}, agent_id='bot')")
        send_args = ("send", "Hello", "--config", str(stack.config_path), "--as", "bot")
        for label, operation, *columns in [
            ("New process: interpreter only", build_python_operation("pass"), CLI),
            ("New process: `import agent_reach`", build_python_operation(import_code), SDK_TEMPORAL, SDK_GATEWAY),
            ("New process: one `send` to Temporal", build_python_operation(temporal_code), SDK_TEMPORAL),
            ("New process: one `send` to the gateway", build_python_operation(gateway_code), SDK_GATEWAY),
            ("`agent-reach send --config`", build_command_operation(*CLI_COMMAND, *send_args), CLI),
            ("`agent-reach --help`", build_command_operation(*CLI_COMMAND, "--help"), CLI),
        ]:
            yield FeatureCase(label, operation, True, bool, columns=tuple(columns))

    async def generate_send_cases(self) -> AsyncIterator[FeatureCase]:
        yield self._build_send_case("Send and wait, small", payload=build_payload(0))
        rows = [
            {"id": n, "note": self._generate_text(10), "tags": [n % 7, True]} for n in range(self._scale_size(9000))
        ]
        for field_name, value in {"text": self._generate_text(self._scale_size(140_000)), "rows": rows}.items():
            payload = {field_name: value}
            size_mb = len(json.dumps(payload, ensure_ascii=False, separators=(",", ":")).encode()) / 1e6
            yield self._build_send_case(f"Send and wait, {size_mb:.1f} MB of {field_name}", payload=payload)

    async def generate_saga_cases(self) -> AsyncIterator[FeatureCase]:
        step_count, failing_step = self._scale_size(20), {"payload": {"of": "{{ steps.0.response.missing }}"}}
        yield self._build_send_case("Saga of 2 steps", steps=self._build_steps(2))
        yield self._build_send_case(f"Saga of {step_count} steps", steps=self._build_steps(step_count))
        steps = [*self._build_steps(step_count // 4), failing_step]
        yield self._build_send_case(f"Saga of {step_count // 4} steps, compensated", "compensated", steps=steps)
        steps = [*self._build_steps(1), failing_step]
        yield self._build_send_case("Saga that fails and escalates", "dead", steps=steps, on_failure="escalate")

    async def generate_approval_cases(self) -> AsyncIterator[FeatureCase]:
        async def approve_and_wait(client: ApiClient, key: str) -> RequestView:
            long_poll = self._harness.reach.status(key, wait=WAIT_SECONDS, until_closed=True)
            view, _ = await asyncio.gather(long_poll, client.approve_request(key))
            return view

        yield FeatureCase(
            "Request an approval", lambda client, _: self._create_open_approval(), True, bool, columns=(SDK_TEMPORAL,)
        )
        yield FeatureCase(
            "Approve, until the agent's wait returns",
            approve_and_wait,
            "approved",
            attrgetter("status"),
            setup=self._create_open_approval,
            columns=(SDK_GATEWAY, PLAIN_HTTP, CLI),
        )

    async def generate_email_cases(self) -> AsyncIterator[FeatureCase]:
        yield self._build_send_case("E-mail, short", channel="mail", payload=build_payload(0))
        markdown, attachment_bytes = "", self._scale_size(500_000)
        for _ in range(self._scale_size(100)):
            markdown += f"## {self._generate_text(3)}\n\n**{self._generate_text(2)}** {self._generate_text(50)}\n\n"
            markdown += f"- [{self._generate_text(2)}](https://example.com)\n- `{self._generate_text(1)}`\n\n"
        content = base64.b64encode(self._rng.randbytes(attachment_bytes)).decode()
        payload = {"text": markdown, "attachments": [{"filename": "report.pdf", "base64": content}]}
        label = f"E-mail, {len(markdown) // 1000} kB of Markdown and a {attachment_bytes // 1000} kB file"
        yield self._build_send_case(label, channel="mail", payload=payload)

    async def generate_status_cases(self) -> AsyncIterator[FeatureCase]:
        step_count, item_count = min(self._scale_size(50), 50), self._scale_size(1000)
        closed_key = await self._create_settled_request(payload=build_payload(0))
        open_key = await self._create_open_approval()
        saga_key = await self._create_settled_request(steps=self._build_steps(step_count))
        batch_key = await self._create_settled_request(messages=self._build_messages(item_count))
        for label, expected_status, key in [
            ("closed", "delivered", closed_key),
            ("open", "waiting", open_key),
            (f"a saga of {step_count} steps", "delivered", saga_key),
            (f"a batch of {item_count:,}", "delivered", batch_key),
        ]:
            yield FeatureCase(f"Status, {label}", lambda client, _, key=key: client.get_status(key), expected_status)

    async def generate_concurrent_status_cases(self) -> AsyncIterator[FeatureCase]:
        call_count, key = self._scale_size(300), await self._create_settled_request(payload=build_payload(0))

        async def get_statuses(client: ApiClient, _: None) -> list[dict]:
            return await asyncio.gather(*(client.get_status(key) for _ in range(call_count)))

        label = f"Status, {call_count} concurrent calls"
        yield FeatureCase(label, get_statuses, call_count, len, columns=(SDK_TEMPORAL, SDK_GATEWAY, PLAIN_HTTP))

    async def generate_event_cases(self) -> AsyncIterator[FeatureCase]:
        def create_event(thread_id: str, number: int) -> Awaitable[str]:
            """An expired request adds one event to its thread."""
            fields = {"thread_id": thread_id, "ordered": False, "expires_at": "2000-01-01T00:00:00Z"}
            return self._create_settled_request(payload=build_payload(number), **fields)

        def list_events(thread_id: str, client: ApiClient, _: None) -> Awaitable[list]:
            return client.list_events(thread_id)

        for event_count in (1, self._scale_size(50)):
            thread_id = self._harness.make_unique_id()
            await submit_concurrently(event_count, partial(create_event, thread_id))
            yield FeatureCase(f"Events, {event_count}", partial(list_events, thread_id), event_count, len)

    async def generate_cancel_cases(self) -> AsyncIterator[FeatureCase]:
        yield FeatureCase(
            "Cancel", lambda client, key: client.cancel_request(key), "cancelled", setup=self._create_open_approval
        )

    async def generate_item_cases(self) -> AsyncIterator[FeatureCase]:
        item_count = self._scale_size(5000)
        key = await self._create_settled_request(messages=self._build_messages(item_count))
        for limit in (min(10, item_count), min(1000, item_count)):
            label = f"Items, {limit:,} of {item_count:,}"
            yield FeatureCase(label, lambda client, _, limit=limit: client.list_items(key, limit), limit, len)

    async def generate_batch_cases(self) -> AsyncIterator[FeatureCase]:
        async def build_messages(count: int) -> list[dict]:
            return self._build_messages(count)

        for item_count in (10, self._scale_size(2000)):
            yield FeatureCase(
                f"Send {item_count:,} messages and wait",
                lambda client, messages: client.send_batch(self._harness.make_unique_id(), messages),
                {"delivered": item_count},
                itemgetter("items"),
                setup=partial(build_messages, item_count),
            )

    async def generate_list_cases(self) -> AsyncIterator[FeatureCase]:
        # No worker polls this task queue, so creating the requests costs only their workflow starts.
        stack, request_count = self._harness.stack, min(self._scale_size(1000), 1000)
        config_path = stack.directory / "unserved.yaml"
        config_path.write_text(json.dumps(merge_config(stack.config, {"temporal": {"task_queue": "unserved"}})))
        agent = AsyncReach.temporal(config_path, agent_id="bot")
        await submit_concurrently(request_count, lambda n: agent.send(build_payload(n), task_id=f"task-{n % 7}"))
        while len((await agent.list(status="pending", limit=request_count)).requests) < request_count:
            await asyncio.sleep(0.5)
        for limit in (min(10, request_count), request_count):
            yield FeatureCase(
                f"List, {limit:,}", lambda client, _, limit=limit: client.list_requests(limit), limit, len
            )


# By command-line name, in order of execution.
FEATURES = {
    "start": FeatureCaseGenerator.generate_startup_cases,
    "send": FeatureCaseGenerator.generate_send_cases,
    "saga": FeatureCaseGenerator.generate_saga_cases,
    "approval": FeatureCaseGenerator.generate_approval_cases,
    "email": FeatureCaseGenerator.generate_email_cases,
    "status": FeatureCaseGenerator.generate_status_cases,
    "crowd": FeatureCaseGenerator.generate_concurrent_status_cases,
    "events": FeatureCaseGenerator.generate_event_cases,
    "cancel": FeatureCaseGenerator.generate_cancel_cases,
    "items": FeatureCaseGenerator.generate_item_cases,
    "file": FeatureCaseGenerator.generate_batch_cases,
    "list": FeatureCaseGenerator.generate_list_cases,
}


async def run_benchmarks(names: list[str], scale: float, seed: int, min_samples: int) -> None:
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()};", end=" ")
    print(f"scale {scale:g}, seed {seed}. Median milliseconds.\n")
    print(f"| Feature | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}", flush=True)
    async with open_harness() as harness:
        stack = harness.stack
        # An installed package has cached bytecode, so enable the cache even if the calling shell disables it.
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=str(stack.directory / "bytecode"))
        agent, operator = (AsyncReach(stack.url, api_key=stack.get_key(name)) for name in ("bot", "ada"))
        clients = {
            SDK_TEMPORAL: SdkAdapter(harness.reach, operator),
            SDK_GATEWAY: SdkAdapter(agent, operator),
            PLAIN_HTTP: HttpAdapter(harness),
            CLI: CliAdapter(harness),
        }
        async with agent, operator:
            for client in clients.values():  # warm-up
                await client.send_request({"envelope_id": harness.make_unique_id(), "payload": build_payload(0)})
            for name in names:
                async for case in FEATURES[name](FeatureCaseGenerator(harness, scale, seed)):
                    cells = [
                        f"{await case.measure_median_ms(client, min_samples):,.1f}" if column in case.columns else ""
                        for column, client in clients.items()
                    ]
                    print(f"| {case.label} | {' | '.join(cells)} |", flush=True)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(FEATURES)))
@click.option("--scale", type=click.FloatRange(0.2, 1.4), default=1.0, help="Multiplier for the large input sizes.")
@click.option("--seed", type=int, default=0, help="Seed for the generated texts and attachments.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True, help="Minimum samples per cell.")
def main(names: tuple[str, ...], scale: float, seed: int, rounds: int) -> None:
    """Measure the latency of the named features, or of all features."""
    uvloop.install()
    asyncio.run(run_benchmarks([name for name in FEATURES if name in (names or FEATURES)], scale, seed, rounds))


if __name__ == "__main__":
    main()
