"""Defines `vmpool service`."""

import click

from vmpool.cli.common import stop_on_signals


@click.group()
def service() -> None:
    """Run the daemon under systemd."""


@service.command()
@click.option("--no-start", is_flag=True, help="Only write the files, as when building a machine's image.")
@click.option("--accept-known-holes", is_flag=True, help="Run even on a runtime with known vulnerabilities.")
@click.option("--allow-writable-code", is_flag=True, help="Run even from files that another user can change.")
def install(no_start: bool, accept_known_holes: bool, allow_writable_code: bool) -> None:
    """Set up, write the units, a group and a configuration, and start. After an upgrade, run it again."""
    from vmpool.admin import install as installer
    from vmpool.cli.progress import ProgressLines

    stop_on_signals()
    installer.install(ProgressLines(), not no_start, accept_known_holes, allow_writable_code)


@service.command()
def uninstall() -> None:
    """Pause the sandboxes, and remove what `install` wrote. State and a changed configuration stay."""
    from vmpool.admin import install as installer
    from vmpool.cli.progress import ProgressLines

    installer.uninstall(ProgressLines())
