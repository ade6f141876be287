"""Calls Firecracker's API. It blocks, so use it from a worker thread."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

import requests
import requests_unixsocket

from vmpool import deadlines
from vmpool.text import printable

Request = tuple[str, str, dict[str, Any]]
"""The method, the path and the JSON body."""


class ApiError(Exception):
    """Says that Firecracker refused a request or did not answer it."""


class _OneConnection(requests_unixsocket.UnixAdapter):  # type: ignore[misc]
    """Uses one connection for all paths.

    The stock adapter opens a connection for each path, and Firecracker refuses the eleventh.
    """

    def get_connection(self, url: str, proxies: object = None) -> Any:
        scheme, _, socket_name, _ = url.split("/", 3)
        return super().get_connection(f"{scheme}//{socket_name}")


def send_all(
    socket_address: str, calls: Iterable[Request], within_s: float = deadlines.RUNTIME_CALL_S
) -> None:
    """Sends the requests in order, and raises ApiError at the first that fails."""
    base = f"http+unix://{quote(socket_address, safe='')}"
    with requests.Session() as session:
        session.trust_env = False
        session.mount("http+unix://", _OneConnection(timeout=deadlines.RUNTIME_CALL_S))
        for method, path, body in calls:
            try:
                with session.request(
                    method, base + path, json=body, timeout=within_s, allow_redirects=False
                ) as response:
                    if response.status_code != 204:
                        raise ApiError(f"Firecracker refused {method} {path}: {_fault(response)}")
            except requests.RequestException as error:
                raise ApiError(
                    f"Firecracker did not answer {method} {path} ({type(error).__name__})"
                ) from None


def _fault(response: requests.Response) -> str:
    try:
        return printable(str(response.json()["fault_message"]))
    except (ValueError, KeyError, TypeError):
        return f"HTTP {response.status_code}"
