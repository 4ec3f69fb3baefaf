"""Structured logs: one JSON object per line. Every line is redacted, including those of other libraries."""

import json
import logging
import os
import sys
import traceback
from datetime import UTC, datetime
from typing import Any

from ..security.redaction import redact

_logger = logging.getLogger("agent_reach")


def log_event(event: str, *, level: int = logging.INFO, **fields: Any) -> None:
    """Log `event` at `level`, with `fields` redacted."""
    if _logger.isEnabledFor(level):
        # Redacting here, and not in the formatter, also covers a host application's own log handlers.
        redacted = redact(fields)
        _logger.log(level, "%s %s", event, redacted, extra={"reach_event": event, "reach_fields": redacted})


def log_warning(event: str, **fields: Any) -> None:
    """Log `event` as a warning, with `fields` redacted."""
    log_event(event, level=logging.WARNING, **fields)


def log_exception(event: str, **fields: Any) -> None:
    """Log `event` with the current exception's type and stack, but not its message, which can quote a payload."""
    log_event(event, level=logging.ERROR, **fields, **_get_error_location(sys.exc_info()[1]))


def _get_error_location(error: BaseException | None) -> dict[str, Any]:
    frames = traceback.extract_tb(error.__traceback__ if error else None)[-8:]
    return {"error": type(error).__name__, "stack": [f"{frame.filename}:{frame.lineno}" for frame in frames]}


class JsonFormatter(logging.Formatter):
    """Formats the records of every logger as JSON."""

    def format(self, record: logging.LogRecord) -> str:
        """Return `record` as one line of JSON."""
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "event": getattr(record, "reach_event", None) or redact(record.getMessage()),
            **getattr(record, "reach_fields", {}),
        }
        if record.exc_info:
            entry |= _get_error_location(record.exc_info[1])
        return json.dumps(entry, ensure_ascii=False)


def setup_logging() -> None:
    """Send all logs to stderr as JSON: Agent-Reach's from `REACH_LOG_LEVEL` up, and other libraries' warnings."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    _logger.setLevel(os.environ.get("REACH_LOG_LEVEL", "INFO").upper())
