"""The exception hierarchy. The gateway and the SDK carry an exception across HTTP as its `code` and `reason`."""

from typing import ClassVar


class ReachError(Exception):
    """The base class of every error that Agent-Reach raises."""

    code: ClassVar[str] = "error"
    http_status: ClassVar[int] = 500
    # Distinguishes a cause within one `code`, so that no caller has to match the text of a message.
    reason: ClassVar[str | None] = None


class ConfigError(ReachError):
    """The configuration is invalid."""

    code = "bad_config"


class InvalidRequest(ReachError):
    """The request is malformed. Nothing was accepted."""

    code = "invalid_request"
    http_status = 400


class TooLarge(InvalidRequest):
    """The input exceeds a size limit."""

    code = "too_large"
    http_status = 413


class Unauthorized(ReachError):
    """The key, signature or link is missing or invalid."""

    code = "unauthorized"
    http_status = 401


class Forbidden(ReachError):
    """The caller is authenticated, but lacks permission."""

    code = "forbidden"
    http_status = 403


class AgentKeyRequired(Forbidden):
    """An operator's key was used to submit a request, so no request can succeed with that key."""

    reason = "agent_key_required"


class NotFound(ReachError):
    """The resource does not exist, or belongs to another agent."""

    code = "not_found"
    http_status = 404


class Conflict(ReachError):
    """The call is not valid in the current state of the request or thread."""

    code = "conflict"
    http_status = 409


class Expired(ReachError):
    """The link was valid, but has expired."""

    code = "expired"
    http_status = 410


class KeyReused(ReachError):
    """The key belongs to a request with other content, or from another agent."""

    code = "key_reused"
    http_status = 422


class DuplicateItemKey(KeyReused):
    """One batch uses a key twice for different content."""

    reason = "duplicate_item_key"


class RateLimited(ReachError):
    """A quota or rate limit is exhausted."""

    code = "rate_limited"
    http_status = 429


class Unavailable(ReachError):
    """A server is unreachable. The call is safe to retry with the same key."""

    code = "unavailable"
    http_status = 503


# The request itself is the cause, so a retry cannot succeed.
PERMANENT_ERRORS = (InvalidRequest, KeyReused, Forbidden, Conflict, NotFound)


def create_error(code: str, message: str, reason: str | None = None) -> ReachError:
    """Return an exception with `message`, of the class for `code` and `reason`, or else the class for `code`."""
    classes = [ReachError]
    for cls in classes:
        classes.extend(cls.__subclasses__())
    matches = [cls for cls in classes if cls.code == code] or [ReachError]
    return next((cls for cls in matches if cls.reason == reason), matches[0])(message)
