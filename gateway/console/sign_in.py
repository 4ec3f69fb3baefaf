"""The routes that sign an operator in and out."""

import secrets

from fastapi import APIRouter, Request, Response

from ...core.config.models import Config
from ...core.errors import ReachError
from ..auth import authenticate_operator
from ..dependencies import ContainerDependency
from ..rendering import redirect_to, render_page
from .page_context import (
    PageContextDependency,
    build_console_url,
    create_page_router,
    get_base_path,
    read_protected_form,
)
from .session import create_session_token, get_cookie_name, revoke_session, set_cookie

MAX_FORM_BYTES = 8000

router = APIRouter()
_authenticated_router = create_page_router()


def _get_csrf_token(config: Config, request: Request) -> str:
    """There is no session yet, so the token has a cookie of its own."""
    return request.cookies.get(get_cookie_name(config, "form"), "")


def _render_form(config: Config, request: Request, error: ReachError | None = None) -> Response:
    token = _get_csrf_token(config, request) or secrets.token_urlsafe(16)
    variables = {"base_path": get_base_path(config), "csrf_token": token, "error": error}
    response = render_page("console/sign_in.html", error.http_status if error else 200, **variables)
    set_cookie(response, config, token, "form")
    return response


@router.get("/console/sign-in")
async def show_sign_in_form(request: Request, container: ContainerDependency) -> Response:
    """Render the form, and set its CSRF cookie."""
    return _render_form(container.config, request)


@router.post("/console/sign-in")
async def sign_in(request: Request, container: ContainerDependency, next: str = "") -> Response:
    """Start a session for the owner of the form's `key`. Redirect to `next` only if that is a console page."""
    config = container.config
    try:
        form = await read_protected_form(request, _get_csrf_token(config, request), MAX_FORM_BYTES)
        person = await authenticate_operator(container, request, form.get("key", ""))
        address = request.client and request.client.host
        await container.audit.record_entry(person, "sign_in", "console", f"from {address}")
    except ReachError as error:
        return _render_form(config, request, error)
    console_url = build_console_url(config)
    response = redirect_to(next if next.startswith(f"{console_url}/") else console_url)
    set_cookie(response, container.config, create_session_token(container.config, container.live_config.tokens, person))
    return response


@router.get("/")
@router.get("/console/")
async def redirect_to_console(container: ContainerDependency) -> Response:
    """Redirect to the overview page."""
    return redirect_to(build_console_url(container.config))


@_authenticated_router.post("/sign-out")
async def sign_out(context: PageContextDependency) -> Response:
    """Revoke the session, delete its cookie, and redirect to the sign-in page."""
    await revoke_session(context.container, context.session)
    response = context.redirect_to("sign-in")
    set_cookie(response, context.container.config, "")
    return response


router.include_router(_authenticated_router)
