"""The settings that describe a third-party API to the `http` channel."""

import json
from typing import Any, Literal

from pydantic import Field, SecretStr, root_validator, validator

from ....core.channel_settings import ChannelSettings
from ....core.fields import StrictModel, StringList
from ....core.templates import get_by_path, validate_template
from ...transport import HEADER_NAME
from .fields import MaskedHeaders, MaskedUrl, register_body_credentials

HttpMethod = Literal["GET", "POST", "PUT", "PATCH", "DELETE"]


def format_value(value: Any) -> str:
    """Return the JSON `value` as text for a URL, a header or a form. None becomes ""."""
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
    return "" if value is None else str(value)


def get_scalar_text(data: Any, path: str | None) -> str | None:
    """Return the value at the dotted `path` in `data` as text, or None if it is missing, empty or not a scalar."""
    value = get_by_path(data, path) if path else None
    return None if isinstance(value, dict | list) else format_value(value) or None


def parse_callback_secrets(value: Any) -> list[str]:
    """Return the secret or secrets in `value` as a list. Raises `ValueError` if there is none, or one is too short."""
    secrets = [str(item).strip() for item in wrap_in_list(value)]
    if not secrets or any(len(secret) < 8 for secret in secrets):
        raise ValueError("expected one secret, or two during a rotation, of 8 characters or more")
    return secrets


def wrap_in_list(value: Any) -> list[Any]:
    """Return `value` if it is a list, or else `[value]`."""
    return value if isinstance(value, list) else [value]


def _parse_header_name(name: str) -> str:
    if not HEADER_NAME.fullmatch(name):
        raise ValueError("must be the name of a header, such as X-Signature")
    return name.lower()


