"""Builds a Temporal worker from the workflows and activities, and runs it: `python worker.py --config FILE`."""

import asyncio
import gc
import os
import runpy
import signal
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio.worker import Worker
from tenacity import RetryCallState, retry, retry_if_exception_type, wait_fixed

from agent_reach.activities.archive import ArchiveActivities
from agent_reach.activities.batches import BatchActivities
from agent_reach.activities.control import ControlActivities
from agent_reach.activities.decisions import DecisionActivities
from agent_reach.activities.delivery.activities import DeliveryActivities
from agent_reach.activities.delivery.admission import AdmissionController
from agent_reach.activities.delivery.batch_chunk import ChunkRun
from agent_reach.activities.delivery.eager_send import EagerSender
from agent_reach.activities.delivery.event_push import EventPusher
from agent_reach.activities.delivery.message_builder import MessageBuilder
from agent_reach.activities.delivery.recovery import AttemptRecovery
from agent_reach.activities.delivery.sender import Sender
from agent_reach.activities.digests import DigestActivities
from agent_reach.activities.escalation import EscalationActivities
from agent_reach.activities.routing import RoutingActivities
from agent_reach.activities.threads import ThreadActivities
from agent_reach.core.attempts import ATTEMPT_OVERHEAD_SECONDS
from agent_reach.core.config.models import Config
from agent_reach.core.errors import Unavailable
from agent_reach.core.observability.logs import log_event, log_warning
from agent_reach.services.archive.schedule import sync_archive_schedule
from agent_reach.services.container import Container
from agent_reach.services.ledger_rebuild import LedgerRebuilder
from agent_reach.services.permit_dispatcher import PermitDispatcher, RequestWaker
from agent_reach.services.telemetry import run_metrics_collector, setup_telemetry
from agent_reach.stores.redis.limiter import ChannelLimiter
from agent_reach.stores.redis.offline_pacing import create_position_finder
from agent_reach.stores.temporal.namespace import register_search_attributes, validate_retention
from agent_reach.stores.temporal.workarounds import PatchedWorkflowRunner
from agent_reach.workflows.batch import BatchWorkflow
from agent_reach.workflows.control import ControlWorkflow
from agent_reach.workflows.digest import DigestWorkflow, SummaryWorkflow
from agent_reach.workflows.escalation import EscalationWorkflow
from agent_reach.workflows.record_keeping import ArchiveWorkflow, AuditWorkflow, ProbeWorkflow, RestoredKeyWorkflow
from agent_reach.workflows.request.workflow import RequestWorkflow
from agent_reach.workflows.thread.workflow import EventPageWorkflow, ThreadWorkflow
from agent_reach.workflows.unmatched_callback import UnmatchedCallbackWorkflow

WORKFLOWS = [
    RequestWorkflow,
    BatchWorkflow,
    ThreadWorkflow,
    EventPageWorkflow,
    EscalationWorkflow,
    UnmatchedCallbackWorkflow,
    ControlWorkflow,
    DigestWorkflow,
    SummaryWorkflow,
    ArchiveWorkflow,
    AuditWorkflow,
    ProbeWorkflow,
    RestoredKeyWorkflow,
]

# Each channel's `concurrency` bounds its sends. This only has to be too high for a slow channel to exhaust.
TASK_SLOT_COUNT = 1000
# New requests get most polls, so that a busy thread handles several signals in one task. Temporal limits open polls.
POLL_COUNT, NONSTICKY_POLL_RATIO = 40, 0.75


def build_activities(
    container: Container, limiter: ChannelLimiter, waker: RequestWaker, rebuilder: LedgerRebuilder
) -> list[Callable[..., Any]]:
    """Return every activity, wired to the services of `container` and to those that only a worker has."""
    client, live_config, redis, requests = container.client, container.live_config, container.redis, container.requests
    admission = AdmissionController(live_config, container.health, limiter)
    builder = MessageBuilder(live_config, client, requests.queries)
    recovery = AttemptRecovery(container.ledger, client)
    sender = Sender(
        live_config, admission, builder, limiter, container.ledger, recovery, requests.queries, container.cipher
    )
    eager_sender = EagerSender(sender, recovery, container.relay, container.publisher, client, redis.is_cluster)
    pusher = EventPusher(live_config, requests.threads, redis)
    create_chunk_run = partial(ChunkRun, sender, container.planning, requests, rebuilder, redis)

    routing = RoutingActivities(live_config, container.planning, eager_sender)
    delivery = DeliveryActivities(live_config, admission, sender, recovery, builder, limiter)
    threads = ThreadActivities(client, container.publisher, container.relay, container.callbacks, pusher)
    batches = BatchActivities(live_config, redis, container.ledger, requests, create_chunk_run)
    digests = DigestActivities(client, container.config.temporal.task_queue, container.cipher)
    escalation = EscalationActivities(client, live_config, requests.submitter)
    return [
        *(routing.route_request, routing.reroute_delivery),
        *(delivery.admit_attempt, delivery.send_message, delivery.look_up_ledger, delivery.check_hold),
        *(delivery.leave_wait_queue, delivery.query_provider, delivery.update_prompt),
        *(threads.update_thread, threads.offer_send_permits, threads.grant_send_permits),
        *(threads.match_callback, threads.push_events),
        *(batches.send_chunk, batches.follow_items),
        *(digests.open_digest, digests.write_summary),
        *(escalation.escalate_request, escalation.send_notice),
        DecisionActivities(live_config).verify_decision,
        ControlActivities(waker).wake_held_requests,
        ArchiveActivities(client, live_config).archive_records,
    ]


