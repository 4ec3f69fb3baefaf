"""Maps an HTTP response to the outcome of a send."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from ..core.delivery import Kind, Outcome
from ..core.security.redaction import mask_secrets
from .transport import HttpResponse

MAX_EXCERPT_LENGTH = 300
# The body of Envoy's 503 when the upstream service received the request and then dropped the connection.
_UPSTREAM_RESET = re.compile(rb"reset reason: (connection termination|remote reset|local reset|protocol error)")


def create_excerpt(text: str, secrets: Iterable[str] = ()) -> str:
    """Return `text` as one short, printable line, with registered secrets and the strings in `secrets` masked."""
    # Mask before truncating, which could otherwise leave half of a secret.
    line = " ".join(mask_secrets(text, secrets).split())[: MAX_EXCERPT_LENGTH + 1]
    line = "".join(filter(str.isprintable, line))
    return line if len(line) <= MAX_EXCERPT_LENGTH else line[:MAX_EXCERPT_LENGTH] + "…"


@lru_cache(maxsize=32)
def _parse_short_body(body: bytes) -> Any:
    """Cached, because most receivers acknowledge every message with the same short body."""
    return HttpResponse(200, {}, body).json()


def classify(response: HttpResponse, *, server_error_kind: Kind = Kind.UNKNOWN, secrets: Iterable[str] = ()) -> Outcome:
    """Return the outcome that the status of `response` implies, with the strings in `secrets` masked in its detail.

    `server_error_kind` applies to every 5xx except 503.
    """
    status, body = response.status, response.body
    code = f"http_{status}"
    if 200 <= status < 300:
        return Outcome(Kind.SENT, code, response=_parse_short_body(body) if len(body) < 200 else response.json())
    if status == 429:
        kind = Kind.THROTTLED
    elif status == 503 and _UPSTREAM_RESET.search(body):
        kind = Kind.UNKNOWN
    elif status in (408, 503):
        kind = Kind.RETRY
    elif 300 <= status < 500:
        kind = Kind.REFUSED
    else:
        kind = server_error_kind if 500 <= status < 600 else Kind.UNKNOWN
    if 300 <= status < 400:
        reason = "redirects are not followed; use the final URL"
    else:
        reason = create_excerpt(body.decode(errors="replace"), secrets)
    detail = f"HTTP {status}: {reason}" if reason else f"HTTP {status}"
    return Outcome(kind, code, detail, retry_after=None if kind is Kind.REFUSED else response.retry_after)
