"""Defines `vmpool template`. It works on the state directory, and tells the daemon if one is running."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import click

from vmpool import paths
from vmpool.cli import common
from vmpool.client import admin_calls
from vmpool.errors import BadRequest, DaemonUnavailable, HostError
from vmpool.text import printable, size

if TYPE_CHECKING:
    from vmpool.building.build import Request
    from vmpool.cli.progress import ProgressLines
    from vmpool.images.cache import Progress
    from vmpool.images.store import ImageStore

_FILE = click.Path(exists=True, dir_okay=False)


@contextmanager
def _store() -> Iterator[tuple["ImageStore", "ProgressLines"]]:
    from pathlib import Path

    from vmpool.cli.progress import ProgressLines
    from vmpool.host.programs import require_root
    from vmpool.images.store import ImageStore

    require_root("Managing templates")
    common.stop_on_signals()
    os.umask(0o022)
    common.use_this_hosts_daemon()
    store, progress = ImageStore(Path(paths.state_dir()).resolve()), ProgressLines()
    with store.locked(progress):
        yield store, progress


def _roll(name: str, progress: "Progress") -> None:
    pools = []
    with suppress(DaemonUnavailable):
        try:
            pools = common.send(admin_calls.roll_template(name))
        except HostError as error:
            raise HostError(f"`{name}` is saved, but its pools still run the older one. {error}") from None
    if pools:
        progress.say(f"template `{name}`: now in the pools {', '.join(pools)}")
    else:
        progress.say(f"template `{name}`: ready. Try it with `vmpool create --template {name}`")


@click.group()
def template() -> None:
    """Build, list and move templates."""


@template.command()
@click.argument("name")
@click.option("--image", metavar="REFERENCE", help="Start from this image in a registry.")
@click.option("--archive", type=click.Path(exists=True), help="Start from an OCI or docker archive.")
@click.option("-f", "--file", type=_FILE, help="Follow this Containerfile.")
@click.option("--base", metavar="TEMPLATE", help="Start from this template. By default, python.")
@click.option(
    "--context", type=click.Path(exists=True, file_okay=False), help="By default, FILE's directory."
)
@click.option("--apt", multiple=True, metavar="PACKAGE", help="Install this with apt.")
@click.option("--pip", multiple=True, metavar="PACKAGE", help="Install this with pip.")
@click.option("--npm", multiple=True, metavar="PACKAGE", help="Install this with npm, globally.")
@click.option(
    "--build-arg",
    multiple=True,
    callback=common.pairs,
    metavar="NAME=VALUE",
    help="An ARG, or an installer's variable.",
)
@click.option("--start", metavar="COMMAND", help="Have this running in every sandbox.")
@click.option(
    "--start-once", is_flag=True, help="Start it before the snapshot. All sandboxes then share its keys."
)
@click.option("--ready", metavar="COMMAND", help="Count it as started only once this succeeds.")
@click.option("--warm-up", type=_FILE, help="A Python file to run before the snapshot.")
@click.option("--authfile", type=_FILE, help="Logins to registries, as Docker and Podman store them.")
@click.option("--insecure", is_flag=True, help="Use a registry that has no valid TLS.")
@click.option(
    "--allow", multiple=True, default=["*"], metavar="RULE", help="What steps may reach. By default, `*`."
)
@click.option(
    "--memory-mib", default=2048, type=click.IntRange(128), show_default=True, help="For the steps."
)
@click.option(
    "--disk-mib", default=4096, type=click.IntRange(16), show_default=True, help="What they may write."
)
@click.option("--no-cache", is_flag=True, help="Run every step again.")
@common.config_option
def build(name: str, config_path: str | None, **options: Any) -> None:
    """Build a template, or a built-in one such as docker. Pools that use it move over to it."""
    from vmpool.admin.setup import install_template
    from vmpool.building.build import Build
    from vmpool.building.local_backend import LocalBackend, Resources
    from vmpool.building.registries import Registries
    from vmpool.config import load_config
    from vmpool.images.templates import BUILT_IN
    from vmpool.policy.rules import expand
    from vmpool.text import check_name

    if sum(options[key] is not None for key in ("image", "archive", "file", "base")) > 1:
        raise click.UsageError("Give only one of --image, --archive, --file and --base.")
    config = load_config(config_path)
    try:
        check_name(name)
        expand(options["allow"], config.hosts)
    except ValueError as error:
        raise BadRequest(f"Cannot build `{printable(name, 64)}`: {error}.") from None
    origins = map(click.get_current_context().get_parameter_source, options)
    if name in BUILT_IN and click.core.ParameterSource.COMMANDLINE in origins:
        raise click.UsageError(f"`{name}` is built in. Choose another name, and use --base {name}.")
    request = _request_of(options)
    resources = Resources(list(options["allow"]), options["memory_mib"], options["disk_mib"])
    registries = Registries(options["authfile"], options["insecure"])
    with _store() as (store, progress):
        if name in BUILT_IN:
            install_template(config, name, next(iter(config.pools.values())).runtime, progress)
        else:
            backend = LocalBackend(config, store, resources, registries, progress)
            store.templates.save(name, Build(backend, request, progress).run(name))
        _roll(name, progress)


def _request_of(options: dict[str, Any]) -> "Request":
    from pathlib import Path

    from vmpool.building import containerfile
    from vmpool.building.build import TEMPLATE_SCHEME, Request
    from vmpool.building.context import Context
    from vmpool.client.ignore_file import IgnoreFile
    from vmpool.client.text_files import read_text

    instructions = context = None
    if options["file"]:
        file = Path(options["file"])
        directory = Path(options["context"] or file.parent)
        instructions = containerfile.parse(read_text(file), str(file))
        context = Context(directory, IgnoreFile.find(directory, file))
    base = f"{TEMPLATE_SCHEME}{options['base'] or 'python'}"
    return Request(
        source=options["image"] or options["archive"] or options["file"] or base,
        archive=options["archive"] and Path(options["archive"]),
        instructions=instructions,
        context=context,
        packages={key: list(options[key]) for key in ("apt", "pip", "npm")},
        arguments=options["build_arg"] or {},
        warm_up=options["warm_up"] and read_text(Path(options["warm_up"])),
        start=options["start"],
        start_once=options["start_once"],
        ready=options["ready"],
        use_cache=not options["no_cache"],
    )


@template.command("list")
@common.json_option
def list_templates(as_json: bool) -> None:
    """List the templates that this host has."""
    from pathlib import Path

    from vmpool.images import rootfs
    from vmpool.images.templates import BUILT_IN, Templates

    templates = Templates(Path(paths.state_dir()))
    names = [
        *(name for name in BUILT_IN if rootfs.template_image(name).path.exists()),
        *templates.own_names(),
    ]
    shown = ("source", "user", "workdir", "env", "start", "start_once", "ready")
    found = [
        {"name": name, "size": os.path.getsize(each.image), **{key: getattr(each, key) for key in shown}}
        for name, each in zip(names, map(templates.find, names), strict=True)
    ]
    if as_json:
        common.print_json(found)
    else:
        common.print_table(
            ["NAME", "SIZE", "SOURCE"], ((t["name"], size(t["size"]), t["source"]) for t in found)
        )


@template.command()
@click.argument("name")
@common.config_option
def remove(name: str, config_path: str | None) -> None:
    """Forget a template. `prune` then frees its image."""
    from vmpool.config import load_config

    if users := [
        pool for pool, settings in load_config(config_path).pools.items() if settings.template == name
    ]:
        raise BadRequest(f"The pool `{users[0]}` uses that template. Change the configuration first.")
    with _store() as (store, _):
        if name not in store.templates.own_names():
            raise BadRequest(
                f"You have no template `{printable(name, 64)}`. `vmpool template list` shows them."
            )
        store.templates.remove(name)


@template.command()
def prune() -> None:
    """Delete the build cache, and the images that nothing uses."""
    with _store() as (store, _):
        click.echo(f"Freed {size(store.prune())}.")


@template.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--kernel", is_flag=True, help="Add the guest kernels that this host has built.")
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False), help="The file to write.")
def export(names: tuple[str, ...], kernel: bool, output: str) -> None:
    """Write templates, kernels and the agent into one file, for other hosts."""
    from pathlib import Path

    from vmpool.building.bundles import export_bundle

    if not (names or kernel):
        raise click.UsageError("Name a template, or give --kernel.")
    with _store() as (store, _):
        export_bundle(store, names, kernel, Path(output))


@template.command("import")
@click.argument("file", type=_FILE)
def import_(file: str) -> None:
    """Take in what `export` wrote. Pools that use one of its templates move over to it."""
    from pathlib import Path

    from vmpool.building.bundles import import_bundle

    with _store() as (store, progress):
        for name in import_bundle(store, Path(file), progress):
            _roll(name, progress)
