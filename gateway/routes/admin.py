"""The routes that administer links, rules, agents, channels and the directory, and the one that explains routing."""

from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import StrictInt

from ...core import names, search_attributes
from ...core.errors import Forbidden, InvalidRequest, NotFound
from ...core.fields import StrictModel
from ...services.route_explanation import build_route_explanation
from ...stores.temporal.calls import signal_request
from ..auth import Caller, Operator
from ..bodies import read_json_object
from ..dependencies import ContainerDependency, build_json_response

router = APIRouter(prefix="/v1")

# Not only `waiting`: a request whose delivery to one recipient has failed can have reached another.
_REISSUE_QUERY = f"ExecutionStatus = 'Running' AND {search_attributes.STATUS} != 'pending'"


class Versioned(StrictModel):
    """`version` is the active version of the rules, as the operator last read it. A stale one gets 409."""

    version: StrictInt


class NewRules(Versioned):
    """The `rules` that replace the active `version`."""

    rules: list[Any]
    comment: str = ""


class RollBack(Versioned):
    """The earlier version `to` that replaces the active `version`."""

    to: StrictInt


@router.post("/links/reissue")
async def reissue_links(operator: Operator, container: ContainerDependency) -> Response:
    """Resend every open question to those who have not responded, with a new link. Use it after a link key leaks."""
    await container.audit.record_entry(operator.name, "reissue_links", "all open questions")
    signalled_count = 0
    async for summary in container.requests.index.iterate_requests(_REISSUE_QUERY):
        with suppress(NotFound):
            await signal_request(container.client, summary.envelope_id, names.REISSUE_LINKS, None)
            signalled_count += 1
    return build_json_response({"requests": signalled_count})


@router.post("/route")
async def explain_route(request: Request, container: ContainerDependency, caller: Caller) -> Response:
    """Explain how a request would be routed, without sending it. Operators may add draft `rules`."""
    fields = await read_json_object(request)
    rules, agents = fields.pop("rules", None), container.config.agents
    if caller.agent_id and (rules is not None or fields.get("agent_id") not in (None, caller.agent_id)):
        raise Forbidden("draft rules, and another agent's agent_id, require an operator's key")
    default_agent_id = next(iter(agents)) if len(agents) == 1 else None
    fields["agent_id"] = caller.agent_id or fields.get("agent_id") or default_agent_id
    return build_json_response(await build_route_explanation(container.planning, container.health, fields, rules))


@router.get("/rules")
async def get_rules(operator: Operator, container: ContainerDependency) -> Response:
    """Get the active rules, and whether they come from the configuration file or from a saved version."""
    return build_json_response(await container.admin.get_rules())


@router.put("/rules")
async def save_rules(request: Request, operator: Operator, container: ContainerDependency) -> Response:
    """Save rules, which then replace those of the configuration file."""
    body = NewRules.parse(await read_json_object(request), InvalidRequest)
    return build_json_response(await container.admin.save_rules(operator.name, body.rules, body.version, body.comment))


@router.get("/rules/versions")
async def list_rule_versions(operator: Operator, container: ContainerDependency) -> Response:
    """List the saved versions, newest first."""
    return build_json_response({"versions": await container.admin.list_rule_versions()})


@router.post("/rules/rollback")
async def roll_back_rules(request: Request, operator: Operator, container: ContainerDependency) -> Response:
    """Activate an earlier version of the rules."""
    body = RollBack.parse(await read_json_object(request), InvalidRequest)
    return build_json_response(await container.admin.roll_back_rules(operator.name, body.to, body.version))


@router.post("/rules/reset")
async def reset_rules(request: Request, operator: Operator, container: ContainerDependency) -> Response:
    """Restore the rules of the configuration file."""
    body = Versioned.parse(await read_json_object(request), InvalidRequest)
    return build_json_response(await container.admin.restore_file_rules(operator.name, body.version))


@router.get("/agents")
async def list_agents(operator: Operator, container: ContainerDependency) -> Response:
    """List the agents, and which are paused."""
    return build_json_response({"agents": await container.admin.list_agents()})


@router.post("/agents/{name:text}/pause")
async def pause_agent(name: str, operator: Operator, container: ContainerDependency, comment: str = "") -> Response:
    """Hold all of an agent's unsent requests."""
    return build_json_response(await container.admin.pause_agent(operator.name, name, comment))


@router.post("/agents/{name:text}/resume")
async def resume_agent(name: str, operator: Operator, container: ContainerDependency, comment: str = "") -> Response:
    """Release an agent's held requests."""
    return build_json_response(await container.admin.resume_agent(operator.name, name, comment))


@router.get("/channels")
async def list_channels(operator: Operator, container: ContainerDependency) -> Response:
    """List the channels, with their health."""
    return build_json_response({"channels": container.admin.list_channels()})


@router.get("/directory")
async def get_directory(operator: Operator, container: ContainerDependency) -> Response:
    """List the people and groups, from the file and from the API."""
    return build_json_response(await container.admin.get_directory())


@router.put("/people/{name:text}")
async def put_person(name: str, request: Request, operator: Operator, container: ContainerDependency) -> Response:
    """Add or replace a person."""
    await container.admin.put_person(operator.name, name, await read_json_object(request))
    return build_json_response({"name": name})


@router.delete("/people/{name:text}")
async def remove_person(name: str, operator: Operator, container: ContainerDependency) -> Response:
    """Remove a person who was added through the API."""
    await container.admin.put_person(operator.name, name, None)
    return build_json_response({"name": name})


@router.put("/groups/{name:text}")
async def put_group(name: str, request: Request, operator: Operator, container: ContainerDependency) -> Response:
    """Add or replace a group."""
    await container.admin.put_group(operator.name, name, await read_json_object(request))
    return build_json_response({"name": name})


@router.delete("/groups/{name:text}")
async def remove_group(name: str, operator: Operator, container: ContainerDependency) -> Response:
    """Remove a group that was added through the API."""
    await container.admin.put_group(operator.name, name, None)
    return build_json_response({"name": name})
