"""Reads the requests of `agent-reach send` from JSON, JSON Lines or YAML."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..core.errors import InvalidRequest

# Each request with its location in the input, such as `orders.jsonl, line 3`.
LocatedRequests = list[tuple[str, dict[str, Any]]]

_NON_SPACE_PATTERN = re.compile(r"\S")
_JSON_START_PATTERN = re.compile(r"\s*[{\[]")


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"duplicate key {Counter(name for name, _ in pairs).most_common(1)[0][0]!r}")
    return fields


def _parse_json_values(text: str, source_name: str) -> Iterator[tuple[str, Any]]:
    """Yield the location and the value of each of the concatenated JSON values in `text`."""
    decoder = json.JSONDecoder(object_pairs_hook=_reject_duplicate_keys)
    line_number, start, end = 1, 0, 0
    while match := _NON_SPACE_PATTERN.search(text, end):
        line_number, start = line_number + text.count("\n", start, match.start()), match.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InvalidRequest(f"{source_name}, line {error.lineno}: this is not JSON: {error.msg}") from None
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"{source_name}, line {line_number}: {error}") from None
        yield f"{source_name}, line {line_number}", value


def read_requests(path: Path) -> dict[str, Any] | LocatedRequests:
    """Return the single request, or the list of requests, in the file `path`; `-` is standard input.

    Raises `InvalidRequest` if the input is unreadable, empty or malformed.
    """
    is_stdin = str(path) == "-"
    source_name = "standard input" if is_stdin else str(path)
    try:
        data = sys.stdin.buffer.read() if is_stdin else path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InvalidRequest(f"cannot read {source_name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidRequest(f"{source_name} is not UTF-8 text; save it as UTF-8") from None
    if not text.strip():
        raise InvalidRequest(f"{source_name} is empty; there is nothing to send")
    suffix = source_name.lower().rpartition(".")[2]
    if suffix in ("json", "jsonl", "ndjson") or (suffix not in ("yaml", "yml") and _JSON_START_PATTERN.match(text)):
        values = list(_parse_json_values(text, source_name))
    else:
        from ..core.config_file import parse_yaml

        values = [(source_name, parse_yaml(text.encode(), source_name, InvalidRequest))]
    if len(values) == 1 and isinstance(document := values[0][1], dict):
        # A JSON Lines file is always a list, so that its output and keys do not depend on its number of lines.
        return [(f"{path}, line 1", document)] if path.suffix.lower() in (".jsonl", ".ndjson") else document
    if len(values) == 1 and isinstance(document, list):
        values = [(f"{source_name}, item {number}", item) for number, item in enumerate(document, 1)]
    for location, value in values or [(source_name, None)]:
        if not isinstance(value, dict):
            raise InvalidRequest(f'{location}: expected a request, such as {{"payload": {{"text": "Hello"}}}}')
    return values
