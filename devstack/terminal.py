"""The terminal output of `agent-reach dev`: captured messages, and the warnings of its child processes."""

import json
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_MAX_BODY_LENGTH = 4000
# Control characters are escaped, so that a message cannot inject terminal escape sequences.
_CONTROL_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}
_LINK_LABELS_BY_PROMPT_TYPE = {"approval": "Approve or reject", "answer": "Answer", "ack": "Acknowledge"}


class JsonLinesTail:
    """Follows the JSON Lines file at `path`, starting from its current end."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = self._read_size_bytes()

    def read_new_records(self) -> Iterator[dict[str, Any]]:
        """Yield each JSON object on a complete line added since the last call. A truncated file is read from 0."""
        size_bytes = self._read_size_bytes()
        if size_bytes < self._offset:
            self._offset = 0
        if size_bytes == self._offset:
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                with suppress(ValueError):
                    if isinstance(record := json.loads(line), dict):
                        yield record

    def _read_size_bytes(self) -> int:
        return self._path.stat().st_size if self._path.is_file() else 0


def format_captured_message(record: dict[str, Any]) -> str:
    """Return the terminal text for `record`, a line of a capture channel's file."""
    recipients = f" to {', '.join(record['to'])}" if record["to"] else ""
    heading = f"[{record['channel']}] {record['envelope_id']} from {record['agent_id']}{recipients}"
    body = "\n".join(filter(None, (record["title"], record["text"])))
    if len(body) > _MAX_BODY_LENGTH:
        body = body[:_MAX_BODY_LENGTH] + "... (the inbox file has the rest)"
    # The prefix marks the agent's text, so that it cannot imitate this command's own output, especially the link.
    lines = [heading.replace("\n", " "), textwrap.indent(body, "  | ", lambda _: True)]
    if prompt := record["prompt"]:
        lines.append(f"  {_LINK_LABELS_BY_PROMPT_TYPE[prompt['type']]}: {prompt['link']}")
    return "\n".join(lines).translate(_CONTROL_ESCAPES) + "\n"


def format_log_warning(service_name: str, record: dict[str, Any]) -> str | None:
    """Return the terminal text for the log `record` of `service_name`, or None if its level is below warning."""
    if record.get("level") not in ("warning", "error", "critical"):
        return None
    details = (f"{name}={value}" for name, value in record.items() if name not in ("time", "level", "logger"))
    return f"[{service_name}] {record['level']}: {' '.join(details)}".translate(_CONTROL_ESCAPES)
