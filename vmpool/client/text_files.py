"""Reads the small text files that people write, such as a Containerfile."""

from pathlib import Path

from vmpool.errors import BadRequest, host_error
from vmpool.limits import MAX_CONTAINERFILE_BYTES
from vmpool.text import decode_file


def read_text(path: Path) -> str:
    """Reads a text file of up to 1 MiB, however an editor saved it."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_CONTAINERFILE_BYTES + 1)
    except OSError as error:
        raise host_error(error, "read the file") from None
    if len(raw) > MAX_CONTAINERFILE_BYTES:
        raise BadRequest(f"{path} is larger than the limit of 1 MiB. Check the path.")
    return as_text(raw, str(path))


def as_text(raw: bytes, file_name: str) -> str:
    """Decodes a text file's content, or raises an error that names the line at fault."""
    try:
        return decode_file(raw)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadRequest(f"{file_name}: line {line} is not UTF-8 text. Save the file as UTF-8.") from None
