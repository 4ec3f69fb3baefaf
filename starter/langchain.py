"""The tools for LangChain agents, and a wrapper that makes any LangChain tool require an approval."""

from typing import Any

from ..core.errors import ConfigError, InvalidRequest, NotFound
from .approval_gate import build_approval_payload, describe_rejection
from .tools import TOOLS, Tools

try:
    from langchain.tools.base import BaseTool, ToolException
except ModuleNotFoundError:
    raise ConfigError("LangChain is missing; install agent-reach's [langchain] extra") from None


class _ReachTool(BaseTool):
    tools: Tools
    handle_tool_error = True

    def _parse_input(self, tool_input: str | dict[str, Any]) -> dict[str, Any]:
        """Leave validation to `Tools`, whose error messages are returned to the model."""
        return {"arguments": {next(iter(self.args)): tool_input} if isinstance(tool_input, str) else tool_input}

    async def _execute_call(self, arguments: dict[str, Any]) -> str:
        try:
            return (await self.tools.execute_tool(self.name, arguments)).to_json()
        except (InvalidRequest, NotFound) as error:
            raise ToolException(str(error)) from None

    def _run(self, arguments: dict[str, Any]) -> str:
        return self.tools.run_sync(self._execute_call(arguments))

    async def _arun(self, arguments: dict[str, Any]) -> str:
        return await self.tools.run_async(self._execute_call(arguments))


class _SingleInputTool(_ReachTool):
    @property
    def args(self) -> dict[str, Any]:
        return dict([next(iter(super().args.items()))])


def langchain_tools(tools: Tools, *, single_input: bool = False) -> list[BaseTool]:
    """Return a LangChain tool for each of the tools that `tools` executes.

    With `single_input`, each takes only its first argument: ReAct and conversational agents pass one string.
    """
    tool_class = _SingleInputTool if single_input else _ReachTool
    return [
        tool_class(name=name, description=model_class.__doc__ or "", args_schema=model_class, tools=tools)
        for name, model_class in TOOLS.items()
    ]


class _GatedTool(BaseTool):
    tools: Tools
    tool: Any  # pydantic would copy a field of the type `BaseTool`
    question: str | None

    @property
    def args(self) -> dict[str, Any]:
        return dict(self.tool.args)

    def _parse_input(self, tool_input: str | dict[str, Any]) -> dict[str, Any]:
        return {"tool_input": tool_input}

    async def _check_approval(self, tool_input: str | dict[str, Any]) -> str | None:
        """Request an approval, and return None if it is granted, or else the message for the model."""
        arguments = {next(iter(self.args), "input"): tool_input} if isinstance(tool_input, str) else tool_input
        # The approver sees the arguments as the tool will receive them, including its defaults.
        arguments = self.args_schema.parse_obj(arguments).dict() if self.args_schema else arguments
        view = await self.tools.request_approval(build_approval_payload(self.name, self.question, arguments))
        return describe_rejection(view, self.name)

    def _run(self, tool_input: str | dict[str, Any]) -> Any:
        return self.tools.run_sync(self._check_approval(tool_input)) or self.tool.run(tool_input)

    async def _arun(self, tool_input: str | dict[str, Any]) -> Any:
        return await self.tools.run_async(self._check_approval(tool_input)) or await self.tool.arun(tool_input)


def gated(tools: Tools, tool: BaseTool, question: str | None = None) -> BaseTool:
    """Return a wrapper of `tool` that runs it only after an approval, which it requests through `tools`.

    The approver sees every argument, and `question` with its `{argument}` placeholders filled in. Without an approval,
    the wrapper returns the reason to the model.
    """
    attributes = {name: getattr(tool, name) for name in ("name", "description", "args_schema", "return_direct")}
    return _GatedTool(tools=tools, tool=tool, question=question, **attributes)
