"""The dialect of each provider. Even a provider's plain-text messages have some markup, such as mentions."""

import html
import re

from .dialect import ZERO_WIDTH_SPACE, Dialect
from .lines import Span, TextLine
from .links import BARE_URL, encode_link_target, format_plain_link

_SOFT_HYPHEN = "\u00ad"
_MENTION_ALL_TRIGGER = r"(?<![A-Za-z0-9/])@(?=all\b|所有人)"
# An underscore inside a word, and an asterisk between spaces, start no emphasis.
_MARKDOWN_SYNTAX = r"[\\`\[\]]|(?<! )\*|\*(?! )|(?<![^\W_])_|_(?![^\W_])|~(?=~)|&(?=#?\w+;)"


class _EntityDialect(Dialect):
    """Escapes `&`, `<` and `>` as HTML entities."""

    def escape_verbatim(self, text: str) -> str:
        return html.escape(text, quote=False)


class _BacktickDialect(Dialect):
    """Delimits code with backticks."""

    def render_inline_code(self, code: str) -> str:
        return self.escape_text(code) if "`" in code else f"`{self.escape_verbatim(code)}`"

    def render_code_block(self, code: str, language: str) -> str:
        # These parsers support no longer fence, so three backticks inside the code must not close the block.
        code = re.sub("`(?=``)", "`" + ZERO_WIDTH_SPACE, self.escape_verbatim(code))
        return f"```{language}\n{code}\n```"


class _MarkdownDialect(_BacktickDialect):
    """The Markdown subset that WeCom, DingTalk and Feishu share."""

    style_delimiters = {"strong": ("**", "**"), "em": ("*", "*"), "s": ("~~", "~~")}
    has_headings = True

    def render_prompt_link(self, label: str, url: str) -> str:
        return self.render_link(label, url)

    def render_line(self, line: TextLine) -> str:
        if not (line.heading_level and self.has_headings):
            return super().render_line(line)
        prefix = [span for span in line.spans[:1] if span.kind == "prefix"]
        marker = Span("#" * line.heading_level + " ", kind="prefix")
        return self.render_spans([*prefix, marker, *line.spans[len(prefix) :]])

    def render_spans(self, spans: list[Span]) -> str:
        text, is_line_start = "", True
        for span in spans:
            piece = self.render_span(span)
            would_start_block = is_line_start and span.kind == "text" and re.match(r" *(#+ |>|=+$)", piece)
            would_form_image = span.kind == "link" and text.endswith("!")
            text += ZERO_WIDTH_SPACE + piece if would_start_block or would_form_image else piece
            is_line_start = is_line_start and span.kind == "prefix"
        return text

    def render_link(self, label: str, target: str) -> str:
        if not target.lower().startswith("http"):  # clients neither show nor follow any other scheme
            return self.escape_text(format_plain_link(label, target))
        return f"[{self.escape_text(label)}]({encode_link_target(target)})"


class WeComText(Dialect):
    """WeCom's `text` messages."""

    mention_pattern = r"<@[\w.@-]+>|@all\b"
    trigger_pattern = rf"<(?=@|(?i:/?font\b|a\s|/a>))|{_MENTION_ALL_TRIGGER}"


class WeComMarkdown(_MarkdownDialect, WeComText):
    """WeCom's `markdown` messages, which have no italics, escapes or code fences."""

    style_delimiters = {"strong": ("**", "**"), "s": ("~~", "~~")}

    def escape_verbatim(self, text: str) -> str:
        """Interrupt links in `text`, which WeCom parses even in code."""
        return re.sub(r"\](?=\(\w+:)", "]" + ZERO_WIDTH_SPACE, text)

    def escape_text(self, text: str) -> str:
        """Interrupt links, `**` and code fences in `text`."""
        return re.sub(r"\](?=\()|\*(?=\*)|`(?=``)", rf"\g<0>{ZERO_WIDTH_SPACE}", text)

    def render_code_block(self, code: str, language: str) -> str:
        """Interrupt `**`, and a `#` or `>` that starts a line: WeCom would remove them from `code`."""
        code = re.sub(r"(?m)(?<=\*)(?=\*)|^(?= *(?:#+ |>))", ZERO_WIDTH_SPACE, code)
        return super().render_code_block(code, language)

    def render_link(self, label: str, target: str) -> str:
        """Use full-width brackets in `label`, since an ASCII bracket would end it early."""
        return super().render_link(label.replace("[", "［").replace("]", "］"), target)


class DingTalkText(Dialect):
    """DingTalk's `text` messages."""

    mention_pattern = r"@all\b"
    trigger_pattern = _MENTION_ALL_TRIGGER


class DingTalkMarkdown(_MarkdownDialect, DingTalkText):
    """DingTalk's `markdown` messages."""

    newline = "  \n"

    def escape_text(self, text: str) -> str:
        """Escape the Markdown syntax in `text` with backslashes, and interrupt HTML tags."""
        return re.sub(r"<(?=[A-Za-z/!?]|$)", "<" + ZERO_WIDTH_SPACE, re.sub(_MARKDOWN_SYNTAX, r"\\\g<0>", text))


