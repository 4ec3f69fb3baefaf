"""The `websocket` channel. A send stores a frame in Temporal, and any gateway streams it to the thread's browsers."""

from ...core.channel_settings import ChannelSettings
from ...core.delivery import Delivery, Kind, Outcome
from ...core.fields import Duration
from ...core.ids import compute_hash
from ...core.validation import HOUR_SECONDS
from ..base import Channel

# The agent ID that owns the threads with the frames. It is not a valid agent name, so no agent can access them.
STREAM_OWNER_ID = "~sockets"


def derive_stream_id(channel_name: str, agent_id: str, thread_id: str) -> str:
    """Return the ID of the internal thread that stores the frames of `thread_id` on one channel."""
    return compute_hash([channel_name, agent_id, thread_id])


class WebsocketSettings(ChannelSettings):
    """The common settings, and `max_ttl`, the maximum lifetime of a browser's token."""

    dedup_window: Duration = 72 * HOUR_SECONDS
    max_ttl: Duration = HOUR_SECONDS


class WebsocketChannel(Channel[WebsocketSettings]):
    """Sends to the browsers that have joined the request's thread."""

    Settings = WebsocketSettings
    many_recipients = True
    carries_links = False  # the agent issues the tokens, so it can join as any user

    async def send(self, delivery: Delivery) -> Outcome:
        """Store `delivery` as a frame. Refuses an oversized frame, or a request without `thread_id`."""
        envelope = delivery.envelope
        if not envelope.thread_id:
            return Outcome(Kind.REFUSED, "no_thread", "browsers subscribe to a thread; add thread_id")
        frame = {
            "to": delivery.to or self.settings.to,
            "envelope_id": envelope.envelope_id,
            "task_id": envelope.task_id,
            "sequence": envelope.sequence,
            "compensates": delivery.compensates,
            "payload": delivery.payload,
        }
        stream = derive_stream_id(self.name, envelope.agent_id, envelope.thread_id)
        return await self.services.publish_message(STREAM_OWNER_ID, stream, delivery.id, frame)
