"""The workarounds for Temporal's Python SDK 1.2. No other module uses a private API or a server-internal counter."""

import asyncio
import atexit
import gc
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from temporalio.api.common.v1 import Payload
from temporalio.bridge.proto.workflow_activation import WorkflowActivation
from temporalio.bridge.proto.workflow_completion import WorkflowActivationCompletion
from temporalio.client import Client, WorkflowHandle, WorkflowQueryFailedError
from temporalio.worker import (
    UnsandboxedWorkflowRunner,
    Worker,
    WorkflowInstance,
    WorkflowInstanceDetails,
    WorkflowRunner,
)
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions
from temporalio.workflow import Info

from ...core.errors import NotFound, Unavailable
from .calls import guard_temporal_call

# The message of a task or query failure that is safe to retry. Temporal carries no code for it, so clients of
# every release match this text, and it must not change.
STALE_INSTANCE_FAILURE = "harmless: the worker's copy of this workflow was out of step, so it starts afresh"
FULL_GC_WORKFLOW_COUNT = 1000
FIRST_QUERY_TIMEOUT_SECONDS = 2.5

_query_locks: WeakValueDictionary[tuple[int, str], asyncio.Lock] = WeakValueDictionary()

# The SDK's native thread may still be delivering a result, and Python crashes if the interpreter exits first.
atexit.register(time.sleep, 0.05)


def copy_payload(payload: Payload) -> Payload:
    """Return a copy of `payload`, for a codec. The SDK clears the payload that it passed before it reads the result."""
    return Payload(metadata=payload.metadata, data=payload.data)


async def query_with_retry(handle: WorkflowHandle[Any, Any], name: str, *args: Any) -> Any:
    """Return the result of the query `name` with `args`. Raises `WorkflowQueryFailedError` if its handler fails.

    A worker loses a query when two are pending for one workflow, so queries are serialized and retried. That has
    no limit, so call it inside `guard_temporal_call`.
    """
    async with _query_locks.setdefault((id(asyncio.get_running_loop()), handle.id), asyncio.Lock()):
        for timeout_seconds in count(FIRST_QUERY_TIMEOUT_SECONDS):
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(timeout_seconds):
                        return await handle.query(name, args=args)
            except WorkflowQueryFailedError as error:
                if STALE_INSTANCE_FAILURE not in error.message:
                    raise


async def is_first_task_untouched(client: Client, workflow_id: str) -> bool:
    """Return whether nothing has happened to `workflow_id` since its first task started. False if that is not known.

    A signal enters the history only after the running task, so this reads the server's state transition counter.
    """
    with suppress(Unavailable, NotFound):
        async with guard_temporal_call("request"):
            description = await client.get_workflow_handle(workflow_id).describe()
        return description.raw_description.workflow_execution_info.state_transition_count == 2
    return False


class PatchedWorkflowRunner(WorkflowRunner):
    """The SDK's runner, with a correct `start_time`, and with queries that cannot stall a workflow.

    `sandboxed` catches nondeterminism but costs time, so tests turn it on and production leaves it off.
    """

    evict_workflow: Callable[[str], None]

    def __init__(self, sandboxed: bool) -> None:
        restrictions = SandboxRestrictions.default.with_passthrough_modules("agent_reach.core", "msgspec")
        self._instance_counter = count(1)
        self._inner = SandboxedWorkflowRunner(restrictions=restrictions) if sandboxed else UnsandboxedWorkflowRunner()

    def attach_worker(self, worker: Worker) -> None:
        """Let the runner evict workflows from the cache of `worker`. Call it before the worker runs."""
        self.evict_workflow = worker._bridge_worker.request_workflow_eviction

    def prepare_workflow(self, defn: Any) -> None:
        """Validate the workflow definition `defn`, as the SDK's runner does."""
        self._inner.prepare_workflow(defn)

    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        """Return a patched instance of the workflow that `det` describes."""
        # Evicted workflows are old reference cycles, which only a full garbage collection frees.
        if next(self._instance_counter) % FULL_GC_WORKFLOW_COUNT == 0:
            gc.collect()
        return _PatchedInstance(self._inner.create_instance(det), det.info, self)


class _PatchedInstance(WorkflowInstance):
    def __init__(self, inner: WorkflowInstance, info: Info, runner: PatchedWorkflowRunner) -> None:
        self._inner = inner
        self._info = info
        self._runner = runner
        self._history_length = 0
        self._was_queried = False  # since its last live task

    def activate(self, act: WorkflowActivation) -> WorkflowActivationCompletion:
        for job in act.jobs:
            if job.HasField("start_workflow"):
                # The SDK sets the time of a task here, which moves each time that task is lost.
                object.__setattr__(self._info, "start_time", job.start_workflow.start_time.ToDatetime(UTC))
        if not all(job.HasField("query_workflow") for job in act.jobs):
            self._history_length = act.history_length
            self._was_queried &= act.is_replaying
            return self._fail_if_stale(self._inner.activate(act))
        self._was_queried = True
        if act.history_length > self._history_length:
            # A query has read past the start of the last task. The SDK would treat the next task as a replay, and
            # never run its local activities (temporalio/sdk-core#597).
            self._runner.evict_workflow(act.run_id)
        return self._inner.activate(act)

    def _fail_if_stale(self, completion: WorkflowActivationCompletion) -> WorkflowActivationCompletion:
        """After tasks without commands, a query reads too far undetected. Temporal retries a failed task at once."""
        if self._was_queried and any(
            command.HasField("schedule_local_activity") for command in completion.successful.commands
        ):
            completion.failed.failure.message = STALE_INSTANCE_FAILURE
        return completion
