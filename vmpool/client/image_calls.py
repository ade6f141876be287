"""The client's methods on a tenant's own templates and volumes."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from vmpool.client.call import Call, void
from vmpool.client.calls import OnOutput, streamed
from vmpool.client.directories import HostPath
from vmpool.client.results import TemplateInfo, VolumeInfo
from vmpool.errors import BadRequest
from vmpool.text import printable


def build_template(
    _: object,
    name: str,
    containerfile: str | bytes | os.PathLike[str],
    context: HostPath | None = None,
    build_args: dict[str, str] | None = None,
    on_output: OnOutput | None = None,
    *,
    pool: str | None = None,
    memory_mib: int | None = None,
    disk_mib: int | None = None,
    logins: Mapping[str, tuple[str, str]] | None = None,
    start: str | None = None,
    ready: str | None = None,
    no_cache: bool = False,
) -> Call[TemplateInfo]:
    """Builds a template for your tenant, in place of any that has its name. It needs `--allow-build`.

    A step that fails raises `BadRequest`, and an older template of that name stays.

    Args:
        name: What `create(template=...)` will call it.
        containerfile: The text of a Containerfile, or the `Path` of one.
        context: The folder or the tar file that COPY reads from. A folder's `.dockerignore` applies.
        build_args: Values for the file's ARG instructions.
        on_output: Gets what the steps print as it comes, and on `stderr` a line as each one begins.
        pool: The pool whose network and secrets the build has. Leave it out for the default pool.
        memory_mib: The memory for the steps. The default is 2048, as far as the pool allows.
        disk_mib: How much the steps may write. The default is 4096, as far as the pool allows.
        logins: A user and a password for each private registry, by its host.
        start: A command to have running in every sandbox.
        ready: A command that must succeed before `start` counts as started.
        no_cache: Runs every step again.
    """
    # These need pathlib and re, which are slow to import.
    from pathlib import Path

    from vmpool.client.ignore_file import IgnoreFile
    from vmpool.client.text_files import read_text

    file = Path(containerfile) if isinstance(containerfile, os.PathLike) else None
    parameters = {
        "name": name,
        "containerfile": read_text(file) if file else containerfile,
        "build_args": build_args,
        "pool": pool,
        "memory_mib": memory_mib,
        "disk_mib": disk_mib,
        "logins": logins and dict(logins),
        "start": start,
        "ready": ready,
        "no_cache": no_cache,
    }
    call = streamed("template.build", parameters, TemplateInfo, on_output)
    if context is not None:
        call.upload = _upload_of(context, "context", IgnoreFile.find(Path(context), file))
    return call


def list_templates(_: object) -> Call[list[TemplateInfo]]:
    """Lists the templates that your tenant has built, by name."""
    return Call("template.list", {}, lambda found: list(map(TemplateInfo, found)))


def remove_template(_: object, name: str) -> Call[None]:
    """Removes a template of your tenant's. The sandboxes and snapshots that started from it go on."""
    return void("template.remove", name=name)


def create_volume(_: object, name: str, source: HostPath) -> Call[VolumeInfo]:
    """Stores files for your tenant's sandboxes to mount, read-only. It needs `--allow-build`.

    Args:
        name: What `create(volumes=...)` will call it. It must be new.
        source: A folder, or a tar file, which may be compressed. Symbolic links are kept as links.
    """
    from vmpool.client.ignore_file import IgnoreFile

    return Call(
        "volume.create", {"name": name}, VolumeInfo, upload=_upload_of(source, "source", IgnoreFile())
    )


def list_volumes(_: object) -> Call[list[VolumeInfo]]:
    """Lists your tenant's volumes, by name."""
    return Call("volume.list", {}, lambda found: list(map(VolumeInfo, found)))


def remove_volume(_: object, name: str) -> Call[None]:
    """Removes a volume of your tenant's. The sandboxes and snapshots that have it keep it."""
    return void("volume.remove", name=name)


def _upload_of(path: HostPath, argument: str, ignore_file: Any) -> Iterable[bytes]:
    from vmpool.client.folder_archive import FolderArchive

    if not (os.path.isdir(path) or (os.path.isfile(path) and os.path.getsize(path))):
        raise BadRequest(f"Bad {argument}: {printable(os.fspath(path))} is not a folder or a tar file.")
    return FolderArchive(os.fspath(path), ignore_file)
