"""Builds the gateway's FastAPI application, and serves it with Uvicorn."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from ..core.config.models import Config
from ..core.delivery import MAX_CALLBACK_BYTES
from ..core.errors import InvalidRequest, NotFound, ReachError, Unavailable
from ..core.observability.tracing import use_traceparent
from ..services.container import Container
from ..services.telemetry import run_metrics_collector, setup_telemetry
from ..stores.temporal.calls import guard_temporal_call
from ..stores.temporal.namespace import register_search_attributes
from . import console
from .dependencies import build_error_response, build_json_response
from .http_protocol import BoundedHttpProtocol
from .openapi import documents
from .routes import admin, approval_page, callbacks, decisions, monitoring, requests, tools, websocket

_MODULES = (requests, decisions, callbacks, approval_page, admin, websocket, console, tools, documents, monitoring)
SHUTDOWN_TIMEOUT_SECONDS = 5


@dataclass
class RawPathTracingMiddleware:
    """Routes on the undecoded path (see `dependencies._TextConvertor`), and continues the caller's trace."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Replace the path in `scope`, and call `app` within the trace of the header `traceparent`."""
        if raw_path := scope.get("raw_path"):
            scope["path"] = raw_path.decode("latin-1")
        with use_traceparent(dict(scope.get("headers", ())).get(b"traceparent", b"").decode("latin-1")):
            await self.app(scope, receive, send)


async def _handle_error(request: Request, error: ReachError | RequestValidationError | HTTPException) -> Response:
    if isinstance(error, HTTPException):
        code = NotFound.code if error.status_code == NotFound.http_status else InvalidRequest.code
        return build_json_response({"error": code, "detail": error.detail}, error.status_code)
    if isinstance(error, RequestValidationError):
        error = InvalidRequest("\n".join(f"{detail['loc'][-1]}: {detail['msg']}" for detail in error.errors()))
    return build_error_response(error)


def create_app(config: Config) -> FastAPI:
    """Return the application for `config`. It opens its connections at startup, not here."""

    @asynccontextmanager
    async def run_lifespan(app: FastAPI) -> AsyncIterator[None]:
        container = app.state.container = await Container.open(config)
        # A submit needs the search attributes, even before any worker has run. If this fails, a worker registers them.
        with suppress(Unavailable):
            async with guard_temporal_call("namespace"):
                await register_search_attributes(container.client)
        async with run_metrics_collector(container.client, container.redis):
            yield
        await container.close()

    # `documents` serves the OpenAPI documents. FastAPI's own documentation pages load scripts from a CDN.
    app = FastAPI(title="Agent-Reach", version=version("agent-reach"), lifespan=run_lifespan, openapi_url=None)
    for module in _MODULES:
        app.include_router(module.router)
    for error_class in (ReachError, RequestValidationError, HTTPException):
        app.add_exception_handler(error_class, _handle_error)
    app.mount("/static", StaticFiles(packages=[(__package__, "static")]))
    app.add_middleware(RawPathTracingMiddleware)
    return app


def run_gateway(config: Config, host: str, port: int) -> None:
    """Serve the gateway on `host` and `port` until the process receives SIGINT or SIGTERM."""
    setup_telemetry("gateway")
    uvicorn.run(
        create_app(config),
        host=host,
        port=port,
        http=BoundedHttpProtocol,
        log_config=None,
        access_log=False,  # it would contain the tokens of links
        ws_max_size=MAX_CALLBACK_BYTES,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
