import sqlite3
from contextlib import closing

import pytest

from vmpool import BadRequest, HostError
from vmpool.service.caller import Caller
from vmpool.service.store import Store
from vmpool.service.tokens import Tokens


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
