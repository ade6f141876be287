"""Downloads, verifies and unpacks a runtime's official release."""

import os
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from vmpool.errors import HostError
from vmpool.host.files import file_digest
from vmpool.images.cache import Progress
from vmpool.text import size


class Unreachable(HostError):
    """Says that a download failed, as opposed to arriving with the wrong content."""


def configured(key: str, path: str) -> Path:
    """Checks the path of a program that the configuration names under `key`."""
    if not (os.path.isfile(path) and os.access(path, os.X_OK)):
        raise HostError(
            f"{key} is {path}, which is not an executable file. "
            "Correct the path, or remove the key and run `vmpool setup`."
        )
    return Path(path).resolve()


def download(url: str, directory: Path, progress: Progress) -> Path:
    """Saves the URL's content in `directory`, or raises Unreachable."""
    import requests

    target = directory / url.rpartition("/")[2]
    try:
        with requests.get(url, stream=True, timeout=(10, 60)) as response, target.open("wb") as file:
            if not response.ok:
                raise Unreachable(f"Cannot download {url} (HTTP {response.status_code}).")
            for chunk in response.iter_content(1 << 20):
                file.write(chunk)
                progress.tick(f"downloaded {size(file.tell())}")
    except requests.RequestException as error:
        raise Unreachable(f"Cannot download {url} ({type(error).__name__}).") from None
    return target


def verify(archive: Path, url: str, algorithm: str, expected: str) -> None:
    """Raises unless the archive has the expected checksum."""
    if file_digest(archive, algorithm) != expected:
        raise HostError(
            f"{url} has the wrong {algorithm} checksum, so it was discarded. "
            "Run `vmpool setup` again; if this repeats, something alters your downloads."
        )


def unpack(
    archive: Path, output: Path, name_for: Callable[[PurePosixPath], str | None], required: list[str]
) -> None:
    """Copies out the programs that `name_for` gives a name to. No path in the archive is followed."""
    with tarfile.open(archive) as tar:
        for member in tar:
            name = name_for(PurePosixPath(member.name)) if member.isfile() else None
            if name and (source := tar.extractfile(member)):
                target = output / name
                target.parent.mkdir(exist_ok=True)
                with target.open("wb") as file:
                    shutil.copyfileobj(source, file)
                target.chmod(0o755)
    for name in required:
        if not (output / name).exists():
            raise HostError(f"{archive.name} holds no {name}. Name your own copy in the configuration.")
