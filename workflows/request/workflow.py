"""The workflow of one request: route, wait for order, send, wait for the response, compensate, escalate.

Its workflow ID is the request's idempotency key.
"""

import asyncio
from contextlib import suppress
from typing import Any

from temporalio import workflow
from temporalio.exceptions import FailureError

from ...core import names, search_attributes
from ...core.plan import RouteInput, RouteResult, Submission
from ...core.request import DEFAULT_PRIORITY
from ...core.status import Status
from ...core.validation import DAY_SECONDS
from ...core.views import RequestView, format_timestamp
from ..indexing import upsert_changed_attributes
from ..scheduler import NO_RETRY, WorkflowScheduler, run_shielded
from ..timeline import Timeline
from .context import ReceivedSignals, RequestContext
from .delivery_state import PriorAttempt
from .plan_executor import PlanExecutor
from .reporting import add_execution_details, build_closing_event, build_search_attributes
from .signal_dispatch import dispatch_signals
from .thread_client import ThreadClient

FIRST_TASK_HISTORY_LENGTH = 3  # the length of a history once its first workflow task has started
ROUTE_TIMEOUT_SECONDS = DAY_SECONDS  # every call inside `route` has a shorter timeout of its own


@workflow.defn(name=names.REQUEST_WORKFLOW)
class RequestWorkflow:
    """Delivers one request. Its signal handlers only queue their arguments, for `dispatch_signals`."""

    def __init__(self) -> None:
        self._scheduler = WorkflowScheduler()
        self._timeline = Timeline()
        self._signals = ReceivedSignals()
        self._submission = Submission({})
        self._executor: PlanExecutor | None = None  # set once the request is routed
        self._final_status: Status | None = None
        self._indexed: dict[str, list[str]] = {search_attributes.STATUS: [Status.PENDING]}

    @workflow.run
    async def run(self, submission: Submission) -> RequestView:
        """Process `submission` until the request closes, and return its final view."""
        self._submission = submission
        self._timeline.add("accepted", at=workflow.info().start_time.timestamp())
        # A cancellation from the Temporal UI acts like the `cancel` signal: it compensates, and leaves a result.
        await run_shielded(self._process_request(), on_cancel=self.handle_cancel)
        return self.get_status()

    async def _process_request(self) -> None:
        # 1. Route. For a single message on a static route, this activity also makes the first attempt.
        route = await self._route_request()
        request, thread = self._submission.request, ThreadClient(route, self._scheduler)
        context = RequestContext(
            request, route.plan, thread, self._scheduler, self._timeline, self._signals, self._publish_status
        )
        self._executor = executor = PlanExecutor(context)
        self._indexed[search_attributes.PRIORITY] = [request.get("priority", DEFAULT_PRIORITY)]

        # 2. Wait for order. The request joins its thread's queue, and each delivery waits for the thread's permit.
        await thread.join()
        await dispatch_signals(executor)

        # Stages 3 to 5 run as a task, so that signals and escalations are handled while they wait.
        prior_attempt = PriorAttempt(route.eager_result, self._submission.outcome_unknown_since)
        execution = asyncio.create_task(self._execute_plan(executor, prior_attempt))
        await self._supervise_execution(executor, execution)
        await self._close_request(executor)

    async def _execute_plan(self, executor: PlanExecutor, prior_attempt: PriorAttempt | None) -> None:
        await executor.authorize_plan(is_resend=self._submission.resend_of is not None)
        while step := await executor.create_next_step():
            # 3. Send. Each recipient's copy goes down its own fallback chain, with retries.
            step.start_deliveries(prior_attempt)
            prior_attempt = None

            # 4. Wait for the response, if the step expects one: a callback, an answer or an approval.
            await step.wait_for_response()
            await step.finish()
            if not step.has_succeeded and not await executor.request_step_replay(step):
                break

        # 5. Compensate the steps that took effect, if the request failed or was cancelled.
        if cause := executor.resolve_outcome():
            await executor.compensate_steps(cause)

    async def _supervise_execution(self, executor: PlanExecutor, execution: "asyncio.Task[None]") -> None:
        interventions = executor.interventions
        while not execution.done():
            await self._scheduler.wait_until(
                lambda: execution.done() or self._signals.pending or interventions.needs_escalation
            )
            await dispatch_signals(executor)

            # 6. Escalate, at any stage, whatever is dead, unknown or stuck. It then waits for a `decision` signal.
            await interventions.escalate()
        execution.result()

    async def _close_request(self, executor: PlanExecutor) -> None:
        status = executor.outcome or Status.DROPPED
        if self._timeline.entries[-1].event != status:
            self._timeline.add(status, executor.reason or "")
        await executor.context.thread.leave(build_closing_event(executor, status, self.get_status()))
        self._final_status = status
        self._publish_status()

    async def _route_request(self) -> RouteResult:
        # A replay may compute another `is_first_run`. That is safe, because only the activity reads it.
        info, execute = workflow.info(), self._scheduler.execute_local_activity
        is_first_task = info.get_current_history_length() == FIRST_TASK_HISTORY_LENGTH
        is_first_run = is_first_task and not workflow.unsafe.is_replaying()
        route_input = RouteInput(self._submission, info.start_time.timestamp(), workflow.time(), is_first_run)
        with suppress(FailureError):
            return await execute(names.ROUTE, route_input, RouteResult, ROUTE_TIMEOUT_SECONDS, NO_RETRY)
        route_input.is_first_run = False
        return await execute(names.ROUTE, route_input, RouteResult)

    def _get_current_status(self) -> Status:
        return self._final_status or (self._executor.status if self._executor else Status.ROUTING)

    def _publish_status(self) -> None:
        """Update the search attributes. This runs before each durable wait, and when the request closes."""
        assert self._executor
        upsert_changed_attributes(self._indexed, build_search_attributes(self._executor, self._get_current_status()))

    @workflow.query(name=names.STATUS_QUERY)
    def get_status(self) -> RequestView:
        """Return the request as callers see it."""
        info = workflow.info()
        view = RequestView(
            info.workflow_id,
            self._get_current_status(),
            accepted_at=format_timestamp(info.start_time.timestamp()),
            closed=self._final_status is not None,
            resend_of=self._submission.resend_of,
            timeline=self._timeline.entries,
        )
        if self._executor:
            add_execution_details(view, self._executor)
        return view

    @workflow.signal(name=names.DECISION)
    def handle_decision(self, *args: Any) -> None:
        """Queue the signed decision of an approver or operator: `{"token": ...}`."""
        self._signals.pending.append((names.DECISION, args))

    @workflow.signal(name=names.CANCEL)
    def handle_cancel(self, *args: Any) -> None:
        """Queue a cancellation. The optional argument names who asked for it."""
        self._signals.pending.append((names.CANCEL, args))

    @workflow.signal(name=names.CALLBACK)
    def handle_callback(self, *args: Any) -> None:
        """Queue the `EventRecord` of a callback or reply, which the thread forwards."""
        self._signals.pending.append((names.CALLBACK, args))

    @workflow.signal(name=names.REISSUE_LINKS)
    def handle_reissue_links(self, *args: Any) -> None:
        """Queue a request to send the open question again, with links from the current link key."""
        self._signals.pending.append((names.REISSUE_LINKS, args))

    @workflow.signal(name=names.SEND_PERMIT)
    def handle_send_permit(self, *args: Any) -> None:
        """Queue the thread's `SendPermit`."""
        self._signals.pending.append((names.SEND_PERMIT, args))

    @workflow.signal(name=names.CHANNEL_PERMIT)
    def handle_channel_permit(self, *args: Any) -> None:
        """Queue a wake-up for the delivery whose ID is the argument, or for every delivery if that is empty."""
        self._signals.pending.append((names.CHANNEL_PERMIT, args))
