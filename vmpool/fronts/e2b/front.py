"""Picks E2B's requests out of the listener's, finds who sent each, and answers its failures."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from vmpool import metrics
from vmpool.errors import NotAllowed, VmpoolError
from vmpool.fronts.bodies import TooLarge
from vmpool.fronts.e2b import (
    builds,
    connect,
    failures,
    filesystem,
    interpreter,
    ports,
    processes,
    routes,
    transfer,
)
from vmpool.fronts.e2b.addresses import INTERPRETER_PORT, Address, address_of
from vmpool.fronts.e2b.exchange import ClientLeft, Exchange
from vmpool.fronts.e2b.failures import Failure
from vmpool.fronts.e2b.views import state_of
from vmpool.fronts.gate import HostCheck, Refusal
from vmpool.service.api.dispatch import Api
from vmpool.service.auth import tokens
from vmpool.service.auth.keys import Credential
from vmpool.service.sandboxes.sandbox import is_paused
from vmpool.service.sandboxes.table import no_such_sandbox

log = logging.getLogger(__name__)

_PROCEDURES = processes.PROCEDURES | filesystem.PROCEDURES


class E2bFront:
    """Serves E2B's requests, and passes all others to the next app."""

    def __init__(self, others: ASGIApp, api: Api, host_check: HostCheck) -> None:
        self._others = others
        self._api = api
        self._service = api.service
        self._host_check = host_check
        # Ending an answer early is the only way to tell a client that it is not whole.
        logging.getLogger("uvicorn.error").addFilter(
            lambda record: "without completing" not in str(record.msg)
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._others(scope, receive, send)
            return
        exchange = Exchange(self._api, scope, receive, send)
        address = address_of(self._service, exchange.headers)
        if address and address.is_the_guests:
            await _run(exchange, self._proxy_to_port(exchange, address), failures.of_sandbox)
        elif exchange.path == transfer.PATH and "signature" in exchange.query:
            await _run(exchange, self._signed(exchange, address), failures.of_sandbox)
        elif address:
            await _run(exchange, self._sandbox_route(exchange, address), failures.of_sandbox)
        elif routes.is_control(exchange.path):
            await _run(exchange, self._control(exchange), failures.of_control)
        else:
            await self._others(scope, receive, send)

    async def _control(self, exchange: Exchange) -> None:
        self._host_check.check(exchange.headers)
        upload = exchange.method == "PUT" and builds.UPLOAD_PATH.fullmatch(exchange.path)
        scheme, _, bearer = exchange.headers.get("authorization", "").partition(" ")
        token = (exchange.headers.get("x-api-key") or (bearer if scheme.lower() == "bearer" else "")).strip()
        if upload:
            # The SDKs send no key with a build's files.
            token = exchange.query.get("token", "")
        if not token:
            raise Refusal(
                401, "This needs a token, as `X-API-Key: TOKEN`. Make one with `vmpool token create`."
            )
        if token.startswith("e2b_"):
            token = tokens.PREFIX + token.removeprefix("e2b_")
        try:
            exchange.admit(await self._service.identify(token))
        except NotAllowed as error:
            raise Refusal(401, str(error)) from None
        await (builds.upload(exchange, *upload.groups()) if upload else routes.answer(exchange))

    async def _proxy_to_port(self, exchange: Exchange, address: Address) -> None:
        if not address.by_host:
            self._host_check.check(exchange.headers)
        await ports.pass_on(exchange, address)

    async def _signed(self, exchange: Exchange, address: Address | None) -> None:
        """Serves a file's signed URL.

        The URL is the whole credential, and is meant for pages of any origin.
        """
        exchange.reply_headers["access-control-allow-origin"] = "*"
        if exchange.method == "OPTIONS":
            exchange.reply_headers["access-control-allow-headers"] = "*"
            await exchange.reply(204)
        elif await self._authenticate(
            exchange, address.sandbox if address else None, transfer.signed_by(exchange)
        ):
            await transfer.answer(exchange)
        else:
            raise Refusal(401, "The signature is not valid, or its sandbox has ended.")

    async def _sandbox_route(self, exchange: Exchange, address: Address) -> None:
        if not address.by_host:
            self._host_check.check(exchange.headers)
        key, traffic = exchange.headers.get("x-access-token"), exchange.headers.get(ports.TRAFFIC_HEADER)
        is_interpreter = address.port == INTERPRETER_PORT
        # The SDKs show only the traffic key on the routes of contexts, which run no code.
        if key:
            credential = Credential("key", key)
        elif traffic and is_interpreter and exchange.path != interpreter.EXECUTE_PATH:
            credential = Credential("traffic", traffic)
        else:
            raise Refusal(401, "This needs the sandbox's access token, in the header X-Access-Token.")
        if not await self._authenticate(exchange, address.sandbox, credential):
            raise no_such_sandbox(address.sandbox)
        if exchange.path == "/health":
            if state_of(await exchange.call_inside("get", {})) == "paused":
                raise is_paused(address.sandbox)
            if is_interpreter:
                await exchange.reply(200, "OK")
            else:
                await exchange.reply(204)
        elif is_interpreter:
            await interpreter.answer(exchange)
        elif exchange.path == transfer.PATH:
            await transfer.answer(exchange)
        elif exchange.method == "POST" and exchange.path in _PROCEDURES:
            await connect.answer(exchange, _PROCEDURES[exchange.path])
        else:
            raise Failure(501, "A sandbox does not have this route.")

    async def _authenticate(self, exchange: Exchange, sandbox_id: str | None, credential: Credential) -> bool:
        if caller := await self._service.identify_by_key(sandbox_id, credential):
            exchange.admit(caller)
        return caller is not None


async def _run(
    exchange: Exchange, work: Coroutine[Any, Any, None], explain: Callable[[VmpoolError], Failure]
) -> None:
    try:
        with suppress(ClientLeft):
            await exchange.while_client_stays(work)
        return
    except Failure as own:
        failure = own
    except Refusal as refusal:
        metrics.CALL_FAILURES.labels("NotAllowed", f"http_{refusal.status}").inc()
        failure = Failure(refusal.status, refusal.message)
    except TooLarge as error:
        failure = Failure(413, str(error))
    except VmpoolError as error:
        failure = explain(error)
    except asyncio.CancelledError:
        # The listener is closing, and would log this as a fault.
        if exchange.service.local.phase.ending.done():
            return
        raise
    except Exception as error:
        log.exception("A request of E2B's protocol failed")
        failure = Failure(500, f"The daemon failed ({error!r}). See its log.")
    if exchange.path in _PROCEDURES:
        await connect.refuse(exchange, failure)
    elif not exchange.has_begun:
        await exchange.refuse(failure)
