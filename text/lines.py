"""A message as lines of styled spans. Any range of them can be rendered alone, which makes splitting safe."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from markdown_it.tree import SyntaxTreeNode

from .links import BARE_URL

_NEWLINE = re.compile(r"\r\n?|\n")


@dataclass(frozen=True)
class Span:
    """A run of text with uniform formatting, within one line."""

    text: str
    styles: tuple[str, ...] = ()  # any of strong, em and s, outermost first
    kind: str = "text"  # or code, link, or prefix: the marker and indentation of a list item or block quote
    target: str = ""  # the URL of a link


@dataclass(frozen=True, eq=False)
class CodeFence:
    """Identifies one code block: all of its lines share this object."""

    language: str


@dataclass
class TextLine:
    """One line of a message."""

    spans: list[Span] = field(default_factory=list)
    heading_level: int = 0  # 0 if the line is not a heading
    fence: CodeFence | None = None

    @property
    def text(self) -> str:
        """The line's characters, without formatting."""
        return "".join(span.text for span in self.spans)


def build_literal_lines(text: str, styles: tuple[str, ...] = ()) -> list[TextLine]:
    """Convert `text` to lines with `styles`. Bare URLs become links, and no other markup is parsed."""
    return [TextLine(_build_literal_spans(line, styles)) for line in _NEWLINE.split(text)]


def build_code_lines(code: str, language: str) -> list[TextLine]:
    """Convert `code` to the lines of one code block in `language`."""
    fence = CodeFence(language)
    return [TextLine([Span(line)], fence=fence) for line in _NEWLINE.split(code.removesuffix("\n"))]


def build_markdown_lines(parent: SyntaxTreeNode) -> list[TextLine]:
    """Convert the blocks under `parent` to lines. A blank line separates blocks, except in a tight list."""
    lines: list[TextLine] = []
    is_tight = any(node.hidden for node in parent.children)
    for node in parent.children:
        if lines and not is_tight:
            lines.append(TextLine())
        lines += _convert_block(node)
    return lines


def _build_literal_spans(text: str, styles: tuple[str, ...]) -> list[Span]:
    pieces = enumerate(BARE_URL.split(text))  # the URLs have the odd indexes
    return [Span(piece, (), "link", piece) if index % 2 else Span(piece, styles) for index, piece in pieces if piece]


def _convert_block(node: SyntaxTreeNode) -> list[TextLine]:
    match node.type:
        case "fence" | "code_block":
            return build_code_lines(node.content, node.info)
        case "hr":
            return [TextLine([Span("---")])]
        case "blockquote":
            return _add_prefixes(build_markdown_lines(node), "> ", "> ")
        case "bullet_list" | "ordered_list":
            return list(_convert_list(node))
        case "table":
            return [_convert_table_row(row) for section in node.children for row in section.children]
        case _:
            heading_level = int(node.tag[1]) if node.type == "heading" else 0
            return [TextLine(line.spans, heading_level) for line in _convert_inline(node, ())]


def _convert_list(node: SyntaxTreeNode) -> Iterator[TextLine]:
    number = int(node.attrs.get("start", 1)) - 1
    for item in node.children:
        number = int(item.attrs.get("value", number + 1))
        marker = f"{number}{item.markup} " if node.type == "ordered_list" else f"{item.markup} "
        yield from _add_prefixes(build_markdown_lines(item), marker.replace("*", "-"), " " * len(marker))


def _add_prefixes(lines: list[TextLine], first_prefix: str, continuation_prefix: str) -> list[TextLine]:
    """Prefix `lines`, except those of code blocks, which few chat dialects can nest."""
    if not lines or lines[0].fence:
        lines = [TextLine(), *lines]
    for index, line in enumerate(lines):
        if not line.fence and (line.spans or not index):
            line.spans.insert(0, Span(continuation_prefix if index else first_prefix, kind="prefix"))
    return lines


def _convert_table_row(row: SyntaxTreeNode) -> TextLine:
    spans: list[Span] = []
    for cell in row.children:
        spans.append(Span(" | ", kind="prefix"))
        for index, line in enumerate(_convert_inline(cell, ("strong",) if cell.type == "th" else ())):
            spans += [Span(" "), *line.spans] if index else line.spans
    return TextLine(spans[1:])


def _convert_inline(parent: SyntaxTreeNode, styles: tuple[str, ...]) -> list[TextLine]:
    lines = [TextLine()]
    for node in parent.children:
        if node.type in ("text", "softbreak", "hardbreak"):
            node_lines = build_literal_lines(node.content if node.type == "text" else "\n", styles)
        elif node.type == "code_inline":
            node_lines = [TextLine([Span(code, (), "code")] if code else []) for code in _NEWLINE.split(node.content)]
        elif node.type == "link" and node.attrs["href"]:
            label = " ".join(line.text for line in _convert_inline(node, ()))
            node_lines = [TextLine([Span(label, (), "link", str(node.attrs["href"]))])]
        else:
            is_new_style = node.type in ("strong", "em", "s") and node.type not in styles
            node_lines = _convert_inline(node, (*styles, node.type) if is_new_style else styles)
        lines[-1].spans += node_lines[0].spans
        lines += node_lines[1:]
    return lines
