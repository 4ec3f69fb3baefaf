"""One browser's WebSocket session: it joins a thread, receives the frames after a cursor, and replies."""

import asyncio
import time
import uuid
from dataclasses import dataclass, field
from typing import Any, Literal

from fastapi import WebSocket, WebSocketDisconnect
from pydantic import Field

from ...channels.providers.websocket import STREAM_OWNER_ID, WebsocketChannel, derive_stream_id
from ...core.delivery import Callback
from ...core.errors import Expired, InvalidRequest, ReachError, TooLarge, Unauthorized, Unavailable
from ...core.fields import Identifier, StrictModel
from ...core.ids import compute_hash
from ...core.security.tokens import Claims
from ...core.serialization import encode_json
from ...core.threads import Event
from ...core.validation import parse_json
from ...core.views import format_timestamp
from ...services.container import Container
from ...stores.redis.presence import Presence
from ..auth import count_call

JOIN_TIMEOUT_SECONDS = 10.0
LONG_POLL_SECONDS = 50.0
MAX_FRAME_BYTES = 64_000


@dataclass
class SocketClaims(Claims):
    """Lets one user read one thread, and reply in it."""

    token_tag = b"SocketGrant"

    channel: str
    agent_id: str
    thread_id: str
    user: str
    expires_at: float


@dataclass
class ReplyToClaims(Claims):
    """Proves that `user` received the message `envelope_id`, and so may reply to it."""

    token_tag = b"Shown"

    stream: str
    user: str
    envelope_id: str


class JoinFrame(StrictModel):
    """A browser's first frame. It receives the messages after the cursor `after`."""

    type: Literal["join"]
    token: str
    after: str = Field("0", regex=r"[0-9]{1,18}\Z")


class AckFrame(StrictModel):
    """Acknowledges the messages up to `cursor`."""

    type: Literal["ack"]
    cursor: str = Field(regex=r"[0-9]{1,18}\Z")


class ReplyFrame(StrictModel):
    """A reply to the message whose `ReplyToClaims` token is `reply_to`, or else to the last one."""

    type: Literal["reply"]
    id: Identifier  # deduplicates a reply that the browser resends
    text: str = Field(min_length=1)
    reply_to: str | None = None


async def _receive_frame(socket: WebSocket) -> Any:
    message = await socket.receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect
    data = message.get("bytes") or (message.get("text") or "").encode()
    if len(data) > MAX_FRAME_BYTES:
        raise TooLarge(f"the frame is larger than the limit of {MAX_FRAME_BYTES:,} bytes")
    return parse_json(data, "the frame")


async def send_frame(socket: WebSocket, frame_type: str, **fields: Any) -> None:
    """Send a JSON text frame of `frame_type`, with `fields`."""
    await socket.send_text(encode_json({"type": frame_type, **fields}).decode())


async def join_thread(socket: WebSocket, container: Container) -> None:
    """Authenticate the join frame on `socket`, and run its session.

    It ends by raising: `WebSocketDisconnect` or `ConnectionClosed` if the browser disconnects, else a `ReachError`.
    """
    try:
        async with asyncio.timeout(JOIN_TIMEOUT_SECONDS):
            join = JoinFrame.parse(await _receive_frame(socket), InvalidRequest)
    except TimeoutError:
        raise InvalidRequest(f"send a join frame within {JOIN_TIMEOUT_SECONDS:g} s") from None
    claims = container.live_config.tokens.decode(SocketClaims, join.token)
    count_call(container.config, "browser", claims.agent_id, claims.user)
    channel = container.live_config.channels.get(claims.channel)
    if claims.agent_id not in container.config.agents or not isinstance(channel, WebsocketChannel):
        raise Unauthorized("this token's agent or channel is no longer configured")
    if (ttl_seconds := claims.expires_at - time.time()) > 0:
        stream = derive_stream_id(claims.channel, claims.agent_id, claims.thread_id)
        await _BrowserSession(socket, container, claims, stream).run(join.after, ttl_seconds)
    raise Expired("this token has expired; join again with a new one")


