import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from vmpool import BadRequest, HostError
from vmpool.service import store as store_module
from vmpool.service.auth.tokens import Tokens
from vmpool.service.caller import Caller
from vmpool.service.store import Store, Tombstone


def test_a_token_is_stored_hashed_and_works_until_it_is_revoked(tmp_path):
    caller = Caller("shop", frozenset({"small"}), may_list=False)
    with closing(Store(tmp_path)) as store:
        token = Tokens(store).create("first", caller)
    assert token.removeprefix("vmp_").encode() not in (tmp_path / "state.db").read_bytes()
    assert (tmp_path / "state.db").stat().st_mode & 0o077 == 0
    with closing(Store(tmp_path)) as store:
        tokens = Tokens(store)
        assert tokens.find(token) == caller
        assert tokens.find(token[:-1]) is tokens.find("") is tokens.find("\udcff") is None
        with pytest.raises(BadRequest, match="exists"):
            tokens.create("first", caller)
        with pytest.raises(BadRequest, match="no valid name"):
            tokens.create("second", Caller("uid:0"))
        tokens.revoke("first")
        assert tokens.find(token) is None


def test_state_that_cannot_be_read_is_refused_and_left_as_it_is(tmp_path):
    with closing(sqlite3.connect(tmp_path / "state.db")) as newer:
        newer.execute("PRAGMA user_version=99")
    with pytest.raises(HostError, match="newer vmpool"):
        Store(tmp_path)
    (tmp_path / "state.db").write_text("damaged" * 100)
    with pytest.raises(HostError, match="Restore it"):
        Store(tmp_path)
    assert (tmp_path / "state.db").read_text() == "damaged" * 100


def test_version_1_is_migrated_with_its_tokens_and_leases(tmp_path):
    with closing(sqlite3.connect(tmp_path / "state.db")) as older:
        older.executescript((Path(__file__).parent / "stored/state-1.sql").read_text())
    for _ in range(2):
        with closing(Store(tmp_path)) as store:
            assert Tokens(store).find("vmp_" + "0" * 48) == Caller("shop", frozenset({"small"}))
            assert [(lease.env, lease.once) for lease in store.leases()] == [({"NAME": "Zoë"}, False)]
            assert store.execute("PRAGMA user_version") == [(5,)]


def test_only_the_latest_ends_and_the_minted_tokens_that_still_work_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "_KEPT_TOMBSTONES", 2)
    with closing(Store(tmp_path)) as store:
        for name in "abc":
            store.save_tombstone(Tombstone(name, "shop", "small", {}, "idle", "it expired"))
        store.drop_old_tombstones()
        assert [bool(store.find_tombstone(name)) for name in "abc\udcff"] == [False, True, True, False]
        tokens, maker = Tokens(store), Caller("shop")
        made = [tokens.mint(maker, Caller("shop", sandbox="a", expires_at=at)) for at in (1, 1e12)]
        tokens.drop_expired()
        assert [bool(tokens.find(token)) for token in made] == [False, True]
