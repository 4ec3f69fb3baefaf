"""Keeps a template's values out of the Markdown parser.

Each value is replaced by an alphanumeric placeholder, which is expanded after parsing. Unlike backslash escapes,
this also works inside code, tables and link targets.
"""

import json
import re
import secrets
from typing import Any
from urllib.parse import quote

from jinja2 import Undefined

_PREFIX = "v" + secrets.token_hex(8)
_PLACEHOLDER = re.compile(_PREFIX + "([0-9a-f]*)z")


class MarkdownSource(str):
    """A template value that is Markdown, and is parsed together with the template."""


def encode_placeholder(value: Any) -> str:
    """Return the placeholder for `value`, or "" if it is None or empty. A `MarkdownSource` is returned unchanged."""
    if isinstance(value, MarkdownSource):
        return value
    if value is None:
        return ""
    # str() of an undefined value raises an error that names it.
    text = str(value) if isinstance(value, str | Undefined) else json.dumps(value, ensure_ascii=False, default=str)
    return f"{_PREFIX}{text.encode().hex()}z" if text else ""


def expand_placeholders(text: str) -> str:
    """Replace each placeholder in `text` with its value."""
    return _PLACEHOLDER.sub(lambda match: bytes.fromhex(match[1]).decode(), text)


def expand_link_target(target: str) -> str:
    """Expand the placeholders in `target`. One at the start may be a whole URL; any other is percent-encoded."""
    return _PLACEHOLDER.sub(
        lambda match: quote(expand_placeholders(match[0]), safe="") if match.start() else expand_placeholders(match[0]),
        target,
    )
