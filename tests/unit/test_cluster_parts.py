"""Sealing, pieces of files, and quotas that span nodes."""

import asyncio
import base64
import json
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vmpool import HostError
from vmpool.cluster import chunks
from vmpool.cluster.forwarder import caller_from_wire, caller_to_wire
from vmpool.cluster.nats_connection import NatsConnection, NatsUnavailable
from vmpool.cluster.reports import Report
from vmpool.cluster.secret import DecryptionError, Secret, read_line
from vmpool.cluster.tokens import SharedTokens
from vmpool.config import Config, LiveConfig
from vmpool.config.cluster import ClusterConfig
from vmpool.service.auth.tokens import Tokens
from vmpool.service.caller import Caller
from vmpool.service.quotas import Quotas, TenantUsage
from vmpool.service.store import Store

TEXT = "0123456789abcdef" * 4
SECRET, TOKEN = Secret(TEXT, "vmpool"), "vmp_" + "0" * 48


def stored(kind):
    """Gives the key and the value of the record that version 1 wrote."""
    records = json.loads((Path(__file__).parent / "stored/cluster-1.json").read_text())
    (place,) = (place for place in records if place.startswith(kind))
    return place.partition("/")[2], json.loads(SECRET.unseal(place, base64.b64decode(records[place])))


def found_after(directory, *records):
    directory.mkdir()
    with closing(Store(directory)) as store:
        shared = SharedTokens(store, SimpleNamespace(on_connect=[]))
        for record in records:
            shared._take(*record)
        return Tokens(store).find(TOKEN)


def test_what_version_1_left_in_nats_opens_whole(tmp_path):
    report = Report.model_validate(stored("nodes")[1])
    assert (report.pools["default"].ready, report.tenants) == (2, {"shop": TenantUsage(1, 512, 4096)})
    assert found_after(tmp_path / "node", stored("tokens")) == Caller("shop", frozenset({"small"}))


def test_a_revocation_holds_in_whatever_order_it_is_heard_and_no_unknown_limit_is_dropped(tmp_path):
    made = key, row = stored("tokens")
    revoked = f"revoked.{row['sha256']}", {"expires_at": None}
    assert found_after(tmp_path / "first", made, revoked, made) is None
    assert found_after(tmp_path / "second", revoked, made) is None
    assert found_after(tmp_path / "newer", (key, row | {"read_only": 1})) is None
    caller = Caller("shop", frozenset({"small"}), labels={"user": "1"})
    assert caller_from_wire(caller_to_wire(caller) | {"read_only": False}) == caller
    with pytest.raises(HostError, match="newer node"):
        caller_from_wire(caller_to_wire(caller) | {"read_only": True})


@given(st.binary(max_size=64), st.integers(0, 200))
def test_a_value_opens_only_unchanged_in_its_place_and_in_its_cluster(data, position):
    sealed = SECRET.seal("here", data)
    changed = bytearray(sealed)
    changed[position := position % len(sealed)] ^= 1
    assert SECRET.unseal("here", sealed) == data
    for secret, place, value in (
        (SECRET, "here", bytes(changed)),
        (SECRET, "here", sealed[:position]),
        (SECRET, "there", sealed),
        (Secret(TEXT, "other"), "here", sealed),
        (Secret(TEXT[::-1], "vmpool"), "here", sealed),
    ):
        with pytest.raises(DecryptionError):
            secret.unseal(place, value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_secret_is_the_same_however_its_file_was_saved(tmp_path, encoding):
    (file := tmp_path / "secret").write_bytes(f"{TEXT} \r\n\r\n".encode(encoding))
    assert read_line(str(file), "key") == TEXT
    file.write_bytes(f"{TEXT}\n{TEXT}".encode(encoding))
    with pytest.raises(HostError, match="one line"):
        read_line(str(file), "key")


@settings(max_examples=20)
@given(st.sets(st.integers(0, 3 * chunks.PIECE_BYTES), max_size=3), st.integers(0, 1))
def test_files_and_trees_arrive_whole_with_their_holes(tmp_path_factory, marks, tail):
    here, there, sources = tmp_path_factory.mktemp("here"), tmp_path_factory.mktemp("there"), {}
    with (here / "disk").open("wb") as file:
        for offset in marks:
            file.seek(offset)
            file.write(b"x")
        file.truncate(3 * chunks.PIECE_BYTES + tail)
    (here / "disk").chmod(0o640)
    (here / "tree").mkdir()
    (here / "tree/link").symlink_to("/nowhere")
    for name, packed in chunks.pack([here / "disk", here / "tree"], here, SECRET, sources).items():
        (there / name).touch()
        for offset, piece in packed["pieces"]:
            chunks.write_piece(there / name, offset, chunks.read_piece(*sources[piece]))
        chunks.finish(there / name, packed)
    status, is_same = (there / "disk").stat(), (there / "disk").read_bytes() == (here / "disk").read_bytes()
    assert (is_same, status.st_mode & 0o777, (there / "tree/link").readlink()) == (
        True,
        0o640,
        Path("/nowhere"),
    )
    assert status.st_blocks * 512 < 1 << 20


def test_the_lowest_limit_that_a_node_sets_holds_and_a_default_lowers_none():
    def quotas_of(**settings):
        return Quotas(LiveConfig(Config.model_validate(settings)))

    own = quotas_of(quota={"max_sandboxes": 5, "max_stored_mib": 99_999})
    other = quotas_of(quota={"max_sandboxes": 9}, tenants={"shop": {"max_sandboxes": 2}})
    own.other_tables, other.other_tables = [other.own_table()], [own.own_table()]
    for node in (own, other):
        assert [node.of(tenant).max_sandboxes for tenant in ("shop", "any")] == [2, 5]
        assert node.of("shop").max_stored_mib == 99_999
    own.usage_by_node = {"a": {"shop": TenantUsage(1, 512, 0)}, "b": {"shop": TenantUsage(2, 256, 7)}}
    assert (own.held_elsewhere("shop"), own.held_elsewhere("any")) == (TenantUsage(3, 768, 7), TenantUsage())


@pytest.mark.parametrize("then_fails", [False, True])
async def test_a_cancellation_or_time_out_that_the_nats_client_swallows_still_counts(then_fails):
    async def ask(seconds):
        nats = NatsConnection(ClusterConfig(nats=["nats://127.0.0.1:1"], secret_file="/none"), SECRET)
        nats._dropped = asyncio.get_running_loop().create_future()
        async with nats.request(seconds):
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                if then_fails:
                    raise ConnectionResetError from None

    with pytest.raises(NatsUnavailable, match="in time"):
        await ask(0)
    task = asyncio.create_task(ask(600))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
