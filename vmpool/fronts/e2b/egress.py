"""Translates E2B's network rules to vmpool's. There an allowance beats a denial, and here a denial wins."""

from ipaddress import ip_network
from typing import Any

from vmpool import limits
from vmpool.errors import BadRequest
from vmpool.fronts.e2b import shapes
from vmpool.text import printable

_EVERYTHING = "0.0.0.0/0"


def rules(given: shapes.Egress | None, internet: bool | None) -> dict[str, Any]:
    """Gives `allow` and `deny`, where None stands for the pool's own."""
    allowed = [_range(text) or text for text in (given and given.allowOut) or ()]
    denied = [_denied_range(text) for text in (given and given.denyOut) or ()]
    everything = ip_network(_EVERYTHING)
    if everything in allowed:
        return {"allow": None, "deny": None}
    if internet is False or everything in denied:
        return {"allow": [str(rule) for rule in allowed], "deny": None}
    if denied and any(isinstance(rule, str) for rule in allowed):
        raise BadRequest(f"A name in allowOut cannot lift a part of denyOut. Deny {_EVERYTHING} instead.")
    for hole in allowed:
        denied = [part for whole in denied for part in _without(whole, hole)]
        if len(denied) > limits.MAX_RULES:
            raise BadRequest(f"denyOut less allowOut takes more rules than the limit of {limits.MAX_RULES}.")
    return {"allow": None, "deny": [str(rule) for rule in denied] or None}


def describe(shown: shapes.Shown, is_public: bool) -> shapes.Network:
    """Returns the rules in force, which may be written otherwise than they were given."""
    network: shapes.Network = {"allowPublicTraffic": is_public}
    if shown["narrowed"]:
        network["allowOut"] = shown["allow"]
    denied = list(shown["deny"])
    if shown["narrowed"]:
        denied.append(_EVERYTHING)
    if denied:
        network["denyOut"] = denied
    return network


def _range(text: str) -> Any:
    try:
        return ip_network(text, strict=False)
    except ValueError:
        return None


def _denied_range(text: str) -> Any:
    if (found := _range(text)) is None:
        raise BadRequest(f"Bad denyOut: `{printable(text, 80)}` is no address or range.")
    return found


def _without(whole: Any, hole: Any) -> list[Any]:
    if whole.version != hole.version or not whole.overlaps(hole):
        return [whole]
    return [] if whole.subnet_of(hole) else list(whole.address_exclude(hole))
