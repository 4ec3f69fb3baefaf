"""The Jinja filters of the console's templates, above all the one that masks personal data."""

import json
import re
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

from jinja2 import pass_context
from jinja2.runtime import Context

from ...core.security.redaction import MASK, mask_secrets, redact
from ...core.validation import DAY_SECONDS, HOUR_SECONDS, MINUTE_SECONDS
from ..rendering import escape_invisible

# The names of fields whose values are personal data, whatever their format.
_PERSONAL_FIELD_NAME = re.compile(
    r"(?:^|[_ -])(?:to|cc|bcc|from|user|customer|recipient|ip|dob|ssn|iban|card|tel|zip)s?$"
    r"|name$|mail|phone|mobile|address|street|postcode|birth|passport|姓名|电话|手机|地址|身份证",
    re.IGNORECASE,
)
# `redact` keeps three characters of an e-mail address's local part, which can be all of it. Pages keep one.
_LOCAL_PART_REMAINDER = re.compile(r"(?<=[\w.+%'-])[\w.+%'-]{1,2}(?=\*\*\*@)")
_MIN_REDACTED_NUMBER = 10**9  # it may be a phone number
_STATUSES_BY_CSS_CLASS = {
    "good": "delivered answered approved ok healthy",
    "bad": "dead unknown stuck failed down open",
    "busy": "retrying compensating held warning degraded ignored",
    "waiting": "waiting vote",
}


def mask_personal_data(value: Any, is_personal: bool = False) -> Any:
    """Return a copy of the JSON `value` with secrets and personal data masked. `is_personal` masks all of it."""
    if isinstance(value, dict):
        return redact(
            {k: mask_personal_data(v, is_personal or bool(_PERSONAL_FIELD_NAME.search(k))) for k, v in value.items()}
        )
    if isinstance(value, list):
        return [mask_personal_data(item, is_personal) for item in value]
    if value is None or isinstance(value, bool):
        return value
    if is_personal:
        return f"{str(value)[:1]}{MASK}"
    if isinstance(value, int | float) and value < _MIN_REDACTED_NUMBER:
        return value
    return _LOCAL_PART_REMAINDER.sub("", redact(str(value)))


@pass_context
def _mask_unless_revealed(context: Context, value: Any, is_personal: bool = False) -> str:
    """Every text from an agent, a provider or a person must pass this filter. Secrets are never revealed."""
    value = mask_secrets(value) if context["is_revealed"] else mask_personal_data(value, is_personal)
    return escape_invisible(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2))


def _format_duration(seconds: Any) -> str:
    """Format a number in the configuration's syntax. A string from a form is returned unchanged."""
    if not isinstance(seconds, int | float):
        return str(seconds or "")
    units = (("d", DAY_SECONDS), ("h", HOUR_SECONDS), ("m", MINUTE_SECONDS))
    exact_formats = (f"{seconds / size:.0f}{unit}" for unit, size in units if seconds and seconds % size == 0)
    return next(exact_formats, f"{seconds:.3f}".rstrip("0").rstrip(".") + "s")


def _format_age(timestamp: str) -> str:
    age_seconds = time.time() - datetime.fromisoformat(timestamp).timestamp()
    units = (("d", DAY_SECONDS), ("h", HOUR_SECONDS), ("min", MINUTE_SECONDS))
    return next((f"{age_seconds // size:.0f} {unit} ago" for unit, size in units if age_seconds >= size), "just now")


def _get_css_class(status: str) -> str:
    return next((name for name, statuses in _STATUSES_BY_CSS_CLASS.items() if status in statuses.split()), "plain")


TEMPLATE_FILTERS: dict[str, Callable[..., str]] = {
    "mask": _mask_unless_revealed,
    "format_duration": _format_duration,
    "format_age": _format_age,
    "format_number": lambda number: f"{number:,.0f}",
    "to_unsorted_json": json.dumps,  # `tojson` sorts the keys
    "get_css_class": _get_css_class,
    "capitalize_first": lambda text: escape_invisible(str(text)[:1].upper() + str(text)[1:]),
}
