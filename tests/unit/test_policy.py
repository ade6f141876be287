"""The policy as a function. Outside addresses are judged here alone: no test sends them a packet."""

import re
from ipaddress import IPv6Address, ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.namespaces import Namespace
from vmpool.gateway.routes import is_host_address
from vmpool.policy.decision import Policy, Reason, Rules
from vmpool.policy.hosts import parse_address, parse_host
from vmpool.policy.rules import expand, parse_rule
from vmpool.runtimes.firecracker import network

METADATA = ["169.254.169.254", "169.254.170.2", "100.100.100.200", "168.63.129.16", "fd00:ec2::254"]
INNER_V4 = ["127.0.0.1", "0.0.0.0", "10.1.2.3", "172.31.255.255", "192.168.0.1", "100.64.0.1", "169.254.1.1"]
INNER = [
    *INNER_V4,
    "198.18.0.1",
    "224.0.0.1",
    "255.255.255.255",
    "::",
    "::1",
    "fe80::1",
    "fd12::1",
    "ff02::1",
]
WIDE = ["*", "0.0.0.0/0", "0.0.0.0/1", "128.0.0.0/1", "::/0", "*.test"]


def policy(allow, deny=(), own=None, own_deny=()):
    return Policy(Rules.parse(allow, deny), Rules.parse(allow if own is None else own, own_deny))


def verdict(policy, text, port=443, resolves_to="8.8.8.8", local=False):
    host = parse_host(text)
    address = parse_address(resolves_to) if isinstance(host, str) else host
    return policy.refuses(host, port) or policy.refuses_address(host, address, port, local)


def disguises(text):
    if ":" in text:
        return [text, IPv6Address(text).exploded.upper()]
    number = int(ip_address(text))
    tunnels = ((0x2002 << 112) | number << 80, (0x2001 << 112) | number ^ 0xFFFFFFFF)
    return [text, f"::ffff:{text}", f"::{text}", f"64:ff9b::{text}", *(str(IPv6Address(n)) for n in tunnels)]


@pytest.mark.parametrize("address", [*METADATA, *INNER])
def test_a_closed_address_stays_closed_in_every_form_and_mode(address):
    for form in disguises(address):
        assert verdict(policy(WIDE), form) == Reason.CLOSED, form
        assert verdict(policy(WIDE), "name.test", resolves_to=form) == Reason.CLOSED, form
        assert verdict(policy(["name.test"]), "name.test", resolves_to=form) == Reason.CLOSED, form
        assert verdict(policy(["*"], own=[form]), form), form
        assert verdict(policy([]), form) == Reason.UNLISTED


@pytest.mark.parametrize(
    "address", ["8.8.8.8", "172.32.0.1", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::8.8.8.8"]
)
def test_the_public_internet_is_open_unless_it_is_the_host_or_denied(address):
    assert verdict(policy(["*"]), address) is None
    assert verdict(policy(WIDE), address, local=True) == Reason.CLOSED
    assert verdict(policy(["*"], ["0.0.0.0/0", "2606::/16"]), "a.test", resolves_to=address) == Reason.DENIED


def test_only_the_operator_opens_a_range_and_only_by_naming_it():
    ranges = ["*", "10.0.0.0/8", "169.254.0.0/16", "100.64.0.0/10", "fc00::/7", "127.0.0.1:5432"]
    for address in ("10.1.2.3", "169.254.1.1", "fd12::1", "::ffff:10.1.2.3"):
        assert verdict(policy(ranges), address) is None
        assert verdict(policy(ranges, own=["*"]), address) == Reason.CLOSED
        assert verdict(policy(ranges, own=["*"]), "a.test", resolves_to=address) == Reason.CLOSED
        assert verdict(policy(ranges, own=["a.test"]), "a.test", resolves_to=address) is None
    for address in METADATA:
        assert verdict(policy(ranges), address) == Reason.CLOSED
        assert verdict(policy([address]), address) is None
    assert verdict(policy(ranges), "10.1.2.3", local=True) == Reason.CLOSED
    assert verdict(policy(["10.1.2.3"]), "10.1.2.3", local=True) is None
    assert [verdict(policy(ranges), "127.0.0.1", port, local=True) for port in (5432, 22)] == [
        None,
        Reason.CLOSED,
    ]


@pytest.mark.parametrize(
    "text",
    [
        "2130706433",
        "0x7f000001",
        "127.1",
        "0177.0.0.1",
        "1.2.3.4.",
        "fe80::1%eth0",
        "a\0.test",
        "a.test\n",
        "K.test",
        "",
    ],
)
def test_a_host_that_could_be_read_two_ways_is_refused(text):
    with pytest.raises(ValueError, match="neither a host name nor an address"):
        parse_host(text.replace("K", "\N{KELVIN SIGN}"))


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        (" Example.COM. ", "example.com"),
        ("*.bücher.test:80-90", "*.xn--bcher-kva.test:80-90"),
        ("[2001:DB8::/32]:443", "[2001:db8::/32]:443"),
        ("::ffff:10.0.0.0/104", "10.0.0.0/8"),
        ("10.0.0.1/32:1-65535", "10.0.0.1"),
        ("*:443", "*:443"),
    ],
)
def test_a_rule_has_one_spelling(text, canonical):
    assert str(parse_rule(text)) == canonical
    assert parse_rule(canonical) == parse_rule(text)


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("https://a.test", "no scheme or path"),
        ("a.test/path", "has no path"),
        ("10.1.2.3/8", "write the range as 10.0.0.0/8"),
        ("10.0.0.0/33", "not a range"),
        ("a*.test", "written as *.example.com"),
        (".a.test", "written as *.example.com"),
        ("a.test:", "a port is a number"),
        ("a.test:90-80", "lower port comes first"),
        ("a.test, b.test", "neither a host name"),
    ],
)
def test_a_bad_rule_is_named_with_its_fix(text, fix):
    with pytest.raises(ValueError, match=f"the rule `{re.escape(text)}` is wrong: .*{re.escape(fix)}"):
        parse_rule(text)


