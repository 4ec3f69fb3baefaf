"""A Model Context Protocol server for the tools: JSON-RPC 2.0, one message per line."""

import asyncio
import json
import threading
import uuid
from collections.abc import Callable, Iterable
from importlib.metadata import version
from typing import Any

from ..core.errors import ReachError
from ..core.observability.logs import log_exception
from .tools import TOOLS, Tools, openai_functions, turn

_PROTOCOL_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND, INVALID_PARAMS, INTERNAL_ERROR = -32700, -32600, -32601, -32602, -32603


def _build_error(request_id: object, code: int, message: str) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message}}


class McpServer:
    """Serves `tools` to one MCP client.

    MCP has no conversations or turns. Unless a call's `_meta` names them, the conversation is `conversation_id` or
    else this server's session, and each JSON-RPC request is a turn.
    """

    def __init__(self, tools: Tools, conversation_id: str | None = None) -> None:
        self._tools = tools
        self._session_id = f"mcp-{uuid.uuid4()}"
        self._conversation_id = conversation_id or self._session_id
        self._tasks_by_request_id: dict[object, asyncio.Task[Any] | None] = {}

    async def serve_lines(self, lines: Iterable[bytes], write_line: Callable[[str], None]) -> None:
        """Handle each of `lines`, and pass its response to `write_line`.

        Calls run concurrently, so one that waits for a person blocks no other.
        """
        loop, line_queue = asyncio.get_running_loop(), asyncio.Queue[bytes | None]()

        def read_lines() -> None:
            for line in lines:
                loop.call_soon_threadsafe(line_queue.put_nowait, line)
            loop.call_soon_threadsafe(line_queue.put_nowait, None)

        async def respond_to_line(line: bytes) -> None:
            if response := await self._handle_line(line):
                write_line(json.dumps(response))

        threading.Thread(target=read_lines, name="mcp-input", daemon=True).start()
        async with asyncio.TaskGroup() as tasks:
            while (line := await line_queue.get()) is not None:
                if line.strip():
                    tasks.create_task(respond_to_line(line))

    async def _handle_line(self, line: bytes) -> Any:
        try:
            message = json.loads(line)
        except (ValueError, RecursionError):
            return _build_error(None, PARSE_ERROR, "the line is not JSON")
        if not (isinstance(message, list) and message):
            return await self._handle_message(message)
        responses = await asyncio.gather(*map(self._handle_message, message), return_exceptions=True)
        return [response for response in responses if isinstance(response, dict)]

    async def _handle_message(self, message: Any) -> dict[str, Any] | None:
        if not isinstance(message, dict) or not isinstance(message.get("id", 0), str | int):
            return _build_error(None, INVALID_REQUEST, "expected a JSON-RPC object whose id is a string or an integer")
        request_id, method, params = message.get("id"), message.get("method"), message.get("params") or {}
        if request_id is None:
            if method == "notifications/cancelled" and isinstance(params, dict):
                self._cancel_call(params.get("requestId"))
            return None
        if not isinstance(params, dict):
            return _build_error(request_id, INVALID_PARAMS, "params must be an object")
        result: dict[str, Any] = {}
        if method == "initialize":
            client_version = params.get("protocolVersion")
            result = {
                "protocolVersion": client_version if client_version in _PROTOCOL_VERSIONS else _PROTOCOL_VERSIONS[-1],
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "agent-reach", "version": version("agent-reach")},
            }
        elif method == "tools/list":
            result["tools"] = [
                {"name": tool["name"], "description": tool["description"], "inputSchema": tool["parameters"]}
                for tool in openai_functions()
            ]
        elif method == "tools/call":
            if params.get("name") not in [*TOOLS]:  # a list, because the name may be unhashable
                return _build_error(request_id, INVALID_PARAMS, f"unknown tool; choose from: {', '.join(TOOLS)}")
            try:
                result = await self._call_tool(request_id, params)
            except Exception:
                log_exception("mcp_call_failed")
                return _build_error(request_id, INTERNAL_ERROR, "the call failed; see the server's log")
        elif method != "ping":
            return _build_error(request_id, METHOD_NOT_FOUND, "unknown method")
        return {"jsonrpc": "2.0", "id": request_id, "result": result}

    def _cancel_call(self, request_id: object) -> None:
        """Stop waiting for the call `request_id`. The request that it sent continues."""
        if isinstance(request_id, str | int) and (task := self._tasks_by_request_id.get(request_id)):
            task.cancel()

    async def _call_tool(self, request_id: object, params: dict[str, Any]) -> dict[str, Any]:
        metadata = params["_meta"] if isinstance(params.get("_meta"), dict) else {}
        turn_id = metadata.get("turn", f"{self._session_id}:{request_id}")
        self._tasks_by_request_id[request_id] = asyncio.current_task()
        try:
            with turn(metadata.get("conversation", self._conversation_id), turn_id):
                call = self._tools.execute_tool(params["name"], params.get("arguments") or {})
                text, is_error = (await self._tools.run_async(call)).to_json(), False
        except ReachError as error:
            text, is_error = str(error), True
        finally:
            self._tasks_by_request_id.pop(request_id, None)
        return {"content": [{"type": "text", "text": text}], "isError": is_error}
