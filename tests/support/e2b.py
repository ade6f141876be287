"""E2B's own SDKs, pointed at a test's daemon and at nothing else."""

import inspect
import os
from importlib.metadata import version

import httpx2
from packaging.version import Version

from vmpool.deadlines import SCALE

IS_OLD = Version(version("e2b")) < Version("2.46")


def settings_of(daemon, token):
    url = daemon.http().replace("0.0.0.0", "127.0.0.1")
    return {
        "E2B_API_URL": url,
        "E2B_SANDBOX_URL": url,
        "E2B_API_KEY": token.replace("vmp_", "e2b_") if IS_OLD else token,
        "E2B_DOMAIN": "localhost",
        "NO_PROXY": "*",
        "no_proxy": "*",
    }


def environment_of(daemon, token):
    return {name: value for name, value in os.environ.items() if "E2B" not in name} | settings_of(
        daemon, token
    )


def http_to(daemon, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return httpx2.Client(base_url=daemon.http(), headers=named, trust_env=False, timeout=60 * SCALE)


class Awaited:
    """Lets a test that blocks drive the async SDK, whose calls run on the portal's loop."""

    def __init__(self, target, portal):
        self._target = target
        self._portal = portal

    def __getattr__(self, name):
        return self._wrapped(getattr(self._target, name))

    def __call__(self, *arguments, **options):
        async def call():
            result = self._target(*arguments, **options)
            return await result if inspect.isawaitable(result) else result

        return self._wrapped(self._portal.call(call))

    def _wrapped(self, value):
        if isinstance(value, list):
            return [self._wrapped(item) for item in value]
        is_async = inspect.isroutine(value) or "_async" in type(value).__module__
        return Awaited(value, self._portal) if is_async else value


class Following:
    """Gathers what a command or a terminal prints. The two SDKs hand that over in different ways."""

    def __init__(self, box, start, *arguments, **options):
        self.text = ""
        if is_async := isinstance(box, Awaited):
            options["on_data" if "pty" in start else "on_stdout"] = self._add
        part, method = start.split(".")
        self.handle = getattr(getattr(box, part), method)(*arguments, **options)
        self._events = None if is_async else iter(self.handle)

    def _add(self, data):
        self.text += data.decode(errors="replace") if isinstance(data, bytes) else data or ""

    def has(self, wanted):
        while self._events and wanted not in self.text:
            stdout, _, terminal = next(self._events)
            self._add(stdout or terminal)
        return wanted in self.text


class Watching:
    def __init__(self, box, path, **options):
        self.events = []
        self._polls = not isinstance(box, Awaited)
        self.handle = box.files.watch_dir(path, *[self.events.append] * (not self._polls), **options)

    def has(self, *wanted):
        self.events += self.handle.get_new_events() if self._polls else []
        return {(event.type.value, event.name) for event in self.events} >= set(wanted)
