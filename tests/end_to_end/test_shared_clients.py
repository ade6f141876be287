"""One client, used from several processes and event loops."""

import asyncio
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest

from vmpool import AsyncClient, Client

TRANSPORTS = pytest.mark.parametrize("is_remote", [False, True])


def where(daemon, is_remote):
    return (daemon.http(), daemon.token()) if is_remote else (daemon.url,)


def in_forks(work):
    def check(number):
        assert [work(number * 100 + step) for step in range(10)] == [str(number * 100 + n) for n in range(10)]

    children = [multiprocessing.get_context("fork").Process(target=check, args=[n]) for n in range(4)]
    for child in children:
        child.start()
    for child in children:
        child.join(20)
        child.kill()
    assert [child.exitcode for child in children] == [0] * 4
    assert work(7) == "7"


@TRANSPORTS
def test_forked_processes_each_get_their_own_results(daemon, is_remote):
    with Client(*where(daemon, is_remote)) as client, client.create() as box:
        in_forks(lambda number: box.run_code(str(number)).value)


@TRANSPORTS
def test_an_async_client_serves_one_loop_after_another_several_at_once_and_forks(daemon, is_remote):
    def work(number):
        return asyncio.run(box.run_code(str(number))).value

    client = AsyncClient(*where(daemon, is_remote))
    box = asyncio.run(client.create())
    assert [work(number) for number in range(3)] == ["0", "1", "2"]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(20))) == [str(number) for number in range(20)]
    in_forks(work)
    asyncio.run(box.kill())
    asyncio.run(client.close())
