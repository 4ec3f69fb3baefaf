import html
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from agent_reach.text.dialect import ZERO_WIDTH_SPACE, Dialect
from agent_reach.text.message import TextMessage
from agent_reach.text.provider_dialects import (
    DingTalkMarkdown,
    FeishuMarkdown,
    FeishuText,
    SlackMarkdown,
    TelegramHtml,
    WeComMarkdown,
    WeComText,
)
from agent_reach.text.split import (
    Layout,
    TextTooLongError,
    count_json_bytes,
    count_utf8_bytes,
    count_utf16_units,
    split_lines,
)

DIALECTS = [
    Dialect(),
    WeComText(),
    WeComMarkdown(),
    DingTalkMarkdown(),
    FeishuText(),
    FeishuMarkdown(),
    SlackMarkdown(),
    TelegramHtml(),
]
ATOMIC_FRAGMENTS = ["👨‍👩‍👧‍👦", "🇨🇳", "👍🏽", "e\u0301", "https://x.test/a_b"]
TEXT_FRAGMENTS = ["中文", "很长的一句话", "word", " ", "。", "\n", "\n\n", "&", "<", "<@all>"]
TEXT_FRAGMENTS += ["<!here>", "<at id=all>"]
MARKUP_FRAGMENTS = ["**粗体字**", "*斜*", "`代码`", "[链接](https://y.test/p)", "\n```py\n甲 = 1\n乙 = 2\n```\n"]
MARKUP_FRAGMENTS += ["\n- ", "\n> ", "\n# "]
texts = st.lists(
    st.sampled_from([*ATOMIC_FRAGMENTS[:4], f" {ATOMIC_FRAGMENTS[4]} ", *TEXT_FRAGMENTS, *MARKUP_FRAGMENTS]),
    min_size=20,
    max_size=120,
).map("".join)
layouts = st.builds(
    Layout,
    st.sampled_from(DIALECTS),
    st.integers(80, 300),
    st.sampled_from([count_utf8_bytes, count_utf16_units, count_json_bytes]),
)
property_settings = settings(max_examples=150, deadline=None, database=None)


def split_text(text, layout, format="markdown", max_parts=1000):
    return split_lines(TextMessage("", text, format).lines, layout, max_parts)


def render_text(dialect: Dialect, text, format="markdown"):
    return dialect.render_lines(TextMessage("", text, format).lines)


@seed(1)
@property_settings
@given(texts, layouts)
def test_parts_fit_limit_and_keep_text_in_order_and_atomic_fragments_intact(text, layout):
    parts, rendered = split_text(text, layout), render_text(layout.dialect, text)
    assert parts == split_text(text, layout)
    assert all(part.strip() and layout.is_within_limit(part) for part in parts)
    assert re.findall("[一-鿿]", "".join(parts)) == re.findall("[一-鿿]", text)
    for fragment in (*ATOMIC_FRAGMENTS, "https://y.test/p", "&amp;", "&lt;"):
        assert sum(part.count(fragment) for part in parts) == rendered.count(fragment)
    for part in parts:
        assert len(re.findall("^```", part, re.MULTILINE)) % 2 == 0
        if isinstance(layout.dialect, TelegramHtml):
            ElementTree.fromstring(f"<b>{part}</b>")


@seed(2)
@property_settings
@given(st.text(st.characters(blacklist_categories=["Cs"]), max_size=300), st.integers(8, 60))
def test_plain_text_loses_only_whitespace_at_part_boundaries(text, limit):
    parts = split_text(text, Layout(Dialect(), limit), "text")
    assert "".join("".join(parts).split()) == "".join(text.split())
    assert all(count_utf8_bytes(part) <= limit for part in parts)


@seed(3)
@property_settings
@given(
    st.lists(st.sampled_from([*"*_`[]()<>!#|-~\\\n :a1.@", "```", "http://a", "all", "at "]), max_size=60).map("".join)
)
def test_random_markup_is_never_empty_malformed_or_mention(text):
    message = TextMessage("", text + "x", "markdown")
    assert "x" in message.plain() and "x" in message.html()
    telegram_html = TelegramHtml().render_lines(message.lines)
    ElementTree.fromstring(f"<b>{telegram_html}</b>")
    for dialect, mention in ((WeComText(), "<@"), (FeishuMarkdown(), "<at "), (SlackMarkdown(), "<!")):
        assert all(mention not in part for part in split_lines(message.lines, Layout(dialect, 40), 100))


