"""A solver, a number format and a codec are each one file and one registration."""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_each_toy_goes_through_quantize_save_and_load():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-o", "pythonpath=tests tests/toys"]
    result = subprocess.run([*command, HERE / "trials.py"], cwd=HERE.parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]
