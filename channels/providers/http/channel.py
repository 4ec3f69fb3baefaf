"""Sends to an existing HTTP API in that API's own format, and parses its callbacks."""

import hashlib
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from ....core.delivery import MAX_CALLBACK_BYTES, Callback, Delivery, Kind, Outcome, Report
from ....core.errors import InvalidRequest
from ....core.fields import parse_identifier
from ....core.ids import compute_hash
from ....core.templates import TemplateError, get_by_path, render_template
from ....core.validation import parse_json, validate_json
from ...base import Channel, Inbound, Received
from ...callback_auth import verify_hmac, verify_token
from ...classify import create_excerpt
from ...transport import HttpResponse, TransportFault
from .fields import classify_and_redact, list_link_secrets
from .settings import CallbackSettings, HttpSettings, RequestTemplate, format_value, get_scalar_text, wrap_in_list


class HttpChannel(Channel[HttpSettings]):
    """Renders and sends the request templates in its settings."""

    Settings = HttpSettings
    for_people = False

    async def send(self, delivery: Delivery) -> Outcome:
        """Send `delivery`. A 2xx has an unknown outcome if it lacks the configured receipt, or reports an error."""
        settings = self.settings
        response, outcome = await self._send_request(settings, delivery)
        if response.status == 409 and settings.idempotency_header:
            # The API knows this ID, so an earlier attempt arrived. Its result is unknown.
            outcome.kind, outcome.retry_after = Kind.UNKNOWN, response.retry_after
        elif response.status in (302, 303):  # a form handler redirects to its result
            outcome.kind = Kind.UNKNOWN
        elif outcome.kind is Kind.SENT and settings.receipt:
            outcome.receipt = get_scalar_text(outcome.response, settings.receipt)
            if outcome.receipt is None:
                _mark_unknown(outcome, response, delivery, "no_receipt", f"nothing at {settings.receipt}")
        elif _has_error_in_body(outcome):
            _mark_unknown(outcome, response, delivery, "error_in_answer", "an error in its body")
        return outcome

    async def status(self, delivery: Delivery, last: Outcome) -> Report:
        """Send the `status` request, and report whether `delivery` arrived and its verdict, as far as known."""
        if not (template := self.settings.status):
            return Report()
        try:
            response, outcome = await self._send_request(template, delivery, last)
        except TransportFault as error:
            return Report(detail=error.outcome.detail)
        if response.status in template.missing:
            return Report(False, f"HTTP {response.status}")
        if outcome.kind is not Kind.SENT:
            return Report(detail=outcome.detail)
        data = outcome.response
        if template.arrived:
            indicator = get_by_path(data, template.arrived)
            has_arrived = True if indicator else False if indicator is False else None
        else:
            has_arrived = True if get_scalar_text(data, template.verdict) else None
        verdict = None if has_arrived is False else template.get_final_verdict(data)
        return Report(has_arrived, f"HTTP {response.status}", verdict, data if verdict else None)

    async def recall(self, delivery: Delivery, sent: Outcome) -> Outcome:
        """Send the `recall` request. A status in `recall.gone` counts as success."""
        if not (template := self.settings.recall):
            return await super().recall(delivery, sent)
        response, outcome = await self._send_request(template, delivery, sent)
        if response.status in template.gone:
            return Outcome(Kind.SENT, outcome.code, "it was already gone")
        if _has_error_in_body(outcome):
            _mark_unknown(outcome, response, delivery, "error_in_answer", "an error in its body")
        return outcome

    async def available(self) -> str | None:
        """Connect to `settings.url`. Return the error message, or None on success."""
        return await self.services.http.reachable(self.settings.url.value, self.settings.timeout)

    async def receive(self, call: Inbound) -> Received:
        """Check the token and HMAC of `call`, and parse its callback. Raises `Unauthorized` or `InvalidRequest`."""
        if not (settings := self.settings.callback):
            return await super().receive(call)
        if settings.token:
            verify_token(call, settings.token, settings.token_header)
        if settings.hmac:
            verify_hmac(call, settings.hmac)
        return Received([_parse_callback(call, settings)])

    def can(self, method_name: str) -> bool:
        """Return whether `method_name` is implemented. `status` and `recall` are only if they are configured."""
        if method_name in ("status", "recall"):
            return getattr(self.settings, method_name) is not None
        return super().can(method_name)

    @property
    def polls_for_verdict(self) -> bool:
        """Whether `status.verdict` is configured, and `callback` is not."""
        return bool(self.settings.status and self.settings.status.verdict and not self.settings.callback)

    def _build_variables(self, delivery: Delivery, earlier_outcome: Outcome | None) -> dict[str, Any]:
        prompt = delivery.prompt
        variables = {**vars(delivery.envelope), "payload": delivery.payload, "delivery_id": delivery.id}
        variables |= {"reply_url": delivery.reply_url, "compensates": delivery.compensates}
        variables |= {"link": prompt and prompt.link, "choices": prompt.choices if prompt else []}
        # These stay undefined if missing, so that a template that needs one fails instead of rendering "".
        optional = {"to": next(iter(delivery.to or self.settings.to), None)}
        if earlier_outcome:
            optional |= {"receipt": earlier_outcome.receipt, "response": earlier_outcome.response}
        return variables | {name: value for name, value in optional.items() if value is not None}

    async def _send_request(
        self, template: RequestTemplate, delivery: Delivery, earlier_outcome: Outcome | None = None
    ) -> tuple[HttpResponse, Outcome]:
        """Render and send `template`. Raises `TransportFault` if it cannot be rendered, or gets no response."""
        settings, is_send = self.settings, template is self.settings
        variables = self._build_variables(delivery, earlier_outcome)
        raw_headers = template.headers.value
        if urlsplit(template.url.value)[:2] == urlsplit(settings.url.value)[:2]:
            # On the same origin, status and recall inherit credentials, but not templated, per-message headers.
            inherited_headers = {name: text for name, text in settings.headers.value.items() if "{{" not in text}
            raw_headers = inherited_headers | raw_headers
        try:
            url = _render_url(template.url.value, variables)
            headers = render_template(raw_headers, variables, format_value)
            body = render_template(template.body, variables)
            if is_send and template.body is None and template.method not in ("GET", "DELETE"):
                body = delivery.payload
            form = _build_form(body) if template.encoding == "form" and body is not None else None
        except TemplateError as error:
            raise TransportFault(Kind.REFUSED, "bad_template", create_excerpt(str(error))) from None
        if is_send and settings.idempotency_header:
            headers[settings.idempotency_header] = delivery.id
        response = await self.services.http.request(
            template.method,
            url,
            timeout=settings.timeout,
            headers=delivery.trace_headers | headers,
            json=body if form is None else None,
            form=form,
        )
        return response, classify_and_redact(response, delivery, template.url.value, raw_headers, Kind.UNKNOWN)


