"""Renders lines in one provider's markup. The base class renders plain text."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby

from .lines import Span, TextLine
from .links import format_plain_link

# Where a provider has no escapes, this interrupts a markup sequence without changing its appearance.
ZERO_WIDTH_SPACE = "\u200b"
_NEVER_MATCHES = "(?!)"


@dataclass(frozen=True)
class Dialect:
    """Plain text. A subclass overrides the patterns and methods in which its provider's markup differs."""

    allow_mentions: bool = False

    # Without its delimiters, struck-through text would mean the opposite, so even plain text keeps them.
    style_delimiters = {"s": ("~~", "~~")}
    newline = "\n"
    mention_pattern = _NEVER_MATCHES  # what `allow_mentions` leaves unescaped
    trigger_pattern = _NEVER_MATCHES  # what the provider would interpret, even in code

    def render_lines(self, lines: Iterable[TextLine]) -> str:
        """Render `lines` as one text, with a zero-width space after each trigger that is not an allowed mention."""
        text = "\n".join(
            self.render_code_block("\n".join(line.text for line in block), fence.language)
            if fence
            else self.newline.join(map(self.render_line, block))
            for fence, block in groupby(lines, lambda line: line.fence)
        )
        # This applies to the whole text, since several spans can form a trigger.
        allowed_pattern = self.mention_pattern if self.allow_mentions else _NEVER_MATCHES
        pattern = f"(?P<allowed>{allowed_pattern})|{self.trigger_pattern}"
        return re.sub(pattern, lambda match: match["allowed"] or match[0] + ZERO_WIDTH_SPACE, text)

    def render_prompt_link(self, label: str, url: str) -> str:
        """Render the line that links to `url`, the page where a person responds to a prompt."""
        return f"{label}: {self.render_link(url, url)}"

    def render_line(self, line: TextLine) -> str:
        """Render a `line` outside a code block. A heading is bold."""
        spans = line.spans
        if line.heading_level:
            spans = [replace(span, styles=tuple(dict.fromkeys(("strong", *span.styles)))) for span in spans]
        return self.render_spans(spans)

    def render_spans(self, spans: list[Span]) -> str:
        """Render and concatenate the `spans` of one line."""
        return "".join(map(self.render_span, spans))

    def render_span(self, span: Span) -> str:
        """Render `span` according to its kind and styles."""
        if span.kind == "prefix":
            return self.escape_verbatim(span.text)
        if span.kind == "code":
            return self.render_inline_code(span.text)
        if span.kind == "link":
            return self.render_link(span.text, span.target)
        if not (span.text.strip() and span.styles):
            return self._escape_except_mentions(span.text)
        # Most dialects ignore a delimiter that has a space on its inner side.
        leading_space, text, trailing_space = span.text.partition(span.text.strip())
        text = self._escape_except_mentions(text)
        for style in reversed(span.styles):
            opening, closing = self.style_delimiters.get(style, ("", ""))
            text = opening + text + closing
        return leading_space + text + trailing_space

    def _escape_except_mentions(self, text: str) -> str:
        pieces = re.split(f"({self.mention_pattern})", text) if self.allow_mentions else [text]
        return "".join(piece if index % 2 else self.escape_text(piece) for index, piece in enumerate(pieces))

    def escape_verbatim(self, text: str) -> str:
        """Escape `text` for use in code, where styles do not apply."""
        return text

    def escape_text(self, text: str) -> str:
        """Escape `text` for use outside code, so that none of it is interpreted as markup."""
        return self.escape_verbatim(text)

    def render_inline_code(self, code: str) -> str:
        """Render `code` within a line."""
        return self.escape_verbatim(code)

    def render_code_block(self, code: str, language: str) -> str:
        """Render `code` as a block. `language` may be empty."""
        return self.escape_verbatim(code)

    def render_link(self, label: str, target: str) -> str:
        """Render a link to `target` with the text `label`."""
        return self.escape_verbatim(format_plain_link(label, target))
