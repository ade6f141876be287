"""Makes the daemon's own requests to the servers that its configuration names."""

from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import requests

from vmpool.config.fields import is_loopback


@contextmanager
def streamed_request(
    method: str, url: str, timeout_s: float, body: object = None
) -> Iterator[requests.Response]:
    """Sends `body` as JSON, and gives the response unread. It follows no redirect. Blocks."""
    with requests.Session() as session:
        # A proxy cannot reach this host's loopback.
        session.trust_env = not is_loopback(urlsplit(url).hostname or "")
        with session.request(
            method, url, json=body, timeout=timeout_s, allow_redirects=False, stream=True
        ) as response:
            yield response
