"""Keeps the connection to NATS. Each one starts afresh, since NATS may have lost anything in between."""

import asyncio
import itertools
import logging
import math
import random
import socket
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from nats.aio.client import Client
from nats.errors import Error as NatsError
from nats.errors import NoServersError
from nats.js import JetStreamContext
from nats.js.errors import APIError, ServiceUnavailableError

from vmpool import deadlines
from vmpool.cluster.secret import Secret, read_line
from vmpool.config.cluster import ClusterConfig
from vmpool.errors import HostError
from vmpool.host.tasks import Tasks, in_thread, minding_cancellation, until, wait_at_most
from vmpool.text import printable

log = logging.getLogger(__name__)

ANSWER_S = 3 * deadlines.SCALE
RECONNECT_S = 10 * deadlines.SCALE
"""How long a lost connection counts as one that is about to be replaced, and not as an outage."""
_RETRY_S = 0.5
_POLL_S = 0.05


class NatsUnavailable(HostError):
    """Says that NATS did not do what was asked, or may not have."""


class RecordTooLarge(HostError):
    """Says that a record was not sent, since NATS would end the connection for its size."""


class JoinRefused(HostError):
    """Says that this node must not join the cluster."""


class NatsConnection:
    """Connects to one NATS server after another, and tells its subscribers of each connection."""

    def __init__(self, config: ClusterConfig, secret: Secret) -> None:
        """Reads the login and the certificates. Blocks."""
        self.config = config
        self.secret = secret
        self.problem: str | None = "it has not answered yet"
        self.up_since: float | None = None
        self.own_host: str | None = None
        """This node's address on the way to NATS."""
        self.on_connect: list[Callable[[JetStreamContext], Awaitable[None]]] = []
        """Each has its turn before NATS counts as up."""
        self.on_up: list[Callable[[], object]] = []
        self.watchers = Tasks()
        """They end with the connection."""
        self.first_try: asyncio.Future[JoinRefused | None] = asyncio.get_running_loop().create_future()
        self.max_payload = 1 << 20
        self._complaint: Exception | None = None
        self._options = _options(config)
        self._dropped: asyncio.Future[str] | None = None
        self._lost_at = -math.inf

    def bucket(self, kind: str) -> str:
        """Returns the name of one of this cluster's buckets."""
        return f"{self.config.name}_{kind}"

    async def stay_connected(self) -> None:
        """Connects, and reconnects for ever."""
        for url in itertools.cycle(random.sample(self.config.nats, len(self.config.nats))):
            refusal = None
            try:
                problem = await self._connect(url)
            except JoinRefused as error:
                problem, refusal = str(error), error
            except (NatsError, OSError, NatsUnavailable) as error:
                problem = _describe(self._cause_of(error))
            except Exception as error:
                log.exception("The connection to NATS failed")
                problem = repr(error)
            if self.up_since or not (self.first_try.done() or refusal):
                log.warning("NATS is away: %s. This node serves what it has, and keeps trying", problem)
            if self.up_since:
                self._lost_at = time.monotonic()
            self.problem, self.up_since = problem, None
            if not self.first_try.done():
                self.first_try.set_result(refusal)
            await asyncio.sleep(_RETRY_S * (0.5 + random.random()))

    def drop(self, why: str) -> None:
        """Ends the connection, so that the next one loads everything anew."""
        if self._dropped and not self._dropped.done():
            self._dropped.set_result(why)

    @asynccontextmanager
    async def request(self, seconds: float = ANSWER_S) -> AsyncIterator[None]:
        """Wraps a request, and raises NatsUnavailable for each failure.

        A failure that is no plain refusal also ends the connection.
        """
        dropped = self._dropped
        if not dropped or dropped.done():
            raise NatsUnavailable(f"NATS is away: {self.problem or 'the connection was lost'}.")
        try:
            async with _within(seconds):
                yield
        except (NatsError, OSError) as failure:
            error = self._cause_of(failure)
            if dropped is self._dropped and not (isinstance(error, APIError) and error.description):
                self.drop(_describe(error))
            raise NatsUnavailable(f"NATS failed: {_describe(error)}.") from None

    async def across_reconnections(self, work: Callable[[], Awaitable[None]]) -> None:
        """Does work that is safe to repeat, and repeats it on the next connection if this one fails.

        One late answer ends a connection, and callers should not notice that. In an outage this raises
        NatsUnavailable at once.
        """
        began = time.monotonic()
        while True:
            if connected_at := self.up_since:
                try:
                    return await work()
                except NatsUnavailable:
                    if self._dropped and not self._dropped.done() and self.up_since == connected_at:
                        raise
            waits_until = (began if connected_at else min(began, self._lost_at)) + RECONNECT_S
            if (left_s := waits_until - time.monotonic()) <= 0:
                raise NatsUnavailable(f"NATS is away: {self.problem or 'the connection was lost'}.")
            await wait_at_most(left_s, self._until_connected_after(connected_at))

    async def _until_connected_after(self, connected_at: float | None) -> None:
        await until(lambda: self.up_since not in (None, connected_at), _POLL_S)

    def _cause_of(self, failure: Exception) -> Exception:
        """Returns why NATS gave no answer. Its library tells that only to a callback, and goes on waiting."""
        return (
            self._complaint
            if self._complaint and isinstance(failure, TimeoutError | NoServersError)
            else failure
        )

    async def _connect(self, url: str) -> str:
        """Serves one connection, and returns the reason why it ended."""

        async def note_end() -> None:
            if not dropped.done():
                dropped.set_result(_describe(client.last_error or ConnectionError("it hung up")))

        async def note_complaint(error: Exception) -> None:
            self._complaint = error

        self._complaint = None
        client, dropped = Client(), asyncio.get_running_loop().create_future()
        try:
            async with _within(2 * ANSWER_S):
                await client.connect(
                    url, note_complaint, closed_cb=note_end, allow_reconnect=False, **self._options
                )
            self.own_host = await in_thread(lambda: _own_host(url))
            self._dropped, self._complaint, self.max_payload = dropped, None, client.max_payload
            for prepare in self.on_connect:
                with minding_cancellation():
                    await prepare(client.jetstream(timeout=ANSWER_S))
            log.info("Joined the cluster `%s` at %s, as %s", self.config.name, url, self.config.node)
            self.problem, self.up_since = None, time.monotonic()
            for tell in self.on_up:
                tell()
            if not self.first_try.done():
                self.first_try.set_result(None)
            return str(await dropped)
        finally:
            self._dropped = None
            self.watchers.cancel()
            with suppress(NatsError, OSError, RuntimeError):
                async with _within(1):
                    await client.close()


