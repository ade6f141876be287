import grp
import re
from pathlib import Path
from string import Template
from typing import get_args

import pytest

from vmpool import HostError
from vmpool.config import Config, load_config
from vmpool.gateway.settings import read_secrets

SAMPLE = "# Zoë's pools\n[pools.default]\nmin_ready = 3\n\n[limits]\ntimeout_s = 1.5\n"
CLUSTER = '[cluster]\nsecret_file = "/a"\n'
SECRET = '[secrets.s]\nhosts = ["a.test"]\nvalue_env = "SOME_TOKEN"\n'


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "vmpool.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(str(tmp_path / "vmpool.toml"))

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_works_however_an_editor_saved_it(load, encoding, line_end):
    config = load(SAMPLE.replace("\n", line_end).encode(encoding))
    assert (config.pools["default"].min_ready, config.limits.timeout_s) == (3, 1.5)


def test_every_key_is_optional(load):
    assert load("") == Config()
    assert load("[pools.big]\nmin_ready = 50").pools["big"].max_ready == 50
    assert load("[pools.lazy]\nmax_ready = 0").pools["lazy"].min_ready == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "[pools.default]\nmemory_mb = 1",
            "pools.default.memory_mb is not a known key. Did you mean memory_mib?",
        ),
        ("[pool.default]", "Did you mean pools?"),
        ("[pools]\nmin_ready = 1", "Put its keys under a line such as [pools.default]"),
        ('[pools.default]\nmemory_mib = "1G"', "memory_mib is '1G': it must be a valid integer"),
        ("[pools.default]\nvcpus = 0", "vcpus is 0: it must be greater than or equal to 1"),
        ("[pools.default]\nmin_ready = 3\nmax_ready = 2", "must not be above max_ready"),
        ('[pools."a\\u001b"]', "pools.a\\x1b"),
        ('[server]\nlisten = "7420"', "write HOST:PORT"),
        ('[server]\nsocket = "here.sock"', "give an absolute path"),
        ('[server]\nsocket_group = "no-such-group"', "groupadd"),
        ('[firecracker]\nbinary = "/a"', "set both binary and jailer"),
        (
            '[pools.p]\nallow = ["a.test", "https://b.test/"]',
            "pools.p.allow: the rule `https://b.test/` is wrong",
        ),
        ('[pools.p]\ndeny = ["@none"]', "pools.p.deny: the rule `@none` names no list under [hosts]"),
        ('[hosts]\nmine = ["a.test:0"]', "hosts.mine.0: the rule `a.test:0` is wrong: a port is a number"),
        ('[pools.p]\nsecrets = ["s"]', "pools.p.secrets: there is no table [secrets.s]"),
        (f'[pools.p]\nsecrets = ["s"]\n{SECRET}', "s is for a.test:443, which the pool does not allow"),
        (SECRET.replace("a.test", "*"), "a secret goes only to hosts that are named"),
        (SECRET + 'header = "Host"', "secrets.s.header: give only the name of a header"),
        (SECRET + 'value_file = "/a"', "set either value_file or value_env"),
        ('[network]\nresolvers = ["dns.test"]', "give an address"),
        ('[network.addresses]\n"a.test" = "b.test"', "network.addresses.a.test is 'b.test'"),
        ('[ports]\nlisten = "0.0.0.0:80"', "a listener beyond loopback needs url"),
        ('[ports]\nlisten = "0.0.0.0:80"\nurl = "https://a.test"', "write a wildcard origin"),
        ('[server]\nlisten = "[::]:7420"', "behind_proxy = true"),
        (
            '[oauth]\nissuer = "http://a.test"\nresource = "https://b.test"',
            "oauth.issuer is 'http://a.test': use https",
        ),
        ('[oauth]\nisuer = "https://a.test"', "Did you mean issuer?"),
        ("[tenants.shop]\nmax_sandbox = 1", "Did you mean max_sandboxes?"),
        ('[rules.own]\nmatch = "*"', "rules.own.events: Field required"),
        ('[rules.scan]\naction = "stop"', "rules.scan.action.0 is 'stop'"),
        ('[rules.scan]\naction = "webhook"', "set monitor.webhook_url"),
        ('[rules.scan]\npools = ["other"]', "which is no pool"),
        ('[cluster]\nnats = "nats://a.test:4222"', "cluster.secret_file: Field required"),
        (f'{CLUSTER}nats = "a.test:4222"', "write nats://HOST:PORT"),
        (f'{CLUSTER}nats = "nats://a.test:port"', "cluster.nats"),
        (f'{CLUSTER}nats = "nats://me:hunter2@a.test"', "cluster.nats.0: a login stays out of this file"),
        (f'{CLUSTER}nats = "nats://a.test"\nnats_ca_file = "/a"', "start with tls://"),
        ("[limits]\ntimeout_s = nan", "limits.timeout_s is nan"),
        ("[limits]\ntimeout_s = ", "not valid TOML"),
        (b"\n# caf\xe9", "line 2 is not UTF-8"),
        pytest.param("#" * (2 << 20), "larger than 1 MiB", id="huge"),
    ],
)
def test_a_mistake_is_named_with_its_fix(load, content, message):
    with pytest.raises(HostError) as refused:
        load(content)
    assert message in str(refused.value)


