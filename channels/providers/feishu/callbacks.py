"""Verifies and parses Feishu's callbacks: URL verification, events, and legacy card actions."""

import hashlib
import json
import re
import time
from typing import Any

from pydantic import SecretStr

from ....core.delivery import Callback
from ....core.errors import InvalidRequest, Unauthorized
from ....core.signing import compare_constant_time
from ....core.templates import get_by_path
from ....core.validation import DAY_SECONDS
from ....text.links import format_plain_link
from ...base import Inbound, Received
from ...callback_auth import require_callback_secret
from ...callback_crypto import KEY_MISMATCH_MESSAGE, decrypt_feishu_callback
from ...interactions import build_click_callbacks, build_reply_callbacks, parse_callback_body
from ...provider_api import JsonObject, get_string

_MENTION = re.compile(r"@_user_\d+")


def read_callback(call: Inbound, token: SecretStr | None, encrypt_key: SecretStr | None) -> Received:
    """Authenticate `call` with the verification `token` or `encrypt_key`, and parse it.

    Raises `Unauthorized`, or `InvalidRequest` if an authentic reply is malformed.
    """
    require_callback_secret(token or encrypt_key, "verification_token or encrypt_key")
    try:
        body = parse_callback_body(call.body)
        if is_encrypted := "encrypt" in body:
            key = require_callback_secret(encrypt_key, "encrypt_key")
            body = parse_callback_body(decrypt_feishu_callback(key, get_string(body, "encrypt")))
    except InvalidRequest:
        raise Unauthorized(KEY_MISMATCH_MESSAGE) from None
    actual_token = get_string(body, "header.token") or get_string(body, "token")
    has_valid_token = bool(token and compare_constant_time(actual_token, token.get_secret_value()))
    if is_url_verification := body.get("type") == "url_verification":  # Feishu does not sign it
        is_authentic = has_valid_token if token else is_encrypted
    elif "header" not in body and "action" in body:  # a legacy card action
        is_authentic = _has_valid_signature(call, "sha1", token)
    else:
        is_authentic = _has_valid_signature(call, "sha256", encrypt_key) if encrypt_key else has_valid_token
    if not is_authentic:
        raise Unauthorized(KEY_MISMATCH_MESSAGE)
    if is_url_verification:
        return Received([], json.dumps({"challenge": get_string(body, "challenge")}).encode())
    return Received(_parse_event(body), b"{}")


def _has_valid_signature(call: Inbound, algorithm: str, secret: SecretStr | None) -> bool:
    # The timestamp's age is not checked, since Feishu retries for hours. A reply's own `create_time` is.
    if not secret:
        return False
    timestamp, nonce = (call.headers.get(f"x-lark-request-{name}", "") for name in ("timestamp", "nonce"))
    signed = (timestamp + nonce + secret.get_secret_value()).encode(errors="replace") + call.body
    return compare_constant_time(call.headers.get("x-lark-signature", ""), hashlib.new(algorithm, signed).hexdigest())


def _parse_event(body: JsonObject) -> list[Callback]:
    match get_string(body, "header.event_type"):
        case "im.message.receive_v1":
            return _parse_reply(get_by_path(body, "event.message"), get_string(body, "event.sender.sender_id.open_id"))
        case "card.action.trigger":
            paths = ("event.action.value.reach", "event.operator.open_id", "event.context.open_message_id")
        case _:
            paths = ("action.value.reach", "open_id", "open_message_id")
    value, user, message_id = (get_string(body, path) for path in paths)
    # Both formats yield the same event ID, since an app that subscribes to both gets each click twice.
    return build_click_callbacks(value, f"{message_id}:{user}:{value}", user, message_id)


def _parse_reply(message: object, user: str) -> list[Callback]:
    if get_string(message, "message_type") not in ("text", "post"):
        return []
    # Once its event ID has expired, a replayed reply could answer a newer message. Feishu retries for 8 hours.
    created_at_ms = get_string(message, "create_time")
    if created_at_ms.isdecimal() and float(created_at_ms) / 1000 < time.time() - DAY_SECONDS:
        raise Unauthorized("the message is more than a day old; check the clock")
    direct_reference = f"from:{get_string(message, 'chat_id')}" if get_string(message, "chat_type") == "p2p" else None
    text = _extract_text(parse_callback_body(get_string(message, "content").encode()))
    # In a group, a reply reaches the bot only if it starts by mentioning it.
    text = text if direct_reference else re.sub(rf"^\s*{_MENTION.pattern}", "", text)
    mentions = _coerce_list(get_by_path(message, "mentions"))
    names_by_key = {get_string(mention, "key"): "@" + get_string(mention, "name") for mention in mentions}
    text = _MENTION.sub(lambda match: names_by_key.get(match[0], match[0]), text).strip()
    reference = get_string(message, "parent_id") or direct_reference
    return build_reply_callbacks(text, get_string(message, "message_id"), user, reference)


def _coerce_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _extract_text(content: JsonObject) -> str:
    """Return the text of `content`. A message with a list, style or image has the type `post`: rows of elements."""
    rows = ["".join(map(_format_element, _coerce_list(row))) for row in _coerce_list(content.get("content"))]
    return get_string(content, "text") or "\n".join([get_string(content, "title"), *rows])


def _format_element(element: object) -> str:
    text, target = get_string(element, "text") or get_string(element, "user_id"), get_string(element, "href")
    return format_plain_link(text, target) if target else text
