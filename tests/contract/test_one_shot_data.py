"""Data goes into a one-shot and comes out of it, in one call."""

import json

import pytest

from tests.support.daemon import wait_until
from vmpool import BadRequest, FileError

ROWS = [{"n": n, "text": "é" * 5000, "deep": [[[[[[n]]]]]]} for n in range(200)]
READ = {
    "python": "import json; json.load(open('in/rows.json'))",
    "javascript": "require('./in/rows.json')",
}


@pytest.mark.parametrize("language", READ)
@pytest.mark.slow
def test_a_large_value_goes_in_and_comes_back_whole(client, language):
    files = {"in/rows.json": json.dumps(ROWS, ensure_ascii=False)}
    cell = client.run_code(READ[language], language, files=files, json=True)
    assert (cell.json == ROWS, cell.displays, cell.truncated) == (True, [], False)
    assert (cell.value.count("é"), "199" in cell.value, "[Array]" in cell.value) == (1_000_000, True, False)
    cut = client.run_code(READ[language], language, files=files, max_output_bytes=1000)
    assert (cut.truncated, "bytes cut" in cut.value, cut.json) == (True, True, None)


@pytest.mark.parametrize(
    ("language", "code", "why"),
    [
        ("python", "{'a': {1, 2}}", "holds a set"),
        ("python", "[float('nan')]", "Out of range float"),
        ("python", "'x' * (33 << 20)", "larger than 32 MiB"),
        ("javascript", "({ a: new Map() })", "Map"),
        ("javascript", "[1 / 0]", "Infinity"),
    ],
)
@pytest.mark.slow
def test_a_value_that_is_not_json_is_an_error_that_says_why(client, language, code, why):
    cell = client.run_code(code, language, json=True, max_output_bytes=100)
    assert (cell.json, why in cell.error.message) == (None, True), cell.error


def test_a_one_shot_is_found_by_its_id_and_its_labels(daemon, client):
    cell = client.run_code("x = 1", labels={"step": "7"}, json=True)
    assert (cell.json, cell.error) == (None, None)
    (start,) = wait_until(lambda: daemon.audit("start", sandbox=cell.sandbox_id))
    assert start["labels"] == {"step": "7"}


def test_bad_input_is_refused_and_leaves_no_sandbox(client):
    with pytest.raises(FileError, match="Permission denied"):
        client.run_code("1", files={"/etc/a": b""})
    with pytest.raises(BadRequest, match="Bad files"):
        client.run_code("1", files=["a"])
    with pytest.raises(BadRequest, match="no value"):
        client.run_code("true", "bash", json=True)
    assert client.list() == []
