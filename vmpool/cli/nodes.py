"""Formats what `status`, `ls` and `top` show of a cluster."""

from collections.abc import Iterable, Iterator, Sequence

from vmpool.cli import common
from vmpool.rpc.admin_results import NodeStatus, SandboxSummary, Status
from vmpool.text import printable


def table(state: Status) -> list[str]:
    """Returns the lines of a table of the nodes, or none for a single host."""
    if not (cluster := state.get("cluster")):
        return []
    header = ["NODE", "STATE", "ADDRESS", "VERSION", "READY", "WAITING", "SANDBOXES", "PAUSED"]
    lines = common.table(header, map(_row, cluster["nodes"]))
    if problem := cluster["nats_error"]:
        lines.append(f"NATS IS AWAY from {cluster['node']}: {printable(problem)}.")
    return [*lines, ""]


def _row(node: NodeStatus) -> list[object]:
    ready = waiting = None
    if (pools := node["pools"]) is not None:
        ready = sum(pool["ready"] for pool in pools.values())
        waiting = sum(pool["waiting"] for pool in pools.values())
    cells = (
        node["name"],
        node["state"],
        node["address"],
        node["version"],
        ready,
        waiting,
        node["sandboxes"],
        node["paused"],
    )
    return ["-" if cell is None else cell for cell in cells]


def missing(state: Status) -> Iterator[str]:
    """Yields a warning for each node whose sandboxes cannot be listed."""
    if "cluster" not in state:
        return
    for node in state["cluster"]["nodes"]:
        if node["state"] in ("lost", "stopped"):
            yield f"The node {node['name']} is {node['state']}, and its sandboxes are not shown."


def with_nodes(
    header: Sequence[str], rows: Iterable[Sequence[object]], boxes: Sequence[SandboxSummary]
) -> list[str]:
    """Returns the lines of a table of sandboxes. In a cluster, each one's node follows its id."""
    if any(box["node"] for box in boxes):
        header = [header[0], "NODE", *header[1:]]
        rows = ([row[0], box["node"], *row[1:]] for row, box in zip(rows, boxes, strict=True))
    return common.table(header, rows)
