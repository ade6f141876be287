"""The soak's rounds, its killers, and its checks on what is left."""

import asyncio
import json
import os
import random
import signal
import sqlite3
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

from tests.soak.lifetimes import Lifetime
from tests.support.daemon import Daemon, free_port, processes_naming, settings_for, wait_until
from vmpool import AsyncClient

# Each round's share of the lifetimes, and whether it kills the daemon and runtime processes.
# The last two run on one daemon, so that its memory and descriptors can be compared.
ROUNDS = [(0.3, True, False), (0.3, True, True), (0.1, False, True), (0.3, False, True)]
READY = 4
MAX_GROWTH_MIB = 8


class Ledger:
    """A sandbox may be lost, or fail to start, only for a process of its own that was killed."""

    def __init__(self, home):
        self.home = home
        self.counts = Counter()
        self.victims = set()
        self.losses = []

    def machine_of(self, sandbox_id):
        with closing(sqlite3.connect(f"file:{self.home}/state.db?mode=ro", uri=True, timeout=30)) as db:
            row = db.execute("SELECT lease FROM leases WHERE id = ?", [sandbox_id]).fetchone()
        return row and json.loads(row[0])["machine"]

    def note_loss(self, machine, error):
        assert error.reason in ("crashed", "lost", "unresponsive"), error
        self.counts["sandboxes lost with their runtime"] += 1
        self.losses.append(machine)

    def note_failure(self, error):
        assert self.victims, error
        self.counts["starts or saves that failed with their runtime"] += 1

    def close_round(self):
        known = set(filter(None, self.losses))
        assert known <= self.victims, f"lost, and never killed: {known - self.victims}"
        assert len(self.losses) <= len(self.victims), "more sandboxes were lost than killed"
        self.victims, self.losses = set(), []


async def after_calls(count, ledger, over):
    """Says whether the round goes on. Calls and not seconds set the pace, so any host gets its kills."""
    due = ledger.counts["calls"] + count
    while ledger.counts["calls"] < due and not over.is_set():
        await asyncio.sleep(0.005)
    return not over.is_set()


async def kill_daemons(daemon, chance, ledger, over, every):
    while await after_calls(chance.uniform(0.2, 1.8) * every, ledger, over):
        is_kill = chance.random() < 0.75 or not ledger.counts["daemons killed"]
        ledger.counts["daemons killed" if is_kill else "daemons restarted"] += 1
        await asyncio.to_thread(daemon.crash if is_kill else daemon.leave)
        await asyncio.to_thread(daemon.start)


async def kill_runtimes(daemon, chance, ledger, over, every):
    """Any process of a machine's: its guest, its file server, or a command that starts or saves it."""
    while await after_calls(chance.uniform(1, 0.4 * every), ledger, over):
        with suppress(IndexError, ProcessLookupError):
            machine = chance.choice(sorted(daemon.machines()))
            os.kill(chance.choice(processes_naming(machine)), signal.SIGKILL)
            ledger.victims.add(machine)
            ledger.counts["runtime processes killed"] += 1


async def run_round(daemon, places, chance, ledger, lifetimes, killers, every):
    async def work(url, token):
        async with AsyncClient(url, token) as client:
            await all_connected.wait()
            for seed in seeds:
                await Lifetime(client, random.Random(seed), ledger).live()

    seeds = iter([chance.random() for _ in range(lifetimes)])
    over, all_connected = asyncio.Event(), asyncio.Barrier(len(places) + 1)
    async with asyncio.TaskGroup() as group:
        workers = [group.create_task(work(*place)) for place in places]
        await all_connected.wait()
        for killer in killers:
            group.create_task(killer(daemon, random.Random(chance.random()), ledger, over, every))
        await asyncio.wait(workers)
        over.set()
    ledger.close_round()


def at_rest(daemon):
    """Nothing may be left but the pool's ready clones and its prepared machine."""
    with daemon.client() as client:
        # A fresh sandbox whose caller gave up waits half a minute for it.
        wait_until(lambda: not client.list() and daemon.pool()["settled"], 60)
    wait_until(lambda: len(daemon.machines()) == READY + 1 and not any(daemon.home.glob("saved/*")))
    process = Path(f"/proc/{daemon.process.pid}")
    # Only the listener has the socket's name once the daemon has closed the last connection.
    wait_until(lambda: (process / "net/unix").read_text().count(f"{daemon.home}/.vmpool.sock") == 1)
    memory_kib = int((process / "status").read_text().partition("VmRSS:")[2].split()[0])
    return {"memory_mib": round(memory_kib / 1024, 1), "descriptors": len(os.listdir(process / "fd"))}


async def soak(home, lifetimes, clients, seed, runtime, every=250):
    pool = {"min_ready": READY, "max_ready": READY}
    sections = {"server": {"listen": f"127.0.0.1:{free_port()}"}, "limits": {"overcommit": 100}}
    daemon = Daemon(home, settings_for(runtime, {"default": pool}, **sections))
    chance, ledger, rests, began = random.Random(seed), Ledger(home), [], time.monotonic()
    try:
        daemon.start()
        urls, tokens = [daemon.url, daemon.http()], [daemon.token() for _ in range(3)]
        places = [(urls[number % 2], tokens[number % 3]) for number in range(clients)]
        for share, *kinds in ROUNDS:
            killers = [killer for killer, on in zip((kill_daemons, kill_runtimes), kinds, strict=True) if on]
            await run_round(daemon, places, chance, ledger, round(share * lifetimes), killers, every)
            rests.append(await asyncio.to_thread(at_rest, daemon))
            print(f"{time.monotonic() - began:.0f} s: {dict(ledger.counts)} {rests[-1]}", file=sys.stderr)
    finally:
        daemon.stop()
    before, after = rests[-2:]
    assert after["memory_mib"] - before["memory_mib"] < MAX_GROWTH_MIB, rests
    assert after["descriptors"] <= before["descriptors"], rests
    return {**ledger.counts, "seconds": round(time.monotonic() - began), "before": before, "after": after}
