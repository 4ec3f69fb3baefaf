"""What all routes share: the container, the `text` path convertor, and JSON responses."""

from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import Depends, Request, Response
from starlette.convertors import StringConvertor, register_url_convertor

from ..core.errors import ReachError
from ..core.serialization import encode_json
from ..services.container import Container


class _TextConvertor(StringConvertor):
    """Percent-decodes one path segment. Routes match the undecoded path, so that a key can contain a slash."""

    def convert(self, value: str) -> str:
        return unquote(value)


register_url_convertor("text", _TextConvertor())


async def get_container(request: Request) -> Container:
    """Return the application's container. It is async because FastAPI runs a sync dependency in a thread."""
    container: Container = request.app.state.container
    return container


ContainerDependency = Annotated[Container, Depends(get_container)]


def build_json_response(value: Any, status_code: int = 200) -> Response:
    """Return a response with `value`, which may contain dataclasses, as its JSON body."""
    return Response(encode_json(value), status_code, media_type="application/json")


def build_error_response(error: ReachError) -> Response:
    """Return the JSON response for `error`, with the header `Retry-After` if it has a `retry_after`."""
    body = {"error": error.code, "detail": str(error)} | ({"reason": error.reason} if error.reason else {})
    response = build_json_response(body, error.http_status)
    if retry_after_seconds := getattr(error, "retry_after", None):
        response.headers["retry-after"] = str(retry_after_seconds)
    return response