def _has_error_in_body(outcome: Outcome) -> bool:
    """Return whether a 2xx response reports a failure in one of the conventional fields."""
    if outcome.kind is not Kind.SENT or not isinstance(data := outcome.response, dict):
        return False
    is_not_ok = data.get("ok") is False or data.get("success") is False
    return is_not_ok or any(data.get(name) and data[name] != "0" for name in ("errcode", "error", "errors"))


def _mark_unknown(outcome: Outcome, response: HttpResponse, delivery: Delivery, code: str, reason: str) -> None:
    body = create_excerpt(response.body.decode(errors="replace"), list_link_secrets(delivery))
    outcome.kind, outcome.code, outcome.detail = Kind.UNKNOWN, code, f"HTTP {response.status}, with {reason}: {body}"


def _escape_url_value(value: Any) -> str:
    return quote(format_value(value), safe="")


def _render_url(template: str, variables: dict[str, Any]) -> str:
    url: str = render_template(template, variables, _escape_url_value)
    # Even if percent-encoded, such a segment addresses another resource, such as the whole collection.
    segments = urlsplit(url).path.split("/")
    if {".", ".."} & set(map(unquote, segments)) or segments.count("") > urlsplit(template).path.split("/").count(""):
        raise TemplateError("a value in the URL's path is empty, '.' or '..'")
    return url


def _build_form(body: Any) -> dict[str, list[str]]:
    if not isinstance(body, dict):
        raise TemplateError("a form's body must be a mapping")
    return {name: list(map(format_value, wrap_in_list(value))) for name, value in body.items() if value is not None}


def _parse_callback_body(call: Inbound) -> Any:
    is_form = call.headers.get("content-type", "").startswith("application/x-www-form-urlencoded")
    # curl sends this content type by default, even with JSON.
    if not is_form or call.body.lstrip().startswith(b"{"):
        return parse_json(call.body, "the callback", MAX_CALLBACK_BYTES)
    data = dict(parse_qsl(call.body.decode(errors="replace"), keep_blank_values=True))
    validate_json(data, "the callback", MAX_CALLBACK_BYTES)
    return data


def _get_identifier(data: Any, path: str | None) -> str | None:
    try:
        return parse_identifier(text) if (text := get_scalar_text(data, path)) else None
    except ValueError as error:
        raise InvalidRequest(f"{path}: {error}") from None


def _parse_callback(call: Inbound, settings: CallbackSettings) -> Callback:
    data = _parse_callback_body(call)
    thread_id, envelope_id = _get_identifier(data, settings.thread_id), _get_identifier(data, settings.envelope_id)
    reference = get_scalar_text(data, settings.receipt)
    if not (thread_id or envelope_id or reference):
        paths = filter(None, (settings.thread_id, settings.envelope_id, settings.receipt))
        raise InvalidRequest(f"the callback identifies no request; it has nothing at {' or '.join(paths)}")
    id_parts = [get_scalar_text(data, path) for path in settings.event_id]
    if not id_parts or None in id_parts:
        event_id = hashlib.sha256(call.body).hexdigest()[:32]
    else:
        event_id = id_parts[0] if len(id_parts) == 1 and id_parts[0] else compute_hash(id_parts)
    verdict = settings.get_final_verdict(data) if settings.verdict else "callback"
    event_type = verdict or get_scalar_text(data, settings.verdict) or "pending"
    return Callback(
        "callback" if verdict else "receipt", event_id, event_type, data, thread_id, envelope_id, reference=reference
    )
