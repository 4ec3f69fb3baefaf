"""Wraps a function so that each call runs only after a person has approved it."""

import inspect
import json
import uuid
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any, TypeVar, cast

from ..core.errors import ReachError
from ..core.status import Status
from ..core.views import RequestView

ToolT = TypeVar("ToolT", bound=Callable[..., Any])


class NotApproved(ReachError):
    """The tool did not run. `request.status` is the reason: rejected, expired, cancelled or dropped."""

    code = "not_approved"
    request: RequestView


def describe_rejection(request: RequestView, tool_name: str) -> str | None:
    """Return why the tool `tool_name` may not run, or None if `request` was approved."""
    if request.status is Status.APPROVED:
        return None
    comment = f": {request.decision.comment}" if request.decision and request.decision.comment else ""
    return f"{tool_name} did not run; the approval was {request.status}{comment}"


def _require_approved(request: RequestView, tool_name: str) -> None:
    if message := describe_rejection(request, tool_name):
        error = NotApproved(message)
        error.request = request
        raise error


def build_approval_payload(tool_name: str, question: str | None, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the payload that shows an approver all `arguments`, and the format string `question` filled with them."""
    text = question.format(**arguments) if question else f"May the agent run {tool_name}?"
    json_arguments = json.loads(json.dumps(arguments, default=str))
    return {"text": text, "format": "text", "tool": tool_name, "arguments": json_arguments}


def wrap_with_approval(
    tool: ToolT,
    approve_async: Callable[..., Awaitable[RequestView]],
    approve_sync: Callable[..., RequestView] | None,
    question: str | None,
    fields: dict[str, Any],
) -> ToolT:
    """Return a wrapper of `tool` that first requests an approval with `question` and the request `fields`.

    An async `tool` uses `approve_async`. Any other uses `approve_sync`, and raises `TypeError` here if that is None.
    """
    signature, tool_name = inspect.signature(tool), tool.__name__
    has_key_parameter = "key" in signature.parameters

    def prepare_call(args: Any, kwargs: dict[str, Any]) -> tuple[dict[str, Any], inspect.BoundArguments]:
        key = None if has_key_parameter else kwargs.pop("key", None)
        call = signature.bind_partial(*args, **kwargs)
        key = key or call.arguments.get("key") or str(uuid.uuid4())
        if has_key_parameter:
            call.arguments["key"] = key
        call.apply_defaults()
        signature.bind(*call.args, **call.kwargs)  # raises for a missing argument before anyone is asked
        arguments = {name: value for name, value in call.arguments.items() if name not in ("key", "self", "cls")}
        return {"content": build_approval_payload(tool_name, question, arguments), "key": key, **fields}, call

    @wraps(tool)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        approval_fields, call = prepare_call(args, kwargs)
        _require_approved(await approve_async(**approval_fields), tool_name)
        return await tool(*call.args, **call.kwargs)

    if inspect.iscoroutinefunction(tool):
        return cast(ToolT, call_async)
    if approve_sync is None:
        raise TypeError(f"{tool_name} is not async; decorate it with Reach, not AsyncReach")

    @wraps(tool)
    def call_sync(*args: Any, **kwargs: Any) -> Any:
        approval_fields, call = prepare_call(args, kwargs)
        _require_approved(approve_sync(**approval_fields), tool_name)
        return tool(*call.args, **call.kwargs)

    return cast(ToolT, call_sync)
