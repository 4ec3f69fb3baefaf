"""An operator's session: a cookie that is signed and encrypted with `link_keys`."""

import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from fastapi import Request, Response

from ...core.config.models import Config
from ...core.errors import Unauthorized, Unavailable
from ...core.ids import compute_hash
from ...core.security.tokens import Claims, TokenCodec
from ...core.validation import HOUR_SECONDS
from ...services.container import Container
from ...stores.redis.connection import build_redis_key

SESSION_TTL_SECONDS = int(12 * HOUR_SECONDS)


@dataclass
class SessionClaims(Claims):
    """The content of the session cookie."""

    token_tag = b"Session"

    person: str
    key_hash: str  # a hash of the operator's key, so that changing the key ends the session
    expires_at: float
    id: str  # also the CSRF token of every form


def get_cookie_name(config: Config, purpose: str = "session") -> str:
    """Return the cookie's name for `purpose`. It depends on `public_url`, since a host's ports share their cookies."""
    return f"reach_{purpose}_{compute_hash(config.public_url, 8)}"


def set_cookie(response: Response, config: Config, value: str, purpose: str = "session") -> None:
    """Set the cookie for `purpose` to `value` on `response`. An empty `value` deletes it."""
    public_url, ui_url = urlsplit(config.public_url), urlsplit(config.temporal.ui_url or config.public_url)
    is_secure = public_url.scheme == "https"
    # A Temporal UI on another site sends the cookie only with SameSite=None.
    same_site: Literal["none", "lax"] = "none" if is_secure and ui_url.hostname != public_url.hostname else "lax"
    name, max_age_seconds = get_cookie_name(config, purpose), SESSION_TTL_SECONDS if value else 0
    response.set_cookie(name, value, max_age_seconds, secure=is_secure, httponly=True, samesite=same_site)


def _hash_operator_key(config: Config, name: str) -> str | None:
    person = config.people.get(name)
    return compute_hash(person.operator_key.get_secret_value()) if person and person.operator_key else None


def _build_revocation_key(session: SessionClaims) -> str:
    return build_redis_key("signed-out", compute_hash(session.id))


def create_session_token(config: Config, tokens: TokenCodec, person: str) -> str:
    """Return the cookie's value for a new session of the operator `person`."""
    key_hash = _hash_operator_key(config, person) or ""
    return tokens.encode(SessionClaims(person, key_hash, time.time() + SESSION_TTL_SECONDS, secrets.token_urlsafe(16)))


async def revoke_session(container: Container, session: SessionClaims) -> None:
    """Invalidate every copy of the cookie of `session`.

    It is recorded in both Redis and the audit log, since either can be unavailable, and Redis can lose its data.
    """
    await container.redis.try_command("SET", _build_revocation_key(session), 1, "EX", SESSION_TTL_SECONDS)
    with suppress(Unavailable):
        await container.audit.record_entry(session.person, "sign_out", "console", dedup_key=session.id)


async def _is_revoked(container: Container, session: SessionClaims) -> bool:
    if await container.redis.try_command("EXISTS", _build_revocation_key(session)):
        return True
    with suppress(Unavailable):
        return await container.audit.has_entry(session.person, "sign_out", "console", dedup_key=session.id)
    return False


async def authenticate_session(container: Container, request: Request) -> SessionClaims:
    """Return the session of `request`. Raises `Unauthorized` if its cookie is missing, invalid, expired or revoked."""
    config = container.config
    with suppress(Unauthorized):
        session = container.live_config.tokens.decode(SessionClaims, request.cookies.get(get_cookie_name(config), ""))
        is_current = time.time() < session.expires_at and session.key_hash == _hash_operator_key(config, session.person)
        if is_current and not await _is_revoked(container, session):
            return session
    raise Unauthorized(f"sign in at {config.public_url}/console first")
