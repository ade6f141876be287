"""Names images in registries for skopeo, and finds the logins for them."""

import base64
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from vmpool.host.programs import find_program
from vmpool.images.cache import Progress
from vmpool.text import printable

_DOCKER_HUB = "docker.io"
_HELPER_S = 60


@dataclass(frozen=True)
class Registries:
    """These settings say how skopeo logs in to registries, whether it requires TLS, and where it runs."""

    authfile: str | None = None
    insecure: bool = False
    confine: Callable[[Path], list[str | Path]] | None = None
    """Gives the `wrapper` for a tenant, which must get none of the host's logins or files."""

    def wrapper(self, work: Path) -> list[str | Path]:
        """Returns what comes before skopeo in a command that may write to `work`."""
        return self.confine(work) if self.confine else []

    def skopeo(self, work: Path) -> list[str]:
        """Returns skopeo and its global options. A signature policy is about the operator's own images."""
        return [find_program("skopeo"), f"--tmpdir={work}", *(["--insecure-policy"] if self.confine else [])]

    @property
    def remedy(self) -> str:
        """Returns what to try when an image cannot be read."""
        if self.confine:
            return "A private registry needs a login, and the pool must allow the registry."
        return "A private registry needs `skopeo login` or --authfile, and one without TLS needs --insecure."

    def options(self, side: str = "") -> list[str]:
        """Returns skopeo's options. `side` is the prefix that `skopeo copy` needs, such as `src-`."""
        options = []
        if self.authfile:
            options.append(f"--authfile={self.authfile}")
        if self.insecure:
            options.append(f"--{side}tls-verify=false")
        return options

    @contextmanager
    def logged_in(self, reference: str, scratch: Path, progress: Progress) -> Iterator["Registries"]:
        """Yields these settings, with the login for an image if Docker keeps that in a `credsStore`.

        skopeo reads the rest of Docker's configuration by itself, but not that key.
        """
        registry = registry_of(reference)
        directory = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
        login = _stored_login(Path(self.authfile or directory / "config.json"), registry, progress)
        if not login:
            yield self
            return
        with tempfile.NamedTemporaryFile("w", dir=scratch) as file:
            json.dump({"auths": {registry: login}}, file)
            file.flush()
            yield replace(self, authfile=file.name)


def location(reference: str) -> str:
    """Returns skopeo's name for an image. A digest overrides a tag, and skopeo takes only one of them."""
    name, at, digest = reference.removeprefix("docker://").partition("@")
    if at and ":" in name.rpartition("/")[2]:
        name = name.rpartition(":")[0]
    return f"docker://{name}{at}{digest}"


def registry_of(reference: str) -> str:
    """Returns the host of the registry that an image's name points to."""
    first, slash, _ = reference.removeprefix("docker://").partition("/")
    return host_of(first) if slash and ("." in first or ":" in first or first == "localhost") else _DOCKER_HUB


def host_of(server: str) -> str:
    """Returns the registry that a key of Docker's `auths` stands for. The key may be a URL."""
    host = server.rpartition("://")[2].partition("/")[0]
    return _DOCKER_HUB if host.endswith(f".{_DOCKER_HUB}") else host


def _stored_login(config_file: Path, registry: str, progress: Progress) -> dict[str, str] | None:
    """Asks Docker's credential store for a registry's login, if `docker login` put one there."""
    try:
        config = json.loads(config_file.read_bytes())
        helper = f"docker-credential-{config['credsStore']}"
        servers = [server for server in config["auths"] if host_of(server) == registry]
    except (OSError, ValueError, LookupError, TypeError):
        # There is no such store, or skopeo says what is wrong with the file.
        return None
    if not servers or registry in (config.get("credHelpers") or ()):
        return None
    try:
        done = subprocess.run(
            [helper, "get"], input=servers[0].encode(), capture_output=True, timeout=_HELPER_S, check=True
        )
        answer = json.loads(done.stdout)
        user, secret = answer["Username"], answer["Secret"]
    except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError):
        # A public image needs no login.
        progress.say(printable(f"`{helper} get` gave no login for {registry}; going on without it", 300))
        return None
    if user == "<token>":
        return {"auth": base64.b64encode(b"<token>:").decode(), "identitytoken": secret}
    return {"auth": base64.b64encode(f"{user}:{secret}".encode()).decode()}
