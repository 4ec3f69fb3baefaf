"""The agent tools over HTTP, with flat bodies, for agent platforms such as Dify and Coze."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from ...core.errors import InvalidRequest
from ...core.fields import Duration, Identifier, StrictModel
from ...starter.client import AsyncReach
from ...starter.tools import TOOLS, Tools, build_parameter_schema, turn
from ..auth import Caller
from ..bodies import read_json_object
from ..dependencies import ContainerDependency, build_json_response

router = APIRouter(prefix="/v1/tools")

# Well below the platforms' own timeouts.
TOOL_WAIT_SECONDS = 25.0


class SendOptions(StrictModel):
    """The fields that the platform supplies. With the SDK, the application's code supplies them."""

    conversation_id: Identifier = Field(description="The ID of this conversation.")
    turn: Identifier = Field(description="Differs for each turn of the conversation, and not for a retry.")
    user: Identifier | None = Field(None, description="The ID of the user who owns the conversation.")
    channel: Identifier | None = Field(None, description="A channel's name. Usually left out.")
    to: Identifier | None = Field(None, description="A recipient's address. Usually left out.")


class AskOptions(SendOptions):
    """The fields that the platform supplies to a tool that waits for a person."""

    approvers: Identifier | None = Field(None, description="The name of whom to ask. Usually left out.")
    timeout: Duration | None = Field(None, description="When the question expires, such as 30m.")


_OPTIONS_BY_TOOL = dict[str, type[SendOptions]](notify=SendOptions, ask=AskOptions, request_approval=AskOptions)


def build_flat_body_schema(tool_name: str) -> dict[str, Any]:
    """Return the JSON schema of the body of `tool_name`: its arguments and its options, without nesting."""
    schema = build_parameter_schema(TOOLS[tool_name])
    if options_model := _OPTIONS_BY_TOOL.get(tool_name):
        options_schema = build_parameter_schema(options_model)
        schema["properties"] |= options_schema["properties"]
        schema["required"] = [*schema["required"], *options_schema["required"]]
    if "choices" in schema["properties"]:
        schema["properties"]["choices"] = {"type": "string", "description": "Possible answers, as yes|no|later."}
    return schema


def _create_endpoint(tool_name: str) -> Callable[..., Awaitable[Response]]:
    async def call_tool(request: Request, caller: Caller, container: ContainerDependency) -> Response:
        # The platforms send an omitted field as null, or as an empty string.
        body = {name: value for name, value in (await read_json_object(request)).items() if value not in (None, "")}
        reach = AsyncReach(backend=caller, retry_for=0)
        if not (model := _OPTIONS_BY_TOOL.get(tool_name)):
            return build_json_response(await Tools(reach, wait=TOOL_WAIT_SECONDS).execute_tool(tool_name, body))
        options = model.parse({name: body.pop(name, None) for name in model.__fields__}, InvalidRequest)
        agent = container.config.agents.get(caller.name)
        # An answer that is pushed to the Dify conversation must not be returned here as well.
        wait_seconds = 0 if model is AskOptions and agent and agent.dify else TOOL_WAIT_SECONDS
        fields = options.dict(exclude={"conversation_id", "turn", "user"}, exclude_none=True)
        with turn(":".join(filter(None, (options.user, options.conversation_id))), options.turn):
            return build_json_response(await Tools(reach, wait=wait_seconds, **fields).execute_tool(tool_name, body))

    return call_tool


for _tool_name, _arguments_model in TOOLS.items():
    router.post(f"/{_tool_name}", name=_tool_name, description=_arguments_model.__doc__)(_create_endpoint(_tool_name))
