"""The tools that a model can call, defined once for OpenAI function calling, LangChain, MCP and Dify.

The class names, docstrings and field descriptions in `TOOLS` are prompts: they are sent to the model.
"""

import json
import math
from collections import Counter
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from pydantic import Field, validator

from ..core.errors import ConfigError, InvalidRequest, KeyReused, NotFound
from ..core.fields import Identifier, StrictModel, parse_identifier, suggest_name
from ..core.ids import compute_hash
from ..core.request import Priority
from ..core.serialization import to_builtins
from ..core.status import Status
from ..core.validation import parse_json
from ..core.views import RequestView
from .client import EXPECT_FIELDS, AsyncReach
from .sync_client import Reach, run_blocking, run_in_background

T = TypeVar("T")

_KEY_PREFIX = "tool-"
# Long enough to report a rejection to the model. A slower delivery continues after the call has returned.
_NOTIFY_WAIT_SECONDS = 5.0
_MAX_AGENTS_PER_KEY = 20


class Notify(StrictModel):
    """Send a message to the people responsible. It expects no answer."""

    text: str = Field(min_length=1, description="The message. Include all that its reader needs to know.")
    title: str | None = Field(None, description="A short headline.")
    priority: Priority | None = Field(None, description="P0 is an emergency, P2 is normal, P3 can wait.")


class Ask(Notify):
    """Ask a person a question, and get their answer."""

    choices: list[str] = Field([], description="The possible answers. Leave it out for free text.")

    @validator("choices", pre=True)
    def _split_choices(cls, choices: object) -> object:
        if not isinstance(choices, str):
            return choices
        return [choice.strip() for choice in choices.split("|") if choice.strip()]


class RequestApproval(Notify):
    """Ask a person to approve an action before you take it. Go ahead only if `approved` is true."""


class CheckRequest(StrictModel):
    """Get the outcome of an earlier message, question or approval that was not done yet."""

    handle: Identifier = Field(description="The handle from the earlier result.")


TOOLS: dict[str, type[StrictModel]] = {
    "notify": Notify,
    "ask": Ask,
    "request_approval": RequestApproval,
    "check_request": CheckRequest,
}


def build_parameter_schema(model_class: type[StrictModel]) -> dict[str, Any]:
    """Return the JSON schema of `model_class`, with only the keywords that every LLM and platform supports."""
    schema = model_class.schema()
    properties = {
        name: {keyword: value for keyword, value in field_schema.items() if keyword not in ("title", "default")}
        for name, field_schema in schema["properties"].items()
    }
    return {"type": "object", "properties": properties, "required": schema["required"]}


def openai_functions() -> list[dict[str, Any]]:
    """Return the tools as the `functions` argument of a chat completion."""
    return [
        {"name": name, "description": model_class.__doc__, "parameters": build_parameter_schema(model_class)}
        for name, model_class in TOOLS.items()
    ]


@dataclass
class _TurnContext:
    conversation_id: str
    turn_id: str
    approval_counts: Counter[str] = field(default_factory=Counter)  # by the hash of a gated tool's call


_current_turn: ContextVar[_TurnContext] = ContextVar("reach_turn")


@contextmanager
def turn(conversation: str | int, id: str | int) -> Iterator[None]:
    """Run the enclosed tool calls as the turn `id` of `conversation`, from which their keys derive.

    A retry must pass the same two values. Raises `InvalidRequest` if either is not a valid identifier.
    """
    try:
        token = _current_turn.set(_TurnContext(parse_identifier(conversation), parse_identifier(id)))
    except ValueError as error:
        raise InvalidRequest(f"the conversation and the turn {error}") from None
    try:
        yield
    finally:
        _current_turn.reset(token)


def _get_current_turn() -> _TurnContext:
    if not (context := _current_turn.get(None)):
        raise ConfigError("run the agent inside `with turn(conversation, number):`, from which the keys derive")
    return context


@dataclass
class ToolResult:
    """The result of a tool call, as the model receives it."""

    handle: str
    status: str
    done: bool
    approved: bool
    answer: str = ""
    by: str = ""
    comment: str = ""
    note: str = ""

    @classmethod
    def from_view(cls, view: RequestView) -> Self:
        """Return the result for `view`. An answer that is not text is encoded as JSON."""
        result = cls(view.envelope_id, view.status.value, view.closed, view.status is Status.APPROVED)
        answer = view.answer.get("text", view.answer) if isinstance(view.answer, dict) else view.answer
        if answer is not None:
            result.answer = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
        if view.decision:
            result.by, result.comment = view.decision.by, view.decision.comment
        polling_hint = "" if view.closed else "Not done yet. Do not send it again; call check_request later."
        result.note = "; ".join(filter(None, (view.reason, polling_hint)))
        return result

    def to_json(self) -> str:
        """Return the result as a JSON object, without its empty strings."""
        return json.dumps({name: value for name, value in vars(self).items() if value != ""}, ensure_ascii=False)


