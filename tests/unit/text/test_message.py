import json

import pytest

from agent_reach.core.delivery import Delivery, Envelope
from agent_reach.text.message import MessageFault, read_message


def build_message(text=None, template=None, **payload):
    payload = payload if text is None else {"text": text, **payload}
    return read_message(Delivery("d-1", Envelope("key-1", "bot", thread_id="chat-9"), payload), template)


def test_markdown_renders_as_plain_text_and_html():
    message = build_message("# Disk\n\n**Full** on `db1`, see [graph](https://x.test/g?a=1&b=2)", title="A\r\nB")
    assert message.title == "A B"
    assert message.plain() == "Disk\n\nFull on db1, see graph (https://x.test/g?a=1&b=2)"
    assert message.html() == (
        "<h1>Disk</h1>\n<p><strong>Full</strong> on <code>db1</code>, see "
        '<a href="https://x.test/g?a=1&amp;b=2">graph</a></p>\n'
    )


@pytest.mark.parametrize(
    "text",
    [
        "List<String> and <b>bold</b> <!-- note -->",
        "2*3*4 and 2**3**4",
        "edit __init__.py",
        "[ERROR]: disk_full",
        "https://x.test/_a_/b*c*d?x=1&copy;=2",
        "2019. first\n2023. second",
        "~~not~~ this",
        "[run](javascript:alert(1)) [doc](docs/a.md)",
        "- one\n  - two\n- three\n\n> quoted\n> twice",
        "#",
        pytest.param("*a " * 500 + "b" + " a*" * 500, id="deep emphasis"),
        ">" * 60 + " deep",
    ],
)
def test_plain_text_preserves_source(text):
    assert build_message(text).plain() == text


def test_tables_link_titles_images_and_fence_info_keep_their_text():
    text = '| a | b |\n|--|--|\n| 1 | [x](http://x.test "tip") |\n\n![cat](http://x.test/c)\n\n```a note\nb\n```'
    assert build_message(text).plain() == "a | b\n1 | x (http://x.test) (tip)\n\ncat (http://x.test/c)\n\na note\nb"
    assert "<table>" in build_message(text).html() and "<img" not in build_message(text).html()


def test_mismatched_table_row_and_empty_fence_info_are_preserved():
    assert build_message("a | b\n-- | --\n1 | 2\n3 | 4 | surplus").plain() == "a | b\n1 | 2\n\n3 | 4 | surplus"
    assert build_message("|a" * 50 + "|\n" + "|-" * 50 + "|\n" + "b\n" * 50).html().count("<td") == 0
    assert build_message("Run\n```deploy").plain() == "Run\n\ndeploy"


def test_repeated_list_number_is_incremented():
    assert build_message("1. a\n1. b\n1. c").plain() == "1. a\n2. b\n3. c"


@pytest.mark.parametrize(
    "text", ["<script>x</script>", "[a](JavaScript:x)", "<data:text/html,x>", "![a](file:///etc/x)"]
)
def test_html_and_unsafe_links_stay_text(text):
    assert "<" not in build_message(text).html().removeprefix("<p>").removesuffix("</p>\n")


def test_text_format_is_not_parsed():
    message = build_message("  a*b*c <i> &amp;\n# d", format="text")
    assert message.plain() == "  a*b*c <i> &amp;\n# d"
    assert "a*b*c &lt;i&gt; &amp;amp;<br># d" in message.html()


@pytest.mark.parametrize("payload", [{}, {"订单": [1, "<b>"]}, {"text": ""}, {"text": 0}, {"format": "pdf"}])
def test_payload_without_text_renders_as_json(payload):
    message = read_message(Delivery("d", Envelope("k", "bot"), payload))
    assert json.loads(message.plain()) == payload and "\\u" not in message.plain()
    assert "<b>" not in message.html()


def test_title_without_text_is_shown_once():
    assert [line.text for line in build_message(title="Done").get_lines_with_title()] == ["Done"]


def test_unknown_format_error_lists_valid_formats():
    with pytest.raises(MessageFault, match="markdown or text"):
        build_message("x", format="rtf")


def test_template_values_stay_literal_in_every_context():
    value = "` **x** [a](http://e.test) {{ 7*7 }}"
    message = build_message(v=value, template="**{{ payload.v }}** `{{ payload.v }}`\n```\n{{ payload.v }}\n```")
    assert message.plain() == f"{value} {value}\n\n{value}"
    assert message.html().count("<strong>") == 1 and "<a " not in message.html()


def test_template_builds_only_safe_links_from_values():
    template = "[a](https://x.test/{{ payload.id }}) [b]({{ payload.url }})"
    message = build_message(id="1/../2?x", url="https://y.test/?q=1", template=template)
    assert message.plain() == "a (https://x.test/1%2F..%2F2%3Fx) b (https://y.test/?q=1)"
    assert build_message(id=1, url="javascript:x", template=template).html().count("<a ") == 1


def test_template_body_inserts_message():
    assert build_message("**hi**", "{{ thread_id }}: {{ body }}").html() == "<p>chat-9: <strong>hi</strong></p>\n"
    assert build_message("**hi**", "{{ body }}", format="text").plain() == "**hi**"


@pytest.mark.parametrize("template", ["{{ payload.absent }}", "{{ title.__class__.__mro__ }}", "{{ title }}"])
def test_failing_or_empty_template_raises_message_fault(template):
    with pytest.raises(MessageFault, match="template"):
        build_message("x", template)
