"""Kills that race with a sandbox's start and its calls."""

import asyncio
import random

import pytest

from tests.support.daemon import wait_until
from vmpool import AsyncClient, AtCapacity, SandboxGone
from vmpool.deadlines import SCALE


@pytest.mark.slow
async def test_two_kills_and_a_run_at_any_point_of_a_start_free_the_place_once(make_daemon):
    daemon = make_daemon(limits={"max_sandboxes": 1}).start()
    chance, outcomes = random.Random(26), set()

    async def after(seconds, call):
        await asyncio.sleep(seconds)
        return await call()

    # The kills come later after each race that they win, and sooner after each that they lose. So on a
    # machine of any speed they land around the run's end.
    spans_s = {"running": 0.004 * SCALE, "paused": 0.3 * SCALE}
    async with AsyncClient(daemon.url) as client:
        for turn in range(100 if SCALE == 1 else 6):
            box, state = await client.create(), "running" if turn % 4 else "paused"
            # A sandbox has an id while it starts only if it is being resumed.
            if state == "paused":
                await box.pause()
            *kills, run = await asyncio.gather(
                *(after(chance.uniform(0, spans_s[state]), box.kill) for _ in range(2)),
                after(chance.uniform(0, 0.002), lambda box=box: box.run_code("6 * 7")),
                return_exceptions=True,
            )
            assert kills == [None, None]
            outcomes.add(run.reason if isinstance(run, SandboxGone) else run.value)
            spans_s[state] *= 1.3 if isinstance(run, SandboxGone) else 0.4
            with pytest.raises(SandboxGone, match="killed"):
                await box.run_code("1")
            assert await client.list() == []
        assert outcomes <= {"42", "killed"}
        assert len(outcomes) == 2 or SCALE > 1
        await client.create()
        with pytest.raises(AtCapacity):
            await client.create()
    wait_until(lambda: daemon.pool()["settled"] and not any(daemon.home.glob("saved/*")))
    assert len(daemon.machines()) == 1 + daemon.pool()["ready"] + 1