@pytest.mark.parametrize("key", ["value", "value_file", "value_env", "header", "env"])
@pytest.mark.parametrize("value", ["hunter2_hunter2", "hunter2 hunter2", "/hunter2"])
def test_a_secret_that_is_pasted_into_the_file_is_in_no_error(load, key, value):
    pool = '[pools.p]\nallow = ["a.test"]\nsecrets = ["s"]\n'
    with pytest.raises(HostError) as refused:
        read_secrets(load(f'{pool}[secrets.s]\nhosts = ["a.test"]\n{key} = "{value}"'))
    assert "secrets.s" in str(refused.value)
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_secret_works_however_its_file_was_saved(load, tmp_path, encoding):
    pool = '[pools.p]\nallow = ["a.test"]\nsecrets = ["s"]\n'
    config = load(f'{pool}[secrets.s]\nhosts = ["a.test"]\nvalue_file = "{tmp_path}/value"')
    (tmp_path / "value").write_bytes("hunter2-hunter2 \r\n\r\n".encode(encoding))
    assert read_secrets(config)["s"]["value"] == "hunter2-hunter2"
    (tmp_path / "value").write_bytes("hunter2-hunter2\r\nX-Other: header".encode(encoding))
    with pytest.raises(HostError, match="must be one line"):
        read_secrets(config)


def test_the_reference_has_every_key():
    reference = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    for name, field in Config.model_fields.items():
        (part,) = (part for part in reference.split("\n## ") if re.match(rf".*`\[{name}[.\]]", part))
        kinds = (field.annotation, *get_args(field.annotation))
        for key in (key for kind in kinds for key in getattr(kind, "model_fields", ())):
            assert re.search(rf"^\|[^|]*`({name}\.)?{key}`", part, re.MULTILINE), f"{name}.{key}"


def test_every_line_that_the_services_configuration_suggests_is_valid(load):
    text = (Path(__file__).parents[2] / "deploy/systemd/vmpool.toml").read_text()
    text = Template(text).substitute(
        group=grp.getgrgid(0).gr_name, runtime="gvisor", why="it is so", accept="false"
    )
    config = load(re.sub(r"^#(?=[\w\[])", "", text, flags=re.MULTILINE))
    assert (config.pools["default"].memory_mib, config.quota.max_sandboxes) == (512, 20)


def test_a_named_file_must_exist(tmp_path):
    with pytest.raises(HostError, match="does not exist"):
        load_config(str(tmp_path / "missing.toml"))
