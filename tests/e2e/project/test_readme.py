import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

from agent_reach.devstack.ports import find_free_port
from agent_reach.devstack.services import DevProcess
from agent_reach.testing.waiting import wait_until

ROOT = Path(__file__).parents[3]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
APPROVAL_PROMPT_PATTERN = re.compile(
    r"^\[inbox\] (\S+) (?:(?!^\[inbox\]).)*?Approve or reject", re.MULTILINE | re.DOTALL
)


def extract_readme_commands():
    """Yield every command except `make` and `pip install`, which CI and test_package.py run."""
    for language, block in CODE_BLOCK_PATTERN.findall((ROOT / "README.md").read_text()):
        if language == "python":
            yield [sys.executable, "-c", block]
        elif language == "sh":
            lines = block.replace("\\\n", " ").splitlines()
            yield from (["bash", "-ec", line] for line in lines if not re.match(r"make|pip install|$", line))


def test_readme_commands_succeed_and_rerun_requests_no_new_approval(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for name in ("REACH_URL", "REACH_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    dev_command, *client_commands = extract_readme_commands()
    assert shlex.split(dev_command[-1], comments=True) == ["agent-reach", "dev"]
    approved_keys = []
    with DevProcess(["--port", str(find_free_port())], tmp_path / "dev.log") as dev:

        def run_and_approve(command):
            def approve_pending_and_check_exit():
                for key in APPROVAL_PROMPT_PATTERN.findall(dev.read_output())[len(approved_keys) :]:
                    subprocess.run(["agent-reach", "decide", key, "approve"], check=True)
                    approved_keys.append(key)
                return process.poll() is not None

            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
                try:
                    wait_until(approve_pending_and_check_exit, 90)
                finally:
                    process.kill()
                assert process.returncode == 0, command[-1]
                return process.stdout.read()

        outputs = list(map(run_and_approve, client_commands))
        assert "delivered" in outputs[0]
        assert run_and_approve(client_commands[-1]) == outputs[-1]
    assert len(approved_keys) == 1


def extract_anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK_PATTERN.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_relative_links_resolve():
    broken_links = []
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")):
        prose = re.sub(r"`[^`\n]*`", "", CODE_BLOCK_PATTERN.sub("", page.read_text()))
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose):
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and target.suffix == ".md" and anchor not in extract_anchors(target)):
                broken_links.append(f"{page.relative_to(ROOT)}: {link}")
    assert broken_links == []
