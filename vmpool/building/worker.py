"""Makes one template or volume for a tenant, in a process that the daemon starts, limits and watches.

Parsing and unpacking what a tenant sent can take any time and memory, which the daemon must not spend.
"""

import os
import stat
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vmpool import errors
from vmpool.building import containerfile
from vmpool.building.build import Build, Request
from vmpool.building.containerfile import Instruction
from vmpool.building.context import Context
from vmpool.building.daemon_backend import DaemonBackend
from vmpool.building.tree_archive import TooLarge, unpack_tree
from vmpool.client.ignore_file import IgnoreFile
from vmpool.errors import BadRequest, StorageQuotaFull, VmpoolError, host_error
from vmpool.images import rootfs
from vmpool.images.tools import plain_output, run_confined
from vmpool.rpc import wire
from vmpool.rpc.build_worker import Order, Recipe
from vmpool.text import size

_SPARE_BYTES = 64 << 20


def _send(*message: object) -> None:
    sys.stdout.buffer.write(wire.frame(message))
    sys.stdout.buffer.flush()


class _Events:
    """Sends a build's progress to the daemon, for the caller."""

    def say(self, line: str) -> None:
        self.output("stderr", f"[vmpool] {line}\n".encode(errors="replace"))

    def tick(self, detail: str) -> None:
        pass

    def output(self, stream: str, data: bytes) -> None:
        _send(wire.EVENT, stream, data)


def _unpack(order: Order, top: Path) -> None:
    room = order.most_bytes
    top.mkdir(parents=True)
    for folder, archive in order.archives.items():
        (top / folder).mkdir(exist_ok=True)
        try:
            room -= unpack_tree(Path(archive), top / folder, room, readable=not order.recipe)
        except ValueError as error:
            raise BadRequest(f"Bad archive: {error}.") from None
        except TooLarge:
            raise StorageQuotaFull(
                f"The files take more than the {size(order.most_bytes)} that is left of your quota "
                "(max_stored_mib). Remove a template, a volume or a snapshot."
            ) from None
        os.unlink(archive)


def _make_volume(order: Order) -> str:
    work = Path(order.scratch, "volume")
    _unpack(order, work / "files")
    run_confined(
        *(*rootfs.PACK, "--all-root", work / "image", work / "files"),
        directory=work,
        most_file_bytes=2 * order.most_bytes + _SPARE_BYTES,
        remedy="Correct the cause and try again",
    )
    return str(plain_output(work / "image", stat.S_ISREG))


def _build_template(order: Order, recipe: Recipe) -> dict[str, Any]:
    if recipe.instructions is None:
        instructions = list(containerfile.parse(recipe.containerfile, "Containerfile"))
    else:
        instructions = [Instruction(*given) for given in recipe.instructions]
    _unpack(order, context := Path(order.scratch, "context"))
    request = Request(
        source="a tenant's build",
        instructions=instructions,
        # The client has left out what its ignore file names.
        context=Context(context, IgnoreFile()),
        arguments=recipe.build_args,
        start=recipe.start,
        ready=recipe.ready,
        use_cache=not recipe.no_cache,
    )
    events = _Events()
    return asdict(Build(DaemonBackend(order, events), request, events).run(order.name))


def main() -> None:
    """Follows the order on standard input."""
    order = Order.model_validate_json(sys.stdin.buffer.read())
    os.umask(0o022)
    try:
        _send(wire.RESULT, _build_template(order, order.recipe) if order.recipe else _make_volume(order))
    except VmpoolError as error:
        _send(wire.ERROR, errors.to_wire(error))
    except OSError as error:
        _send(wire.ERROR, errors.to_wire(host_error(error, f"make `{order.name}`")))


if __name__ == "__main__":
    main()
