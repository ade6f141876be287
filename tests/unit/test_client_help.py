import inspect
import pydoc
import subprocess
import sys

import pytest

import vmpool

PAIRS = [(name, f"Async{name}") for name in ("Client", "Sandbox", "Job", "Watch")]


def methods_of(name):
    found = inspect.getmembers(getattr(vmpool, name), inspect.isfunction)
    return {key: method for key, method in found if not key.startswith("_")}


def test_help_shows_what_a_caller_passes_and_gets():
    shown = pydoc.plain(pydoc.render_doc(vmpool.Client.get))
    assert "get(self, sandbox_id: str) -> vmpool.client.blocking.Sandbox" in shown
    assert "Returns the sandbox with this id" in shown
    assert inspect.signature(vmpool.Sandbox.run_code).return_annotation is vmpool.CellResult
    assert inspect.signature(vmpool.AsyncSandbox.start).return_annotation is vmpool.AsyncJob
    assert str(inspect.signature(vmpool.Sandbox.kill)) == "(self) -> None"


@pytest.mark.parametrize(("blocking", "awaitable"), PAIRS)
def test_both_clients_have_the_same_documented_methods(blocking, awaitable):
    ours, theirs = methods_of(blocking), methods_of(awaitable)
    assert ours.keys() == theirs.keys()
    for name, method in ours.items():
        assert method.__name__ == theirs[name].__name__ == name
        assert method.__doc__, name
        if name == "run_batch":
            # It is for `async for`, and its programs may be asynchronous too.
            expected = dict(inspect.signature(method).parameters)
            found = dict(inspect.signature(theirs[name]).parameters)
            found["programs"] = found["programs"].replace(annotation=expected["programs"].annotation)
            assert list(found.items()) == list(expected.items())
            assert "`Client.run_batch`" in theirs[name].__doc__
            continue
        assert method.__doc__ == theirs[name].__doc__
        assert inspect.signature(method).parameters == inspect.signature(theirs[name]).parameters
        assert inspect.iscoroutinefunction(theirs[name])


def test_importing_the_client_loads_no_slow_module():
    script = "import sys, vmpool; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"asyncio", "inspect", "pydantic"} & set(loaded) == set()
