"""Runs the daemon until it is told to stop."""

import asyncio
import gc
import logging
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, closing

import uvloop

from guest_agent.libc import keep_freed_memory
from vmpool.config import Config
from vmpool.daemon.endpoints import locked_state, unix_listener
from vmpool.fronts.rpc import RpcFront
from vmpool.host.listeners import tcp_listener
from vmpool.host.programs import require_root
from vmpool.service.service import Service
from vmpool.service.store import Store
from vmpool.service.tokens import Tokens

log = logging.getLogger(__name__)

_OPEN_FILES = 65_536


def serve(config: Config, on_ready: Callable[[], None], idle_exit_s: float | None) -> None:
    require_root("The daemon")
    # A jailed process must be able to read what is bound into its jail. Directories keep others out.
    os.umask(0o022)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, _OPEN_FILES), most))
    keep_freed_memory()
    # A worker thread must not keep the loop from a caller for the default 5 ms.
    sys.setswitchinterval(0.0005)
    uvloop.run(_run(config, on_ready, idle_exit_s))


async def _run(config: Config, on_ready: Callable[[], None], idle_exit_s: float | None) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with AsyncExitStack() as stack:
        state_dir = stack.enter_context(locked_state())
        listener = stack.enter_context(unix_listener(config.server))
        address = config.server.listen
        tcp = stack.enter_context(tcp_listener(address, "server.listen")) if address else None
        store = stack.enter_context(closing(Store(state_dir)))
        service, tokens = Service(config, state_dir, store), Tokens(store)
        stack.push_async_callback(service.detach)
        rpc = RpcFront(service, tokens, stop.set)
        stack.push_async_callback(rpc.close)
        if await _unless_stopped(asyncio.create_task(service.start()), stop):
            if tcp:
                from vmpool.fronts.http import serving_http

                await stack.enter_async_context(serving_http(tcp, config.server, service, tokens))
            await rpc.start(listener)
            # What exists by now lasts, and a collection that walked it would stall a claim.
            gc.freeze()
            log.info("Ready at %s", config.server.socket)
            on_ready()
            await _wait_for_stop(stop, lambda: bool(rpc.connections or len(service) or tcp), idle_exit_s)
        log.info("Stopping")
        rpc.stop_accepting()
        # The fronts outlive the sandboxes, to tell waiting callers why their calls ended.
        await service.close()


async def _unless_stopped(work: asyncio.Task[None], stop: asyncio.Event) -> bool:
    stopping = asyncio.create_task(stop.wait())
    await asyncio.wait([work, stopping], return_when=asyncio.FIRST_COMPLETED)
    for task in (work, stopping):
        task.cancel()
    await asyncio.wait([work, stopping])
    if not work.cancelled():
        work.result()
    return not stop.is_set()


async def _wait_for_stop(stop: asyncio.Event, in_use: Callable[[], bool], idle_exit_s: float | None) -> None:
    used_at = time.monotonic()
    while not stop.is_set():
        try:
            await asyncio.wait_for(stop.wait(), idle_exit_s and min(1, idle_exit_s / 4))
        except TimeoutError:
            if in_use():
                used_at = time.monotonic()
            elif idle_exit_s and time.monotonic() - used_at > idle_exit_s:
                return