class Tools:
    """Executes a model's tool calls with the client `reach`.

    `fields` are request fields that the model cannot choose, such as `channel`, `to`, `approvers` and `timeout`.
    A question blocks until it closes or, with `wait`, returns a handle for `check_request` after that many seconds.
    """

    def __init__(self, reach: Reach | AsyncReach, *, wait: float | None = None, **fields: Any) -> None:
        self._has_sync_client = isinstance(reach, Reach)
        self._reach = reach._client if isinstance(reach, Reach) else reach
        self._wait_seconds = math.inf if wait is None else wait
        self._expect_fields = {name: fields.pop(name) for name in EXPECT_FIELDS if name in fields}
        self._request_fields = fields

    def dispatch(self, function_call: Mapping[str, Any]) -> dict[str, str]:
        """Execute the `function_call` of a chat completion, and return the message to append to the conversation.

        The message reports an invalid call to the model as `{"error": ...}`. Raises `ConfigError` outside `turn` or
        with an `AsyncReach`, and the client's other exceptions, such as `Unauthorized` and `Unavailable`.
        """
        return self.run_sync(self._dispatch_call(function_call))

    async def adispatch(self, function_call: Mapping[str, Any]) -> dict[str, str]:
        """Execute `function_call` as `dispatch` does, from async code and with either type of client."""
        return await self.run_async(self._dispatch_call(function_call))

    async def _dispatch_call(self, function_call: Mapping[str, Any]) -> dict[str, str]:
        name, arguments = function_call["name"], function_call.get("arguments") or "{}"
        try:
            if isinstance(arguments, str):
                arguments = parse_json(arguments.encode(errors="replace"), "`arguments`")
            content = (await self.execute_tool(name, arguments)).to_json()
        except (InvalidRequest, NotFound) as error:
            content = json.dumps({"error": str(error)})  # the model caused it, and can correct it
        return {"role": "function", "name": name, "content": content}

    def run_sync(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine` on the client's event loop, and block. Raises `ConfigError` with an `AsyncReach`."""
        if not self._has_sync_client:
            coroutine.close()
            raise ConfigError("this call is not async; pass Tools a Reach, not an AsyncReach")
        return run_blocking(coroutine)

    async def run_async(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine` on the client's event loop, and return its result."""
        return await (run_in_background(coroutine) if self._has_sync_client else coroutine)

    async def execute_tool(self, name: str, arguments: object) -> ToolResult:
        """Execute the tool `name`. Raises `InvalidRequest` for bad `arguments`, `NotFound` for a bad name or handle."""
        if name not in TOOLS:
            raise NotFound(f"there is no tool {name!r}; {suggest_name(name, TOOLS)}")
        if isinstance(arguments, dict):
            arguments = {field_name: value for field_name, value in arguments.items() if value != ""}
        call = TOOLS[name].parse(arguments, InvalidRequest)
        if isinstance(call, CheckRequest):
            if not call.handle.startswith(_KEY_PREFIX):
                raise NotFound("handle: must come from an earlier result")
            return ToolResult.from_view(
                await self._reach.status(call.handle, wait=self._wait_seconds, until_closed=True)
            )
        assert isinstance(call, Notify)
        fields: dict[str, Any] = {"content": call.text, "title": call.title, "priority": call.priority}
        if isinstance(call, Ask):
            fields["expect"] = {"type": "answer", "choices": call.choices, **self._expect_fields}
        elif isinstance(call, RequestApproval):
            fields["expect"] = {"type": "approval", **self._expect_fields}
        key, is_question = await self._send_request(fields), "expect" in fields
        wait_seconds = self._wait_seconds if is_question else min(self._wait_seconds, _NOTIFY_WAIT_SECONDS)
        return ToolResult.from_view(await self._reach.status(key, wait=wait_seconds, until_closed=is_question))

    async def request_approval(self, payload: dict[str, Any]) -> RequestView:
        """Return the decision on the gated tool call in `payload`. One approval covers one execution in this turn."""
        approval_counts, call_hash = _get_current_turn().approval_counts, compute_hash(payload)
        approval_counts[call_hash] += 1
        fields = {"content": payload, "expect": {"type": "approval", **self._expect_fields}}
        key = await self._send_request(fields, approval_counts[call_hash])
        view = await self._reach.status(key, wait=math.inf, until_closed=True)
        if view.status is not Status.APPROVED:
            approval_counts[call_hash] -= 1  # a repeated call then gets the same rejection, and asks nobody again
        return view

    async def _send_request(self, call_fields: dict[str, Any], occurrence: int = 1) -> str:
        """Send the request under a key derived from the turn, `occurrence` and the content, and return that key."""
        context = _get_current_turn()
        call_fields = {name: value for name, value in call_fields.items() if value}
        fields = {"thread_id": context.conversation_id, **call_fields, **self._request_fields}
        # All agents share one key space. This key includes the content, so only another agent can conflict with it.
        key_hash = compute_hash([context.conversation_id, context.turn_id, occurrence, to_builtins(fields)])
        for suffix in ("", *(f"-{number}" for number in range(2, _MAX_AGENTS_PER_KEY))):
            with suppress(KeyReused):
                return (await self._reach.send(key=_KEY_PREFIX + key_hash + suffix, **fields)).envelope_id
        raise KeyReused("too many agents made this call in this conversation; give each its own conversation")
