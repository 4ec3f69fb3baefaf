"""Black-box tests of a receiver against the webhook contract. `agent-reach verify` prints their results."""

import json
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx

from ..core.signing import build_signed_headers, new_secret

_CONCURRENT_COPY_COUNT = 8
_NO_EVIDENCE_DETAIL = (
    "nothing shows that the repeat had no effect; pass --effects-url, or respond to a repeat with the "
    "header Idempotent-Replayed: true, or include the new record's ID in each response"
)


@dataclass
class Receiver:
    """The receiver under test. It receives real messages, so `url` should be a test instance."""

    url: str = field(repr=False)
    secrets: Sequence[str] = field(repr=False)  # every secret that it must accept
    payload: dict[str, Any] = field(default_factory=lambda: {"text": "agent-reach verify"})
    undo_payload: dict[str, Any] | None = None  # of a compensation; defaults to `payload`
    compensates: bool = True  # False skips the compensation check
    retired_secret: str = field(default_factory=new_secret, repr=False)  # a secret that it must reject
    # A GET returns a number that each effect changes and each compensation restores.
    effects_url: str | None = field(default=None, repr=False)
    timeout: float = 15.0  # in seconds, for each HTTP request


@dataclass(frozen=True)
class ContractResult:
    """The result of the check named `check`. `detail` explains a failure."""

    check: str
    passed: bool
    detail: str = ""


class _ContractViolationError(Exception):
    """The receiver violated the contract."""


@dataclass
class _ProbeMessage:
    delivery_id: str
    envelope_id: str
    body: bytes


def verify(receiver: Receiver, delays: Sequence[float] = (1.0,)) -> Iterator[ContractResult]:
    """Run the checks against `receiver`, and yield each result as soon as it is known.

    The first delivery is repeated after each of `delays`, in seconds. An unreachable receiver fails a check, and
    raises nothing.
    """
    with httpx.Client(timeout=receiver.timeout) as client:
        checker = _ContractChecker(receiver, client)
        first_result = _run_check("accepts a signed message", checker.check_signed_message)
        yield first_result
        # The rejection checks prove nothing about a receiver that rejects every message.
        if not first_result.passed:
            return
        yield _run_check("missing key", checker.check_missing_key)
        yield _run_check("missing signature", checker.check_rejection, secrets=[])
        yield _run_check("altered body", checker.check_rejection, body_suffix=b" ")
        yield _run_check("stale timestamp", checker.check_rejection, age_seconds=3600)
        yield _run_check("retired secret", checker.check_rejection, secrets=[receiver.retired_secret])
        yield _run_check("both signatures in a rotation", checker.check_rotation)
        yield _run_check("repeat", checker.check_repeat)
        yield _run_check("concurrent repeats", checker.check_concurrent_repeats)
        if receiver.compensates:
            yield _run_check("compensation after partial success", checker.check_compensation)
        for delay_seconds in sorted(set(delays)):
            time.sleep(max(0, checker.first_sent_at + delay_seconds - time.monotonic()))
            yield _run_check(f"repeat after {delay_seconds:g} s", checker.check_repeat)


def _run_check(name: str, check: Callable[..., None], **options: Any) -> ContractResult:
    try:
        check(**options)
    except _ContractViolationError as error:
        return ContractResult(name, False, str(error))
    except (httpx.RequestError, httpx.InvalidURL) as error:
        # Only the type is reported, because the message can contain the URL and so a secret.
        return ContractResult(name, False, f"no response ({type(error).__name__}); is the receiver running?")
    return ContractResult(name, True)


def _require(condition: object, failure_detail: str) -> None:
    if not condition:
        raise _ContractViolationError(failure_detail)


def _is_permanent_rejection(response: httpx.Response) -> bool:
    return response.is_client_error and response.status_code not in (409, 429)


def _is_replay(response: httpx.Response) -> bool:
    return str(response.headers.get("idempotent-replayed")).lower() == "true"


