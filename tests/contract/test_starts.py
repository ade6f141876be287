"""A start that fails or is cancelled at any step leaks nothing. Only the faults are not real."""

import asyncio
import errno
import functools
import gc
import inspect
import itertools
import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.daemon import leftovers
from vmpool.agent.link import AgentLink
from vmpool.errors import HostError
from vmpool.guests.guest import Guest
from vmpool.host import namespaces, process
from vmpool.host.cgroups import Cgroup
from vmpool.pool import snapshot_cache
from vmpool.runtimes.firecracker import api, jail, network
from vmpool.runtimes.machine import Machine

STEPS = [
    (Machine, "_write_record"),
    (Cgroup, "create"),
    (Cgroup, "limit_memory"),
    (jail, "hand_over"),
    (namespaces, "enter_private_mounts"),
    (network, "create_tap"),
    (network, "load_rules"),
    (Guest, "open_egress"),
    (process, "spawn"),
    (Machine, "run"),
    (api, "send_all"),
    (AgentLink, "connect"),
    (AgentLink, "call"),
    (AgentLink, "quiesce"),
    (snapshot_cache, "flush_files"),
]


class Faults:
    """Strikes at the step with the chosen number: a failure comes before it, and a cancellation during it."""

    def __init__(self, monkeypatch, kind):
        self.kind = kind
        self.loop = asyncio.get_running_loop()
        self.machine_ids = []
        self.aim(None, None)
        for owner, name in STEPS:
            monkeypatch.setattr(owner, name, self._wrap(getattr(owner, name)))
        new = Machine.new
        monkeypatch.setattr(Machine, "new", lambda parent: self._note(new(parent)))

    def aim(self, step, task):
        self.step, self.task, self.steps, self.struck = step, task, itertools.count(), None

    def _note(self, machine):
        self.machine_ids.append(machine.id)
        return machine

    def _strike(self, name):
        if next(self.steps) == self.step:
            self.struck = name
            if self.kind == "failure":
                raise OSError(errno.EIO, "injected")
            self.loop.call_soon_threadsafe(self.task.cancel)

    def _wrap(self, step):
        def blocking(*arguments, **options):
            self._strike(step.__name__)
            return step(*arguments, **options)

        async def awaited(*arguments, **options):
            return await blocking(*arguments, **options)

        return functools.wraps(step)(awaited if inspect.iscoroutinefunction(step) else blocking)


def held_by_this_process():
    # requests leaves the socket of a refused connection to the collector.
    gc.collect()
    children = set()
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if int(Path("/proc", entry, "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.add(entry)
    return children, len(os.listdir("/proc/self/fd"))


async def strike_at_each_step(faults, home, start):
    """Gives the steps that were struck, up to the first start that had none left."""
    held, struck = held_by_this_process(), []
    for step in itertools.count():
        faults.aim(step, asyncio.create_task(start()))
        (outcome,) = await asyncio.gather(faults.task, return_exceptions=True)
        if not isinstance(outcome, BaseException):
            await outcome.remove()
        for thread in threading.enumerate():
            if thread.name == "vmpool-worker":
                thread.join()
        assert leftovers(home, faults.machine_ids) == [], faults.struck
        assert held_by_this_process() == held, faults.struck
        if not faults.struck:
            assert not isinstance(outcome, BaseException)
            break
        assert isinstance(outcome, HostError if faults.kind == "failure" else asyncio.CancelledError), (
            faults.struck
        )
        struck.append(faults.struck)
    return struck


@pytest.mark.lab
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["failure", "cancellation"])
async def test_a_restore_that_ends_at_any_step_leaks_nothing(make_daemon, monkeypatch, kind):
    unstarted = make_daemon()
    source = unstarted.clone_source()
    await (await source.clone()).remove()
    struck = await strike_at_each_step(
        Faults(monkeypatch, kind), unstarted.home, lambda: source.clone(True, lambda: asyncio.sleep(0))
    )
    assert {"create", "enter_private_mounts", "spawn", "connect", "call"} <= set(struck)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["failure", "cancellation"])
async def test_a_boot_that_ends_at_any_step_leaks_nothing(make_daemon, monkeypatch, kind):
    unstarted = make_daemon()
    source = unstarted.clone_source()
    await (await source.clone()).remove()

    async def boot():
        shutil.rmtree(unstarted.home / "snapshots")
        return await source.first_clone()

    struck = await strike_at_each_step(Faults(monkeypatch, kind), unstarted.home, boot)
    assert {"spawn", "connect", "quiesce", "flush_files"} <= set(struck)
