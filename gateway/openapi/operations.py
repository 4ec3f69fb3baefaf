"""The request and response types of each route, for the OpenAPI document."""

from dataclasses import dataclass
from typing import Any

from ...core.audit_entries import AuditPage
from ...core.config.people import Contact, PersonGroup
from ...core.decision import DecisionRequest
from ...core.fields import StrictModel
from ...core.request import Request
from ...core.threads import EventList
from ...core.validation import MAX_BATCH_ITEMS
from ...core.views import ItemPage, RequestPage, RequestView, SubmitResult
from ...starter.tools import TOOLS, ToolResult
from ..routes.admin import NewRules, RollBack, Versioned
from ..routes.decisions import SetDecision
from ..routes.tools import build_flat_body_schema
from ..routes.websocket import TokenRequest
from .schemas import Schema, SchemaRegistry

JsonObject = dict[str, Any]

KEYLESS_PATH_PREFIXES = ("/healthz", "/v1/callbacks/", "/v1/replies/")
_REQUEST_ID_FIELDS = ("envelope_id", "agent_id")  # `Idempotency-Key` and `Authorization` can supply them
_ANY_JSON_SCHEMA = {"nullable": True}
_MESSAGE_REF = {"$ref": "#/components/schemas/Message"}
_MESSAGES_SCHEMA = {
    "type": "array",
    "items": _MESSAGE_REF,
    "minItems": 1,
    "maxItems": MAX_BATCH_ITEMS,
    "nullable": True,
}
_RULES_SCHEMA = {"type": "array", "items": {"type": "object"}, "nullable": True, "description": "For operators."}


@dataclass
class Contract:
    """A route's `response` type, as `SchemaRegistry.build_response_schema` takes it, and its `body`."""

    response: Any = JsonObject
    body: type[StrictModel] | Schema | None = None
    optional_fields: tuple[str, ...] = ()  # required by the model, but not in the body
    extra_properties: dict[str, Schema] | None = None  # in the body, but not in the model

    def build_body_schema(self, registry: SchemaRegistry) -> Schema:
        """Return the schema of `body`, and add the schemas that it refers to to `registry`."""
        if not isinstance(self.body, type):
            return self.body or {}
        schema = registry.build_model_schema(self.body, self.optional_fields)
        return schema | {"properties": schema["properties"] | (self.extra_properties or {})}


def add_shared_schemas(registry: SchemaRegistry) -> None:
    """Add `Error` and `Message`, which have no class of their own, to `registry`."""
    error_schema = registry.build_response_schema({"error": str, "detail": str, "reason": str})
    registry.schemas["Error"] = error_schema | {"required": ["error", "detail"]}
    request_schema = registry.build_model_schema(Request, _REQUEST_ID_FIELDS)
    registry.schemas["Message"] = request_schema | {"description": "An item of a batch. It needs `envelope_id`."}


CONTRACTS = {
    "POST /v1/reach": Contract(SubmitResult, Request, _REQUEST_ID_FIELDS, {"messages": _MESSAGES_SCHEMA}),
    "GET /v1/reach": Contract(RequestPage),
    "GET /v1/reach/{key}": Contract(RequestView),
    "GET /v1/reach/{key}/items": Contract(ItemPage),
    "POST /v1/threads/{thread_id}/tokens": Contract(JsonObject, TokenRequest, ("thread_id",)),
    "POST /v1/reach/{key}/cancel": Contract(RequestView),
    "GET /v1/threads/{thread_id}/events": Contract(EventList),
    "POST /v1/reach/{key}/decision": Contract(
        (RequestView, {"envelope_id": str, "input": JsonObject}), DecisionRequest
    ),
    "POST /v1/decisions": Contract({"results": list[JsonObject], "cursor": str | None}, SetDecision),
    "POST /v1/links/reissue": Contract({"requests": int}),
    "GET /v1/audit": Contract(AuditPage),
    "POST /v1/route": Contract(JsonObject, Request, _REQUEST_ID_FIELDS, {"rules": _RULES_SCHEMA}),
    "PUT /v1/rules": Contract(body=NewRules),
    "GET /v1/rules/versions": Contract({"versions": list[JsonObject]}),
    "POST /v1/rules/rollback": Contract(body=RollBack),
    "POST /v1/rules/reset": Contract(body=Versioned),
    "GET /v1/agents": Contract({"agents": list[JsonObject]}),
    "GET /v1/channels": Contract({"channels": list[JsonObject]}),
    "PUT /v1/people/{name}": Contract(body=Contact),
    "PUT /v1/groups/{name}": Contract(body=PersonGroup),
    "POST /v1/callbacks/{name}": Contract(Any, _ANY_JSON_SCHEMA),
    "POST /v1/replies/{token}": Contract({"status": str}, _ANY_JSON_SCHEMA),
    "GET /healthz": Contract({"status": str}),
    **{f"POST /v1/tools/{name}": Contract(ToolResult, build_flat_body_schema(name)) for name in TOOLS},
}
