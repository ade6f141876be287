"""Defines `vmpool batch`."""

import os
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, BinaryIO

import click

from vmpool import Client, ProgramResult
from vmpool.cli import batch_files, common
from vmpool.cli.progress import ProgressLines
from vmpool.text import printable


def _verdict(done: ProgramResult) -> str:
    if done.failure:
        return "not judged"
    if done.timed_out or done.out_of_memory:
        return "timed out" if done.timed_out else "out of memory"
    return "failed" if done.exit_code else "passed"


def _in_words(verdicts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.most_common()) or "no programs"


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False),
    help="Write the results here. If an earlier run left some, go on after them.",
)
@click.option(
    "--isolation",
    type=click.Choice(["sandbox", "process"]),
    default="sandbox",
    help="What each program gets for itself. The default is a sandbox.",
)
@click.option("-j", "--concurrency", type=click.IntRange(1), metavar="N", help="Run this many at once.")
@common.pool_option
@common.label_option
@click.option("--timeout", "timeout_s", type=float, metavar="SECONDS", help="For lines with no timeout_s.")
@click.option("--max-output-bytes", type=int, metavar="N", help="Keep this much of each stream.")
def batch(file: str, output: str | None, timeout_s: float | None, **options: Any) -> None:
    """Run each program of a JSON Lines FILE, and print its result. Exits with 1 if one has no verdict."""
    common.stop_on_signals()
    if output and os.path.exists(output) and file != "-" and os.path.samefile(file, output):
        raise click.UsageError("The results need a file of their own.")
    with ExitStack() as opened:
        # Never closed: a thread may be waiting on it for more.
        source = open(sys.stdin.fileno() if file == "-" else file, "rb", closefd=file != "-")  # noqa: SIM115
        entries = batch_files.read_entries(source, timeout_s)
        verdicts, target = Counter[str](), sys.stdout.buffer
        if output and output != "-":
            target = opened.enter_context(batch_files.open_results(output))
            verdicts.update(batch_files.skip_finished(target, entries))
        if verdicts:
            common.complain(f"vmpool: going on after the {verdicts.total():,} results in {output}")
        try:
            _run(opened.enter_context(Client()), entries, target, verdicts, options)
        except BaseException:
            if output:
                common.complain(f"vmpool: {_in_words(verdicts)} so far. The same command goes on from there.")
            raise
    ProgressLines().say(_in_words(verdicts))
    sys.exit(bool(verdicts["not judged"]))


def _run(
    client: Client,
    entries: Iterator[batch_files.Entry],
    target: BinaryIO,
    verdicts: Counter[str],
    options: dict[str, Any],
) -> None:
    under_way: deque[batch_files.Entry] = deque()

    def programs() -> Iterator[Any]:
        for entry in entries:
            under_way.append(entry._replace(program=None))
            yield entry.program

    progress, began = ProgressLines(), time.monotonic()
    for count, done in enumerate(client.run_batch(programs(), **options), 1):
        entry, verdict = under_way.popleft(), _verdict(done)
        verdicts[verdict] += 1
        target.write(batch_files.result_line(entry, verdict, done))
        target.flush()
        if done.failure:
            progress.say(f"vmpool: line {entry.line}: {printable(str(done.failure), 500)}")
        if not target.isatty():
            progress.tick(f"{_in_words(verdicts)}; {count / (time.monotonic() - began):.1f} a second")
