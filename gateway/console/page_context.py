"""What all console pages share: the signed-in operator, CSRF protection, URLs, and error pages."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Annotated, Any
from urllib.parse import quote, urlencode, urlsplit

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import ImmutableMultiDict, QueryParams

from ...core.config.models import Config
from ...core.errors import Forbidden, ReachError, Unauthorized
from ...core.signing import compare_constant_time
from ...services.container import Container
from ..auth import admit_call
from ..bodies import read_form
from ..dependencies import ContainerDependency, get_container
from ..rendering import environment, redirect_to, render_page
from .filters import TEMPLATE_FILTERS
from .session import SessionClaims, authenticate_session

MAX_FORM_BYTES = 1_000_000
Form = ImmutableMultiDict[str, str]

environment.filters.update(TEMPLATE_FILTERS)


def get_base_path(config: Config) -> str:
    """Return the path prefix under which a proxy serves the gateway."""
    return urlsplit(config.public_url).path


def build_console_url(config: Config, *segments: str, **query: Any) -> str:
    """Return the path of the console page at `segments`, with the non-empty values of `query`."""
    path = "/".join([get_base_path(config), "console", *(quote(segment, safe="") for segment in segments)])
    query_string = urlencode({name: value for name, value in query.items() if value})
    return f"{path}?{query_string}" if query_string else path


async def read_protected_form(request: Request, csrf_token: str, max_bytes: int = MAX_FORM_BYTES) -> Form:
    """Return the form in `request`. Raises `Forbidden` unless it is same-origin and contains `csrf_token`."""
    form = Form(await read_form(request, max_bytes, keep_blank_values=True))
    is_same_origin = request.headers.get("sec-fetch-site", "same-origin") == "same-origin"
    if not (is_same_origin and csrf_token and compare_constant_time(form.get("csrf", ""), csrf_token)):
        raise Forbidden("this form is out of date, or came from another site; load the page again")
    return form


@dataclass
class PageContext:
    """One HTTP request by a signed-in operator. Templates receive it as `page_context`."""

    container: Container
    session: SessionClaims
    query: QueryParams
    is_post: bool
    form: Form = field(default_factory=Form)

    @property
    def person(self) -> str:
        """The operator's name."""
        return self.session.person

    def build_url(self, *segments: str, **query: Any) -> str:
        """Return the path of the console page at `segments`, with the non-empty values of `query`."""
        return build_console_url(self.container.config, *segments, **query)

    def redirect_to(self, *segments: str, **query: Any) -> Response:
        """Return a redirect to the URL that `build_url` returns for `segments` and `query`."""
        return redirect_to(self.build_url(*segments, **query))

    def build_temporal_url(self, *segments: str) -> str | None:
        """Return the URL of `segments` below the Temporal UI's workflow list, or None without `temporal.ui_url`."""
        temporal = self.container.config.temporal
        path = "/".join(quote(part, safe="") for part in ("namespaces", temporal.namespace, "workflows", *segments))
        return f"{temporal.ui_url.rstrip('/')}/{path}" if temporal.ui_url else None

    def render_page(self, name: str, status_code: int = 200, /, **variables: Any) -> Response:
        """Render the console's template `name`. Personal data is masked unless `variables` sets `is_revealed`."""
        config = self.container.config
        defaults = {"page_context": self, "build_url": self.build_url, "config": config, "is_revealed": False}
        return render_page(f"console/{name}.html", status_code, base_path=get_base_path(config), **defaults | variables)


async def _create_page_context(request: Request, container: ContainerDependency) -> PageContext:
    session, is_post = await authenticate_session(container, request), request.method == "POST"
    # Stored before the checks below, whose error pages need it.
    context = request.state.page_context = PageContext(container, session, request.query_params, is_post)
    admit_call(container.config, request, session.person)
    if is_post:
        context.form = await read_protected_form(request, session.id)
    return context


PageContextDependency = Annotated[PageContext, Depends(_create_page_context)]


class _PageRoute(APIRoute):
    """Redirects to the sign-in page on `Unauthorized`, and renders any other `ReachError` as a page."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle_request = super().get_route_handler()

        async def handle_page_request(request: Request) -> Response:
            try:
                return await handle_request(request)
            except Unauthorized:
                config = (await get_container(request)).config
                next_url = f"{get_base_path(config)}{request.url.path}?{request.url.query}".rstrip("?")
                return redirect_to(build_console_url(config, "sign-in", next=request.method == "GET" and next_url))
            except ReachError as error:
                context: PageContext = request.state.page_context
                return context.render_page("error", error.http_status, message=str(error))

        return handle_page_request


def create_page_router() -> APIRouter:
    """Return a router whose every route requires a signed-in operator, and whose every POST a CSRF token."""
    return APIRouter(prefix="/console", route_class=_PageRoute, dependencies=[Depends(_create_page_context)])
