"""Joins the nodes' answers to `status` into one."""

from typing import Any

from vmpool.cluster.cluster import Cluster
from vmpool.cluster.members import Member
from vmpool.cluster.reports import Report

Status = dict[str, Any]

_OF_A_NODE = ("version", "sandboxes", "paused", "pools", "host")
_SUMMED = ("ready", "starting", "waiting", "target", "preloaded", "variants", "sandboxes")


def cluster_status(
    cluster: Cluster, report: Report, own: Status, others: dict[Member, Status], is_admin: bool
) -> Status:
    """Returns this node's status with the cluster's counts, and a list of the nodes."""

    def describe(node: Report, state: str, status: Status | None) -> Status:
        # What only the node itself can say is None if it did not answer.
        shown = {key: status and status.get(key) for key in _OF_A_NODE}
        return {"name": node.name, "address": node.address if is_admin else None, "state": state, **shown}

    nodes = [describe(report, report.state, own)]
    for member in cluster.members:
        state = "silent" if member.state == "serving" and member not in others else member.state
        if state != "stopped" or member.report.tenants:
            nodes.append(describe(member.report, state, others.get(member)))
    statuses = [own, *others.values()]
    pools: dict[str, Status] = {}
    for status in statuses:
        for name, pool in status["pools"].items():
            total = pools.setdefault(name, pool | dict.fromkeys(_SUMMED, 0))
            total |= {key: total[key] + pool.get(key, 0) for key in _SUMMED}
            total["settled"] &= pool["settled"]
    return {
        **own,
        **{key: sum(status[key] for status in statuses) for key in ("sandboxes", "paused")},
        "pools": pools,
        "cluster": {
            "name": cluster.nats.config.name,
            "node": report.name,
            "nats_error": cluster.nats.problem,
            "nodes": sorted(nodes, key=lambda node: node["name"]),
        },
    }
