import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.heavy
def test_two_workers_lose_no_reply_or_audit_row_while_postgresql_restarts():
    benchmark = Path(__file__).parents[2] / "benchmarks/http_load.py"
    sizes = ["--turns=60", "--concurrency=20", "--light-turns=10", "--restart-turns=80", "--outage=2"]
    done = subprocess.run([sys.executable, benchmark, *sizes], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    report = json.loads(done.stdout)
    assert (report["full"]["outcomes"], report["full"]["exchanges"]) == ({"completed": 60}, {"saved": 60})
    assert report["restart"]["audits"] == {"whole": 80}
    assert report["restart"]["outcomes"]["degraded"] > 0  # so the outage was met