def test_named_lists_count_towards_the_limit():
    lists = {"many": [f"h{number}.test" for number in range(1000)]}
    assert len(expand(["@many", "@many"], lists)) == 1000
    with pytest.raises(ValueError, match="limit of 1000"):
        expand(["@many", "more.test"], lists)


@given(st.text("ab01.:*/[]-%xü \n", max_size=14))
def test_any_text_is_a_rule_that_survives_storage_or_a_clear_error(text):
    try:
        rule = parse_rule(text)
    except ValueError as error:
        assert str(error).startswith("the rule `")
        assert str(error).isprintable()
    else:
        assert parse_rule(str(rule)) == rule


_HOSTS = [
    "*",
    "a.test",
    "*.a.test",
    "b.a.test",
    "8.0.0.0/8",
    "8.8.8.8",
    "10.0.0.0/8",
    "10.1.2.3",
    "0.0.0.0/0",
]
_RULES = st.lists(
    st.builds(str.__add__, st.sampled_from(_HOSTS), st.sampled_from(["", ":80", ":80-443"])), max_size=4
)


@given(_RULES, _RULES, _RULES, _RULES)
def test_a_sandbox_never_has_more_than_its_pool_and_a_denial_always_wins(allow, deny, own, own_deny):
    for host in ("a.test", "b.a.test", "ba.test", "8.8.8.8", "10.1.2.3"):
        for port, address in ((80, "8.8.8.8"), (443, "10.1.2.3"), (22, "8.8.8.8")):
            if verdict(policy(allow, deny, own, own_deny), host, port, address) is None:
                assert verdict(policy(allow, deny), host, port, address) is None
                for denial in (host, f"*:{port}"):
                    assert verdict(policy(allow, [denial], own), host, port, address) == Reason.DENIED
                    assert verdict(policy(allow, [], own, [denial]), host, port, address) == Reason.DENIED


def test_the_hosts_addresses_are_known_as_they_change():
    own, peer = Namespace(), Namespace()
    own.link(peer, ["203.0.113.1", "203.0.113.2", "2001:db8::1"], ["203.0.113.10"])
    texts = ["203.0.113.1", "203.0.113.2", "2001:db8::1", "203.0.113.10", "2001:db8::10", "198.51.100.1"]
    with own.entered():
        assert [is_host_address(ip_address(text)) for text in texts] == [True] * 3 + [False] * 3
        own.ip("address add 198.51.100.1/32 dev lo")
        assert is_host_address(ip_address("198.51.100.1"))
    own.close()
    peer.close()


def test_a_microvms_rules_forward_nothing_and_drop_by_default():
    namespace = Namespace()
    with namespace.entered():
        network.load_rules()
    loaded = namespace.run("nft", "list", "ruleset")
    namespace.close()
    assert re.findall(r"table (.*) \{", loaded) == ["inet vmpool"]
    assert re.findall(r"hook (\w+) .* policy (\w+)", loaded) == [
        (hook, "drop") for hook in ("prerouting", "input", "forward")
    ]
    assert "accept" not in loaded.partition("chain forward")[2]
    assert set(re.findall(r"\d+\.\d+\.\d+\.\d+", loaded)) == {network.TAP_ADDRESS, network.GUEST_ADDRESS}
