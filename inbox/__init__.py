"""The idempotent receiver: delivery is at least once, and an `Inbox` applies each delivery's effect once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .inbox import Inbox, Incoming
from .layered import LayeredStore
from .message import Message, Reply

if TYPE_CHECKING:
    from .redis import RedisStore
    from .sql import SqlStore

__all__ = ["Inbox", "Incoming", "LayeredStore", "Message", "RedisStore", "Reply", "SqlStore"]

# Imported lazily: SQLAlchemy is optional, and a small device does not use Redis.
_LAZY_MODULES_BY_NAME = {"RedisStore": ".redis", "SqlStore": ".sql"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES_BY_NAME[name], __name__), name)
