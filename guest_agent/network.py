"""Points the template's programs at the gateway, and makes them trust its certificates."""

import os
from contextlib import suppress

from guest_agent.connections import reset_outside_connections
from guest_agent.layout import APP_DIR, PROXY_PORT
from guest_agent.operation import Operation
from guest_agent.settings import settings
from guest_agent.tunnel import tunnel

_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
# There, it outlasts `update-ca-certificates`.
_AUTHORITY = "/usr/local/share/ca-certificates/vmpool.crt"
# For the libraries that bring a bundle of their own.
_BUNDLE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")


def _proxy_variables() -> dict[str, str]:
    # Not `socks5h://` even for ALL_PROXY: some libraries fail on that unless an extra is installed.
    variables = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), f"http://127.0.0.1:{PROXY_PORT}")
    variables["no_proxy"] = f"localhost,127.0.0.1,::1,0.0.0.0,{os.uname().nodename}"
    return {
        **variables,
        **{name.upper(): value for name, value in variables.items()},
        "NODE_OPTIONS": f"--require={APP_DIR}/guest_agent/node_proxy.js",
    }


def _write(path: str, text: str, mode: str = "w") -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, mode) as file:
        file.write(text)


def _trust(authority: str) -> None:
    if authority != settings.authority:
        _write(_AUTHORITY, authority)
        _write(_BUNDLE, f"\n{authority}", "a")
        settings.authority = authority


def connect(operation: Operation) -> None:
    """Sets up DNS or the proxy, and the gateway's certificate.

    It runs after each restore, since the pool's secrets may differ from those at the snapshot.
    """
    arguments = operation.arguments
    env = dict(arguments["env"])
    if resolver := arguments.get("resolver"):
        reset_outside_connections()
        if not settings.connected:
            with suppress(FileNotFoundError):
                os.unlink("/etc/resolv.conf")
            wait_s = min(30, int(5 * settings.time_scale))
            _write("/etc/resolv.conf", f"nameserver {resolver}\noptions timeout:{wait_s}\n")
    else:
        tunnel.start_afresh()
        env |= _proxy_variables()
    if authority := arguments.get("authority"):
        # A sandbox whose disk is full must still resume.
        with suppress(OSError):
            _trust(authority)
        env |= {**dict.fromkeys(_BUNDLE_VARIABLES, _BUNDLE), "NODE_EXTRA_CA_CERTS": _AUTHORITY}
    if "NODE_OPTIONS" in env and (own := settings.template_env.get("NODE_OPTIONS")):
        env["NODE_OPTIONS"] += f" {own}"
    settings.network_env, settings.connected = env, True
    operation.finish({})
