"""Makes the URLs of sandboxes' ports, and opens the listener that they lead to."""

import logging
from dataclasses import replace

from vmpool import ids, limits
from vmpool.config import split_address
from vmpool.config.network import PortsConfig
from vmpool.errors import BadRequest, HostError
from vmpool.gateway.supervisor import GatewaySupervisor
from vmpool.host.listeners import tcp_listener
from vmpool.saved.lease import Holder, Lease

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

    def check_reach(self, is_local: bool) -> None:
        """Raises if a caller on another host would get a URL on this one's loopback."""
        if not (is_local or self._config.url):
            raise HostError(
                "This daemon's URLs work only on its own host. For other hosts, the operator must set "
                "ports.url and ports.listen."
            )

    def grant(self, port: int, holder: Holder | None, lease: Lease) -> Lease:
        """Returns the lease with a key for the port, which is the same until it is revoked.

        An end user, the `holder`, gets a key of their own, which lapses with their token.
        """
        lease.check_not_cut()
        if not self.address:
            self._listen("127.0.0.1:0")
        lease = replace(lease, url_address=self.address)
        if _key_of(lease, port, holder):
            return lease
        if len(lease.urls) >= limits.MAX_URLS:
            raise BadRequest(f"The sandbox is at its limit of {limits.MAX_URLS} URLs. Revoke one first.")
        key = ids.new_url_key(self._tag)
        holders = {**lease.url_holders, key: holder} if holder else lease.url_holders
        return replace(lease, urls={**lease.urls, key: port}, url_holders=holders)

    def url_of(self, lease: Lease, port: int, holder: Holder | None) -> str:
        """Returns the URL of a port that has a key."""
        if not (key := _key_of(lease, port, holder)):
            raise BadRequest("The URL was revoked while it was made. Ask for it again.")
        return self._config.url.replace("*", key) if self._config.url else f"http://{self.address}/{key}"

    def _listen(self, address: str) -> None:
        listener = tcp_listener(address, "ports.listen")
        self.address = f"{address.rpartition(':')[0]}:{listener.getsockname()[1]}"
        self._gateway.listen(listener)


def _key_of(lease: Lease, port: int, holder: Holder | None) -> str | None:
    of_port = (key for key, known in lease.urls.items() if known == port)
    return next((key for key in of_port if lease.url_holders.get(key) == holder), None)