@dataclass
class _BrowserSession:
    socket: WebSocket
    container: Container
    claims: SocketClaims
    stream: str
    last_sent_event: Event | None = None
    all_acknowledged: asyncio.Event = field(default_factory=asyncio.Event)

    async def run(self, cursor: str, timeout_seconds: float) -> None:
        """Send the messages after `cursor` and handle the browser's frames, for `timeout_seconds`."""
        claims, presence, connection_id = self.claims, Presence(self.container.redis), uuid.uuid4().hex
        identity = {"agent_id": claims.agent_id, "thread_id": claims.thread_id, "user": claims.user}
        tasks: list[asyncio.Task[None]] = []
        try:
            await presence.renew_lease(claims.user, claims.agent_id, connection_id)
            await send_frame(self.socket, "joined", **identity, expires_at=format_timestamp(claims.expires_at))
            loops = self._stream_messages(cursor), self._handle_frames(), self._renew_presence(presence, connection_id)
            tasks += map(asyncio.create_task, loops)
            done, _ = await asyncio.wait(tasks, timeout=timeout_seconds, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await presence.release_lease(claims.user, claims.agent_id, connection_id)

    async def _renew_presence(self, presence: Presence, connection_id: str) -> None:
        while True:
            await asyncio.sleep(presence.lease_seconds / 3)
            await presence.renew_lease(self.claims.user, self.claims.agent_id, connection_id)

    async def _stream_messages(self, cursor: str) -> None:
        """Reading after a cursor marks the earlier events as read, so each page waits for the browser's ack."""
        threads = self.container.requests.threads
        while True:
            try:
                page = await threads.read_events(STREAM_OWNER_ID, self.stream, cursor, LONG_POLL_SECONDS)
            except Unavailable:
                await asyncio.sleep(1)
                continue
            if events := [e for e in page.events if not e.data["to"] or self.claims.user in e.data["to"]]:
                self.last_sent_event = events[-1]
                self.all_acknowledged.clear()
                for event in events:
                    await self._send_message(event)
                await self.all_acknowledged.wait()
            cursor = page.cursor

    async def _send_message(self, event: Event) -> None:
        fields = {name: value for name, value in event.data.items() if name != "to"}
        fields |= {"id": event.event_id, "cursor": event.cursor, "time": event.time}
        reply_to = ReplyToClaims(self.stream, self.claims.user, fields["envelope_id"])
        await send_frame(self.socket, "message", **fields, reply_to=self.container.live_config.tokens.encode(reply_to))

    async def _handle_frames(self) -> None:
        while True:
            frame = None
            try:
                frame = await _receive_frame(self.socket)
                if isinstance(frame, dict) and frame.get("type") == "ack":
                    self._handle_ack(AckFrame.parse(frame, InvalidRequest))
                else:
                    await self._handle_reply(ReplyFrame.parse(frame, InvalidRequest))
            except ReachError as error:
                frame_id = frame.get("id") if isinstance(frame, dict) else None
                await send_frame(self.socket, "error", error=error.code, detail=str(error), id=frame_id)

    def _handle_ack(self, ack: AckFrame) -> None:
        if self.last_sent_event and int(ack.cursor) >= int(self.last_sent_event.cursor):
            self.all_acknowledged.set()

    async def _handle_reply(self, reply: ReplyFrame) -> None:
        claims, key = self.claims, self.last_sent_event.data["envelope_id"] if self.last_sent_event else None
        count_call(self.container.config, "browser", claims.agent_id, claims.user)
        if reply.reply_to:
            reply_to = self.container.live_config.tokens.decode(ReplyToClaims, reply.reply_to)
            if (reply_to.stream, reply_to.user) != (self.stream, claims.user):
                raise InvalidRequest("reply_to: must come from a message to this user in this thread")
            key = reply_to.envelope_id
        callback = Callback("reply", compute_hash([claims.user, reply.id]), data={"text": reply.text})
        callback.thread_id, callback.envelope_id, callback.user = claims.thread_id, key, claims.user
        await self.container.callbacks.ingest_browser_reply(claims.channel, claims.agent_id, callback)
        await send_frame(self.socket, "stored", id=reply.id)
