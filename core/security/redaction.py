"""Removes secrets and personal data from logs, traces, metrics, errors and stored responses."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"
# Replaces a secret in data. Unlike asterisks, no receiver returns it, so a saga can refuse to pass it on.
REMOVED_SECRET_MARKER = "[secret removed]"
_MIN_UNAMBIGUOUS_SECRET_LENGTH = 16  # a secret of this length does not occur in a string by chance

_SECRET_NAMES = r"(?:token|secret|password|passwd|authorization|api[_-]?key|signature|cookie|credential)s?"
_SECRET_NAME_PATTERN = re.compile(_SECRET_NAMES + "$", re.IGNORECASE)
_TOKEN_REPLACEMENTS = [
    (re.compile(r"(?a)\bwhsec_[\w+/=-]+"), MASK),
    (re.compile(r"(?a)\b(Bearer|Basic) +[\w.~+/=:-]{6,}", re.IGNORECASE), rf"\1 {MASK}"),
    (re.compile(r"(?a)\b(?:xox[a-z]-|sk-|sk_|ghp_|rk_|eyJ)[\w.-]{8,}"), MASK),
    (re.compile(rf"({_SECRET_NAMES}[\"']?\s?[=:]\s?[\"']?)[^\s\"'&,;}}]+", re.IGNORECASE), rf"\1{MASK}"),
]
# Providers put keys in the user info, the path and the query, so only the scheme and the host are kept.
_URL_PATTERN = re.compile(r"(?a)\b([a-z][a-z0-9+]{1,15}://)(?:[^\s/\"']*@)?([^\s/?#\"']*)([^\s\"']*)", re.IGNORECASE)
_EMAIL_PATTERN = re.compile(r"(?<![\w.+%'-])([\w.+%'-]+)@([\w-]+(?:\.[\w-]+)*)")
# Word boundaries are ASCII, because Chinese text has no space before a number or a token.
_PHONE_PATTERN = re.compile(
    r"(?a)(?:\+\d[\d ().-]{6,18}(?=\d{2})"
    r"|(?<![\w.-])(?:\(?\d{3}\)?[ .-]\d{3}[ .-]\d{2}|\d{8,13})(?=\d{2}(?![\w-]|\.\d)))(\d{2})"
)

_known_secrets: list[str] = []  # longest first, because one can contain another


def register_secrets(secrets: Iterable[str]) -> None:
    """Redact `secrets` and their URL-encoded forms from now on, for example in a provider's echo of a request."""
    forms = (form for secret in secrets if len(secret) >= 6 for form in (secret, quote(secret, safe="")))
    _known_secrets[:] = sorted({*_known_secrets, *forms}, key=len, reverse=True)
    _redact_text_cached.cache_clear()


def mask_secrets(value: Any, extra_secrets: Iterable[str] = ()) -> Any:
    """Return the string or JSON `value`, for people to read, with the registered secrets and `extra_secrets` masked."""
    return _replace_secrets(value, extra_secrets, lambda text, secret: text.replace(secret, MASK))


def redact_response_secrets(value: Any, channel_settings: object, extra_secrets: Iterable[str] = ()) -> Any:
    """Return a receiver's response `value`, for programs to use, without the registered secrets and `extra_secrets`.

    A short secret can be a common word, or part of an ID. It is removed only as a whole word, and only if the
    receiver can know it from `channel_settings`.
    """

    def remove_secret(text: str, secret: str) -> str:
        if len(secret) >= _MIN_UNAMBIGUOUS_SECRET_LENGTH:
            return text.replace(secret, REMOVED_SECRET_MARKER)
        if _contains_secret(channel_settings, unquote(secret)):
            return re.sub(rf"(?a)(?:(?<![\w-])|(?<=%\w\w)){re.escape(secret)}(?![\w-])", REMOVED_SECRET_MARKER, text)
        return text

    return _replace_secrets(value, extra_secrets, remove_secret)


def _contains_secret(settings: object, secret: str) -> bool:
    if isinstance(settings, dict | list):
        items = settings.values() if isinstance(settings, dict) else settings
        return any(_contains_secret(item, secret) for item in items)
    return secret in unquote(str(settings))


def _replace_secrets(value: Any, extra_secrets: Iterable[str], replace_secret: Callable[[str, str], str]) -> Any:
    """Apply `replace_secret(text, secret)` to each string in `value` that contains a secret, keys included."""
    secrets = sorted({*_known_secrets, *extra_secrets}, key=len, reverse=True) if extra_secrets else _known_secrets

    def visit_node(node: Any) -> Any:
        if isinstance(node, dict):
            return {visit_node(key): visit_node(child) for key, child in node.items()}
        if isinstance(node, list):
            return [visit_node(child) for child in node]
        if isinstance(node, str):
            for secret in secrets:
                node = replace_secret(node, secret) if secret in node else node
        return node

    return visit_node(value) if value else value


def redact(value: Any) -> Any:
    """Return `value`, which may be nested in dicts and lists, with secrets masked and personal data truncated."""
    if isinstance(value, dict):
        return {
            redact(key): MASK if _SECRET_NAME_PATTERN.search(str(key)) else redact(item) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    text = str(value)
    return _redact_text_cached(text) if len(text) <= 32 else _redact_text(text)


def _redact_text(text: str) -> str:
    text = _URL_PATTERN.sub(_mask_url, mask_secrets(text))
    for pattern, replacement in _TOKEN_REPLACEMENTS:
        text = pattern.sub(replacement, text)
    text = _EMAIL_PATTERN.sub(lambda match: f"{match[1][:3]}{MASK}@{match[2]}", text)
    return _PHONE_PATTERN.sub(rf"{MASK}\1", text)


# Most strings in a log line are field names and constants.
_redact_text_cached = lru_cache(maxsize=512)(_redact_text)


def _mask_url(match: re.Match[str]) -> str:
    scheme, host, path = match.groups()
    return scheme + host + (f"/{MASK}" if path.strip("/") else path)
