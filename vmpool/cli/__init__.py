"""Defines the `vmpool` command. It imports only the subcommand that runs, and so starts fast."""

import importlib
import io
import os
import signal
import sys

import click

from vmpool import __version__
from vmpool.cli import common
from vmpool.errors import VmpoolError, host_error

_COMMANDS_BY_MODULE = {
    "audit": "audit baseline quarantine",
    "backup": "backup restore",
    "batch": "batch",
    "bench": "bench",
    "copy": "cp",
    "disk": "df prune",
    "drill": "drill",
    "operate": "doctor drain mcp reload restart serve setup status stop",
    "run": "exec run",
    "sandboxes": "create fork kill ls network pause resume url",
    "service": "service",
    "shell": "shell",
    "snapshot": "snapshot",
    "template": "template",
    "token": "token",
    "top": "top",
    "volume": "volume",
}
_MODULE_OF = {name: module for module, names in _COMMANDS_BY_MODULE.items() for name in names.split()}
_PASS_ON_STATUS = ("run", "exec", "shell")
_LINUX_ONLY = ("backup", "bench", "df", "doctor", "drill", "prune", "restore", "service", "setup", "template")
_BROKEN_PIPE_STATUS = 141
"""What a shell reports for SIGPIPE, a signal that Windows lacks."""


class _LazyGroup(click.Group):
    """Imports a subcommand's module when the subcommand is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULE_OF)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # click suggests a name from those that are loaded, so a typing error loads them all.
        for name in [cmd_name] if cmd_name in _MODULE_OF else _MODULE_OF:
            members = vars(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}")).values()
            self.add_command(next(m for m in members if isinstance(m, click.Command) and m.name == name))
        return super().get_command(ctx, cmd_name)


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, prog_name="vmpool")
@click.pass_context
def vmpool(context: click.Context) -> None:
    """Runs untrusted code in warm Firecracker microVMs or gVisor sandboxes."""
    if sys.platform != "linux" and context.invoked_subcommand in _LINUX_ONLY:
        raise common.needs_linux(context.invoked_subcommand)


def main() -> None:
    """Runs the command line, and turns errors into messages and exit statuses."""
    if sys.platform == "win32" and isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe there has a legacy code page, which cannot hold every label or file name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # On Windows, click would expand the `*` and `$HOME` that are meant for the sandbox's shell.
        vmpool.main(prog_name="vmpool", standalone_mode=False, windows_expand_args=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        os._exit(_BROKEN_PIPE_STATUS)
    except (VmpoolError, OSError) as error:
        click.echo(f"vmpool: {host_error(error, 'go on') if isinstance(error, OSError) else error}", err=True)
        # These commands exit with the guest's status, which must not be mistaken for vmpool's own.
        sys.exit(125 if sys.argv[1] in _PASS_ON_STATUS else 1)
