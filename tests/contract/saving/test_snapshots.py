"""Named snapshots."""

import json

import pytest

from tests.support.guest import output_of, value_of
from tests.support.saved import directory_of, flip_a_bit, furnish, has_its_state, largest_file
from vmpool import BadRequest, HostError

pytestmark = pytest.mark.slow


def test_sandboxes_start_from_a_snapshot_as_it_was_taken(daemon, client):
    with client.create(env={"A": "a", "B": "b"}) as box:
        furnish(box)
        value_of(box, "import random")
        info = box.snapshot("base")
        value_of(box, "kept.clear()")
        with pytest.raises(BadRequest, match="already"):
            box.snapshot("base")
        with pytest.raises(BadRequest, match="Bad name"):
            box.snapshot("../other")
    assert (info.name, info.sandbox_id, info.template, info.size > 1 << 20) == (
        "base",
        box.id,
        "python",
        True,
    )
    assert [found.name for found in client.list_snapshots()] == ["base"]
    with (
        client.create(snapshot="base", env={"B": "new", "TZ": "UTC"}) as first,
        client.create(snapshot="base") as second,
    ):
        file = largest_file(directory_of(daemon, "base"))
        assert value_of(first, "random.random()") != value_of(second, "random.random()")
        assert output_of(first, "echo $A $B") == "a new\n"
        second.kill()
        client.remove_snapshot("base")
        assert not file.exists()
        assert has_its_state(first)
    with pytest.raises(BadRequest, match="There is no snapshot `base`"):
        client.create(snapshot="base")


def test_a_snapshot_belongs_to_its_tenant(daemon, client, make_token):
    with (
        daemon.client(make_token("--tenant", "owner", "--allow-list")) as owner,
        daemon.client(make_token("--allow-list")) as other,
    ):
        with owner.create() as box:
            box.snapshot("mine")
        assert other.list_snapshots() == []
        for name in ("mine", "owner/mine"):
            for attempt in (
                other.get_snapshot,
                other.remove_snapshot,
                lambda name: other.create(snapshot=name),
            ):
                with pytest.raises(BadRequest, match="There is no snapshot"):
                    attempt(name)
        assert json.loads(daemon.cli("snapshot", "inspect", "owner/mine").stdout)["tenant"] == "owner"
        assert "mine" in daemon.cli("snapshot", "list").stdout
        assert daemon.cli("snapshot", "remove", "owner/mine").returncode == 0
        assert owner.list_snapshots() == []


def test_a_pool_is_kept_warm_from_a_snapshot_which_then_cannot_be_removed(make_daemon):
    daemon = make_daemon({"default": {"min_ready": 0}}).start()
    with daemon.client() as client:
        box = client.create(env={"A": "b"})
        furnish(box)
        for name in ("warm", "damaged", "unreadable"):
            assert daemon.cli("snapshot", "create", box.id, name).returncode == 0
        daemon.stop()
        flip_a_bit(file := largest_file(directory_of(daemon, "damaged")))
        flip_a_bit(manifest := directory_of(daemon, "unreadable") / "manifest")
        with daemon.editing_config() as settings:
            settings["pools"]["warm"] = {"snapshot": "warm"}
        daemon.start()
        with client.create("warm") as claimed:
            assert has_its_state(claimed)
            assert output_of(claimed, "echo $A") == "b\n"
        with pytest.raises(BadRequest, match="in use"):
            client.remove_snapshot("warm")
        for name, path in (("damaged", file), ("unreadable", manifest)):
            with pytest.raises(HostError, match=f"{path} is damaged"):
                client.create(snapshot=name)
            client.remove_snapshot(name)
        assert [found.in_use for found in client.list_snapshots()] == [True]
