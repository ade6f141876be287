"""Fuzzes the parsers for as long as asked, and writes one input for each kind of failure."""

import argparse
import itertools
import sys
import time
from pathlib import Path

from tests.fuzz.mutation import finds
from tests.fuzz.targets import TARGETS

_ROUND = 2000

parser = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
parser.add_argument("--minutes", type=float, default=60)
parser.add_argument("--seed", type=int, default=int(time.time()))
parser.add_argument("--only", action="append", choices=TARGETS)
parser.add_argument("--output", type=Path, default=Path("fuzz-finds"))
options = parser.parse_args()

give_up, kinds = time.monotonic() + 60 * options.minutes, set()
for rounds in itertools.count(1):
    for name in options.only or TARGETS:
        for data, problem in finds(TARGETS[name], options.seed + rounds, _ROUND):
            if (kind := (name, problem.partition("\n")[0])) not in kinds:
                kinds.add(kind)
                options.output.mkdir(exist_ok=True)
                (file := options.output / f"{name}-{len(kinds)}").write_bytes(data)
                print(f"{file}:\n{problem}", flush=True)
    if time.monotonic() > give_up:
        print(f"{rounds * _ROUND} inputs for each parser from seed {options.seed}, and {len(kinds)} finds.")
        sys.exit(bool(kinds))
