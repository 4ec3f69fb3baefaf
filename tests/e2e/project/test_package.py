import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import agent_reach
from agent_reach.devstack.ports import find_free_port
from agent_reach.devstack.process import Process
from agent_reach.devstack.services import DevProcess

ROOT = Path(__file__).parents[3]
SERVER_MODULES = {"temporalio", "fastapi", "redis", "jinja2", "langchain", "confluent_kafka", "opentelemetry"}
SLOW_IMPORT_MODULES = {*SERVER_MODULES, "pydantic", "aiohttp", "httpx", "asyncio"}


def run_command(*command, cwd=None):
    env = {name: value for name, value in os.environ.items() if not name.startswith("REACH_")}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_public_exports_match_expected_names():
    error_names = "ConfigError Conflict Forbidden InvalidRequest KeyReused NotApproved NotFound RateLimited"
    error_names += " ReachError Unauthorized Unavailable"
    other_names = "AsyncReach AsyncSent Event Reach RequestView Response Sent Status"
    other_names += " AsyncSentMany Item ItemPage SentMany"
    assert sorted(agent_reach.__all__) == sorted(f"{error_names} {other_names}".split())
    assert all(issubclass(getattr(agent_reach, name), agent_reach.ReachError) for name in error_names.split())
    assert [getattr(agent_reach, name).__name__ for name in other_names.split()] == other_names.split()


@pytest.mark.parametrize(
    ("code", "forbidden_modules"),
    [
        ("import agent_reach", SLOW_IMPORT_MODULES),
        ("import agent_reach; agent_reach.Reach(api_key='k')", {*SERVER_MODULES, "pydantic", "tenacity"}),
        ("from agent_reach.cli import main; main(['--help'], standalone_mode=False)", SLOW_IMPORT_MODULES),
    ],
)
def test_client_imports_only_required_modules(code, forbidden_modules):
    output = run_command(sys.executable, "-P", "-c", f"{code}; import sys; print(*sys.modules)")
    loaded_modules = output.splitlines()[-1]
    assert forbidden_modules & set(loaded_modules.split()) == set()


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the working tree in a new git repository, so that building leaves no files in the original."""
    directory = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT, directory, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
    run_command("git", "init", "-q", cwd=directory)
    run_command("git", "add", "-A", cwd=directory)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    run_command("git", *identity, "commit", "-qm", "Test", cwd=directory)
    return directory


class InstalledDevProcess(Process):
    ready_message = DevProcess.ready_message


@pytest.mark.parametrize("install_source", ["wheel", "git"])
def test_installed_package_coexists_with_user_modules(checkout, tmp_path, monkeypatch, install_source):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    venv_directory = tmp_path / "venv"
    venv.create(venv_directory)
    python, command = venv_directory / "bin/python", venv_directory / "bin/agent-reach"
    # Reuses this environment's dependencies. A directory listed in a .pth file does not add its editable installs.
    site_packages = next(venv_directory.glob("lib/*/site-packages"))
    (site_packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    requirement = f"git+{checkout.as_uri()}"
    if install_source == "wheel":
        run_command(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, checkout)
        [requirement] = tmp_path.glob("*.whl")
    run_command(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", "--no-compile", requirement)

    package_directory = site_packages / "agent_reach"
    package_names = {path.parent.name for path in checkout.glob("*/__init__.py")} - {"tests"}
    source_files = {path for name in package_names for path in (checkout / name).rglob("*") if path.is_file()}
    assert [path for path in source_files if not (package_directory / path.relative_to(checkout)).exists()] == []
    assert (package_directory / "py.typed").exists()

    for name in ("workflows", "starter", "worker"):
        Path(f"{name}.py").write_text("MINE = True\n")
    Path("agent.py").write_text(
        "import starter, workflows, agent_reach\n"
        "reach = agent_reach.Reach.temporal('.agent-reach/reach.yaml', agent_id='my-agent')\n"
        "print(starter.MINE, workflows.MINE, agent_reach.__file__, reach.send('Hi').wait(60).status)\n"
    )
    with InstalledDevProcess("dev", [str(command), "dev", "--port", str(find_free_port())], tmp_path / "dev.log"):
        assert run_command(python, "agent.py") == f"True True {package_directory / '__init__.py'} delivered\n"
