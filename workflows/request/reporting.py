"""What a request reports about itself: its status view, its search attributes and its closing event."""

from typing import Any

from ...core import search_attributes
from ...core.ids import derive_receipt_tag
from ...core.serialization import to_builtins
from ...core.status import Status
from ...core.views import RequestView
from .plan_executor import PlanExecutor

MAX_RECEIPT_TAGS = 60


def add_execution_details(view: RequestView, executor: PlanExecutor) -> None:
    """Fill in the fields of `view` that are known once the request is routed."""
    envelope, deliveries, interventions = executor.context.plan.envelope, executor.deliveries, executor.interventions
    view.agent_id, view.thread_id = envelope.agent_id, envelope.thread_id
    view.task_id, view.priority = envelope.task_id, envelope.priority
    view.reason = interventions.most_severe.detail if interventions.most_severe else executor.reason
    view.help, view.not_undone = interventions.build_options(), executor.list_uncompensated_steps()
    view.steps, view.deliveries = executor.build_step_views(), [delivery.build_view() for delivery in deliveries]
    view.attempts = sum(delivery.attempt_count for delivery in deliveries)
    view.channel = next((item.target.channel for item in reversed(deliveries) if not item.content.compensates), None)
    for step, step_view in zip(executor.steps, view.steps, strict=False):
        view.response = view.response if step_view.response is None else step_view.response
        if step.response:
            view.answer, view.decision = step.response.answer, step.response.decision or view.decision


def build_search_attributes(executor: PlanExecutor, status: Status) -> dict[str, list[str]]:
    """Return the search attributes of a request whose status is `status`."""
    deliveries = executor.deliveries
    receipt_tags = [
        derive_receipt_tag(delivery.target.channel, reference)
        for delivery in deliveries
        if delivery.last_outcome
        for reference in (delivery.last_outcome.receipt, *delivery.last_outcome.references)
        if reference
    ]
    channels = (delivery.target.channel for delivery in deliveries if delivery.target.channel)
    return {
        search_attributes.STATUS: [status.value],
        search_attributes.CHANNEL: search_attributes.truncate_keyword_list(channels),
        search_attributes.RECEIPT: search_attributes.truncate_keyword_list(receipt_tags[-MAX_RECEIPT_TAGS:]),
        search_attributes.PRIORITY: [executor.context.plan.envelope.priority],
    }


def build_closing_event(executor: PlanExecutor, status: Status, view: RequestView) -> tuple[str, Any] | None:
    """Return the type and data of the event for closing with `status`. An uneventful delivery has none."""
    if status is Status.DELIVERED and not (executor.context.plan.saga or executor.interventions.was_needed):
        return None
    data = {"reason": executor.reason, "decision": to_builtins(view.decision), "not_undone": view.not_undone}
    if executor.current_step and (response := executor.current_step.response):
        # A callback or reply is an event itself. Repeating its content here could make the agent act twice.
        data |= {"settled_by": response.settled_by} if response.settled_by else {"answer": response.answer}
    return status, {name: value for name, value in data.items() if value not in (None, [])}
