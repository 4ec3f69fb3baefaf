"""The search attributes that workers register with Temporal. Their values are not encrypted."""

import json
import re
from collections.abc import Iterable
from urllib.parse import quote, unquote

STATUS = "ReachStatus"
AGENT = "ReachAgent"
THREAD = "ReachThread"
TASK = "ReachTask"
PRIORITY = "ReachPriority"
CHANNEL = "ReachChannel"
RECEIPT = "ReachReceipt"
MAX_VALUE_BYTES = 2000

# The type of each attribute, as Temporal's CLI spells it.
TYPES = {
    STATUS: "Keyword",
    AGENT: "Keyword",
    THREAD: "Keyword",
    TASK: "Keyword",
    PRIORITY: "Keyword",
    CHANNEL: "KeywordList",
    RECEIPT: "KeywordList",
}
_MAX_KEYWORD_LENGTH = 255  # on PostgreSQL and MySQL, where a longer value is accepted but never indexed
# A value that percent-encoding would make too long gets these control characters instead. No ID contains one.
_RESERVED, _SUBSTITUTES = "%'\"\\", "\x01\x02\x03\x04"


def encode_search_value(value: str) -> str:
    """Return `value` with quotes and backslashes encoded: visibility queries cannot match them on every database."""
    encoded = re.sub(r"""[%'"\\]""", lambda match: quote(match[0]), value)
    return encoded if len(encoded) <= _MAX_KEYWORD_LENGTH else value.translate(str.maketrans(_RESERVED, _SUBSTITUTES))


def decode_search_value(value: str) -> str:
    """Return the original of a `value` from `encode_search_value`."""
    return unquote(value).translate(str.maketrans(_SUBSTITUTES, _RESERVED))


def truncate_keyword_list(values: Iterable[str]) -> list[str]:
    """Return the last distinct `values` that fit Temporal's limit, above which a workflow task fails permanently."""
    keywords = list(dict.fromkeys(values))
    while len(json.dumps(keywords)) > MAX_VALUE_BYTES:
        del keywords[0]
    return keywords


def quote_search_value(value: str) -> str:
    """Return the search attribute `value` as a string literal for a visibility query."""
    return f"'{encode_search_value(value)}'"
