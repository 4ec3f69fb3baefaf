"""The model of a request as an agent submits it, and its validation."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, root_validator, validator
from pydantic.datetime_parse import parse_datetime

from .errors import InvalidRequest
from .fields import Duration, Identifier, StrictModel, StringList, create_field_type, create_integer_validator
from .ids import RESERVED_PREFIX
from .step_references import find_step_indexes
from .templates import TemplateError
from .validation import MINUTE_SECONDS, parse_web_url, validate_json

# The limit for all addresses and choices of a request, which are copied into the plan, each attempt and the status.
MAX_SETTINGS_BYTES = 128_000
MAX_CHOICES, MAX_CHOICE_LENGTH = 20, 200
MAX_YEAR = 2100
MAX_STEPS = 50
MAX_RECIPIENTS = 100
PRIORITIES = ("P0", "P1", "P2", "P3")
DEFAULT_PRIORITY = "P2"


def _parse_priority(value: object) -> str:
    if (priority := str(value).strip().upper()) not in PRIORITIES:
        raise ValueError("must be P0 (most urgent), P1, P2 or P3")
    return priority


def _normalize_timestamp(value: Any) -> str:
    """Return `value` as ISO 8601 in UTC."""
    try:
        parsed = parse_datetime(value)
        utc_time = parsed.astimezone(UTC) if parsed.tzinfo else None
    except (ValueError, TypeError, OverflowError):
        utc_time = None
    if not utc_time:
        raise ValueError("must be a time with its zone, such as 2023-07-01T09:00:00+08:00")
    if utc_time.year > MAX_YEAR:
        raise ValueError(f"the limit is the year {MAX_YEAR}; omit the field to set no time")
    return utc_time.isoformat()


def _parse_payload(value: object) -> dict[str, Any]:
    """As a `dict[str, Any]` field, pydantic would visit every key, which `validate_json` has already checked."""
    if not isinstance(value, dict):
        raise ValueError('must be a JSON object, such as {"text": "Hello"}')
    return value


if TYPE_CHECKING:
    Payload = dict[str, Any]
    Priority = str
    Timestamp = str
    WebUrl = str
else:
    Payload = create_field_type(_parse_payload, type="object")
    Priority = create_field_type(_parse_priority, type="string", enum=list(PRIORITIES))
    Timestamp = create_field_type(_normalize_timestamp, type="string", format="date-time")
    WebUrl = create_field_type(parse_web_url)


def parse_timestamp(timestamp: str | None) -> float | None:
    """Return the ISO 8601 `timestamp` as Unix time, or None if it is not set."""
    return datetime.fromisoformat(timestamp).timestamp() if timestamp else None


class EscalationTier(StrictModel):
    """Further `approvers` to ask if nobody has responded `after` this long, counted from the first message."""

    after: Duration
    approvers: StringList


class Expect(StrictModel):
    """The response to wait for after delivery."""

    type: Literal["callback", "ack", "answer", "approval"]
    timeout: Duration = 30 * MINUTE_SECONDS
    approvers: StringList = []
    quorum: int = Field(1, ge=1, le=MAX_RECIPIENTS)
    choices: StringList = []
    remind_every: Duration | None = None
    escalate: list[EscalationTier] = Field([], max_items=10)

    _validate_quorum = create_integer_validator("quorum")

    @root_validator(skip_on_failure=True)
    def _validate_fields_for_type(cls, values: dict[str, Any]) -> dict[str, Any]:
        response_type = values["type"]
        if values["timeout"] <= 0 or values["remind_every"] == 0:
            raise ValueError("timeout and remind_every must be longer than 0s")
        if values["choices"] and response_type != "answer":
            raise ValueError("choices requires type 'answer'")
        if len(values["choices"]) > MAX_CHOICES or any(len(text) > MAX_CHOICE_LENGTH for text in values["choices"]):
            raise ValueError(f"choices: the limit is {MAX_CHOICES}, of {MAX_CHOICE_LENGTH} characters each")
        escalation_count = sum(len(tier.approvers) for tier in values["escalate"])
        if len(values["approvers"]) + escalation_count > MAX_RECIPIENTS:
            raise ValueError(f"approvers: the limit is {MAX_RECIPIENTS}, including those in escalate")
        if values["quorum"] > 1 and response_type != "approval":
            raise ValueError("quorum requires type 'approval'")
        if response_type == "callback" and (values["approvers"] or values["escalate"] or values["remind_every"]):
            raise ValueError("type 'callback' waits for a system; remove approvers, escalate and remind_every")
        return values


class AddressedMessage(StrictModel):
    """A payload and its destination."""

    channel: Identifier | None = None
    to: StringList = []
    target_user: Identifier | None = None
    payload: Payload | None = None

    @validator("to")
    def _validate_recipients(cls, to: list[str]) -> list[str]:
        if len(to) > MAX_RECIPIENTS or any(len(address) > 2000 for address in to):
            raise ValueError(f"the limit is {MAX_RECIPIENTS} recipients of 2000 characters; send a batch")
        return list(dict.fromkeys(to))


class Compensation(AddressedMessage):
    """The message that undoes a saga step."""

    payload: Payload


class SagaStep(AddressedMessage):
    """One step of a saga."""

    name: Identifier | None = None
    payload: Payload
    expect: Expect | None = None
    retry: list[Duration] | None = Field(None, max_items=30)
    compensate: Compensation | None = None


def find_referenced_steps(steps: list[SagaStep], index: int) -> tuple[list[int], list[int]]:
    """Return the indexes of the steps that the payload, and the compensation, of `steps[index]` reference.

    Raises `ValueError` for a reference to a step that has not run by then.
    """
    step, names = steps[index], [step.name for step in steps]
    try:
        compensation_indexes = find_step_indexes(step.compensate.payload, names[: index + 1]) if step.compensate else []
        return find_step_indexes(step.payload, names[:index]), compensation_indexes
    except TemplateError as error:
        raise ValueError(f"steps.{index}: {error}") from None


def _count_settings_bytes(values: dict[str, Any]) -> int:
    strings = [*values["to"]]
    for step in values["steps"] or []:
        strings += step.to + (step.compensate.to if step.compensate else [])
        strings += step.expect.choices if step.expect else []
    return len("".join(strings).encode(errors="replace"))


class Request(AddressedMessage):
    """A single message or, with `steps`, a saga. `envelope_id` is its idempotency key."""

    envelope_id: Identifier
    agent_id: Identifier
    thread_id: Identifier | None = None
    task_id: Identifier | None = None
    sequence: int | None = Field(None, ge=1, le=2**53)
    ordered: bool = True
    intent: Identifier | None = None
    priority: Priority = DEFAULT_PRIORITY
    target_type: Identifier | None = None
    callback_url: WebUrl | None = None
    send_at: Timestamp | None = None
    expires_at: Timestamp | None = None
    expect: Expect | None = None
    steps: list[SagaStep] | None = Field(None, min_items=1, max_items=MAX_STEPS)
    on_failure: Literal["compensate", "escalate"] = "compensate"

    _validate_sequence = create_integer_validator("sequence")

    @root_validator(skip_on_failure=True)
    def _validate_combination(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values["steps"]:
            if values["expect"]:
                raise ValueError("expect: in a saga, put it on the step that waits")
            names = [step.name for step in values["steps"] if step.name]
            if len(names) != len(set(names)):
                raise ValueError("steps: two have the same name; give each its own")
            for index in range(len(values["steps"])):
                find_referenced_steps(values["steps"], index)
        elif values["payload"] is None:
            raise ValueError('payload: is required; add it, as in {"payload": {"text": "Hello"}}')
        if (values["steps"] or values["to"]) and _count_settings_bytes(values) > MAX_SETTINGS_BYTES:
            raise ValueError(f"addresses and choices exceed the limit of {MAX_SETTINGS_BYTES:,} bytes in total")
        if values["sequence"] and not values["thread_id"]:
            raise ValueError("sequence: counts within a thread; add thread_id")
        if values["send_at"] and values["expires_at"] and values["expires_at"] <= values["send_at"]:
            raise ValueError("expires_at: must be later than send_at")
        return values

    def to_stored_dict(self) -> dict[str, Any]:
        """Return the form that is stored and hashed. It omits defaults, so adding a field changes no content hash."""
        return dict(_omit_defaults(self))

    @property
    def is_ordered(self) -> bool:
        """Whether it waits for the earlier requests of its thread."""
        return bool(self.thread_id) and self.ordered and self.priority != "P0"


def _omit_defaults(value: Any) -> Any:
    """Unlike `dict(exclude_defaults=True)`, this does not copy the payloads."""
    if isinstance(value, StrictModel):
        return {name: _omit_defaults(item) for name, item in value if item != value.__fields__[name].default}
    return [_omit_defaults(item) for item in value] if isinstance(value, list) else value


def parse_request(data: dict[str, Any]) -> Request:
    """Validate the submitted `data`, from any entry point, and return it as a `Request`. Raises `InvalidRequest`."""
    validate_json(data, "the request")
    request = Request.parse(data, InvalidRequest)
    validate_key(request.envelope_id)
    return request


def validate_key(key: str, path_prefix: str = "") -> str:
    """Return `key`, or if it is reserved, raise `InvalidRequest` with `path_prefix` before the field's name."""
    if key.startswith(RESERVED_PREFIX):
        raise InvalidRequest(f"{path_prefix}envelope_id: keys that start with {RESERVED_PREFIX!r} are reserved")
    return key