class RequestTemplate(StrictModel):
    """An HTTP request whose `url`, `headers` and `body` are templates."""

    method: HttpMethod = "POST"
    url: MaskedUrl
    headers: MaskedHeaders = MaskedHeaders({})
    body: Any = Field(None, repr=False)
    encoding: Literal["json", "form"] = "json"

    @validator("method", pre=True)
    def _normalize_method(cls, method: object) -> str:
        return str(method).upper()

    @validator("url", "headers")
    def _validate_templates(cls, setting: Any) -> Any:
        validate_template(setting.value)
        return setting

    @validator("body")
    def _validate_body(cls, body: Any) -> Any:
        validate_template(body)
        try:
            json.dumps(body, allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError("contains a value that is not JSON, such as a date; put it in quotes") from None
        if isinstance(body, str) and ("{{" in body or "{%" in body) and not body.startswith("{{"):
            raise ValueError("write it as a mapping, not as text, so that values cannot change its structure")
        register_body_credentials(body)
        return body


class VerdictSettings(StrictModel):
    """The path of the `verdict` in a response or callback, and the values that mean `rejected` or `pending`."""

    verdict: str | None = None
    rejected: list[str] | None = None
    pending: list[str] = []

    @validator("rejected", "pending", pre=True)
    def _normalize_verdicts(cls, verdicts: Any) -> list[str]:
        return [format_value(verdict).casefold() for verdict in wrap_in_list(verdicts)]

    @root_validator(skip_on_failure=True)
    def _require_verdict_fields(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values["verdict"] and values["rejected"] is None:
            raise ValueError("rejected: is required with verdict; list the verdicts that fail a step, or []")
        if not values["verdict"] and (values["rejected"] or values["pending"]):
            raise ValueError("verdict: is required with rejected or pending; set it to the verdict's path")
        return values

    def get_final_verdict(self, data: Any) -> str | None:
        """Return the verdict in `data`: "rejected" if it is listed as such, and None if it is missing or pending."""
        verdict = get_scalar_text(data, self.verdict)
        if verdict is None or verdict.casefold() in self.pending:
            return None
        return "rejected" if verdict.casefold() in (self.rejected or []) else verdict


class StatusRequestTemplate(RequestTemplate, VerdictSettings):
    """The request that queries the API about an earlier send."""

    method: HttpMethod = "GET"
    arrived: str | None = None  # the path of a value that is present only if the message arrived
    missing: list[int] = []  # the HTTP statuses that prove that it did not

    _wrap_missing = validator("missing", pre=True, allow_reuse=True)(wrap_in_list)

    @root_validator(skip_on_failure=True)
    def _require_result_path(cls, values: dict[str, Any]) -> dict[str, Any]:
        if not (values["arrived"] or values["verdict"]):
            raise ValueError("set arrived or verdict to the path of a value in the response")
        return values


class RecallRequestTemplate(RequestTemplate):
    """The request that retracts a message. The statuses in `gone` mean that it no longer exists."""

    method: HttpMethod = "DELETE"
    gone: list[int] = [410]  # not 404, which a mistyped URL returns too

    _wrap_gone = validator("gone", pre=True, allow_reuse=True)(wrap_in_list)


class HmacSettings(StrictModel):
    """How the API signs its callbacks. `signed` is the template of the signed text."""

    secrets: list[SecretStr]
    header: str
    algorithm: Literal["sha1", "sha256", "sha512"] = "sha256"
    encoding: Literal["hex", "base64"] = "hex"
    prefix: str = ""
    timestamp_header: str | None = None
    signed: str = "{body}"

    _parse_secrets = validator("secrets", pre=True, allow_reuse=True)(parse_callback_secrets)
    _parse_headers = validator("header", "timestamp_header", allow_reuse=True)(_parse_header_name)

    @root_validator(skip_on_failure=True)
    def _validate_placeholders(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values["signed"].count("{body}") != 1:
            raise ValueError("signed: must contain {body} exactly once")
        if ("{timestamp}" in values["signed"]) != bool(values["timestamp_header"]):
            raise ValueError("timestamp_header and {timestamp} in signed require each other; set both")
        return values


class CallbackSettings(VerdictSettings):
    """How to authenticate the API's callbacks, and the paths of the IDs in them."""

    token: list[SecretStr] = []
    token_header: str = "authorization"
    hmac: HmacSettings | None = None
    thread_id: str | None = None
    envelope_id: str | None = None
    receipt: str | None = None
    event_id: StringList = []  # several paths, if only their values together identify an event

    _parse_token = validator("token", pre=True, allow_reuse=True)(parse_callback_secrets)
    _parse_header = validator("token_header", allow_reuse=True)(_parse_header_name)

    @root_validator(skip_on_failure=True)
    def _require_auth_and_id(cls, values: dict[str, Any]) -> dict[str, Any]:
        if not (values["token"] or values["hmac"]):
            raise ValueError("set token or hmac, so that nobody else can post a verdict")
        if not (values["thread_id"] or values["envelope_id"] or values["receipt"]):
            raise ValueError("set thread_id, envelope_id or receipt to the path that identifies the request")
        return values


class HttpSettings(RequestTemplate, ChannelSettings):
    """The common settings, the request that sends a message, and the API's optional features."""

    receipt: str | None = None  # the path of the message's ID in the response
    idempotency_header: str | None = None
    callback: CallbackSettings | None = None
    status: StatusRequestTemplate | None = None
    recall: RecallRequestTemplate | None = None

    _parse_header = validator("idempotency_header", allow_reuse=True)(_parse_header_name)

    @root_validator(skip_on_failure=True)
    def _validate_dependencies(cls, values: dict[str, Any]) -> dict[str, Any]:
        templates = json.dumps([values["url"].value, values["headers"].value, values["body"]])
        has_dedup_id = values["idempotency_header"] or "delivery_id" in templates or "envelope_id" in templates
        if values["dedup_window"] and not has_dedup_id:
            raise ValueError(
                "dedup_window: the API gets no ID to deduplicate by; "
                "set idempotency_header, or put {{ delivery_id }} in the request"
            )
        if values["callback"] and values["callback"].receipt and not values["receipt"]:
            raise ValueError("receipt: is required with callback.receipt; set it to its path in the API's response")
        return values