@asynccontextmanager
async def _within(seconds: float) -> AsyncIterator[None]:
    async with asyncio.timeout(seconds):
        with minding_cancellation():
            yield


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, APIError) and error.description:
        return printable(error.description, 200)
    if isinstance(error, ServiceUnavailableError):
        return "it has no JetStream (start it with -js)"
    if isinstance(error, ConnectionRefusedError):
        return "nothing listens at its address"
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return printable(text.removeprefix("nats: ").removeprefix("NATS failed: ").rstrip("."), 200)


def _own_host(url: str) -> str:
    """Returns this host's address on the way to a server. It blocks, and sends nothing."""
    family, kind, _, _, address = socket.getaddrinfo(urlsplit(url).hostname, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def _options(config: ClusterConfig) -> dict[str, Any]:
    options: dict[str, Any] = {"name": f"vmpool {config.node}", "connect_timeout": ANSWER_S}
    # It tries the first connection again whatever `allow_reconnect` says, and takes 0 for no limit.
    options |= {"max_reconnect_attempts": 1, "reconnect_time_wait": 0}
    if config.nats_login_file:
        user, colon, password = read_line(config.nats_login_file, "cluster.nats_login_file").partition(":")
        options |= {"user": user, "password": password} if colon else {"token": user}
    if config.nats_ca_file:
        try:
            options["tls"] = ssl.create_default_context(cafile=config.nats_ca_file)
        except OSError as error:
            raise HostError(f"Cannot load cluster.nats_ca_file: {error.strerror}. It must be PEM.") from None
    return options
