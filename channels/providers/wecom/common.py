"""The error codes and the message format that WeCom's group robots and apps share."""

from ....core.delivery import Kind
from ....core.validation import MINUTE_SECONDS
from ....text.provider_dialects import WeComMarkdown
from ...chat import MessagePart
from ...provider_api import JsonObject, ProviderApi, create_path_reader

MAX_TEXT_BYTES = 2048
STALE_TOKEN_CODES = ("40014", "42001")

WECOM_API = ProviderApi(
    "wecom",
    create_path_reader("errcode"),
    create_path_reader("errmsg"),
    # 42014: the card's task ID is in use, possibly by an earlier attempt at this card.
    kinds_by_code={**dict.fromkeys(("-1", *STALE_TOKEN_CODES), Kind.RETRY), "42014": Kind.UNKNOWN},
    throttle_seconds_by_code={"45009": MINUTE_SECONDS, "45033": 1.0},
)


def build_message_body(part: MessagePart, text: str) -> JsonObject:
    """Return the request body for `text`, with the message type that matches the dialect of `part`."""
    message_type = "markdown" if isinstance(part.layout.dialect, WeComMarkdown) else "text"
    return {"msgtype": message_type, message_type: {"content": text}}
