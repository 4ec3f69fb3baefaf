"""Agent-Reach: the delivery layer for AI agents."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .core.errors import (
        ConfigError,
        Conflict,
        Forbidden,
        InvalidRequest,
        KeyReused,
        NotFound,
        RateLimited,
        ReachError,
        Unauthorized,
        Unavailable,
    )
    from .core.status import Status
    from .core.threads import Event
    from .core.views import Item, ItemPage, RequestView
    from .starter.approval_gate import NotApproved
    from .starter.client import AsyncReach, AsyncSent, AsyncSentMany, Response
    from .starter.sync_client import Reach, Sent, SentMany

__all__ = [
    "AsyncReach",
    "AsyncSent",
    "AsyncSentMany",
    "ConfigError",
    "Conflict",
    "Event",
    "Forbidden",
    "InvalidRequest",
    "Item",
    "ItemPage",
    "KeyReused",
    "NotApproved",
    "NotFound",
    "RateLimited",
    "Reach",
    "ReachError",
    "RequestView",
    "Response",
    "Sent",
    "SentMany",
    "Status",
    "Unauthorized",
    "Unavailable",
]

# Searched in this order, cheapest import first.
_EXPORTING_MODULES = (
    "core.errors",
    "core.status",
    "core.views",
    "core.threads",
    "starter.client",
    "starter.approval_gate",
    "starter.sync_client",
)


def __getattr__(name: str) -> Any:
    """Import the export `name` on first use, so that the CLI and the workflow sandbox do not load the SDK."""
    for module_name in _EXPORTING_MODULES if name in __all__ else ():
        if hasattr(module := import_module(f".{module_name}", __name__), name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
