"""Input validation that needs only the standard library, so that a client starts quickly."""

import json
import re
from typing import Any
from urllib.parse import urlsplit

from .errors import InvalidRequest, TooLarge

MAX_REQUEST_BYTES = 1_500_000
# Limits count compact UTF-8. Escapes and indentation can make the same JSON this many times as long.
MAX_ENCODING_OVERHEAD_FACTOR = 3
MAX_JSON_DEPTH = 64
MAX_URL_BYTES = 2000
MAX_BATCH_ITEMS = 10_000
_CONTAINER_TYPES = (dict, list, tuple)

MINUTE_SECONDS, HOUR_SECONDS, DAY_SECONDS = 60.0, 3600.0, 86400.0
SECONDS_BY_UNIT = {
    "ms": 0.001,
    "s": 1.0,
    "m": MINUTE_SECONDS,
    "min": MINUTE_SECONDS,
    "h": HOUR_SECONDS,
    "d": DAY_SECONDS,
}
_DURATION_PATTERN = re.compile(r"(\d+(?:\.\d+)?)\s*(ms|s|min|m|h|d)?", re.IGNORECASE)
_MAX_DURATION_SECONDS = 3650 * DAY_SECONDS


def parse_duration(value: object) -> float:
    """Return the seconds in a `value` such as `250ms`, `15s`, `2m`, `1h`, `3d` or a number. Raises `ValueError`."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif match := _DURATION_PATTERN.fullmatch(str(value).strip()):
        seconds = float(match[1]) * SECONDS_BY_UNIT[(match[2] or "s").lower()]
    else:
        raise ValueError(f"{value!r:.80} is not a duration; write it as 250ms, 15s, 2m, 1h or 3d")
    if not 0 <= seconds <= _MAX_DURATION_SECONDS:
        raise ValueError("a duration must be between 0s and 3650d")
    return float(seconds)


def parse_web_url(value: object) -> str:
    """Return `value` without surrounding whitespace. Raises `ValueError` unless it is an HTTP or HTTPS URL."""
    if len(str(value).encode(errors="replace")) > MAX_URL_BYTES:
        raise ValueError(f"is longer than the limit of {MAX_URL_BYTES:,} bytes")
    parts = urlsplit(str(value).strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be a URL that starts with http:// or https://")
    return str(value).strip()


def validate_json(data: object, subject: str, max_bytes: int = MAX_REQUEST_BYTES) -> None:
    """Raise `InvalidRequest`, naming `subject`, unless `data` fits `max_bytes` and survives a JSON round trip."""
    level: list[Any] = [data]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers, level = [value for value in level if isinstance(value, _CONTAINER_TYPES)], []
        for container in containers:
            if isinstance(container, dict):
                try:
                    "".join(container)  # checks in one call that every key is a string
                except TypeError:
                    raise InvalidRequest(f"{subject} has a key that is not a string; put it in quotes") from None
                level += container.values()
            else:
                level += container
            # YAML's aliases can repeat one list a billion times.
            if len(level) > max_bytes:
                raise TooLarge(f"{subject} is larger than the limit of {max_bytes:,} bytes")
        if not level:
            break
    else:
        raise InvalidRequest(f"{subject} is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
    try:
        size_bytes = len(json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode())
    except UnicodeEncodeError:
        raise InvalidRequest(f"{subject} contains a lone surrogate, which is not valid Unicode") from None
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"{subject} is not JSON: {error}") from None
    if size_bytes > max_bytes:
        raise TooLarge(f"{subject} has {size_bytes:,} bytes; the limit is {max_bytes:,}")


def parse_json(raw: bytes, subject: str, max_bytes: int = MAX_REQUEST_BYTES) -> Any:
    """Return the JSON document `raw`, checked by `validate_json`. Raises `InvalidRequest`, naming `subject`."""
    # Each structural character takes dozens of bytes of memory once parsed, so they are counted first.
    if len(raw) > max_bytes and (
        len(raw) > MAX_ENCODING_OVERHEAD_FACTOR * max_bytes or sum(map(raw.count, b"[]{},:")) > max_bytes
    ):
        raise TooLarge(f"{subject} is larger than the limit of {max_bytes:,} bytes")
    try:
        data = json.loads(raw)
    except RecursionError:
        raise InvalidRequest(f"{subject} is nested deeper than the limit of {MAX_JSON_DEPTH} levels") from None
    except ValueError as error:
        # Python's message for a number of thousands of digits ends in advice that is meant for programmers.
        raise InvalidRequest(f"{subject} is not valid JSON: {str(error).partition('; use sys.')[0]}") from None
    validate_json(data, subject, max_bytes)
    return data


def is_decimal(text: str, max_length: int) -> bool:
    """Return whether `text` consists of 1 to `max_length` ASCII digits, so that `int` accepts it."""
    return text.isascii() and text.isdigit() and len(text) <= max_length
