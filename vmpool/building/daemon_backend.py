"""Serves a tenant's build. All that it runs or reaches goes through the daemon, within the tenant's pool."""

import base64
import json
import ssl
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from vmpool import Sandbox
from vmpool.building import registries
from vmpool.building.registries import Registries
from vmpool.client.blocking import Transport
from vmpool.client.call import Call, raw
from vmpool.errors import AtCapacity, BadRequest, HostError
from vmpool.host.programs import find_program
from vmpool.images.cache import Progress
from vmpool.images.templates import Template
from vmpool.images.tools import confinement
from vmpool.rpc.build_worker import Order

T = TypeVar("T")

_WAIT_FOR_ROOM_S = 600
_NO_LIMIT = 1 << 62
_FINAL = ("draining", "stopping", "restarting")
_HOST_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_MIRRORS = (Path("/etc/containers/registries.conf"), Path("/etc/containers/registries.conf.d"))


class _PatientTransport(Transport):
    """Waits out a full host, a quota or a rate, since a build has too much to lose."""

    def __init__(self, order: Order, progress: Progress) -> None:
        super().__init__(order.url, order.token, reconnect_s=0)
        self._progress = progress

    def send(self, call: Call[T]) -> T:
        gives_up_at, said = time.monotonic() + _WAIT_FOR_ROOM_S, None
        while True:
            try:
                return super().send(call)
            except AtCapacity as error:
                if error.reason in _FINAL or time.monotonic() > gives_up_at or not call.rewind():
                    raise
                if error.reason not in (said, "rate"):
                    self._progress.say(f"waiting for room. {error}")
                said = error.reason
                time.sleep(error.retry_after_s)


class DaemonBackend:
    """Asks the daemon, with the token that it lent for this build. `Backend` describes the methods."""

    def __init__(self, order: Order, progress: Progress) -> None:
        self.scratch = Path(order.scratch)
        self.step_timeout_s = order.timeout_s
        self._order = order
        self._transport = _PatientTransport(order, progress)

    def cached(self, key: str) -> Path | None:
        found = self._call("worker.cached", key=key)
        return Path(found) if found else None

    def store(self, key: str, file: Path) -> Path:
        return Path(self._call("worker.store", key=key, file=str(file)))

    def holds(self, image: Path) -> bool:
        return image.parent == Path(self._order.images)

    def find_template(self, name: str) -> Template:
        return Template(**self._call("worker.find_template", name=name))

    @contextmanager
    def pulling(self, reference: str) -> Iterator[Registries]:
        """Confines skopeo, whose only way out of this process's network is a sandbox's proxy."""
        proxy = self._call("worker.open_proxy")
        try:
            with tempfile.TemporaryDirectory(dir=self.scratch) as work:
                yield self._confined(Path(work), proxy["port"], reference)
        except HostError as error:
            notes = "".join(f" {note}" for note in self._call("worker.denials", sandbox=proxy["sandbox"]))
            raise BadRequest(f"{error}{notes}") from None
        finally:
            self._call("kill", sandbox=proxy["sandbox"])

    @contextmanager
    def sandbox(self, image: str) -> Iterator[Sandbox]:
        info = self._call("worker.create", template=asdict(Template.bare(image)))
        owner: Any = SimpleNamespace(_transport=self._transport)
        with Sandbox(owner, info) as box:
            yield box

    def try_out(self, name: str, template: Template) -> None:
        try:
            info = self._call("worker.create", template=asdict(template), is_the_result=True)
        except HostError as error:
            raise BadRequest(f"The template was built, but is not saved. {error}") from None
        self._call("kill", sandbox=info["id"])

    def _call(self, method: str, **parameters: object) -> Any:
        return self._transport.send(raw(method, **parameters))

    def _confined(self, work: Path, port: int, reference: str) -> Registries:
        (root := work / "root").mkdir()
        (bundle := work / "authorities.pem").write_bytes(
            _host_authorities() + self._order.trusted_pem.encode()
        )
        (logins := work / "logins.json").write_text(json.dumps({"auths": self._login_for(reference)}))
        readable = [Path(find_program("skopeo")), bundle, logins, *filter(Path.exists, _MIRRORS)]
        proxies = [f"{name}_PROXY=http://127.0.0.1:{port}" for name in ("HTTP", "HTTPS")]

        def confine(writable: Path) -> list[str | Path]:
            # The daemon watches how much of the disk the whole build takes.
            wrapper = confinement(root, _NO_LIMIT, [writable], readable)
            return [*wrapper, "env", "HOME=/tmp", f"SSL_CERT_FILE={bundle}", *proxies]

        return Registries(str(logins), confine=confine)

    def _login_for(self, reference: str) -> dict[str, dict[str, str]]:
        """Returns skopeo's `auths` for one image."""
        assert self._order.recipe
        registry = registries.registry_of(reference)
        logins = {registries.host_of(server): login for server, login in self._order.recipe.logins.items()}
        if not (login := logins.get(registry) or logins.get("*")):
            return {}
        return {registry: {"auth": base64.b64encode(":".join(login).encode()).decode()}}


def _host_authorities() -> bytes:
    for path in (ssl.get_default_verify_paths().cafile, *_HOST_BUNDLES):
        with suppress(OSError):
            return Path(path or "").read_bytes() + b"\n"
    return b""
