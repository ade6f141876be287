"""Short ways to run a batch."""

from textwrap import dedent

from vmpool import Program
from vmpool.deadlines import SCALE


def program(code, **options):
    return Program(dedent(code), **{"timeout_s": 30 * SCALE, **options})


def in_turn(client, *programs, isolation="process", **options):
    """With one at a time, programs share a sandbox for as long as it is fit for that."""
    programs = [program(entry) if isinstance(entry, str) else entry for entry in programs]
    return list(client.run_batch(programs, isolation=isolation, concurrency=1, **options))


def printed(results):
    assert all(done.exit_code == 0 for done in results), results
    return [done.stdout.strip() for done in results]
