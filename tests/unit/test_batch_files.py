"""The files of `vmpool batch`, as people save them and as runs leave them."""

import io
import json

import pytest

from vmpool import BadRequest
from vmpool.cli import batch_files
from vmpool.client.programs import unjudged

CODES = ["print('é')", "print('a\u2028b')"]
LINES = [json.dumps({"code": code}, ensure_ascii=False) for code in CODES]


def entries_of(data):
    return batch_files.read_entries(io.BufferedReader(io.BytesIO(data)), None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\n \n", "\n\ufeff"])
@pytest.mark.parametrize("ending", ["", "\n\n", "\r\n\x1a"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, line_end, ending):
    entries = list(entries_of((line_end.join(LINES) + ending).encode(encoding)))
    assert [entry.program.code for entry in entries] == CODES
    assert [entry.digest for entry in entries] == [e.digest for e in entries_of("\n".join(LINES).encode())]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('"é"'.encode("latin-1"), "not UTF-8"),
        (b"[" * 100_000, "nested"),
        (b"[1]", "must be an object"),
        (b'{"code": null}', "no `code`"),
        (b'"' + b"a" * 300_000 + b'"', "longer than"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_line_spoils_only_itself(monkeypatch, line, words):
    monkeypatch.setattr(batch_files, "_MAX_LINE_CHARACTERS", 200_000)
    bad, good = entries_of(line + b'\n"1"')
    assert words in str(bad.program) and (good.line, good.program.code) == (2, "1")


@pytest.mark.parametrize(
    "content", [b"my notes", b"my notes\n", b"[]\n", b'{"digest": "0", "verdict": ""}\n']
)
def test_a_file_that_holds_anything_else_is_left_as_it_is(tmp_path, content):
    (path := tmp_path / "out").write_bytes(content)
    with (
        batch_files.open_results(str(path)) as results,
        pytest.raises(BadRequest, match="Nothing was changed"),
    ):
        list(batch_files.skip_finished(results, entries_of(b'"1"')))
    assert path.read_bytes() == content


def test_a_run_goes_on_from_wherever_the_last_was_cut(tmp_path):
    data = "\n".join(LINES).encode()
    lines = [
        batch_files.result_line(entry, "not judged", unjudged(BadRequest("no"))) for entry in entries_of(data)
    ]
    for size in range(len(lines[0]) + len(lines[1]) + 1):
        (path := tmp_path / "out").write_bytes(b"".join(lines)[:size])
        with batch_files.open_results(str(path)) as results:
            count = len(list(batch_files.skip_finished(results, entries := entries_of(data))))
            results.writelines(lines[entry.line - 1] for entry in entries)
        assert path.read_bytes() == b"".join(lines) and count == b"".join(lines)[:size].count(b"\n")


def test_two_runs_never_write_one_file(tmp_path):
    with batch_files.open_results(str(tmp_path / "out")), pytest.raises(BadRequest, match="Another"):
        batch_files.open_results(str(tmp_path / "out"))
