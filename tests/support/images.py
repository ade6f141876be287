"""Small OCI images, and a registry on loopback that wants a login."""

import base64
import io
import json
import socket
import subprocess
import tarfile
import tempfile
from contextlib import contextmanager, suppress

from tests.support.assets import CONTAINER_TOOLS
from tests.support.daemon import MEMORY_MIB, wait_until
from vmpool.deadlines import SCALE
from vmpool.images import rootfs

LOGIN = "builder:open sesame"
_PASSWORDS = "builder:$2b$04$ykgaPJcyn/ij.AKz8dkdm.Xp9C/yS2387h1TcL4cGMnP5zhc3sn9O\n"
_PROGRAMS = "sh cat echo env id ls mkdir pwd rm sleep stat test touch true wget httpd"


def run(*argv, **options):
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, **options).stdout


def copy_image(*arguments):
    run("skopeo", f"--tmpdir={tempfile.gettempdir()}", "copy", *arguments)


def layer(path, entries):
    """Bytes make a file, text a link, and None a directory. A path is copied."""
    with tarfile.open(path, "w") as archive:
        for name, content in entries.items():
            info = tarfile.TarInfo(name)
            info.mode = 0o755
            if isinstance(content, bytes):
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
            elif isinstance(content, str | None):
                info.type, info.linkname = (tarfile.SYMTYPE, content) if content else (tarfile.DIRTYPE, "")
                archive.addfile(info)
            else:
                archive.add(content, name)
    return path


def busybox():
    links = {f"bin/{name}": "busybox" for name in _PROGRAMS.split()}
    return {"bin": None, "bin/busybox": CONTAINER_TOOLS.require() / "busybox", **links}


def small_python():
    """The agent's own, where an image would have it."""
    tree = rootfs.agent_image().require() / rootfs.TREE
    programs = {"usr/bin": None, "usr/bin/python3": tree / "usr/bin/vmpool-agent"}
    return {"usr": None, **programs, "usr/lib": tree / "usr/lib", "lib": tree / "lib", "lib64": "lib"}


def make_image(directory, layers, *settings):
    """Gives skopeo's name for it. `settings` are options of `umoci config`."""
    image = f"{directory}/layout:latest"
    run("umoci", "init", f"--layout={directory}/layout")
    run("umoci", "new", f"--image={image}")
    for entries in layers:
        run("umoci", "raw", "add-layer", f"--image={image}", layer(directory / "layer.tar", entries))
    run("umoci", "config", f"--image={image}", *settings)
    return f"oci:{image}"


@contextmanager
def registry(directory, tls_pem=None):
    """Gives its address, and a file with the login."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"127.0.0.1:{port}"
    (directory / "passwords").write_text(_PASSWORDS)
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(directory / "registry")}},
        "http": {"addr": address},
        "auth": {"htpasswd": {"realm": "tests", "path": str(directory / "passwords")}},
    }
    if tls_pem:
        settings["http"]["tls"] = dict.fromkeys(("certificate", "key"), str(tls_pem))
    (directory / "registry.yml").write_text(json.dumps(settings))
    logins = {"auths": {address: {"auth": base64.b64encode(LOGIN.encode()).decode()}}}
    (directory / "logins.json").write_text(json.dumps(logins))

    def answers():
        assert server.poll() is None
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return True

    argv = [CONTAINER_TOOLS.require() / "docker-registry", "serve", directory / "registry.yml"]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(answers)
            yield address, directory / "logins.json"
        finally:
            server.kill()


def build(daemon, *options, name="own", succeeds=True, env=None, timeout_s=170):
    with daemon.inside():
        arguments = ("template", "build", name, "--memory-mib", MEMORY_MIB, *options)
        done = daemon.cli(*arguments, timeout=timeout_s * SCALE, env=daemon.env | (env or {}))
    assert (done.returncode == 0, "Traceback" in done.stderr) == (succeeds, False), done.stderr
    assert not (daemon.home / "templates/scratch").exists()
    return done.stderr
