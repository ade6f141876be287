"""Logs to stderr, or where that is systemd's journal, to the journal itself with fields."""

import logging
import os
import socket
import struct

_SOCKET = "/run/systemd/journal/socket"
_FIELDS = ("sandbox", "tenant", "pool", "reason")
"""Given as a record's `extra`, each becomes a field such as VMPOOL_SANDBOX."""
_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


class _Journal(logging.StreamHandler):  # type: ignore[type-arg]
    """Sends records to the journal, or to stderr if that fails."""

    def __init__(self) -> None:
        super().__init__()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)

    def emit(self, record: logging.LogRecord) -> None:
        fields = {
            "MESSAGE": self.format(record),
            "PRIORITY": _PRIORITIES.get(record.levelno, 2),
            "SYSLOG_IDENTIFIER": "vmpool",
            "LOGGER": record.name,
            **{f"VMPOOL_{name.upper()}": getattr(record, name) for name in _FIELDS if hasattr(record, name)},
        }
        # Each value has its length before it, so no text can add a field.
        values = {name: str(value).encode(errors="replace") for name, value in fields.items()}
        entry = b"".join(
            b"%s\n%s%s\n" % (name.encode(), struct.pack("<Q", len(value)), value)
            for name, value in values.items()
        )
        try:
            self._socket.sendto(entry, _SOCKET)
        except OSError:
            super().emit(record)


def start_logging(verbose: bool = False, prefix: str = "") -> None:
    """Sets up this process's logging."""
    stderr = os.fstat(2)
    handler: logging.Handler
    if os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}":
        handler, layout = _Journal(), f"{prefix}%(message)s"
    else:
        handler, layout = logging.StreamHandler(), f"%(asctime)s %(levelname)s {prefix}%(message)s"
    logging.basicConfig(format=layout, level="DEBUG" if verbose else "WARNING", handlers=[handler])
    logging.getLogger("vmpool").setLevel("DEBUG" if verbose else "INFO")
    # At their most verbose, the first would fill the log and the others put tokens in it.
    for name in ("pyroute2", "uvicorn", "websockets"):
        logging.getLogger(name).setLevel("WARNING")
