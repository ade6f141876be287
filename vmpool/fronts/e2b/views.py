"""Turns the service's descriptions into E2B's shapes."""

from datetime import UTC, datetime
from typing import Any, Literal

from vmpool.fronts.e2b import egress, shapes
from vmpool.fronts.e2b.addresses import domain_of
from vmpool.service.auth.keys import traffic_key
from vmpool.service.service import Service

# The SDKs turn features on by this number. It is the lowest that has all that vmpool offers.
_ENVD_VERSION = "0.6.4"
_LAST_MOMENT = 253_402_300_799


def moment(seconds: float) -> str:
    """Formats a Unix time in ISO 8601. It clamps the time, since a guest may give a file any at all."""
    when = datetime.fromtimestamp(min(max(seconds, 0), _LAST_MOMENT), UTC)
    return when.isoformat(timespec="microseconds").replace("+00:00", "Z")


def state_of(shown: shapes.Shown) -> Literal["paused", "running"]:
    """Returns a sandbox's state. One that the daemon paused within its time-out resumes at any call."""
    return "paused" if shown["paused"] and not shown.get("looks_running") else "running"


def _identity(service: Service, shown: shapes.Shown) -> shapes.Identity:
    template = shown["alias"] or shown["pool"]
    return {
        "sandboxID": shown["id"] + shown.get("port_secret", ""),
        "templateID": template,
        "alias": template,
        "clientID": "vmpool",
        "envdVersion": _ENVD_VERSION,
        "domain": domain_of(service),
    }


def sandbox(service: Service, shown: shapes.Shown) -> shapes.Sandbox:
    """Returns a sandbox's identity with its tokens."""
    key = shown["key"]
    return {**_identity(service, shown), "envdAccessToken": key, "trafficAccessToken": traffic_key(key)}


def info(service: Service, shown: shapes.Shown) -> shapes.SandboxInfo:
    """Returns a sandbox's description, without its tokens."""
    kept_s = service.config.now.limits.max_paused_s
    saved_at = shown["saved_at"] if state_of(shown) == "paused" else None
    is_public = shown["public_ports"] and service.config.now.e2b.public_ports
    return {
        **_identity(service, shown),
        "state": state_of(shown),
        "startedAt": moment(shown["created_at"]),
        "endAt": moment(saved_at or shown["expires_at"]),
        "cpuCount": shown["vcpus"],
        "memoryMB": shown["memory_mib"],
        "diskSizeMB": shown["disk_mib"],
        "metadata": shown["labels"],
        "allowInternetAccess": bool(shown["allow"]) and not shown["narrowed"],
        "network": egress.describe(shown, is_public),
        "lifecycle": {
            "onTimeout": "pause" if shown["pauses_at_deadline"] else "kill",
            "autoResume": shown["keys_wake"],
        },
        "pausedRetentionSeconds": round(kept_s) if kept_s else None,
        "expiresAt": moment(saved_at + kept_s) if saved_at and kept_s else None,
    }


def sample(taken: dict[str, Any]) -> shapes.Sample:
    """Returns one sample of a sandbox's use."""
    return {
        "timestamp": moment(int(taken["time"])),
        "timestampUnix": int(taken["time"]),
        "cpuCount": taken["vcpus"],
        "cpuUsedPct": round(100 * taken["cpu_share"], 1),
        "memUsed": taken["memory_bytes"],
        "memTotal": taken["memory_mib"] << 20,
        "memCache": taken["cache_bytes"],
        "diskUsed": taken["disk_bytes"],
        "diskTotal": taken["disk_mib"] << 20,
    }
