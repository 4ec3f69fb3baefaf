"""The routes of the `websocket` channel: its tokens, its socket, and a page that uses the socket."""

import time
from contextlib import suppress

from fastapi import APIRouter, Request, Response, WebSocket, WebSocketDisconnect
from websockets.exceptions import ConnectionClosed

from ...channels.providers.websocket import WebsocketChannel
from ...core.errors import Forbidden, InvalidRequest, ReachError
from ...core.fields import Duration, Identifier, StrictModel
from ...core.validation import MINUTE_SECONDS
from ...core.views import format_timestamp
from ...services.live_config import LiveConfig
from ..auth import Caller
from ..bodies import read_json_object
from ..dependencies import ContainerDependency, build_json_response
from ..rendering import render_page
from .websocket_session import SocketClaims, join_thread, send_frame

router = APIRouter()

DEFAULT_TTL_SECONDS = 15 * MINUTE_SECONDS
MAX_BODY_BYTES = 4000
CLOSE_CODE_OFFSET = 4000  # a close code is this plus the error's HTTP status


class TokenRequest(StrictModel):
    """The `user` whose browser may join the thread. `channel` is required if there are several of type websocket."""

    thread_id: Identifier
    user: Identifier
    channel: Identifier | None = None
    ttl: Duration | None = None


def _select_channel(live_config: LiveConfig, name: str | None) -> WebsocketChannel:
    channels = [channel for channel in live_config.channels.values() if isinstance(channel, WebsocketChannel)]
    if not channels:
        raise InvalidRequest("there is no channel of type websocket; add one under channels")
    if len(matches := [channel for channel in channels if name in (None, channel.name)]) != 1:
        raise InvalidRequest(f"channel: must be one of: {', '.join(channel.name for channel in channels)}")
    return matches[0]


@router.post("/v1/threads/{thread_id:text}/tokens")
async def mint_token(thread_id: str, request: Request, caller: Caller, container: ContainerDependency) -> Response:
    """Create a short-lived token with which one user's browser joins a thread. The body is `{user, channel?, ttl?}`."""
    if not caller.agent_id:
        raise Forbidden("a thread belongs to an agent; use that agent's key")
    fields = await read_json_object(request, MAX_BODY_BYTES)
    body = TokenRequest.parse(fields | {"thread_id": thread_id}, InvalidRequest)
    channel = _select_channel(container.live_config, body.channel)
    max_ttl_seconds = channel.settings.max_ttl
    ttl_seconds = min(DEFAULT_TTL_SECONDS, max_ttl_seconds) if body.ttl is None else body.ttl
    if not 0 < ttl_seconds <= max_ttl_seconds:
        raise InvalidRequest(f"ttl: must be over 0s and at most {max_ttl_seconds:g}s, the channel's max_ttl")
    claims = SocketClaims(channel.name, caller.agent_id, body.thread_id, body.user, time.time() + ttl_seconds)
    token, public_url = container.live_config.tokens.encode(claims), container.config.public_url
    return build_json_response(
        {
            "token": token,
            "expires_at": format_timestamp(claims.expires_at),
            "socket_url": f"ws{public_url.removeprefix('http')}/v1/socket",
            # A browser sends no fragment to a server, so the token appears in no log.
            "page_url": f"{public_url}/live/thread#{token}",
        }
    )


@router.websocket("/v1/socket")
async def serve_socket(socket: WebSocket) -> None:
    """Serve one browser until it disconnects. An error is sent as an `error` frame, and closes the socket."""
    await socket.accept()
    with suppress(WebSocketDisconnect, ConnectionClosed):
        try:
            await join_thread(socket, socket.app.state.container)
        except ReachError as error:
            await send_frame(socket, "error", error=error.code, detail=str(error))
            await socket.close(CLOSE_CODE_OFFSET + error.http_status, error.code)


@router.get("/live/thread", include_in_schema=False)
async def show_live_page() -> Response:
    """Render the page that streams a thread. Its script reads the token from the URL's fragment."""
    return render_page("live.html")
