"""Recognizes, encodes and formats links."""

import re
from urllib.parse import quote

# ASCII only, since Chinese follows a URL without a space. Trailing punctuation belongs to the sentence.
BARE_URL = re.compile(r"(https?://(?:[\w\-.~:/?#@!$&*+,;=%]|\([\w\-.~%,]*\))+(?<![.,;:!?*_~]))", re.ASCII)
SAFE_SCHEMES = ("http://", "https://", "mailto:", "tel:")


def encode_link_target(target: str) -> str:
    """Percent-encode the characters of `target` that terminate a link in some markup."""
    return re.sub(r"[\s<>\"|()\\`]", lambda match: quote(match[0]), target)


def format_plain_link(label: str, target: str) -> str:
    """Return the link as plain text: `label (target)`, or only `label` if that already shows `target`."""
    return label if target in (label, f"mailto:{label}", f"tel:{label}") else f"{label} ({target})"
