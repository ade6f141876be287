"""What `status`, `ls` and `top` show of a cluster."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from vmpool.cli import common
from vmpool.text import printable


def table(state: dict[str, Any]) -> list[str]:
    """Empty for a single host."""
    if not (cluster := state.get("cluster")):
        return []
    header = ["NODE", "STATE", "ADDRESS", "VERSION", "READY", "WAITING", "SANDBOXES", "PAUSED"]
    lines = common.table(header, map(_row, cluster["nodes"]))
    if problem := cluster["nats_error"]:
        lines.append(f"NATS IS AWAY from {cluster['node']}: {printable(problem)}.")
    return [*lines, ""]


def _row(node: dict[str, Any]) -> list[object]:
    pools = node["pools"]
    counts = (None if pools is None else sum(p[key] for p in pools.values()) for key in ("ready", "waiting"))
    cells = (
        node["name"],
        node["state"],
        node["address"],
        node["version"],
        *counts,
        node["sandboxes"],
        node["paused"],
    )
    return ["-" if cell is None else cell for cell in cells]


def missing(state: dict[str, Any]) -> Iterator[str]:
    for node in state.get("cluster", {}).get("nodes", ()):
        if node["state"] in ("lost", "stopped"):
            yield f"The node {node['name']} is {node['state']}, and its sandboxes are not shown."


def with_nodes(
    header: Sequence[str], rows: Iterable[Sequence[object]], boxes: Sequence[dict[str, Any]]
) -> list[str]:
    """A table of sandboxes. In a cluster, each one's node follows its id."""
    if any(box["node"] for box in boxes):
        header = [header[0], "NODE", *header[1:]]
        rows = ([row[0], box["node"], *row[1:]] for row, box in zip(rows, boxes, strict=True))
    return common.table(header, rows)
