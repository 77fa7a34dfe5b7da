import subprocess
import sys

from support.external_services import ROOT, skip_or_fail_in_ci


def test_memory_threads_and_open_files_do_not_grow_while_broker_is_unreachable():
    if sys.platform != "linux":
        skip_or_fail_in_ci("needs /proc")
    result = subprocess.run(
        [sys.executable, ROOT / "benchmarks/soak.py", "--quick"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
