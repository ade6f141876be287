"""What a build may copy from its context, and with which modes."""

import subprocess
import tarfile

import pytest

from guest_agent.build_tools import BuildError
from guest_agent.file_modes import MODE, changed_mode
from vmpool import BadRequest
from vmpool.building.context import Context
from vmpool.building.steps import Copy
from vmpool.client.ignore_file import IgnoreFile


@pytest.mark.parametrize(
    ("patterns", "ignored", "kept"),
    [
        ("*\n!**/*.json\nsecrets", ["secrets/key.json", "a.txt", "d/a.txt"], ["a.json", "d/a.json"]),
        ("**.pem", ["a.pem", "d/b.pem", "d/e.pem/f"], ["a.pems"]),
        ("*.pem", ["a.pem"], ["d/b.pem"]),
        ("d\n!d/e\nd/e/f", ["d", "d/a", "d/e/f/g"], ["d/e", "d/e/a", "x/d"]),
        ("d/**", ["d/a", "d/a/b"], ["d"]),
        ("a/**/z", ["a/z", "a/b/c/z/y"], ["a/bz"]),
        (" /./a/ \n #b\n#c", ["a", "a/x", "#b"], ["#c"]),
        ("[a-c]?\n[^x].c\n\\*\n(a+)", ["b1", "y.c", "*", "(a+)"], ["d1", "x.c", "z", "aaa"]),
        ("*\n! keep", ["line\nbreak/x"], ["keep"]),
    ],
)
def test_the_last_pattern_that_matches_a_path_or_a_parent_decides(patterns, ignored, kept):
    rules = IgnoreFile(patterns)
    assert [path for path in ignored + kept if rules.ignores(path)] == ignored


@pytest.mark.parametrize("pattern", ["[a", "!", "a\\", "[z-a]"])
def test_a_bad_pattern_is_named_with_its_line(pattern):
    with pytest.raises(BadRequest, match="the file, line 2"):
        IgnoreFile(f"fine\n{pattern}", "the file")


def packed(directory, files, *patterns):
    context = directory / "context"
    for name, text in files.items():
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        (context / name).write_text(text)
    Context(context, IgnoreFile.find(context, context / "Dockerfile")).pack(
        Copy(list(patterns), "/", None), directory / "out.tar"
    )
    with tarfile.open(directory / "out.tar") as archive:
        return archive.getnames()


def test_an_exception_brings_its_directories_and_nothing_else(tmp_path):
    files = {".dockerignore": "*\n!**/*.json\nsecrets", "a/b/c.json": "", "a/d": "", "secrets/key.json": ""}
    assert packed(tmp_path, files, ".") == ["a", "a/b", "a/b/c.json"]
    assert packed(tmp_path, files, "*") == ["b", "b/c.json"]


def test_a_containerfiles_own_ignore_file_replaces_the_contexts(tmp_path):
    files = {".dockerignore": "a", "Dockerfile.dockerignore": "\ufeffb\r\n*ignore\r\n", "a": "", "b": ""}
    assert packed(tmp_path, files, ".") == ["a"]


@pytest.mark.parametrize("name", ["secrets", "secrets/key", "to-file", "to-directory", "to-directory/key"])
def test_what_is_ignored_cannot_be_copied_by_name_or_through_a_link(tmp_path, name):
    (tmp_path / "context").mkdir()
    (tmp_path / "context/to-file").symlink_to("secrets/key")
    (tmp_path / "context/to-directory").symlink_to("secrets")
    with pytest.raises(BuildError, match="what the ignore file leaves out"):
        packed(tmp_path, {".dockerignore": "secrets", "secrets/key": ""}, name)


@pytest.mark.parametrize("change", ["+x", "u=rwX,go=rX", "a-w", "g=u-w", "u+s,+t", "o=", "ug+rw-x", "0640"])
def test_a_mode_changes_as_under_chmod(tmp_path, change):
    assert MODE.fullmatch(change)
    (tmp_path / "file").touch()
    for path, before in [(tmp_path / "file", 0o604), (tmp_path / "file", 0o751), (tmp_path, 0o700)]:
        path.chmod(before)
        subprocess.run(["chmod", change, path], umask=0, check=True)
        after = path.stat().st_mode & 0o7777
        path.chmod(0o700)
        assert changed_mode(before, change, path.is_dir()) == after
