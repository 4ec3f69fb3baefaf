"""The click options, parameter types and decorators that several commands share."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any

import click

from ..core.errors import InvalidRequest
from ..core.validation import parse_duration

CommandFunction = Callable[..., None]


@dataclass
class ParsedType(click.ParamType):
    """A type that `parse` converts. Unlike click's `FuncParamType`, it never echoes the value, a possible secret."""

    name: str
    parse: Callable[[str], Any]

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """Return `parse(value)`, and report its `ValueError` or `InvalidRequest` as a usage error."""
        try:
            return self.parse(value)
        except (ValueError, InvalidRequest) as error:
            self.fail(str(error), param, ctx)


DURATION = ParsedType("duration", parse_duration)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
limit_option = click.option("--limit", type=int, default=50, show_default=True)
cursor_option = click.option("--cursor", help="Continue from an earlier page.")
wait_option = click.option(
    "--wait", "wait_seconds", type=DURATION, help="Wait this long for the outcome, which sets the exit code."
)
watch_option = click.option("--watch", is_flag=True, help="Print timeline entries until the request ends.")
config_option = click.option(
    "--config", "config_path", type=Path, default="reach.yaml", envvar="REACH_CONFIG", show_default=True, metavar="FILE"
)


def drop_empty_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` without the falsy values, which click passes for absent options."""
    return {name: value for name, value in options.items() if value}


def run_with_asyncio(command: Callable[..., Coroutine[Any, Any, None]]) -> CommandFunction:
    """Return a click callback that runs the async function `command` on a new event loop."""

    @wraps(command)
    def run_command(*args: Any, **options: Any) -> None:
        import asyncio

        asyncio.run(command(*args, **options))

    return run_command
