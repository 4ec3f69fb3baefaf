import re
import subprocess

from agent_reach.channels.registry import parse_channel_settings
from agent_reach.core.config_file import load_config
from agent_reach.core.signing import new_secret
from agent_reach.devstack.services import CLI_COMMAND


def run_cli(working_directory, *args):
    return subprocess.run([*CLI_COMMAND, *args], cwd=working_directory, capture_output=True, text=True)


def test_init_writes_private_config_that_passes_check(tmp_path):
    assert run_cli(tmp_path, "init").returncode == 0
    assert (tmp_path / "reach.yaml").stat().st_mode & 0o077 == 0
    result = run_cli(tmp_path, "check", "--config", "reach.yaml")
    assert result.returncode == 0, result.stderr


def test_init_never_overwrites(tmp_path):
    (tmp_path / "reach.yaml").write_text("mine")
    result = run_cli(tmp_path, "init")
    assert result.returncode != 0
    assert "reach.yaml exists" in result.stderr
    assert "Traceback" not in result.stderr
    assert (tmp_path / "reach.yaml").read_text() == "mine"


def test_keys_are_unique_and_commented_examples_are_valid(tmp_path, monkeypatch):
    monkeypatch.setenv("BILLING_SECRET", new_secret())
    monkeypatch.setenv("SMTP_URL", "smtps://user:password@smtp.example.com")
    first_path, second_path = tmp_path / "first.yaml", tmp_path / "second.yaml"
    for path in (first_path, second_path):
        run_cli(tmp_path, "init", "--config", path).check_returncode()
    second_path.write_text(re.sub(r"^( *)# (?= *(- )?[a-z_]+:)", r"\1", second_path.read_text(), flags=re.MULTILINE))

    config = load_config(second_path)
    assert set(parse_channel_settings(config)) == {"inbox", "billing", "mail"}
    assert len(config.rules) == 1
    assert config.payload_keys != load_config(first_path).payload_keys
