"""Reads which sites plain HTTP asks for on a relayed connection, without changing or delaying a byte."""

import re
from collections.abc import Iterator

import h11

from vmpool.gateway.forwarding import MAX_HEAD_BYTES, header_text

_LOOKS_LIKE_HTTP = re.compile(rb"\sHTTP/\d", re.IGNORECASE)
_METHOD = re.compile(rb"[!-~]*(\s|$)")
_AUTHORITY = re.compile(rb"[a-z][a-z0-9+.-]*://([^/?#]*)", re.IGNORECASE)
_HTTP_2 = b"PRI * HTTP/2.0\r\n"


class UnreadableRequest(Exception):
    """Says that a client speaks HTTP/1, and that the site it wants cannot be told."""


class HostReader:
    """Follows a client's bytes, request by request, until they turn out to be another protocol."""

    def __init__(self) -> None:
        self._is_other_protocol = False
        self._first_line = b""
        self._http: h11.Connection | None = None
        self._has_seen_http = self._may_upgrade = False

    def hosts_in(self, data: bytes) -> Iterator[str]:
        """Takes the next bytes, and yields each host and port that a request which they complete names."""
        while data and not self._is_other_protocol:
            if not self._http:
                data = self._sniff(data)
                continue
            http = self._http
            http.receive_data(data)
            data = b""
            try:
                while (event := http.next_event()) is not h11.NEED_DATA:
                    if isinstance(event, h11.Request):
                        yield from self._hosts_of(event)
                    elif isinstance(event, h11.EndOfMessage):
                        data, self._http = http.trailing_data[0], None
                        break
            except h11.RemoteProtocolError:
                raise UnreadableRequest from None

    def _sniff(self, data: bytes) -> bytes:
        """Gives the bytes for the parser, once they hold a request's first line."""
        seen = self._first_line = (self._first_line + data).lstrip(b"\r\n\t ")
        line, has_ended, _ = seen.partition(b"\n")
        could_be_http = _METHOD.match(line) and not seen.startswith(_HTTP_2)
        if could_be_http and not has_ended:
            if len(line) <= MAX_HEAD_BYTES:
                return b""
            if re.match(rb"[A-Za-z-]{1,32}\s", line):
                raise UnreadableRequest
        self._first_line = b""
        if could_be_http and _LOOKS_LIKE_HTTP.search(line):
            self._http, self._has_seen_http = h11.Connection(h11.SERVER, MAX_HEAD_BYTES), True
            return seen
        if self._has_seen_http and not self._may_upgrade:
            raise UnreadableRequest
        self._is_other_protocol = True
        return b""

    def _hosts_of(self, request: h11.Request) -> Iterator[str]:
        if {b"content-length", b"transfer-encoding"} <= {name for name, _ in request.headers}:
            raise UnreadableRequest
        is_connect = request.method == b"CONNECT"
        self._may_upgrade = is_connect or bool(header_text(request, b"upgrade"))
        if is_connect:
            yield request.target.decode()
        elif url := _AUTHORITY.match(request.target):
            yield url[1].decode()
        if host := header_text(request, b"host"):
            yield host
