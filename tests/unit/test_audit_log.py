"""Every way to change a log is found, and a torn line is not taken for one."""

import json
import shutil
from pathlib import Path

import pytest

from vmpool.audit import chain
from vmpool.audit.checkpoints import KEY_FILE
from vmpool.audit.verify import Verification, read_checkpoints
from vmpool.audit.writer import Writer


def note(writer, count):
    writer.append(
        [{"time": chain.timestamp(), "type": "call", "text": f"é{number}"} for number in range(count)]
    )


@pytest.fixture
def log(tmp_path):
    """Records 1 to 7 in one file and 8 to 14 in the next, each with a heading and a checkpoint."""
    writer = Writer(tmp_path / "audit")
    note(writer, 5)
    writer.sign()
    writer.start_file()
    note(writer, 5)
    (tmp_path / "kept").write_bytes(writer.sign())
    writer.close()
    return tmp_path / "audit"


def verdict_on(log, kept=True):
    return Verification(log, read_checkpoints(log.parent / "kept") if kept else [])


def change(log, edit, file=1):
    path = chain.files_in(log)[file]
    lines = path.read_bytes().splitlines(keepends=True)
    edit(lines)
    path.write_bytes(b"".join(lines))


def relink(lines, start):
    for index in range(start, len(lines)):
        record = {key: value for key, value in json.loads(lines[index]).items() if key != "hash"}
        lines[index] = chain.link(json.loads(lines[index - 1])["hash"], record)[0]


def test_an_untouched_log_is_intact(log):
    for kept in (True, False):
        verdict = verdict_on(log, kept)
        assert (verdict.problems, verdict.notes, verdict.records, verdict.checkpoints) == ([], [], 14, 2)


@pytest.mark.parametrize(
    ("edit", "finding"),
    [
        (lambda lines: lines.__setitem__(2, lines[2].replace(b"call", b"cell")), "Record 10 was edited"),
        (lambda lines: lines.pop(2), "Record 10 was removed"),
        (lambda lines: lines.insert(2, lines.pop(3)), "Record 10 is out of order"),
        (lambda lines: lines.insert(2, lines[2]), "Record 10 is repeated"),
        (lambda lines: lines.insert(2, b"text\n"), "A line is not a record"),
        (lambda lines: lines.__delitem__(slice(3, None)), "The end was cut"),
    ],
)
def test_each_change_is_named_and_nothing_else_is(log, edit, finding):
    change(log, edit)
    (problem,) = verdict_on(log).problems
    assert problem.startswith(finding)


def test_no_byte_can_change_unnoticed(log):
    path = chain.files_in(log)[1]
    whole = path.read_bytes()
    for at in range(0, len(whole) - 1, 3):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert verdict_on(log).problems, at


def test_a_rewritten_chain_fails_its_signatures_and_with_the_key_a_kept_checkpoint(log):
    def rewrite(lines):
        lines[2] = lines[2].replace(b"call", b"cell")
        relink(lines, 2)

    change(log, rewrite)
    assert verdict_on(log, kept=False).problems == [
        "The log was rewritten before the checkpoint at record 14."
    ]
    change(log, list.pop)
    (writer := Writer(log)).sign()
    writer.close()
    assert verdict_on(log, kept=False).problems == []
    assert "differs from a kept checkpoint" in verdict_on(log).problems[0]
    (log / KEY_FILE).unlink()
    (writer := Writer(log)).sign()
    writer.close()
    assert "without the log's signature" in verdict_on(log).problems[-1]


def test_the_start_may_go_only_after_a_checkpoint_has_said_so(log):
    chain.files_in(log)[0].unlink()
    (writer := Writer(log)).sign()
    assert verdict_on(log).problems == ["Records 1 to 7 were removed."]
    writer.sign(first=8)
    writer.close()
    assert (verdict_on(log).problems, verdict_on(log).notes) == ([], ["The records before 8 have expired."])


@pytest.mark.parametrize("cut", [1, 2, 40, "all but one byte"])
def test_a_torn_line_is_reported_as_that_and_the_log_goes_on(log, cut):
    note(writer := Writer(log), 1)
    writer.close()
    change(log, lambda lines: lines.append(lines.pop()[: -cut if isinstance(cut, int) else 1]))
    for _ in range(2):
        verdict = verdict_on(log)
        assert (verdict.problems, verdict.notes[0][:26]) == ([], "A line was torn by a crash")
        note(writer := Writer(log), 1)
        writer.close()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_checkpoint_is_read_however_it_was_kept(log, encoding):
    kept = log.parent / "kept"
    kept.write_bytes(
        f"\r\nDec 25 vmpool[7]: Audit checkpoint: {kept.read_text().strip()} \r\n".encode(encoding)
    )
    assert verdict_on(log).problems == []


def test_a_log_of_version_1_verifies_and_goes_on(tmp_path):
    stored = Path(__file__).parent / "stored/audit-1"
    log = shutil.copytree(stored, tmp_path / "audit")
    assert Verification(log, read_checkpoints(next(log.glob("*.jsonl")))).problems == []
    (writer := Writer(log)).close()
    assert (writer.seq, writer.unsigned) == (19, 0)
