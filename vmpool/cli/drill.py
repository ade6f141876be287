"""Defines `vmpool drill`."""

import sys

import click

from vmpool.cli import common


@click.command()
@common.config_option
@click.option("--pool", metavar="NAME", help="Only this pool.")
@common.json_option
def drill(config_path: str | None, pool: str | None, as_json: bool) -> None:
    """Try to get out of a sandbox of each pool, by ordinary means. Exits with 1 if a wall is missing."""
    from vmpool.cli.progress import ProgressLines
    from vmpool.config import load_config
    from vmpool.drill.run import run_drill

    common.stop_on_signals()
    outcomes = run_drill(load_config(config_path), pool, ProgressLines())
    missing = sum(bool(outcome.breach) for outcome in outcomes)
    if as_json:
        shown = [
            {key: value for key, value in vars(one).items() if key not in ("sandbox", "is_monitors")}
            for one in outcomes
        ]
        common.print_json({"ok": not missing, "walls": shown})
    else:
        rows = (
            (
                one.pool,
                one.wall,
                f"MISSING: {one.breach}" if one.breach else "held",
                ", ".join(one.detected) or "-",
            )
            for one in outcomes
        )
        common.print_table(["POOL", "WALL", "RESULT", "DETECTED BY"], rows)
        click.echo(f"Walls that are missing: {missing}." if missing else "Every wall held.")
    sys.exit(bool(missing))
