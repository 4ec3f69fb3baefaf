"""A long Markdown message, and an assertion that it arrived intact."""

import re

EMOJI = "👨‍👩‍👧‍👦🇨🇳👍🏽"


def build_report():
    """Return 20 KB of Markdown, and the fragments of it that must each arrive unsplit, in order."""
    text, fragments = "", []
    for section in range(14):
        sentences = [f"第{section}节第{i}句说明磁盘与网络的状况" for i in range(16)]
        code = [f"total{section}x{i} = add(甲, {i})" for i in range(12 if section != 7 else 220)]
        url = f"https://x.test/报告/{section}/a_b?page={section}"
        text += f"## 第{section}章\n\n{'。'.join(sentences)}{EMOJI}，"
        text += f"见[文档{section}号]({url})，**重点{section}号**。\n\n"
        text += "```python\n" + "\n".join(code) + f"\n```\n\n- 条目{section}号\n\n"
        fragments += [f"第{section}章", *sentences, EMOJI, url, f"重点{section}号", *code, f"条目{section}号"]
    assert len(text.encode()) > 20_000
    return text, fragments


REPORT, REPORT_FRAGMENTS = build_report()


def assert_report_intact(texts):
    assert re.findall("|".join(map(re.escape, REPORT_FRAGMENTS)), "\0".join(texts)) == REPORT_FRAGMENTS
