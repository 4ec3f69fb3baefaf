"""Renders HTML pages: autoescaped, uncached, and restricted to same-origin resources."""

import re
from typing import Any

from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

_SECURITY_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'self'; img-src 'self' data:;"
    " script-src 'self'; connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "cache-control": "no-store",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "x-robots-tag": "noindex",
}
# Bidirectional, zero-width, control and tag characters. They make the displayed text differ from the actual text.
_INVISIBLE = re.compile("[\u202a-\u202e\u2066-\u2069\u200b\ufeff\x00-\x08\x0b\x0c\x0e-\x1f\U000e0000-\U000e005f]")


def escape_invisible(text: object) -> str:
    """Return `text` with each character that hides or reorders text replaced by its code point, as in `<U+202E>`."""
    return _INVISIBLE.sub(lambda match: f"<U+{ord(match[0]):04X}>", str(text))


environment = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
environment.filters["escape_invisible"] = escape_invisible


def render_page(template_name: str, status_code: int = 200, /, **variables: Any) -> HTMLResponse:
    """Return the template `template_name`, rendered with `variables`, with the security headers."""
    return HTMLResponse(environment.get_template(template_name).render(variables), status_code, _SECURITY_HEADERS)


def redirect_to(url: str) -> RedirectResponse:
    """Return a 303 response to `url`, with the security headers."""
    return RedirectResponse(url, 303, _SECURITY_HEADERS)
