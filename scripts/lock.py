"""Writes the lock files from pyproject.toml, with pip's own resolver."""

import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def write_lock_file(file_name, requirement, *pip_options):
    command = [sys.executable, "-P", "-m", "pip", "install", "--dry-run", "--ignore-installed", "--quiet"]
    report = subprocess.check_output([*command, "--report", "-", *pip_options, "--editable", requirement], cwd=ROOT)
    versions = {
        re.sub(r"[-_.]+", "-", distribution["metadata"]["name"]).lower(): distribution["metadata"]["version"]
        for distribution in json.loads(report)["install"]
    }
    del versions["agent-reach"]
    pins = "".join(f"{package}=={version}\n" for package, version in sorted(versions.items()))
    (ROOT / file_name).write_text(f"# Written by `make lock` from pyproject.toml, for Python 3.11.\n{pins}")


if __name__ == "__main__":
    write_lock_file("requirements-dev.lock", ".[dev]")
    write_lock_file("requirements.lock", ".", "--constraint", "requirements-dev.lock")
