"""`vmpool bench` with the tests' small Firecracker guests. `scripts/bench --lab` runs it."""

import sys
import tempfile
from pathlib import Path

from tests.support.daemon import Daemon, settings_for

with tempfile.TemporaryDirectory() as home:
    arguments = ["bench", "--output", home, *(sys.argv[1:] or ["--only", "empty"])]
    unstarted = Daemon(Path(home), settings_for("firecracker"))
    sys.exit(unstarted.cli(*arguments, capture_output=False, timeout=None).returncode)