def _parse_body(response: httpx.Response, ignored_ids: Sequence[str] = ()) -> Any:
    """Return the body of `response` without `ignored_ids`: decoded if it is JSON, and otherwise as text."""
    text = response.text
    for ignored_id in ignored_ids:
        text = text.replace(ignored_id, "")
    try:
        return json.loads(text)
    except ValueError:
        return text


@dataclass
class _ContractChecker:
    """`check_signed_message` must run first: it records the delivery and the responses that later checks use."""

    receiver: Receiver
    client: httpx.Client

    def check_signed_message(self) -> None:
        # Two steps of one request, which differ only in their delivery IDs.
        self._first_step = self._build_message()
        second_step = self._build_message(self._first_step.envelope_id)
        self._first_response = self._deliver_new(self._first_step)
        self.first_sent_at = time.monotonic()
        delivery_ids = [self._first_step.delivery_id, second_step.delivery_id]
        second_body = _parse_body(self._deliver_new(second_step), delivery_ids)
        self._has_unique_responses = _parse_body(self._first_response, delivery_ids) != second_body

    def check_missing_key(self) -> None:
        body = self._build_message().body
        headers = {name: text for name, text in build_signed_headers(self.receiver.secrets, "", body).items() if text}
        with self._require_no_effect("a message without a key"):
            response = self.client.post(self.receiver.url, content=body, headers=headers)
            _require(_is_permanent_rejection(response), f"returned {response.status_code}; expected 400")

    def check_rejection(self, **post_options: Any) -> None:
        message = self._build_message()
        with self._require_no_effect("a rejected message"):
            response = self._post_message(message, **post_options)
            _require(_is_permanent_rejection(response), f"returned {response.status_code}; expected 401")
        self._deliver_new(message, "the same ID, signed correctly after the rejection,")

    def check_rotation(self) -> None:
        for secret in self.receiver.secrets:
            for secrets in ([new_secret(), secret], [secret, new_secret()]):
                self._deliver_new(self._build_message(), "a message with a known and an unknown signature", secrets)

    def check_repeat(self) -> None:
        self._deliver_repeat(self._first_step, self._first_response)

    def check_concurrent_repeats(self) -> None:
        initial_effects = self._read_effects()
        self._deliver_new(self._build_message())
        message, baseline_effects = self._build_message(), self._read_effects()
        with ThreadPoolExecutor(_CONCURRENT_COPY_COUNT) as pool:
            responses = list(pool.map(self._post_message, [message] * _CONCURRENT_COPY_COUNT))
        for response in responses:
            is_allowed = response.is_success or response.status_code == 409
            _require(is_allowed, f"returned {response.status_code}; expected the first response, or 409")
        successes = [response for response in responses if response.is_success]
        _require(successes, "every copy got 409; one must be handled")
        first_body = _parse_body(successes[0])
        _require(all(_parse_body(response) == first_body for response in successes), "copies got different responses")
        if self.receiver.effects_url:
            excess_effects = (self._read_effects() - baseline_effects) - (baseline_effects - initial_effects)
            _require(abs(excess_effects) < 1e-6, f"{len(responses)} copies did not have the effect of one message")
        elif not self._has_unique_responses:
            _require(any(map(_is_replay, [*successes, self._post_message(message)])), _NO_EVIDENCE_DETAIL)
            _require(sum(not _is_replay(response) for response in successes) == 1, "several copies were handled as new")

    def check_compensation(self) -> None:
        """Of two steps, the first arrives, the second is delayed, and both are compensated."""
        applied_step = self._build_message()
        delayed_step = self._build_message(applied_step.envelope_id)
        initial_effects = self._read_effects()
        self._deliver_new(applied_step)
        with self._require_no_effect(label := "the compensation of a step that never arrived"):
            self._deliver_message(self._build_message(delayed_step.envelope_id, delayed_step.delivery_id), label)
        compensation = self._build_message(applied_step.envelope_id, applied_step.delivery_id)
        compensation_response = self._deliver_new(compensation, "the compensation")
        _require(abs(self._read_effects() - initial_effects) < 1e-6, "the compensation did not undo its step")
        self._deliver_repeat(compensation, compensation_response)
        with self._require_no_effect(label := "a step that arrived after its compensation"):
            response = self._post_message(delayed_step)
        is_ignored = self.receiver.effects_url and response.is_success
        _require(is_ignored or _is_permanent_rejection(response), f"{label} got {response.status_code}; expected 410")

    def _build_message(self, envelope_id: str | None = None, compensated_id: str | None = None) -> _ProbeMessage:
        """Return a new delivery of the request `envelope_id`, which compensates the delivery `compensated_id`."""
        envelope_id = envelope_id or f"verify-{uuid.uuid4()}"
        metadata: dict[str, Any] = {"envelope_id": envelope_id, "agent_id": "verify", "thread_id": envelope_id}
        metadata |= dict.fromkeys(("task_id", "sequence", "reply_url"))
        payload = self.receiver.payload
        if compensated_id:
            metadata["compensates"] = compensated_id
            payload = payload if self.receiver.undo_payload is None else self.receiver.undo_payload
        body = json.dumps({"reach": metadata, "payload": payload}).encode()
        return _ProbeMessage(str(uuid.uuid4()), envelope_id, body)

    def _deliver_message(
        self, message: _ProbeMessage, label: str, secrets: Sequence[str] | None = None
    ) -> httpx.Response:
        """Post `message`, and require a 2xx response. `label` names the message in a failure."""
        response = self._post_message(message, secrets)
        _require(response.is_success, f"{label} got {response.status_code}, not 2xx: {response.text[:200]!r}")
        return response

    def _deliver_new(
        self, message: _ProbeMessage, label: str = "a new message", secrets: Sequence[str] | None = None
    ) -> httpx.Response:
        """Deliver `message`, and require that it is handled as new and has an effect."""
        initial_effects = self._read_effects()
        response = self._deliver_message(message, label, secrets)
        _require(not _is_replay(response), f"{label} was treated as a repeat; deduplicate by webhook-id")
        if self.receiver.effects_url:
            _require(self._read_effects() != initial_effects, f"{label} did not change the number at --effects-url")
        return response

    def _deliver_repeat(self, message: _ProbeMessage, first_response: httpx.Response) -> None:
        """Deliver `message` again, and require the body of `first_response` and no effect."""
        with self._require_no_effect("the repeat"):
            response = self._deliver_message(message, "the repeat")
        _require(_parse_body(response) == _parse_body(first_response), "the repeat did not get the first response")
        _require(self.receiver.effects_url or self._has_unique_responses or _is_replay(response), _NO_EVIDENCE_DETAIL)

    @contextmanager
    def _require_no_effect(self, label: str) -> Iterator[None]:
        initial_effects = self._read_effects()
        yield
        _require(self._read_effects() == initial_effects, f"{label} had an effect")

    def _read_effects(self) -> float:
        """Return the number at `effects_url`, or 0 if the receiver has none."""
        if not self.receiver.effects_url:
            return 0
        response = self.client.get(self.receiver.effects_url)
        effects = _parse_body(response)
        is_number = response.is_success and isinstance(effects, int | float)
        _require(is_number, "--effects-url must respond to a GET with a bare number, such as 3")
        return float(effects)

    def _post_message(
        self,
        message: _ProbeMessage,
        secrets: Sequence[str] | None = None,
        age_seconds: int = 0,
        body_suffix: bytes = b"",
    ) -> httpx.Response:
        """Sign `message` with `secrets` and a timestamp `age_seconds` ago, then append `body_suffix`, and post it."""
        secrets = self.receiver.secrets if secrets is None else secrets
        headers = build_signed_headers(secrets, message.delivery_id, message.body, time.time() - age_seconds)
        return self.client.post(self.receiver.url, content=message.body + body_suffix, headers=headers)
