"""Whole directories go into a sandbox and come out of it."""

import os

import pytest

from tests.support.guest import output_of
from tests.support.repository import fill
from vmpool import AsyncClient, BadRequest, FileError

FILES = {
    "run.sh": "echo ran",
    "src/é.py": "",
    "src/a.pyc": "",
    ".venv/x": "",
    "src/.venv/y": "",
    "keep.pyc": "",
}


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_a_directory_goes_in_and_comes_back_without_what_is_excluded(box, tmp_path):
    project = fill(tmp_path / "project", FILES)
    (project / "run.sh").chmod(0o755)
    (project / "empty").mkdir()
    (project / "link").symlink_to("src/é.py")
    os.mkfifo(project / "pipe")
    with pytest.warns(UserWarning, match="pipe: it is not a regular file"):
        box.upload_directory(project, "work", exclude=[".venv", "*.pyc", "!/keep.pyc"])
    assert output_of(box, "work/run.sh; ln -s /etc/passwd work/out; touch work/a.log") == "ran\n"
    with pytest.warns(UserWarning, match="leads out of the copy"):
        box.download_directory("work", tmp_path / "new/results", exclude=["*.log"])
    assert names_in(tmp_path / "new/results") == ["empty", "keep.pyc", "link", "run.sh", "src", "src/é.py"]
    assert os.access(tmp_path / "new/results/run.sh", os.X_OK)


async def test_the_asyncio_client_does_the_same(daemon, tmp_path):
    async with AsyncClient(daemon.url) as client, await client.create() as box:
        await box.upload_directory(fill(tmp_path / "in", FILES), "work")
        await box.download_directory("work", tmp_path / "out")
    assert names_in(tmp_path / "out") == names_in(tmp_path / "in")


def test_a_missing_directory_is_named_and_nothing_is_made(box, tmp_path):
    with pytest.raises(BadRequest, match="is not a directory"):
        box.upload_directory(tmp_path / "absent", "work")
    with pytest.raises(FileError, match="work: No such file"):
        box.download_directory("work", tmp_path / "out")
    assert names_in(tmp_path) == []
