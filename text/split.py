"""Splits a long message into parts within a provider's size limit. The same input always yields the same parts.

The lines are split before rendering, and each part is rendered alone. So every part closes and reopens its own
styles and code fences, and no escape sequence can be split.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, chain

import regex

from .dialect import Dialect
from .lines import Span, TextLine
from .links import format_plain_link

# In order of preference: the end of a paragraph, a line, a sentence, and a word or clause.
_BOUNDARIES = [re.compile(pattern) for pattern in (r"\n\n", r"\n", r"[.!?] |[。！？；]", r"[ \t，、]")]
_MENTION_OR_ENTITY = re.compile(r"<[@!#][^<>\s]{1,80}>|<at [^<>\n]{1,80}>[^<>\n]{0,80}</at>|&#?\w{1,12};")
_GRAPHEME = regex.compile(r"\X")  # a flag or a family emoji is one grapheme cluster


class TextTooLongError(ValueError):
    """The message needs more parts than are allowed."""


def count_utf8_bytes(text: str) -> int:
    """Return the size of `text` in UTF-8."""
    return len(text.encode())


def count_utf16_units(text: str) -> int:
    """Return the size of `text` in UTF-16 code units. Most emoji take two."""
    return len(text.encode("utf-16-le")) // 2


def count_json_bytes(text: str) -> int:
    """Return the size of `text` as a JSON string, in which a line break or quote takes two bytes."""
    return count_utf8_bytes(json.dumps(text, ensure_ascii=False))


@dataclass(frozen=True)
class Layout:
    """The markup and the size limit of one provider message."""

    dialect: Dialect
    max_size: int  # in the unit of `measure_size`
    measure_size: Callable[[str], int] = count_utf8_bytes

    def is_within_limit(self, text: str) -> bool:
        """Return whether the rendered `text` fits in one message."""
        return self.measure_size(text) <= self.max_size


class _Document:
    """Lines, addressed by character offsets into their joined `text`."""

    def __init__(self, lines: list[TextLine]) -> None:
        self.text = "\n".join(line.text for line in lines)
        self._lines = lines
        self._line_offsets = list(accumulate((len(line.text) + 1 for line in lines), initial=0))
        self._span_offsets = [
            list(accumulate((len(span.text) for span in line.spans), initial=offset))
            for line, offset in zip(lines, self._line_offsets, strict=False)
        ]

    def slice_lines(self, start: int, end: int) -> list[TextLine]:
        """Return the lines from offset `start` to `end`, without leading and trailing blank ones."""
        lines: list[TextLine] = []
        for row in range(bisect_right(self._line_offsets, start) - 1, bisect_right(self._line_offsets, end - 1)):
            line, offsets = self._lines[row], self._span_offsets[row]
            if start > offsets[0] or end < offsets[-1]:
                indexes = range(max(bisect_right(offsets, start) - 1, 0), bisect_right(offsets[:-1], end - 1))
                spans = [_slice_span(line.spans[i], start - offsets[i], end - offsets[i]) for i in indexes]
                line = replace(line, spans=spans)
            if lines or line.fence or line.text.strip():
                lines.append(line)
        while lines and not (lines[-1].fence or lines[-1].text.strip()):
            lines.pop()
        return lines

    def is_inside_atomic_span(self, offset: int) -> bool:
        """Return whether `offset` is inside a link or inline code, or between a list marker and its item."""
        row = bisect_right(self._line_offsets, offset) - 1
        spans, offsets = self._lines[row].spans, self._span_offsets[row]
        index = bisect_right(offsets, offset - 1) - 1
        if index < 0 or offset == offsets[-1]:
            return False
        return spans[index].kind == "prefix" or (spans[index].kind != "text" and offset < offsets[index + 1])


def _slice_span(span: Span, start: int, end: int) -> Span:
    return replace(span, text=span.text[max(start, 0) : end])


def split_lines(lines: list[TextLine], layout: Layout, max_parts: int) -> list[str]:
    """Render `lines` as at most `max_parts` texts that each fit `layout`. Raises `TextTooLongError`."""
    lines = [replace(line, spans=[_unlink_if_oversized(span, line, layout) for span in line.spans]) for line in lines]
    document = _Document(lines)
    parts: list[str] = []
    start = 0
    while start < len(document.text):
        end = _find_part_end(document, start, layout)
        if document.text[start:end].strip():
            if len(parts) == max_parts:
                raise TextTooLongError
            parts.append(layout.dialect.render_lines(document.slice_lines(start, end)))
        start = end
    return parts


def _unlink_if_oversized(span: Span, line: TextLine, layout: Layout) -> Span:
    """Convert a link that is larger than a part to text, which can be split."""
    if span.kind != "link" or layout.is_within_limit(layout.dialect.render_lines([replace(line, spans=[span])])):
        return span
    return Span(format_plain_link(span.text, span.target))


def _find_part_end(document: _Document, start: int, layout: Layout) -> int:
    def can_end_at(end: int) -> bool:
        return layout.is_within_limit(layout.dialect.render_lines(document.slice_lines(start, end)))

    max_end = min(len(document.text), start + layout.max_size)
    if max_end == len(document.text) and can_end_at(max_end):
        return max_end
    max_end = start + bisect_right(range(start + 1, max_end + 1), False, key=lambda end: not can_end_at(end))
    window = document.text[start : max_end + 200]
    grapheme_ends = [start + match.end() for match in _GRAPHEME.finditer(window)]
    safe_ends = set(grapheme_ends).difference(
        *(range(start + match.start() + 1, start + match.end()) for match in _MENTION_OR_ENTITY.finditer(window))
    )
    # A preferred boundary may shorten the part by at most half.
    min_length = (max_end - start) // 2
    boundary_ends = [[start + match.end() for match in pattern.finditer(window, min_length)] for pattern in _BOUNDARIES]
    candidates = (end for ends in (*boundary_ends, grapheme_ends) for end in reversed(ends))
    preferred_ends = (end for end in candidates if end in safe_ends and not document.is_inside_atomic_span(end))
    # The other ends apply if one piece of inline code, or even one grapheme, is larger than a part.
    for end in chain(preferred_ends, reversed(grapheme_ends), range(max_end, start, -1)):
        if end <= max_end and can_end_at(end):
            return end
    raise TextTooLongError
