"""Provides a back end for LangChain's Deep Agents, which runs their commands and file tools in a sandbox."""

import errno

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from vmpool import BadRequest, FileError, Sandbox

__all__ = ["VmpoolSandbox"]

_INVALID_PATH = "invalid_path"
_ERRORS = {
    errno.ENOENT: "file_not_found",
    errno.EACCES: "permission_denied",
    errno.EPERM: "permission_denied",
    errno.EISDIR: "is_directory",
    errno.ENOTDIR: _INVALID_PATH,
}


class VmpoolSandbox(BaseSandbox):
    """This back end works in a sandbox that stays yours to kill. The sandbox needs `python3`.

    Args:
        sandbox: Where the agent works.
        timeout_s: When to stop a command for which the agent names no time-out.
    """

    def __init__(self, sandbox: Sandbox, timeout_s: float = 600) -> None:
        self._sandbox = sandbox
        self._timeout_s = timeout_s

    @property
    def id(self) -> str:
        return self._sandbox.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Runs a script, and returns both of its streams in order, followed by vmpool's notes."""
        try:
            # On the script's first line, so that the line numbers in its errors stay right.
            done = self._sandbox.run_command(f"exec 2>&1; {command}", timeout_s=timeout or self._timeout_s)
        except BadRequest as error:
            # The model chose the script and the time-out, so it is the one to correct them.
            return ExecuteResponse(output=str(error), exit_code=1)
        notes = "".join(f"\n[{note}]" for note in done.notes)
        return ExecuteResponse(done.stdout + done.stderr + notes, done.exit_code, done.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        """Writes files by their absolute paths. One that fails does not stop the others."""
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        """Reads files by their absolute paths. One that fails does not stop the others."""
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        if not path.startswith("/"):
            return FileUploadResponse(path, error=_INVALID_PATH)
        try:
            self._sandbox.write_file(path, content)
        except (FileError, BadRequest) as error:
            return FileUploadResponse(path, error=_describe(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        if not path.startswith("/"):
            return FileDownloadResponse(path, error=_INVALID_PATH)
        try:
            return FileDownloadResponse(path, self._sandbox.read_file(path))
        except (FileError, BadRequest) as error:
            return FileDownloadResponse(path, error=_describe(error))


def _describe(error: FileError | BadRequest) -> str:
    """Returns Deep Agents' word for an error, or else its message."""
    return _ERRORS.get(error.errno, str(error)) if isinstance(error, FileError) else str(error)
