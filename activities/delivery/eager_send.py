"""Makes a single message's first attempt inside `route`, so that the whole request takes one workflow task.

That task can be lost after the message was sent. So only its first run sends, and a later run asks the ledger.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass

from temporalio import activity
from temporalio.client import Client

from ...core.attempts import AttemptResult, Completed, LedgerQuery, SendInput, narrow_input
from ...core.delivery import Kind
from ...core.errors import ReachError
from ...core.ids import derive_delivery_id
from ...core.plan import Plan, RouteInput, RouteResult
from ...core.threads import DELIVERED_VERSION, SENDING_VERSION, ThreadUpdate, build_queue_entry
from ...services.event_publisher import EventPublisher
from ...stores.redis.permit_relay import PermitRelay
from ...stores.temporal.workarounds import is_first_task_untouched
from .recovery import AttemptRecovery
from .sender import Sender

# After waiting longer than this for its permit, a request checks that it was not cancelled meanwhile.
CANCEL_CHECK_AFTER_SECONDS = 0.25
# A slower send reports its channel, because until then it blocks all of its thread's channels.
REPORT_CHANNEL_AFTER_SECONDS = 0.5


@dataclass
class EagerSender:
    """Decides whether a request qualifies for an eager send, and makes it, in its thread's order."""

    sender: Sender
    recovery: AttemptRecovery
    relay: PermitRelay
    publisher: EventPublisher
    client: Client
    is_redis_cluster: bool

    async def try_send(self, route_input: RouteInput, plan: Plan) -> RouteResult:
        """Return the result of `route` for `plan`, after making the first attempt if the request qualifies."""
        route, send_input = RouteResult(plan, route_input.is_first_run), self._build_send_input(route_input, plan)
        if send_input and not route_input.is_first_run:
            route.eager_result = await self.recovery.look_up_attempt(narrow_input(send_input, LedgerQuery))
        elif send_input and not plan.envelope.thread_id:
            route.eager_result = await self.sender.send_message(send_input)
        elif send_input and await self._acquire_send_permit(send_input.channel, plan):
            route.had_send_permit, route.eager_result = True, await self._send_in_thread(send_input, plan)
        result = route.eager_result
        is_delivered = route.had_send_permit and isinstance(result, Completed) and result.outcome.kind is Kind.SENT
        if plan.ordered:
            await self.relay.publish_completion(_get_run_id(), is_delivered)
        route.has_left_thread = is_delivered and await self._try_update_thread(plan, DELIVERED_VERSION, [])
        return route

    def _build_send_input(self, route_input: RouteInput, plan: Plan) -> SendInput | None:
        """Return None unless routing again would give the same target, and only its channel can delay it."""
        submission, envelope, target = route_input.submission, plan.envelope, plan.single_target
        if not target or not plan.is_static or submission.resend_of or submission.outcome_unknown_since:
            return None
        # A callback can arrive during the send, and by then its thread must know where to push it.
        if envelope.thread_id and plan.callback_url:
            return None
        # In a cluster the ledger cannot prove that it has lost nothing.
        if not target.dedup_window_seconds and self.is_redis_cluster:
            return None
        return SendInput(
            derive_delivery_id(envelope.agent_id, envelope.envelope_id, plan.steps[0].recipients[0].delivery_id_part),
            envelope,
            target.channel,
            target.to,
            target.trusted_to,
            submission.request["payload"],
            attempt_id=f"{_get_run_id()}/0",
            waiting_since=route_input.now,
            may_repeat=target.dedup_window_seconds > 0,
            not_after=plan.expires_at,
            local_since=route_input.accepted_at,
        )

    async def _acquire_send_permit(self, channel: str, plan: Plan) -> bool:
        envelope, started_at = plan.envelope, time.monotonic()
        if plan.ordered and not await self.relay.wait_for_permit(_get_run_id(), channel):
            return False
        has_waited = time.monotonic() - started_at > CANCEL_CHECK_AFTER_SECONDS
        if has_waited and not await is_first_task_untouched(self.client, envelope.envelope_id):
            return False
        return await self.relay.mark_channel_in_use(envelope.agent_id, envelope.event_thread_id, channel)

    async def _send_in_thread(self, send_input: SendInput, plan: Plan) -> AttemptResult:
        async def report_channel() -> None:
            await asyncio.sleep(REPORT_CHANNEL_AFTER_SECONDS)
            await self.relay.publish_completion(_get_run_id(), delivered=False)
            await self._try_update_thread(plan, SENDING_VERSION, [send_input.channel] if plan.ordered else [])

        report_task = asyncio.create_task(report_channel())
        try:
            return await self.sender.send_message(send_input)
        finally:
            report_task.cancel()

    async def _try_update_thread(self, plan: Plan, version: int, ordered_channels: list[str]) -> bool:
        """Signal the request's entry once, and return whether that succeeded. If not, the workflow signals it."""
        entry = build_queue_entry(plan, _get_run_id(), version, has_send_permit=True)
        entry.ordered_channels = ordered_channels
        with suppress(ReachError):
            await self.publisher.update_thread(
                ThreadUpdate(plan.envelope.agent_id, plan.envelope.event_thread_id, entry)
            )
            return True
        return False


def _get_run_id() -> str:
    return activity.info().workflow_run_id
