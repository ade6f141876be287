"""Makes the URLs of sandboxes' ports, and opens the listener that they lead to."""

import logging
from dataclasses import replace

from vmpool import ids, limits
from vmpool.config import split_address
from vmpool.config.network import PortsConfig
from vmpool.errors import BadRequest, HostError
from vmpool.gateway.supervisor import GatewaySupervisor
from vmpool.host.listeners import tcp_listener
from vmpool.saved.lease import Lease

log = logging.getLogger(__name__)


class Urls:
    """Knows where URLs lead. The gateway serves them."""

    def __init__(self, config: PortsConfig, gateway: GatewaySupervisor, tag: str) -> None:
        self._tag = tag
        self._config = config
        self._gateway = gateway
        self.address: str | None = None

    def start(self, adopted: list[Lease]) -> None:
        """Opens the configured listener.

        One that was opened on demand comes back on its port, if it has URLs.
        """
        if self._config.listen:
            self._listen(self._config.listen)
        elif address := next((lease.url_address for lease in adopted if lease.urls), None):
            try:
                self._listen(f"127.0.0.1:{split_address(address)[1]}")
            except HostError as error:
                log.warning("Sandboxes' URLs no longer work, and must be asked for again. %s", error)

    def grant(self, port: int, lease: Lease) -> Lease:
        """Returns the lease with a key for the port, which is the same until it is revoked."""
        lease.check_not_cut()
        if not self.address:
            self._listen("127.0.0.1:0")
        if port in lease.urls.values():
            return replace(lease, url_address=self.address)
        if len(lease.urls) >= limits.MAX_URLS:
            raise BadRequest(f"The sandbox is at its limit of {limits.MAX_URLS} URLs. Revoke one first.")
        key = ids.new_url_key(self._tag)
        return replace(lease, urls={**lease.urls, key: port}, url_address=self.address)

    def url_of(self, lease: Lease, port: int) -> str:
        """Returns the URL of a port that has a key."""
        key = next(key for key, known in lease.urls.items() if known == port)
        return self._config.url.replace("*", key) if self._config.url else f"http://{self.address}/{key}"

    def _listen(self, address: str) -> None:
        listener = tcp_listener(address, "ports.listen")
        self.address = f"{address.rpartition(':')[0]}:{listener.getsockname()[1]}"
        self._gateway.listen(listener)
