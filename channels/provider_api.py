"""Calls to a provider's API: one timeout for all calls of an attempt, and one classification of its errors."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlsplit

from pydantic import SecretStr

from ..core.delivery import Kind, Outcome
from ..core.fields import create_field_type
from ..core.security.redaction import register_secrets
from ..core.templates import get_by_path
from ..core.validation import parse_web_url
from .classify import classify, create_excerpt
from .transport import HttpClient, HttpResponse, TransportFault

SUCCESS_CODE = "0"
JsonObject = dict[str, Any]


@dataclass(eq=False)
class ProviderError(Exception):
    """A send or an API call failed with `outcome`. `provider_code` is the provider's error code, if it gave one."""

    outcome: Outcome
    provider_code: str = ""


def create_refusal_error(code: str, detail: str) -> ProviderError:
    """Return an error whose outcome is `REFUSED`, with `code` and `detail`."""
    return ProviderError(Outcome(Kind.REFUSED, code, detail))


def _create_invalid_response_error() -> ProviderError:
    return ProviderError(Outcome(Kind.UNKNOWN, "bad_reply", "the response does not confirm or reject the message"))


@dataclass(frozen=True)
class ProviderApi:
    """How one provider reports errors. An unlisted code is classified by HTTP status; in a 2xx it is a refusal."""

    name: str  # the prefix of outcome codes
    # Returns `SUCCESS_CODE`, an error code, or "" for a body that is not in this provider's format.
    read_code: Callable[[JsonObject], str]
    read_description: Callable[[JsonObject], str]
    kinds_by_code: Mapping[str, Kind] = field(default_factory=dict)
    throttle_seconds_by_code: Mapping[str, float] = field(default_factory=dict)  # the rate limit errors
    # For a provider that states the delay in seconds outside the Retry-After header.
    read_retry_after: Callable[[HttpResponse], str] | None = None
    already_deleted_codes: Sequence[str] = ()  # a recall counts these as success

    def parse_response(self, response: HttpResponse, secrets: Sequence[str]) -> JsonObject:
        """Return the body of a successful `response`. Otherwise raise `ProviderError`, with `secrets` redacted."""
        outcome, body = classify(response, secrets=secrets), response.json()
        code = self.read_code(body) if isinstance(body, dict) else ""
        if outcome.kind is Kind.SENT and code == SUCCESS_CODE:
            return dict(body)
        if code in ("", SUCCESS_CODE):
            raise _create_invalid_response_error() if outcome.kind is Kind.SENT else ProviderError(outcome)
        kind: Kind = Kind.REFUSED if outcome.kind is Kind.SENT else outcome.kind
        kind = Kind.THROTTLED if code in self.throttle_seconds_by_code else self.kinds_by_code.get(code, kind)
        retry_after = None if kind is Kind.REFUSED else self._get_retry_after(response, code)
        detail = create_excerpt(f"{code}: {self.read_description(body)}".removesuffix(": "), secrets)
        name = code if code.replace("_", "").replace("-", "").isalnum() and len(code) < 60 else "error"
        outcome = Outcome(kind, f"{self.name}_{create_excerpt(name, secrets)}", detail, retry_after=retry_after)
        raise ProviderError(outcome, code)

    def _get_retry_after(self, response: HttpResponse, code: str) -> float | None:
        headers = {"Retry-After": self.read_retry_after(response) if self.read_retry_after else ""}
        stated_seconds = replace(response, headers=headers).retry_after
        return stated_seconds or response.retry_after or self.throttle_seconds_by_code.get(code)


@dataclass(repr=False)
class ProviderAttempt:
    """The API calls of one attempt, which share `timeout_seconds`."""

    http: HttpClient
    api: ProviderApi
    timeout_seconds: float
    secrets: Sequence[str]  # redacted from the provider's error descriptions
    started_at: float = field(default_factory=time.monotonic)

    async def call_api(self, method: str, url: str, *, timeout_fraction: float = 1.0, **request: Any) -> JsonObject:
        """Make one call within `timeout_fraction` of the remaining time, and return its body.

        `request` goes to `HttpClient.request`. Raises `ProviderError`.
        """
        remaining_seconds = self.started_at + self.timeout_seconds - time.monotonic()
        if remaining_seconds < self.timeout_seconds / 10:  # the call would only end with an unknown outcome
            raise ProviderError(Outcome(Kind.RETRY, "out_of_time", "earlier calls consumed the attempt's timeout"))
        try:
            response = await self.http.request(method, url, timeout=remaining_seconds * timeout_fraction, **request)
        except TransportFault as error:
            raise ProviderError(error.outcome) from None
        return self.api.parse_response(response, self.secrets)


def get_string(data: Any, path: str) -> str:
    """Return the string or integer at the dotted `path` of `data` as a string, or "" for any other value."""
    value = get_by_path(data, path)
    return str(value) if isinstance(value, str | int) and not isinstance(value, bool) else ""


def require_string(body: JsonObject, path: str) -> str:
    """Return the string at `path` of a response `body`. Raises `ProviderError`, as unknown, if it is missing."""
    if not (value := get_string(body, path)):
        raise _create_invalid_response_error()
    return value


def create_path_reader(path: str) -> Callable[[JsonObject], str]:
    """Return a function that reads the string at `path` of a response body."""
    return lambda body: get_string(body, path)


def convert_unknown_to_retry(outcome: Outcome) -> Outcome:
    """Return `outcome` with `RETRY` instead of `UNKNOWN`, which is safe for an idempotent call."""
    return replace(outcome, kind=Kind.RETRY) if outcome.kind is Kind.UNKNOWN else outcome


def _parse_secret_url(value: object) -> SecretStr:
    url = urlsplit(text := parse_web_url(value))
    # A provider's error can quote the key without the rest of the URL.
    components = [url.path.rpartition("/")[2], *(parameter for _, parameter in parse_qsl(url.query))]
    register_secrets(component for component in components if len(component) >= 8)
    return SecretStr(text)


if TYPE_CHECKING:
    SecretUrl = SecretStr
    BaseUrl = str
else:
    SecretUrl = create_field_type(_parse_secret_url)  # a webhook URL that has its key in the path or the query
    BaseUrl = create_field_type(lambda value: parse_web_url(value).rstrip("/"))
