"""Defines `vmpool bench`."""

import click

from vmpool.cli.common import config_option, stop_on_signals


@click.command()
@config_option
@click.option("--quick", is_flag=True, help="Use small pools and few samples.")
@click.option("--only", multiple=True, metavar="MEASURE", help="Run just this measure. It may be repeated.")
@click.option(
    "-o", "--output", default="bench-results", show_default=True, metavar="DIRECTORY", help="Write here."
)
def bench(config_path: str | None, quick: bool, only: tuple[str, ...], output: str) -> None:
    """Measure speed against baselines, with daemons of its own. Writes a table, JSON and plots."""
    from pathlib import Path

    from vmpool.bench.run import run_bench
    from vmpool.cli.progress import ProgressLines
    from vmpool.config import load_config

    stop_on_signals()
    progress = ProgressLines()
    report = run_bench(load_config(config_path), only, quick, Path(output), progress)
    progress.say(f"The table, the samples and the plots are in {output}")
    click.echo(report, nl=False)