class FeishuText(Dialect):
    """Feishu's `text` messages."""

    mention_pattern = r"<at [^<>]*>[^<>]*</at>"
    trigger_pattern = r"<(?=(?i:at\b|/?[bius]>))|\](?=\()|\*(?=\*)"


class FeishuMarkdown(_MarkdownDialect, FeishuText):
    """The `markdown` element of a Feishu card."""

    has_headings = False
    trigger_pattern = r"<(?=(?i:at\b))"

    def escape_text(self, text: str) -> str:
        """Replace the Markdown syntax and `<` in `text` with numeric character references."""
        return re.sub(f"{_MARKDOWN_SYNTAX}|<", lambda match: f"&#{ord(match[0])};", text)

    def render_span(self, span: Span) -> str:
        """Render inline code that contains markup as text: some clients have no inline code, and would parse it."""
        if span.kind == "code" and self.escape_text(span.text) != span.text:
            span = Span(span.text, span.styles)
        return super().render_span(span)


class SlackText(_EntityDialect):
    """Slack's messages with `mrkdwn` off."""

    mention_pattern = r"<(?:[@#][A-Z0-9]+|!(?:here|channel|everyone|subteam\^[A-Z0-9]+))>"


class SlackMarkdown(_BacktickDialect, SlackText):
    """Slack's `mrkdwn`."""

    style_delimiters = {"strong": ("*", "*"), "em": ("_", "_"), "s": ("~", "~")}

    def render_spans(self, spans: list[Span]) -> str:
        """Add a word boundary around formatted `spans`: Slack requires one, and Chinese has no spaces."""
        text, was_delimited = "", False
        for span in spans:
            piece, is_delimited = self.render_span(span), bool(span.styles) or span.kind == "code"
            adjacent = text[-1:] if is_delimited else piece[:1] if was_delimited else ""
            text += ZERO_WIDTH_SPACE + piece if adjacent.isalnum() or not adjacent.isascii() else piece
            was_delimited = is_delimited
        return text

    def escape_text(self, text: str) -> str:
        """Insert a soft hyphen before each opening delimiter. Slack has no escapes, but ignores one inside a word."""
        opening_delimiter = r"(?<![A-Za-z0-9])([*_~`])(?=\S.{0,500}?\1)"
        return re.sub(opening_delimiter, _SOFT_HYPHEN + r"\1", self.escape_verbatim(text))

    def render_code_block(self, code: str, language: str) -> str:
        """Render `code` without `language`, which `mrkdwn` does not support."""
        return super().render_code_block(code, "")

    def render_link(self, label: str, target: str) -> str:
        """Render `<target|label>`, or `<target>` if both are equal."""
        url = self.escape_verbatim(encode_link_target(target))
        return f"<{url}>" if label == target else f"<{url}|{self.escape_verbatim(label)}>"


class TelegramHtml(_EntityDialect):
    """Telegram's `HTML` parse mode."""

    style_delimiters = {"strong": ("<b>", "</b>"), "em": ("<i>", "</i>"), "s": ("<s>", "</s>")}

    def escape_text(self, text: str) -> str:
        """Also interrupt `@name` unless `allow_mentions` is set: Telegram detects it outside code and links."""
        if not self.allow_mentions:
            text = re.sub(r"(?<![A-Za-z0-9])@(?=[A-Za-z]|$)", "@" + ZERO_WIDTH_SPACE, text)
        return self.escape_verbatim(text)

    def render_inline_code(self, code: str) -> str:
        """Render a `<code>` element."""
        return f"<code>{self.escape_verbatim(code)}</code>"

    def render_code_block(self, code: str, language: str) -> str:
        """Render a `<pre>` element, with a class for `language` if there is one."""
        if not language:
            return f"<pre>{self.escape_verbatim(code)}</pre>"
        return f'<pre><code class="language-{language}">{self.escape_verbatim(code)}</code></pre>'

    def render_link(self, label: str, target: str) -> str:
        """Render an `<a>` element. A `target` that is not HTTP becomes plain text, since Telegram would drop it."""
        if label == target or not target.lower().startswith("http"):
            return super().render_link(label, target)
        return f'<a href="{html.escape(encode_link_target(target))}">{self.escape_text(label)}</a>'


class TwimlSpeech(Dialect):
    """Text for TwiML's `<Say>`. No URL is read aloud."""

    style_delimiters = {"s": ("(struck out: ", ")")}

    def escape_verbatim(self, text: str) -> str:
        """Escape `text` for XML, and replace URLs and the characters that XML forbids."""
        text = re.sub("[\x00-\x08\x0b-\x1f\ufffe\uffff]", " ", text)
        return html.escape(BARE_URL.sub("(a link)", text), quote=False)

    def render_link(self, label: str, target: str) -> str:
        """Render only `label`."""
        return self.escape_verbatim(label)


class GenericText(Dialect):
    """Plain text for a service with unknown markup. It interrupts the mentions and links of common chat services."""

    mention_pattern = r"<[@!#][^<>\s]+>|@(?:all|everyone|here|channel|room)\b"
    trigger_pattern = r"<(?=[@!#]|at\b)|(?<![A-Za-z0-9/])@(?=(?:all|everyone|here|channel|room)\b)|\](?=\(\w+:)"