def build_worker(container: Container, activities: list[Callable[..., Any]]) -> Worker:
    """Return a worker for `WORKFLOWS` and `activities`. `REACH_SANDBOX=1` runs the workflows in Temporal's sandbox."""
    max_timeout_seconds = max(
        (channel.settings.timeout for channel in container.live_config.channels.values()), default=0
    )
    runner = PatchedWorkflowRunner(sandboxed=os.environ.get("REACH_SANDBOX") == "1")
    worker = Worker(
        container.client,
        task_queue=container.config.temporal.task_queue,
        workflows=WORKFLOWS,
        activities=activities,
        workflow_runner=runner,
        build_id="agent-reach",
        max_cached_workflows=TASK_SLOT_COUNT,
        max_concurrent_workflow_tasks=TASK_SLOT_COUNT,
        max_concurrent_activities=TASK_SLOT_COUNT,
        max_concurrent_local_activities=TASK_SLOT_COUNT,
        max_concurrent_workflow_task_polls=POLL_COUNT,
        nonsticky_to_sticky_poll_ratio=NONSTICKY_POLL_RATIO,
        # With Temporal's eager activity execution, the worker of a batch's workflow would get nearly all its chunks.
        disable_eager_activity_execution=True,
        # How long a workflow task waits for a worker that has died, before another worker takes it.
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
        # A batch's activity learns of its cancellation through its heartbeat.
        max_heartbeat_throttle_interval=timedelta(milliseconds=500),
        # A deployment lets the attempts in flight finish, so that it leaves none with an unknown outcome.
        graceful_shutdown_timeout=timedelta(seconds=max_timeout_seconds + ATTEMPT_OVERHEAD_SECONDS),
    )
    runner.attach_worker(worker)
    return worker


def _log_connection_failure(state: RetryCallState) -> None:
    log_warning("waiting_for_temporal", error=str(state.outcome and state.outcome.exception()))


@retry(retry=retry_if_exception_type(Unavailable), wait=wait_fixed(1), before_sleep=_log_connection_failure)
async def _open_container(config: Config) -> Container:
    """Retry without limit, because Temporal may start after its workers."""
    return await Container.open(config, for_worker=True)


async def run_worker(config: Config) -> None:
    """Run a worker with `config` until SIGTERM or SIGINT. Raises `ConfigError` if the namespace is unsuitable."""
    setup_telemetry("worker")
    container = await _open_container(config)
    client, live_config = container.client, container.live_config
    await validate_retention(client)
    await register_search_attributes(client)
    await sync_archive_schedule(client, config)
    limiter = ChannelLimiter(container.redis, create_position_finder(client, config.temporal.task_queue))
    waker = RequestWaker(client, container.requests.index)
    rebuilder = LedgerRebuilder(container.redis, container.ledger, container.requests)
    worker = build_worker(container, build_activities(container, limiter, waker, rebuilder))
    # The objects loaded so far are permanent, and a batch creates many short-lived ones.
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)
    stop_event = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
    async with run_metrics_collector(client, container.redis), worker, asyncio.TaskGroup() as task_group:
        background_tasks = [
            task_group.create_task(PermitDispatcher(live_config, limiter, container.health, waker).run()),
            task_group.create_task(rebuilder.watch_epoch(live_config)),
        ]
        log_event("worker_ready", task_queue=config.temporal.task_queue, channels=list(live_config.channels))
        await stop_event.wait()
        for task in background_tasks:
            task.cancel()
    await container.close()


if __name__ == "__main__":
    sys.argv.insert(1, "worker")
    runpy.run_module("agent_reach", run_name="__main__")
