"""The activities of threads: updates, send permits, callback matching and event pushes."""

from dataclasses import dataclass

from temporalio import activity
from temporalio.client import Client

from ..core import names
from ..core.errors import NotFound
from ..core.threads import PermitNotification, PermitOffer, PushInput, PushResult, ThreadUpdate, UnmatchedCallback
from ..services.callbacks import CallbackService
from ..services.event_publisher import EventPublisher
from ..stores.redis.permit_relay import PermitRelay
from ..stores.temporal.calls import guard_temporal_call
from .delivery.event_push import EventPusher


@dataclass
class ThreadActivities:
    """The activities that a thread workflow runs, and those that write to one."""

    client: Client
    publisher: EventPublisher
    relay: PermitRelay
    callbacks: CallbackService
    pusher: EventPusher

    @activity.defn(name=names.UPDATE_THREAD)
    async def update_thread(self, update: ThreadUpdate) -> bool:
        """Signal `update` to its thread, starting that workflow if necessary."""
        await self.publisher.update_thread(update)
        return True

    @activity.defn(name=names.OFFER_SEND_PERMITS)
    async def offer_send_permits(self, offers: list[PermitOffer]) -> bool:
        """Publish `offers` in Redis, for eager sends. They are lost if Redis is unavailable."""
        await self.relay.publish_offers(offers)
        return True

    @activity.defn(name=names.GRANT_SEND_PERMITS)
    async def grant_send_permits(self, notifications: list[PermitNotification]) -> list[str]:
        """Signal each of `notifications` to its request, and return the IDs of the runs that have closed."""
        closed_run_ids = []
        for notification in notifications:
            try:
                async with guard_temporal_call("request"):
                    handle = self.client.get_workflow_handle(notification.key, run_id=notification.run_id)
                    await handle.signal(names.SEND_PERMIT, notification.permit)
            except NotFound:
                closed_run_ids.append(notification.run_id)
        return closed_run_ids

    @activity.defn(name=names.MATCH_CALLBACK)
    async def match_callback(self, unmatched: UnmatchedCallback) -> bool:
        """Store the callback if a request has reported its reference by now, and return whether one has."""
        return await self.callbacks.match_by_reference(unmatched.channel, unmatched.callback)

    @activity.defn(name=names.PUSH_EVENTS)
    async def push_events(self, push_input: PushInput) -> PushResult:
        """Push events to the agent in order, and return how far that got."""
        return await self.pusher.push_events(push_input)
