import subprocess
import sys

from support.examples import EXAMPLES_DIRECTORY


def test_demo_runs_to_completion(tmp_path):
    command = [sys.executable, EXAMPLES_DIRECTORY / "demo.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stdout + result.stderr
    for expected_text in ("invoice-1002: delivered", "refund-42: approved", "order-7: compensated", "Temporal UI:"):
        assert expected_text in result.stdout
