"""The messages between the daemon and its sidecars, sound and malformed."""

import subprocess
import sys
from typing import get_args

import msgpack
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from vmpool.config import Config
from vmpool.gateway import messages as gateway
from vmpool.monitor import messages as monitor
from vmpool.monitor.settings import monitor_settings
from vmpool.sidecar.codec import Decoder, ValidatingDecoder, encode
from vmpool.sidecar.supervisor import Supervisor


def over_the_wire(message):
    return msgpack.unpackb(msgpack.packb(encode(message)))


@pytest.mark.parametrize(
    ("decoder", "union"),
    [
        (Decoder(gateway.Order), gateway.Order),
        (Decoder(monitor.Order), monitor.Order),
        (ValidatingDecoder(gateway.Report), gateway.Report),
        (ValidatingDecoder(monitor.Report), monitor.Report),
    ],
    ids=["gateway orders", "monitor orders", "gateway reports", "monitor reports"],
)
@given(st.data())
@pytest.mark.slow
def test_every_message_arrives_as_it_was_sent(decoder, union, data):
    message = data.draw(st.one_of(*map(st.builds, get_args(union))))
    try:
        encoded = over_the_wire(message)
    except OverflowError:
        reject()  # msgpack's integers have 64 bits.
    # As text, since NaN equals nothing. `vars` has the fields that a repr hides.
    arrived = decoder.decode(encoded)
    assert (type(arrived), str(vars(arrived))) == (type(message), str(vars(message)))


@pytest.mark.parametrize(
    "encoded",
    [
        None,
        "Decision",
        [],
        [["Decision"]],
        ["Unknown", "sb"],
        ["Detach", "sb"],
        ["HasDenials"],
        ["HasDenials", "sb", "more"],
        ["HasDenials", b"sb"],
        ["HasDenials", ["sb"]],
        ["FindOwner", "key", "1"],
        ["FindOwner", "key", True],
        ["Decision", "sb", "a.test", 5, 0],
        ["Denials", {"a.test": None}],
    ],
    ids=repr,
)
def test_a_malformed_report_is_refused(encoded):
    with pytest.raises(ValueError):
        ValidatingDecoder(gateway.Report).decode(encoded)


def test_the_daemon_drops_a_malformed_report_and_takes_the_next():
    reports = []
    supervisor = Supervisor("monitor", monitor.Report, lambda: None, reports.append, lambda: None)
    supervisor._receive([0, ["Finished", 7]], [])
    supervisor._receive([0, ["Finished", "key"]], [])
    assert reports == [monitor.Finished("key")]


def test_a_new_action_changes_the_monitors_settings():
    stronger = Config.model_validate({"rules": {"credentials": {"action": "kill"}}})
    assert monitor_settings(Config()) == monitor_settings(Config())
    assert monitor_settings(stronger) != monitor_settings(Config())


def test_the_gateways_settings_show_no_secret():
    secret = gateway.SecretSettings(hosts=[], header="X-Key", placeholder="key", value="hunter2")
    assert "hunter2" not in repr(gateway.Configure([], {}, None, None, False, {"key": secret}, "hunter2"))


def test_the_sidecars_do_not_load_pydantic():
    code = "import sys, vmpool.gateway.main, vmpool.monitor.main; sys.exit('pydantic' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
