"""Answers an admin's questions about sandboxes, running or ended, from the log.

The daemon runs this as `python -m vmpool.audit.search DIRECTORY`, with JSON in and out. In one of its own
threads, reading gigabytes would slow every call.
"""

import json
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vmpool.audit import chain, reading
from vmpool.audit.chain import Record

_MAX_RECORD_BYTES = 16 << 20
_START, _END, _USAGE = b'"type":"start"', b'"type":"end"', b'"usage":{'


def _containing(directory: Path, *words: bytes) -> Iterator[Record]:
    lines = (line for _, _, line in chain.lines_in(directory) if any(word in line for word in words))
    return filter(None, map(chain.parse, lines))


def with_labels(
    directory: Path, labels: dict[str, str] | None, tenant: str | None, most: int
) -> dict[str, Any]:
    """Sums up the latest sandboxes that have these labels, and counts the earlier ones."""
    starts: deque[Record] = deque(maxlen=most)
    count = 0
    for record in _containing(directory, _START):
        if record["type"] != "start" or record.get("resumed") or tenant not in (None, record["tenant"]):
            continue
        if (labels or {}).items() <= record.get("labels", {}).items():
            starts.append(record)
            count += 1
    found = {start["sandbox"]: _summary(start) for start in starts}
    # The call that makes a sandbox for itself names none.
    made_by = {(start["tenant"], start.get("call")): found[start["sandbox"]] for start in starts}
    seen_jobs = set()
    for record in _containing(directory, _END, _USAGE):
        maker = record.get("tenant"), record.get("call", "")
        if not (summary := found.get(record["sandbox"]) if "sandbox" in record else made_by.get(maker)):
            continue
        if record["type"] == "end":
            summary |= {"ended_at": record["time"], "ended": record["outcome"]}
        elif record["type"] == "result":
            if record["method"] == "job.read":
                # Each read of a job that has ended repeats its usage.
                if (job := (summary["id"], *record["usage"].values())) in seen_jobs:
                    continue
                seen_jobs.add(job)
            _add(summary, record["usage"])
    return {"sandboxes": list(found.values()), "left_out": count - len(starts)}


def _summary(start: Record) -> dict[str, Any]:
    about = {"id": start["sandbox"], "tenant": start["tenant"], "pool": start["pool"]}
    life = {"labels": start.get("labels", {}), "started_at": start["time"], "ended_at": None, "ended": None}
    return {**about, **life, "runs": 0, "usage": {"wall_s": 0, "cpu_s": 0, "peak_memory_mib": 0}}


def _add(summary: dict[str, Any], usage: dict[str, float]) -> None:
    total = summary["usage"]
    summary["runs"] += 1
    for name in ("wall_s", "cpu_s"):
        total[name] = round(total[name] + usage[name], 6)
    total["peak_memory_mib"] = max(total["peak_memory_mib"], usage["peak_memory_mib"])


def latest_of(directory: Path, sandbox: str) -> dict[str, Any]:
    """Returns as many of a sandbox's latest records as one reply may hold, and counts the earlier ones."""
    kept: deque[str] = deque()
    size = left_out = 0
    for record in reading.of_sandbox(directory, sandbox):
        kept.append(json.dumps(record))
        size += len(kept[-1])
        while size > _MAX_RECORD_BYTES:
            size, left_out = size - len(kept.popleft()), left_out + 1
    return {"lines": "\n".join(kept), "left_out": left_out}


if __name__ == "__main__":
    question = json.load(sys.stdin)
    answer = (latest_of if "sandbox" in question else with_labels)(Path(sys.argv[1]), **question)
    json.dump(answer, sys.stdout)
