"""Reads the human-readable message from a delivery's payload."""

import html
import json
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode

from ..core.delivery import Delivery
from ..core.templates import TemplateError, render_template
from .dialect import Dialect
from .lines import TextLine, build_code_lines, build_literal_lines, build_markdown_lines
from .markdown import parse_markdown, render_html
from .placeholders import MarkdownSource, encode_placeholder, expand_placeholders

_FORMATS_BY_NAME = {"markdown": "markdown", "text": "text", "plain": "text"}


class MessageFault(ValueError):
    """The payload, or the template applied to it, yields no message. A retry cannot succeed."""


@dataclass(frozen=True)
class TextMessage:
    """A title and a body. The body is never empty."""

    title: str  # one line, or empty
    source: str  # the body, unparsed
    format: str  # markdown, text or json
    shows_title: bool = True  # False if the body is the title, or a template positions it

    def plain(self) -> str:
        """Render the body as plain text."""
        return Dialect().render_lines(self.lines)

    def html(self) -> str:
        """Render the body as an HTML fragment that contains no script, image or unsafe link."""
        if self._markdown:
            return render_html(self._markdown[0])
        text = html.escape(self.plain())
        if self.format == "json":
            return f"<pre><code>{text}</code></pre>\n"
        return '<p style="white-space: pre-wrap">' + text.replace("\n", "<br>") + "</p>\n"

    @property
    def length(self) -> int:
        """The number of characters as written, counted without parsing."""
        return len(self.title) * self.shows_title + len(expand_placeholders(self.source))

    @property
    def lines(self) -> list[TextLine]:
        """The lines of the body."""
        if self._markdown:
            return self._markdown[1]
        if self.format == "json":
            return build_code_lines(self.source, "json")
        return build_literal_lines(expand_placeholders(self.source))

    def get_lines_with_title(self) -> list[TextLine]:
        """Return the title in bold and then the body, for a channel that has no subject line."""
        if not (self.title and self.shows_title):
            return self.lines
        return [*build_literal_lines(self.title, ("strong",)), TextLine(), *self.lines]

    @cached_property
    def _markdown(self) -> tuple[list[Token], list[TextLine]] | None:
        tokens = parse_markdown(self.source) if self.format == "markdown" else []
        lines = build_markdown_lines(SyntaxTreeNode(tokens))
        # Text that is only markup, such as a lone "#", is shown as it was written.
        return (tokens, lines) if any(line.text.strip() for line in lines) else None


def read_message(delivery: Delivery, template: str | None = None) -> TextMessage:
    """Return the message in the payload of `delivery`, with `template` applied. Raises `MessageFault`.

    `template` is Markdown. `{{ body }}` inserts the message with its markup; every other value stays literal text.
    """
    message = _parse_payload(delivery.payload)
    if template is None:
        return message
    body = MarkdownSource(message.source) if message.format == "markdown" else message.source
    values = {**asdict(delivery.envelope), "payload": delivery.payload, "title": message.title, "body": body}
    try:
        source = render_template(template, values, encode_placeholder)
    except TemplateError as error:
        raise MessageFault(str(error)) from None
    if not expand_placeholders(source).strip():
        raise MessageFault("the template rendered an empty message; make it handle this payload")
    return TextMessage(message.title, source, "markdown", shows_title=False)


def _parse_payload(payload: dict[str, Any]) -> TextMessage:
    title, text = payload.get("title"), payload.get("text")
    title = "" if title is None else " ".join((title if isinstance(title, str) else _format_json(title)).split())
    if isinstance(text, str) and text.strip():
        if not (text_format := _FORMATS_BY_NAME.get(str(payload.get("format") or "markdown").lower())):
            raise MessageFault("payload.format: must be markdown or text")
        return TextMessage(title, text, text_format)
    other_fields = {key: value for key, value in payload.items() if key != "title"}
    if title and all(value in (None, "") for key, value in other_fields.items() if key != "format"):
        return TextMessage(title, title, "text", shows_title=False)
    return TextMessage(title, _format_json(other_fields), "json")


def _format_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2)
