import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import uvloop

from tests.soak.run import soak

parser = argparse.ArgumentParser("scripts/soak")
parser.add_argument("--lifetimes", type=int, default=2000)
parser.add_argument("--clients", type=int, default=32)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--runtime", choices=["gvisor", "firecracker"], default="gvisor")
options = parser.parse_args()

home = Path(tempfile.mkdtemp(prefix="vmpool-soak-", dir="/var/tmp"))
print(f"The daemon's log is {home / 'log'}. It is kept if the run fails.", file=sys.stderr)
print(json.dumps(uvloop.run(soak(home, **vars(options))), indent=1))
shutil.rmtree(home)
