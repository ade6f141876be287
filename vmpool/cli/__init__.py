"""Defines the `vmpool` command. Each subcommand imports what it needs, so that the quick ones start fast."""

import io
import os
import signal
import sys

import click

from vmpool import __version__
from vmpool.cli import (
    audit,
    backup,
    bench,
    common,
    copy,
    drill,
    operate,
    run,
    sandboxes,
    service,
    shell,
    snapshot,
    template,
    token,
    top,
)
from vmpool.errors import VmpoolError, host_error

_PASS_ON_STATUS = ("run", "exec", "shell")
_LINUX_ONLY = ("backup", "bench", "doctor", "drill", "restore", "service", "setup", "template")
_BROKEN_PIPE_STATUS = 141
"""What a shell reports for SIGPIPE, a signal that Windows lacks."""


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="vmpool")
@click.pass_context
def vmpool(context: click.Context) -> None:
    """Runs untrusted code in warm Firecracker microVMs or gVisor sandboxes."""
    if sys.platform != "linux" and context.invoked_subcommand in _LINUX_ONLY:
        raise common.needs_linux(context.invoked_subcommand)


for _command in (
    *operate.COMMANDS,
    *audit.COMMANDS,
    *backup.COMMANDS,
    *run.COMMANDS,
    *sandboxes.COMMANDS,
    shell.shell,
    copy.cp,
    snapshot.snapshot,
    template.template,
    token.token,
    top.top,
    service.service,
    bench.bench,
    drill.drill,
):
    vmpool.add_command(_command)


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
