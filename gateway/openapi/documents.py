"""The two OpenAPI documents: the complete one, and the flat one that Dify and Coze import."""

from functools import cache
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute

from ...starter.tools import TOOLS, ToolResult
from ..dependencies import ContainerDependency, build_json_response
from ..routes import tools
from .operations import CONTRACTS, KEYLESS_PATH_PREFIXES, Contract, add_shared_schemas
from .schemas import Schema, SchemaRegistry

router = APIRouter(include_in_schema=False)

OPENAPI_VERSION = "3.0.3"
_ERROR_REF = {"$ref": "#/components/schemas/Error"}
_SECURITY_SCHEMES = {"key": {"type": "http", "scheme": "bearer", "description": "An agent's or an operator's key."}}


def _build_content(schema: Schema, **fields: Any) -> dict[str, Any]:
    return fields | {"content": {"application/json": {"schema": schema}}}


def _describe_operation(operation: dict[str, Any], route: APIRoute, method: str, registry: SchemaRegistry) -> None:
    contract = CONTRACTS.get(f"{method} {route.path_format}", Contract())
    operation["operationId"] = route.name
    operation["summary"] = route.description.partition(". ")[0].rstrip(".")
    operation["security"] = [] if route.path_format.startswith(KEYLESS_PATH_PREFIXES) else [{"key": []}]
    success_response = _build_content(registry.build_response_schema(contract.response), description="Success.")
    error_response = _build_content(_ERROR_REF, description="The call was rejected, or a server is unavailable.")
    operation["responses"] = {"200": success_response, "default": error_response}
    if contract.body:
        operation["requestBody"] = _build_content(contract.build_body_schema(registry), required=True)


@cache
def build_openapi_document(app: FastAPI) -> dict[str, Any]:
    """Return the document of `app`. Routes read their own bodies to limit them, so those come from `CONTRACTS`."""
    document = get_openapi(title=app.title, version=app.version, openapi_version=OPENAPI_VERSION, routes=app.routes)
    registry = SchemaRegistry()
    add_shared_schemas(registry)
    for route in app.routes:
        if isinstance(route, APIRoute) and route.include_in_schema:
            for method in route.methods:
                _describe_operation(document["paths"][route.path_format][method.lower()], route, method, registry)
    return document | {"components": {"schemas": registry.schemas, "securitySchemes": _SECURITY_SCHEMES}}


def build_flat_document(server_url: str, version: str) -> dict[str, Any]:
    """Return the tools' document, in the subset that both platforms read: no `$ref`, union or nesting, and only 200."""
    json_types = {str: "string", bool: "boolean"}
    properties = {name: {"type": json_types[annotation]} for name, annotation in ToolResult.__annotations__.items()}
    response = _build_content({"type": "object", "properties": properties}, description="The request's status.")
    operations = {
        name: {
            "operationId": name,
            "summary": arguments_model.__doc__,
            "description": arguments_model.__doc__,
            "requestBody": _build_content(tools.build_flat_body_schema(name), required=True),
            "responses": {"200": response},
        }
        for name, arguments_model in TOOLS.items()
    }
    description = "Notify people, ask them questions and get their approval."
    return {
        "openapi": OPENAPI_VERSION,
        "info": {"title": "Agent-Reach", "description": description, "version": version},
        "servers": [{"url": server_url}],
        "paths": {f"{tools.router.prefix}/{name}": {"post": operation} for name, operation in operations.items()},
    }


@router.get("/openapi.json")
async def get_openapi_document(request: Request) -> Response:
    """Return the document of the complete API."""
    return build_json_response(build_openapi_document(request.app))


@router.get("/openapi-flat.json")
async def get_flat_document(request: Request, container: ContainerDependency) -> Response:
    """Return the document of the tools, with `public_url` as its server."""
    return build_json_response(build_flat_document(container.config.public_url, request.app.version))
