"""One fault of each kind from benchmarks/soak.py, which strikes with a thousand."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[2] / "benchmarks" / "soak.py"


@pytest.mark.slow
def test_a_run_ends_as_an_undisturbed_one_after_a_fault_of_each_kind():
    probe = ["unshare", "-r", "--mount-proc", "--pid", "--fork", "true"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this account cannot make namespaces")
    done = subprocess.run([sys.executable, SOAK, "--faults", "5"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Each run ended bit for bit" in done.stdout and "| 0 | 0 | 0 |" not in done.stdout
