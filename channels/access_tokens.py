"""A provider's short-lived access token, fetched by one caller at a time and cached in the process."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field, replace

from ..core.delivery import Kind, Outcome
from ..core.security.redaction import register_secrets
from ..core.validation import MINUTE_SECONDS
from .provider_api import JsonObject, ProviderAttempt, ProviderError, convert_unknown_to_retry, require_string

# The rest of an attempt's timeout is left for the call that needs the token.
FETCH_TIMEOUT_FRACTION = 1 / 3
# WeCom bans an IP address for an hour if it keeps sending a wrong secret.
REFUSAL_CACHE_SECONDS = 5 * MINUTE_SECONDS
ERROR_CACHE_SECONDS = 0.5


@dataclass(repr=False)
class AccessTokenCache:
    """Caches the token, or the error from fetching it."""

    token_request: JsonObject  # the arguments of `ProviderAttempt.call_api` that fetch a token
    token_key: str  # this key and the next are those of the response body
    lifetime_key: str
    stale_token_codes: Collection[str]
    _lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    _cached: str | Outcome = ""
    _expires_at: float = 0.0

    async def call_with_token(
        self, attempt: ProviderAttempt, call: Callable[[str], Awaitable[JsonObject]]
    ) -> JsonObject:
        """Make `call` with the token, and once more with a new one if the provider rejects it as stale."""
        token = await self.get_token(attempt)
        try:
            return await call(token)
        except ProviderError as error:
            if error.provider_code not in self.stale_token_codes:
                raise
        return await call(await self.get_token(attempt, stale_token=token))

    async def get_token(self, attempt: ProviderAttempt, stale_token: str | None = None) -> str:
        """Return the token, fetching it within `attempt` if it has expired or equals `stale_token`.

        Raises `ProviderError`, whose outcome is never unknown: no message has been sent.
        """
        async with self._lock:
            if time.monotonic() >= self._expires_at or self._cached == stale_token:
                self._cached, cache_seconds = await self._fetch_token(attempt)
                self._expires_at = time.monotonic() + cache_seconds
            if isinstance(self._cached, Outcome):
                raise ProviderError(self._cached)
            return self._cached

    async def _fetch_token(self, attempt: ProviderAttempt) -> tuple[str | Outcome, float]:
        """Return the token or the failed outcome, and for how many seconds to cache it."""
        try:
            body = await attempt.call_api(**self.token_request, timeout_fraction=FETCH_TIMEOUT_FRACTION)
            token = require_string(body, self.token_key)
        except ProviderError as error:
            outcome = replace(error.outcome, detail=f"no access token: {error.outcome.detail}")
            # Only the provider's own code shows that the secret is wrong. A bare HTTP status may come from a proxy.
            is_bad_secret = outcome.kind is Kind.REFUSED and error.provider_code
            return convert_unknown_to_retry(outcome), REFUSAL_CACHE_SECONDS if is_bad_secret else ERROR_CACHE_SECONDS
        register_secrets([token])
        lifetime_seconds = body.get(self.lifetime_key)
        return token, 0.9 * lifetime_seconds if isinstance(lifetime_seconds, int) else MINUTE_SECONDS