def test_split_prefers_paragraph_then_sentence_boundary():
    layout = Layout(Dialect(), 30)
    assert split_text("One two three four.\n\nFive.\nSix seven", layout) == ["One two three four.", "Five.\nSix seven"]
    assert split_text("One two three four. Five six seven", layout) == ["One two three four. ", "Five six seven"]


def test_fence_and_style_are_reopened_in_next_part():
    layout = Layout(WeComMarkdown(), 24)
    code = "```py\nif a:\n    b()\nif c:\n```"
    assert split_text(code, layout) == ["```py\nif a:\n    b()\n```", "```py\nif c:\n```"]
    assert split_text("**一二三四五六七八**", layout) == ["**一二三四五六**", "**七八**"]


def test_allowed_mention_is_not_split():
    assert split_text("字" * 5 + "<@zhangsan>", Layout(WeComText(True), 20)) == ["字" * 5, "<@zhangsan>"]


def test_link_longer_than_part_becomes_text():
    url = "https://x.test/" + "a" * 100
    parts = split_text(f"[see]({url})", Layout(TelegramHtml(), 40))
    assert html.unescape("".join(parts)) == f"see ({url})"


def test_exceeding_max_parts_raises():
    assert len(split_text("x" * 30, Layout(Dialect(), 10), max_parts=3)) == 3
    with pytest.raises(TextTooLongError):
        split_text("x" * 31, Layout(Dialect(), 10), max_parts=3)


@pytest.mark.parametrize(
    "dialect, expected",
    [
        (WeComMarkdown(), "# T\n\n**b** i `c<d` [l](https://x.test/a%28b%29?c&d) 2*3*4"),
        (DingTalkMarkdown(), "# T  \n  \n**b** *i* `c<d` [l](https://x.test/a%28b%29?c&d) 2\\*3\\*4"),
        (FeishuMarkdown(), "**T**\n\n**b** *i* c&#60;d [l](https://x.test/a%28b%29?c&d) 2&#42;3&#42;4"),
        (SlackMarkdown(), "*T*\n\n*b* _i_ `c&lt;d` <https://x.test/a%28b%29?c&amp;d|l> 2*3*4"),
        (
            TelegramHtml(),
            "<b>T</b>\n\n<b>b</b> <i>i</i> <code>c&lt;d</code> "
            '<a href="https://x.test/a%28b%29?c&amp;d">l</a> 2*3*4',
        ),
    ],
)
def test_each_dialect_renders_its_markup(dialect, expected):
    assert render_text(dialect, "# T\n**b** *i* `c<d` [l](https://x.test/a(b)?c&d) 2*3*4") == expected


@pytest.mark.parametrize("dialect", [WeComMarkdown(), DingTalkMarkdown(), FeishuMarkdown()])
def test_text_does_not_become_markup(dialect):
    text = render_text(dialect, "[a](javascript:x) <font color=red> \\![b](http://x.test)\n\\# c")
    assert not re.search(r"(?<!\\)\]\(java|<font|!\[|^#", text, re.MULTILINE)


def test_styled_spans_cannot_form_mention():
    assert "<@" not in render_text(WeComText(), "<**@zhangsan**>")


def test_slack_styles_work_between_chinese_characters():
    assert render_text(SlackMarkdown(), "很**重要**的") == f"很{ZERO_WIDTH_SPACE}*重要*{ZERO_WIDTH_SPACE}的"


@pytest.mark.parametrize("dialect", [WeComMarkdown(), DingTalkMarkdown(), FeishuMarkdown()])
def test_non_http_link_renders_as_plain_text(dialect):
    assert render_text(dialect, "[Ann](mailto:ann@x.test)") == "Ann (mailto:ann@x.test)"


def test_wecom_code_block_contains_no_active_markup():
    code = "```\n# note\n> f(**a, **b)\n```"
    text = render_text(WeComMarkdown(), code)
    assert text.replace(ZERO_WIDTH_SPACE, "") == code and not re.search(r"(?m)\*\*|^[#>]", text)
