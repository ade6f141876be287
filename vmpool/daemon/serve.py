"""Runs the daemon until it is told to stop or to restart."""

import asyncio
import faulthandler
import gc
import logging
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, closing
from functools import partial

import uvloop

from guest_agent.libc import keep_freed_memory
from vmpool import traces
from vmpool.config import Config, split_address
from vmpool.daemon.endpoints import UnixListener, locked_state
from vmpool.daemon.notify import Notifier
from vmpool.errors import HostError
from vmpool.fronts.rpc import RpcFront
from vmpool.fronts.tls import Certificate
from vmpool.host.listeners import tcp_listener
from vmpool.host.tasks import in_thread
from vmpool.service.api.dispatch import Api
from vmpool.service.phase import DaemonPhase
from vmpool.service.service import Service
from vmpool.service.state import LocalState
from vmpool.service.store import Store

log = logging.getLogger(__name__)

_OPEN_FILES = 65_536
_FEWEST_OPEN_FILES = 1024


def serve(load: Callable[[], Config], on_ready: Callable[[], None], idle_exit_s: float | None) -> int:
    """Runs the daemon, and returns the exit status. After SIGUSR2, that asks for the next daemon to start."""
    # A jailed process must be able to read what is bound into its jail. Directories keep others out.
    os.umask(0o022)
    # Whatever its starter had blocked would stay blocked here, and in every runtime.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if most < _FEWEST_OPEN_FILES:
        raise HostError(
            f"The limit on open files is {most}, and sandboxes cannot start below {_FEWEST_OPEN_FILES}. "
            "Raise it with `ulimit -n`, or with LimitNOFILE under systemd."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, _OPEN_FILES), most))
    keep_freed_memory()
    # The watchdog's SIGABRT then shows where the loop hung.
    faulthandler.enable()
    # A worker thread must not keep the loop from a caller for the default 5 ms.
    sys.setswitchinterval(0.0005)
    environment, notifier = dict(os.environ), Notifier()
    phase = uvloop.run(_run(load, on_ready, idle_exit_s, notifier))
    # systemd starts the next one itself, with the unit as it now is.
    if phase.starts_the_next and not notifier.is_supervised:
        logging.shutdown()
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    return os.EX_TEMPFAIL if phase.ending.result() == "restarting" else 0


async def _run(
    load: Callable[[], Config], on_ready: Callable[[], None], idle_exit_s: float | None, notifier: Notifier
) -> DaemonPhase:
    config, loop = load(), asyncio.get_running_loop()
    async with AsyncExitStack() as stack:
        if config.traces.endpoint:
            stack.push_async_callback(
                in_thread, traces.export_to(config.traces.endpoint, config.traces.sample)
            )
        state_dir = stack.enter_context(locked_state())
        listener = stack.enter_context(UnixListener(config.server))
        address = config.server.listen
        tcp = stack.enter_context(tcp_listener(address, "server.listen")) if address else None
        certificate = Certificate(config.server) if tcp and config.server.tls_cert else None
        store = stack.enter_context(closing(Store(state_dir)))
        local = LocalState(config, state_dir, store)
        phase, http_address = local.phase, _address_of(tcp, address) if tcp and address else None
        if config.cluster:
            from vmpool.cluster.cluster import Cluster
            from vmpool.cluster.node import Node
            from vmpool.fronts.nodes import NodeFront

            for_nodes = stack.enter_context(tcp_listener(config.cluster.listen, "cluster.listen"))
            cluster = Cluster(config.cluster, local)
            service = Service(local, load, cluster, http_address)
            node = Node(cluster, service, for_nodes.getsockname()[1])
            api = Api(service, node)
            fronts = [RpcFront(api), NodeFront(api, node)]
        else:
            store.execute("DELETE FROM members")
            service, node = Service(local, load, None, http_address), None
            fronts = [RpcFront(Api(service))]
        rpc = fronts[0]
        stack.push_async_callback(service.close)
        if node:
            stack.push_async_callback(node.leave)
        for front in fronts:
            stack.push_async_callback(front.close)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, phase.end, "stopping")
        loop.add_signal_handler(signal.SIGQUIT, partial(phase.end, "stopping", discards=True))
        loop.add_signal_handler(signal.SIGUSR2, phase.end, "restarting")
        loop.add_signal_handler(signal.SIGHUP, service.reloader.start)
        if node:
            await _until_ended(asyncio.create_task(node.join()), phase)
        await _until_ended(asyncio.create_task(service.start()), phase)
        if not phase.ending.done():
            # Once a probe over HTTP passes, local clients must not be refused. They wait in the backlog.
            listener.socket.listen(socket.SOMAXCONN)
            if tcp:
                from vmpool.fronts.http import serving_http

                await stack.enter_async_context(serving_http(tcp, certificate, rpc))
            service.begin_upkeep()
            if node:
                await fronts[1].start(for_nodes)
                await node.begin_serving()
            await rpc.start(listener.socket)
            # What exists by now lasts, and a collection that walked it would stall a claim.
            gc.freeze()
            log.info("Ready at %s", config.server.socket)
            on_ready()
            notifier.tell("READY=1")
            rpc.tasks.start(notifier.heartbeat(partial(_summary, service)))
            in_use = partial(any, (rpc.connections, local.sandboxes.resident, tcp, node))
            await _until_ended(asyncio.create_task(_until_unused(in_use, idle_exit_s)), phase)
        phase.end("stopping")
        how = phase.ending.result()
        log.info(how.capitalize())
        notifier.tell("STOPPING=1")
        listener.stays = how == "restarting"
        rpc.stop_accepting()
        # The fronts outlive the sandboxes, to tell waiting callers why their calls ended.
        endings = [service.wind_down()]
        if node:
            endings.append(node.finish_calls())
        await asyncio.gather(*endings)
        if how == "restarting":
            # In this order, and at one go: a call that lost its client first would be cancelled.
            service.detach()
            for front in fronts:
                front.hang_up()
        return phase


def _address_of(listener: socket.socket, configured: str) -> str:
    """Returns the configured host with the listener's real port, which differs if that was 0."""
    host, port = split_address(configured)[0], listener.getsockname()[1]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _summary(service: Service) -> str:
    ready = sum(pool["ready"] for pool in service.pools.status().values())
    return f"{len(service.local.sandboxes.resident)} sandboxes, {ready} ready" + (
        f" ({service.unready})" if service.unready else ""
    )


async def _until_ended(work: asyncio.Task[None], phase: DaemonPhase) -> None:
    await asyncio.wait([work, phase.ending], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
    work.cancel()
    await asyncio.wait([work])
    if not work.cancelled():
        work.result()


async def _until_unused(in_use: Callable[[], bool], idle_exit_s: float | None) -> None:
    if not idle_exit_s:
        await asyncio.Event().wait()
        return
    used_at = time.monotonic()
    while time.monotonic() - used_at < idle_exit_s:
        await asyncio.sleep(min(1, idle_exit_s / 4))
        if in_use():
            used_at = time.monotonic()
