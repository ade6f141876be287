"""The monitor's parsers, on sound and on hostile input, and its rules."""

import asyncio
import socket
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guest_agent.system_calls import WATCHED
from vmpool.config import Config
from vmpool.gateway import decisions
from vmpool.monitor import linux_audit, rules, sentry, watch
from vmpool.monitor.events import SYSCALL_NAMES, Event
from vmpool.monitor.messages import Alert, EventsLost, SourceClosed
from vmpool.monitor.settings import monitor_settings

NUMBERS = {name: number for number, name in SYSCALL_NAMES.items()}
OPEN = (
    f'syscall={NUMBERS["openat"]} a0=ffffff9c pid=9 comm=6120620A\tcwd="/home/user"\t'
    'item=0 name="/home/user/.ssh/" nametype=PARENT\titem=1 name=2E7373682F69645F0A nametype=CREATE'
).encode()
CONTEXT = b"\x20\x09\x42\x05/home\x4a\x03cat"
PACKET = b"\x08\x00\x07\x00\0\0\0\0" + b"\x0a%c%s" % (len(CONTEXT), CONTEXT) + b"\x32\x0e../etc//shadow"


def engine(**own):
    config = Config.model_validate({"rules": own})
    return rules.RuleEngine(
        "default", [rules.Rule(name, rule) for name, rule in monitor_settings(config).rules.items()]
    )


def test_both_sources_give_whole_paths_and_leave_out_threads_and_the_agent():
    assert linux_audit.parse(OPEN) == Event("open", "/home/user/.ssh/id_\n", "guest kernel", "a b\n")
    assert sentry.SentryReader(None).parse(PACKET) == Event("open", "/etc/shadow", "sentry", "cat")
    assert sentry.SentryReader(None).parse(PACKET.replace(b"\x20\x09", b"\x20\x01")) is None
    call = f'syscall={NUMBERS["clone"]} comm="sh" a0='.encode()
    assert (linux_audit.parse(call + b"1200011").kind, linux_audit.parse(call + b"3d0f00")) == ("fork", None)
    connect = f'syscall={NUMBERS["connect"]} comm="a"\tsaddr=0A000050{"0" * 28}FFFFA9FEA9FE'.encode()
    assert linux_audit.parse(connect).subject == "169.254.169.254:80"
    assert set(WATCHED["aarch64"].values()) < set(WATCHED["x86_64"].values())


@pytest.mark.parametrize(
    ("parse", "sound"), [(linux_audit.parse, OPEN), (sentry.SentryReader(None).parse, PACKET)]
)
@given(st.data())
def test_damaged_input_is_an_event_or_counted_as_malformed(parse, sound, data):
    start, length = data.draw(st.integers(0, len(sound))), data.draw(st.integers(0, 20))
    try:
        event = parse(sound[:start] + data.draw(st.binary(max_size=20)) + sound[start + length :])
    except watch._MALFORMED:
        return
    assert event is None or all(isinstance(field, str) for field in event)


async def test_an_endless_line_is_bounded_and_paid_for():
    ours, theirs = socket.socketpair()
    reports = []
    watching = watch.SandboxWatcher("key", engine(), 100, reports.append)
    watching.read_from(ours)
    theirs.setblocking(False)
    await asyncio.get_running_loop().sock_sendall(theirs, bytes(1 << 20) + b"\n" + OPEN + b"\nlost 7\n")
    theirs.close()
    while SourceClosed("key") not in reports:
        await asyncio.sleep(0.005)
    assert [type(report) for report in reports] == [Alert, EventsLost, SourceClosed]
    assert reports[0].rule == "credentials"
    assert (reports[1].source, reports[1].lost) == ("guest kernel", 8)


def test_a_rule_alerts_once_for_a_subject_and_only_so_often():
    own = engine(odd={"events": "open", "match": "/a[1]?*", "ignore": "*.ok"})
    paths = ["/a1x", "/a[1]?.ok", "/a[1]?", "/a[1]?", *(f"/a[1]?{number}" for number in range(99))]
    found = [path for path in paths if own.evaluate(Event("open", path, "sentry"))]
    assert (found[:2], len(found)) == (["/a[1]?", "/a[1]?0"], 10)


def test_a_counting_rule_needs_enough_within_its_time(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(rules, "time", SimpleNamespace(monotonic=lambda: clock.now))
    own = engine(scan={"count": 3})

    def sees(now, subject):
        clock.now = now
        return own.evaluate(Event("allowed", subject, "gateway"))

    steps = [(0, "a"), (1, "a"), (2, "a"), (3, "b"), (13, "c"), (13, "d"), (14, "e"), (15, "f")]
    assert [now for now, subject in steps if sees(now, subject)] == [13]


async def test_the_gateway_leaves_out_repeats_and_counts_what_is_past_its_rate(monkeypatch):
    monkeypatch.setattr(decisions, "_REPORT_SKIPPED_S", 0)
    monkeypatch.setattr(decisions, "_PER_S", 1e-9)
    reports = []
    own = decisions.DecisionReporter("sandbox", reports.append)
    for number in range(1000):
        own.note(f"{number}.test", None)
        own.note("0.test", None)
    await asyncio.sleep(0.01)
    assert (len(reports), reports[-1].skipped) == (201, 799)
