"""The gateway's process: it gives up root, and then does as the daemon says until the daemon is gone."""

import asyncio
import encodings.idna  # noqa: F401
import logging
import os
import signal
import socket
from functools import partial
from typing import Any

import dns.asyncbackend
import dns.rdata
import uvloop

from guest_agent import libc
from vmpool.agent.connection import Channel
from vmpool.gateway.control import Control
from vmpool.gateway.outbound import Interception, Outbound
from vmpool.gateway.ports import Ports
from vmpool.gateway.post import Post
from vmpool.gateway.resolver import Resolver
from vmpool.gateway.secrets import Secret
from vmpool.gateway.warden import Warden
from vmpool.host.tasks import Tasks
from vmpool.policy.decision import Policy, Rules

UID = 1_899_999_999
"""Just below the jails' range. It is fixed, so that a host's firewall can tell sandboxes' traffic by it."""
_NOBODY = 65534
_SET_DEATH_SIGNAL, _SET_DUMPABLE, _SET_NO_NEW_PRIVILEGES = 1, 4, 38


def _policy(terms: dict[str, Any]) -> Policy:
    return Policy(Rules.parse(*terms["pool_rules"]), Rules.parse(*terms["own_rules"]))


class Gateway:
    def __init__(self, end: socket.socket) -> None:
        self._control = Control(end, self._obey, lambda: os._exit(0))
        self._posts: dict[str, Post] = {}
        self._tasks = Tasks()

    def _obey(self, message: list[Any], fds: list[int]) -> None:
        number, kind, arguments = message
        try:
            outcome = getattr(self, f"_on_{kind}")(arguments, fds)
        except Exception:
            # Half an order may leave a sandbox with the wrong policy. The next gateway starts clean.
            logging.exception("The order `%s` failed", kind)
            os._exit(1)
        if number:
            self._tasks.start(self._reply(number, outcome))

    async def _reply(self, number: int, outcome: Any) -> None:
        if isinstance(outcome, set):
            if outcome:
                await asyncio.wait(outcome)
            outcome = None
        self._control.send([number, outcome])

    def _on_configure(self, settings: dict[str, Any], _: list[int]) -> None:
        self._resolver = Resolver(settings["resolvers"], settings["addresses"])
        self._secrets = {name: Secret.parse(fields) for name, fields in settings["secrets"].items()}
        self._interception = settings["authority"] and Interception(
            settings["authority"], settings["trusted"]
        )
        self._ports = Ports(settings["ports_url"])
        _drop_privileges()

    def _on_listen(self, _: object, fds: list[int]) -> None:
        self._ports.listen(socket.socket(fileno=fds[0]))

    def _on_attach(self, terms: dict[str, Any], fds: list[int]) -> None:
        named, report = dict(zip(terms["fds"], fds, strict=True)), partial(self._report, terms["sandbox"])
        self._on_detach(terms, [])
        warden = Warden(_policy(terms), self._resolver, lambda: report("denied"))
        outbound = Outbound(warden, [self._secrets[name] for name in terms["secrets"]], self._interception)
        tunnel = Channel(named["tunnel_in"], named["tunnel_out"], terms["tunnel_outlives"])
        post = Post(outbound, tunnel, terms["max_connections"], terms["bytes_per_s"], report)
        self._posts[terms["sandbox"]] = post
        if "knocks" in named:
            os.close(named["knocks"])
        if "connections" in named:
            post.watch_tap(
                socket.socket(fileno=named["connections"]), socket.socket(fileno=named["questions"])
            )
        self._ports.set_doors(post, terms["urls"])

    def _on_update(self, terms: dict[str, Any], _: list[int]) -> set[asyncio.Task[Any]]:
        """The reply waits for the connections that this ends."""
        if not (post := self._posts.get(terms["sandbox"])):
            return set()
        return self._ports.set_doors(post, terms["urls"]) | post.warden.replace_policy(_policy(terms))

    def _on_denials(self, arguments: dict[str, Any], _: list[int]) -> dict[str, str]:
        post = self._posts.get(arguments["sandbox"])
        return {place: str(reason) for place, reason in post.warden.take_denials().items()} if post else {}

    def _on_detach(self, arguments: dict[str, Any], _: list[int]) -> None:
        if post := self._posts.pop(arguments["sandbox"], None):
            self._ports.set_doors(post, {})
            post.close()

    def _report(self, sandbox_id: str, event: str) -> None:
        if event == "dropped":
            self._on_detach({"sandbox": sandbox_id}, [])
        self._control.send([event, sandbox_id])


def _drop_privileges() -> None:
    # The program's own files may be out of reach afterwards, so whatever loads lazily is loaded now.
    dns.rdata.load_all_types()  # type: ignore[no-untyped-call]
    dns.asyncbackend.set_default_backend("asyncio")
    os.chdir("/")
    os.setgroups([])
    try:
        os.setgid(uid := UID)
    except OSError:
        # A container may have only the first 65,536 ids.
        os.setgid(uid := _NOBODY)
    os.setuid(uid)
    for option, value in (
        (_SET_NO_NEW_PRIVILEGES, 1),
        (_SET_DUMPABLE, 0),
        (_SET_DEATH_SIGNAL, signal.SIGKILL),
    ):
        libc.call("prctl", option, int(value), 0, 0, 0)


async def _run() -> None:
    Gateway(socket.socket(fileno=0))
    await asyncio.Event().wait()


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s gateway: %(message)s")
    libc.keep_freed_memory()
    uvloop.run(_run())
