"""Parses Markdown, and preserves as text whatever CommonMark would drop or mistake for markup."""

import re
from itertools import accumulate

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, table
from markdown_it.rules_block.table import escapedSplit, getLine
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from .links import BARE_URL, SAFE_SCHEMES
from .placeholders import expand_link_target, expand_placeholders

_MAX_NESTING_DEPTH = 40
_LANGUAGE = re.compile(r"[\w+#.-]{0,24}", re.ASCII)
_OPERAND = re.compile(r"[A-Za-z0-9)/]")
_PYTHON_NAME = re.compile(r"[a-z_]+")


class _MarkdownParser(MarkdownIt):
    """Accepts only links with a safe scheme, and does not normalize them."""

    def validateLink(self, url: str) -> bool:
        return expand_link_target(url).lower().startswith(SAFE_SCHEMES)

    def normalizeLink(self, url: str) -> str:
        return url

    def normalizeLinkText(self, link: str) -> str:
        return link


def _parse_table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Parse a table, and end it before a row that would be truncated to the header's width or mostly padded."""

    def count_cells(row: int) -> int:
        return len(escapedSplit(getLine(state, row).strip().strip("|")))

    is_table = table(state, start, end, True)
    if silent or not is_table:
        return is_table
    width = count_cells(start + 1)
    end_rows = (row for row in range(start + 2, end) if not width / 4 < count_cells(row) <= width or state.isEmpty(row))
    return table(state, start, next(end_rows, end), False)


def _parse_bare_url(state: StateInline, silent: bool) -> bool:
    """Consume a whole URL, so that `_` and `*` in it are not parsed as emphasis."""
    if silent or state.src[state.pos] != ":" or not state.pending.endswith(("http", "https")):
        return False
    if match := BARE_URL.match(state.src, state.pos - (5 if state.pending[-1] == "s" else 4), state.posMax):
        state.pending += state.src[state.pos : match.end()]
        state.pos = match.end()
    return bool(match)


_parser = _MarkdownParser("commonmark", {"html": False, "breaks": True, "maxNesting": _MAX_NESTING_DEPTH})
# Without "reference", a line such as `[ERROR]: disk_full` is text, not an unused link definition.
_parser.enable(["table", "strikethrough"]).disable("reference")
_parser.block.ruler.at("table", _parse_table, {"alt": ["paragraph"]})
_parser.inline.ruler.after("text", "bare_url", _parse_bare_url)


def parse_markdown(source: str) -> list[Token]:
    """Return the tokens of `source`, with placeholders expanded, or none if the parser would skip nested text."""
    tokens = _parser.parse(source)
    if any(map(_is_nested_too_deeply, (tokens, *(token.children or [] for token in tokens)))):
        return []
    first_number_by_level: dict[int, str] = {}
    for token in tokens:
        if token.type == "inline":
            token.children = _simplify_links(_remove_false_emphasis(token.children or []))
        elif token.type in ("fence", "code_block"):
            info = expand_placeholders(token.info).strip()
            token.content = expand_placeholders(token.content)
            token.info = info if token.content.strip() and _LANGUAGE.fullmatch(info) else ""
            if info != token.info:
                token.content = f"{info}\n{token.content}"
        elif token.type in ("ordered_list_open", "bullet_list_open"):
            first_number_by_level.pop(token.level + 1, None)
        elif token.type == "list_item_open" and token.info != first_number_by_level.setdefault(token.level, token.info):
            # "1. 1. 1." is renumbered; any other number is shown as it was written.
            token.attrs["value"] = int(token.info)
    return tokens


def render_html(tokens: list[Token]) -> str:
    """Render `tokens` from `parse_markdown` as an HTML fragment."""
    return str(_parser.renderer.render(tokens, _parser.options, {}))


def _is_nested_too_deeply(tokens: list[Token]) -> bool:
    return any(depth >= _MAX_NESTING_DEPTH - 1 for depth in accumulate(token.nesting for token in tokens))


def _create_text_token(content: str) -> Token:
    return Token("text", "", 0, content=content)


def _remove_false_emphasis(tokens: list[Token]) -> list[Token]:
    """Turn emphasis back into text where it is arithmetic (`2*3*4`) or an identifier (`__init__`)."""
    output: list[Token] = []
    is_literal_stack: list[bool] = []
    tokens = [token for token in tokens if token.type != "text" or token.content]
    for index, token in enumerate(tokens):
        if token.type in ("em_open", "strong_open"):
            previous_character = output[-1].content[-1:] if output and output[-1].type == "text" else ""
            content = tokens[index + 1].content
            is_name = token.markup == "__" and _PYTHON_NAME.fullmatch(content)
            is_literal_stack.append(bool(is_name or (_OPERAND.match(previous_character) and content[:1].isascii())))
            token = _create_text_token(token.markup) if is_literal_stack[-1] else token
        elif token.type in ("em_close", "strong_close") and is_literal_stack.pop():
            token = _create_text_token(token.markup)
        if token.type == "text" and output and output[-1].type == "text":
            output[-1].content += token.content
        else:
            output.append(token)
    return output


def _simplify_links(tokens: list[Token]) -> list[Token]:
    """Show link titles as text, and turn images into links: loading an image would reveal the reader to its host."""
    output: list[Token] = []
    open_link_titles: list[str] = []
    for token in tokens:
        target = expand_link_target(str(token.attrs.get("href") or token.attrs.get("src") or ""))
        title = f" ({expand_placeholders(str(token.attrs['title']))})" if token.attrs.get("title") else ""
        link_open = Token("link_open", "a", 1, attrs={"href": target})
        text = token.content = expand_placeholders(token.content)
        if token.type == "image" and (open_link_titles or not target):
            output.append(_create_text_token(f"{text} ({target}){title}" if target else text))
        elif token.type == "image":
            link_close = Token("link_close", "a", -1)
            output += [link_open, _create_text_token(text or target), link_close, _create_text_token(title)]
        elif token.type == "link_open":
            open_link_titles.append(title)
            output.append(link_open)
        elif token.type == "link_close":
            if output[-1].type == "link_open":
                output.append(_create_text_token(str(output[-1].attrs["href"])))
            output += [token, _create_text_token(open_link_titles.pop())]
        else:
            output.append(token)
    return output
