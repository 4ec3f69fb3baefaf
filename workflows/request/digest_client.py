"""A request's side of a digest."""

import asyncio

from temporalio import workflow
from temporalio.exceptions import FailureError

from ...core import names
from ...core.digests import DigestItem
from ...core.status import Status
from .context import RequestContext
from .delivery_state import DeliveryState
from .delivery_waits import DeliveryOwner


async def send_in_digest(context: RequestContext, delivery: DeliveryState, owner: DeliveryOwner) -> None:
    """Add `delivery` to its digest, and finish it as delivered or cancelled according to the digest's result.

    If `owner` stops the delivery it is withdrawn, unless its summary has already been written.
    """
    target, results = delivery.target, context.signals.digest_results
    delivery.status = Status.HELD
    delivery.add_timeline_entry(Status.HELD, f"waits up to {target.digest_window_seconds:g} s for its digest")
    item = DigestItem(delivery.delivery_id, context.plan.envelope, target, delivery.content.payload or {})
    workflow.set_signal_handler(names.DIGEST_RESULT, context.signals.handle_digest_result)
    while True:
        digest_id = await context.scheduler.execute_local_activity(names.OPEN_DIGEST, item, str)
        if await _signal_digest(context, digest_id, names.JOIN_DIGEST, item):
            break
    await context.thread.release_channel(target.channel)
    await context.wait_until(lambda: item.delivery_id in results or owner.should_stop_delivery())
    if item.delivery_id not in results:
        await _signal_digest(context, digest_id, names.LEAVE_DIGEST, item)
        await context.wait_until(lambda: item.delivery_id in results)
    if (result := results[item.delivery_id]).delivered:
        return delivery.mark_delivered(result.detail)
    delivery.status, delivery.detail = Status.CANCELLED, result.detail
    delivery.add_timeline_entry("note", result.detail)


async def _signal_digest(context: RequestContext, digest_id: str, name: str, item: DigestItem) -> bool:
    """Send the signal `name` with `item`. Return False if the digest workflow has closed."""
    task = asyncio.create_task(workflow.get_external_workflow_handle(digest_id).signal(name, item))
    await context.scheduler.wait_until(task.done)
    try:
        task.result()
    except FailureError:
        return False
    return True
