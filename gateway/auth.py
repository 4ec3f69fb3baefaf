"""Authentication by key, and the rate limits on invalid keys and on calls."""

import hashlib
import math
import time
import uuid
from contextlib import suppress
from typing import Annotated

from cachetools import LRUCache
from fastapi import Depends, Request

from ..core.config.models import Config
from ..core.errors import Forbidden, InvalidRequest, NotFound, RateLimited, Unauthorized
from ..core.fields import Rate
from ..core.observability.logs import log_warning
from ..core.request import Request as ReachRequest
from ..core.validation import MINUTE_SECONDS
from ..routing.agent_limits import AgentLimits
from ..services.container import Container
from ..services.request_services import RequestServices
from ..starter.backends.temporal import TemporalBackend
from .dependencies import get_container

INVALID_KEY_RATE = Rate(10, 5 * MINUTE_SECONDS)
_UNKNOWN_KEY_MESSAGE = "the key is not known; send an agent's or an operator's as Authorization: Bearer KEY"

# The state of the generic cell rate algorithm (GCRA): the theoretical arrival time, by rate and caller.
_arrival_times: LRUCache[tuple[Rate, tuple[str, ...]], float] = LRUCache(100_000)


class ThrottledError(RateLimited):
    """One of the gateway's own limits is exceeded. The response has the header `Retry-After`."""

    def __init__(self, message: str, retry_after_seconds: float = 1) -> None:
        super().__init__(message)
        self.retry_after = math.ceil(retry_after_seconds)


def count_call(config: Config, *caller: str) -> None:
    """Count one call by `caller` against `call_rate`, without I/O. Raises `ThrottledError`.

    Call it only after the credential is verified, so that an unauthenticated client cannot exhaust the limit.
    """
    rate, now = config.call_rate, time.monotonic()
    backlog_seconds = max(_arrival_times.get((rate, caller), 0) - now, 0) + rate.period_seconds / rate.count
    if backlog_seconds > rate.period_seconds:
        message = f"more calls than the limit of {rate.count:,g} in {rate.period_seconds:g} s (call_rate); retry later"
        raise ThrottledError(message, backlog_seconds - rate.period_seconds)
    _arrival_times[rate, caller] = now + backlog_seconds


def admit_call(config: Config, request: Request, name: str, is_agent: bool = False) -> None:
    """Attribute `request` to the authenticated agent or operator `name`, and count it. Raises `ThrottledError`."""
    request.state.caller = ("agent" if is_agent else "operator", name)
    count_call(config, *request.state.caller)


def _hash_key(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _find_key_owner(config: Config, key: str) -> tuple[str | None, bool]:
    """Return the name of the owner of `key`, and whether it is an agent. Comparing hashes prevents a timing attack."""
    key_hash = _hash_key(key.strip())
    for name, agent in config.agents.items():
        if agent.key and _hash_key(agent.key.get_secret_value()) == key_hash:
            return name, True
    for name, person in config.people.items():
        if person.operator_key and _hash_key(person.operator_key.get_secret_value()) == key_hash:
            return name, False
    return None, False


async def _record_invalid_key(container: Container, request: Request, message: str) -> Exception:
    """Return the error to raise. Only invalid keys are limited: behind a proxy, all clients share one address."""
    address, rate = request.client.host if request.client else "", INVALID_KEY_RATE
    if await container.sliding_windows.consume(f"wrong keys {address}", [rate], uuid.uuid4().hex, time.time()):
        limit = f"{rate.count:g} in {rate.period_seconds / MINUTE_SECONDS:g} minutes"
        return ThrottledError(
            f"{message}. This address is over the limit on invalid keys, {limit}", rate.period_seconds
        )
    log_warning("sign_in_failed", address=address)
    return Unauthorized(message)


async def authenticate_operator(container: Container, request: Request, key: str) -> str:
    """Return the name of the operator who owns `key`. Raises `Unauthorized` or `ThrottledError`."""
    name, is_agent = _find_key_owner(container.config, key)
    if not name or is_agent:
        raise await _record_invalid_key(container, request, "that is not an operator's key")
    return name


async def _authenticate_caller(request: Request) -> TemporalBackend:
    """Return a backend that acts as the owner of the bearer key."""
    container = await get_container(request)
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not key.strip():
        raise Unauthorized(_UNKNOWN_KEY_MESSAGE)
    name, is_agent = _find_key_owner(container.config, key)
    if not name:
        raise await _record_invalid_key(container, request, _UNKNOWN_KEY_MESSAGE)
    admit_call(container.config, request, name, is_agent)

    async def get_request_services() -> RequestServices:
        return container.requests

    async def validate_submission(submitted: ReachRequest) -> None:
        await container.planning.quotas.count_submission(AgentLimits(container.config, submitted), time.time())
        try:
            await container.planning.validate_request(submitted)
        except (Forbidden, InvalidRequest, RateLimited):
            # A request that was accepted before the configuration changed is still a duplicate, not an error.
            with suppress(NotFound):
                await container.requests.queries.get_record(submitted.envelope_id, submitted.agent_id)
                return
            raise

    return TemporalBackend(get_request_services, name if is_agent else None, name, validate_submission)


async def _require_operator(request: Request) -> TemporalBackend:
    if (caller := await _authenticate_caller(request)).agent_id:
        raise Forbidden("this route requires an operator's key")
    return caller


Caller = Annotated[TemporalBackend, Depends(_authenticate_caller)]
Operator = Annotated[TemporalBackend, Depends(_require_operator)]
