"""The activity calls that concern a message after its attempt: status queries and prompt updates."""

from contextlib import suppress

from temporalio import workflow
from temporalio.exceptions import ActivityError

from ...core import names
from ...core.attempts import PromptUpdate
from ...core.delivery import Report
from ...core.status import Status
from .context import RequestContext
from .delivery_state import DeliveryState
from .pending_response import PendingResponse

# Growing the interval keeps the polls of the longest wait to a few hundred.
POLL_INTERVAL_GROWTH_FACTOR = 1.05


async def query_provider(context: RequestContext, delivery: DeliveryState) -> Report:
    """Ask the provider about `delivery`. Return an empty report if it cannot be asked, or the activity fails."""
    if "status" in delivery.target.capabilities and not delivery.content.recall:
        with suppress(ActivityError):
            return await context.scheduler.execute_activity(
                names.QUERY_PROVIDER, delivery.build_message(), Report, delivery.activity_timeout_seconds
            )
    return Report()


async def poll_for_verdict(
    context: RequestContext, delivery: DeliveryState, response: PendingResponse, interval_seconds: float
) -> None:
    """Poll the provider of `delivery`, at first every `interval_seconds`, until `response` is closed."""
    while not await context.wait_until(response.is_closed, workflow.time() + interval_seconds):
        report = await query_provider(context, delivery)
        if report.type:
            outcome = Status.REJECTED if report.type == Status.REJECTED else Status.ANSWERED
            response.settle(outcome, f"{delivery.target.channel} was polled: {report.type}", report.data)
        interval_seconds *= POLL_INTERVAL_GROWTH_FACTOR


async def update_prompt(context: RequestContext, delivery: DeliveryState, text: str) -> None:
    """Replace the buttons of `delivery` with `text`, if it is a delivered prompt and its channel supports that."""
    if (
        delivery.status is Status.DELIVERED
        and delivery.content.prompt
        and "show_outcome" in delivery.target.capabilities
    ):
        update = PromptUpdate(delivery.build_message(), text)
        try:
            await context.scheduler.execute_activity(
                names.UPDATE_PROMPT, update, bool, delivery.activity_timeout_seconds
            )
        except ActivityError:
            delivery.add_timeline_entry("note", "the message could not be updated with the outcome")
