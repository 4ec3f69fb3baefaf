"""`agent-reach route`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..core.errors import InvalidRequest
from ..core.validation import parse_json
from .client_options import pass_client
from .exit_codes import EXIT_REFUSED
from .options import drop_empty_options, json_option
from .output import print_result

if TYPE_CHECKING:
    from ..starter.sync_client import Reach


def _format_target(target: dict[str, Any]) -> str:
    details = [
        target["person"] and f"for {target['person']}",
        target["problem"] or target["reason"],
        target["after"] is not None and f"also if unacknowledged after {target['after']:g} s",
        target["digest"] and f"in a digest of {target['digest']:g} s",
        target["held"],
        target["breaker_open"] and "its breaker is open",
    ]
    return f"{target['channel'] or 'nowhere'}: {'; '.join(filter(None, details))}"


def _format_route(route: dict[str, Any]) -> Iterator[str]:
    yield f"refused: {route['refusal']}" if route["refusal"] else f"priority {route['priority']}"
    yield from route["notes"]
    for target in (target for step in route["steps"] for target in step["copies"]):
        yield _format_target(target)
        yield from (f"  then {_format_target(fallback)}" for fallback in target["fallbacks"])


@click.command("route")
@click.argument("text", required=False)
@click.option("--payload", metavar="JSON", help="The payload, instead of TEXT.")
@click.option("--request", type=click.File("rb"), help="A whole request, as JSON or YAML; - reads standard input.")
@click.option("--channel")
@click.option("--to", multiple=True)
@click.option("--user", "target_user")
@click.option("--target-type")
@click.option("--intent")
@click.option("--priority")
@click.option("--thread", "thread_id")
@click.option("--agent", "agent_id", help="For operators: the agent that would send the request.")
@click.option("--rules", type=Path, metavar="FILE", help="For operators: route by this file's `rules`.")
@json_option
@pass_client()
def explain_route(
    reach: "Reach", text: str | None, payload: str | None, request: Any, rules: Path, as_json: bool, **fields: Any
) -> None:
    """Show how a message would be routed, and why. Nothing is sent."""
    from ..core.config_file import parse_yaml, read_sections

    body = parse_yaml(request.read(), "--request", InvalidRequest) if request else {}
    if not isinstance(body, dict):
        raise InvalidRequest("--request: must contain a JSON object or a YAML mapping")
    if text or payload:
        body["payload"] = parse_json(payload.encode(), "--payload") if payload else {"text": text}
    if rules:
        body["rules"] = read_sections(rules).get("rules") or []
    route = reach.call("POST", "route", body=body | drop_empty_options(fields))
    print_result(route, as_json, *_format_route(route))
    if route["refusal"]:
        raise SystemExit(EXIT_REFUSED)
