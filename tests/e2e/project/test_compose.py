"""These tests need no Docker engine: Compose only parses the file, and starts no container."""

import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from agent_reach.channels.registry import parse_channel_settings
from agent_reach.cli import main as cli
from agent_reach.core.config_file import load_config, parse_yaml
from agent_reach.core.errors import ConfigError
from agent_reach.core.validation import HOUR_SECONDS, parse_duration

ROOT = Path(__file__).parents[3]
WEBHOOK_URL = "https://hooks.example.com/in?a=1&b=2"


def run_compose_config(directory):
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    env = {"PATH": os.environ["PATH"], "HOME": str(Path.home())}
    return subprocess.run([*compose, "config"], cwd=directory, env=env, capture_output=True)


def run_new_env_script(directory):
    return subprocess.run([directory / "deploy/new-env.sh", WEBHOOK_URL], capture_output=True)


def copy_deployment_files(directory):
    shutil.copytree(ROOT / "deploy", directory / "deploy")
    shutil.copy(ROOT / "docker-compose.yml", directory)
    return directory


@pytest.fixture(scope="module")
def deployment_directory(tmp_path_factory):
    directory = copy_deployment_files(tmp_path_factory.mktemp("deployment"))
    run_new_env_script(directory).check_returncode()
    return directory


@pytest.fixture(scope="module")
def services(deployment_directory):
    result = run_compose_config(deployment_directory)
    assert result.returncode == 0, result.stderr.decode()
    return parse_yaml(result.stdout, "compose", ConfigError)["services"]


def test_compose_rejects_missing_secrets(tmp_path):
    result = run_compose_config(copy_deployment_files(tmp_path))
    assert result.returncode != 0
    assert b"run deploy/new-env.sh" in result.stderr


def test_env_file_is_private_and_never_overwritten(deployment_directory):
    original_env = (deployment_directory / ".env").read_text()
    assert run_new_env_script(deployment_directory).returncode == 1
    assert (deployment_directory / ".env").read_text() == original_env
    assert (deployment_directory / ".env").stat().st_mode & 0o077 == 0


def test_images_are_pinned(services):
    images = [service["image"] for service in services.values() if "build" not in service]
    images += re.findall(r"^FROM (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert len(images) == 6
    assert [image for image in images if not re.search(r":\d+\.\d+", image)] == []


def test_ports_are_published_on_loopback_only(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    hosts = [port.split(":")[0] if isinstance(port, str) else port.get("host_ip") for port in ports]
    assert hosts == ["127.0.0.1"] * 3


def test_retention_is_at_least_72_hours(services):
    assert parse_duration(services["temporal"]["environment"]["DEFAULT_NAMESPACE_RETENTION"]) >= 72 * HOUR_SECONDS


@pytest.mark.parametrize("name", ["worker", "gateway"])
def test_container_has_valid_command_and_config(services, name, monkeypatch):
    for variable, value in services[name]["environment"].items():
        monkeypatch.setenv(variable, value)
    config = load_config(ROOT / "deploy/reach.yaml")
    assert list(parse_channel_settings(config)) == ["hook"]
    assert config.channels["hook"]["url"] == WEBHOOK_URL
    assert services["temporal-ui"]["environment"]["TEMPORAL_CODEC_ENDPOINT"] == f"{config.public_url}/codec"

    command, *args = (arg.replace("/etc/agent-reach", str(ROOT / "deploy")) for arg in services[name]["command"])
    assert cli.get_command(None, command).make_context(command, args).params


def test_image_includes_every_package():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    expected_patterns = {f"!{package.split('.')[1]}" for package in packages if "." in package}
    assert expected_patterns <= set((ROOT / ".dockerignore").read_text().split())
