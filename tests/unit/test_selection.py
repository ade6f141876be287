import os
from contextlib import nullcontext
from pathlib import Path

import pytest

from tests.support.fake_runtime import FakeRuntime
from vmpool import HostError
from vmpool.config import Config, PoolConfig
from vmpool.host import kvm
from vmpool.pool import template
from vmpool.runtimes import selection


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("VMPOOL_HOME", str(tmp_path))


def test_pvm_is_recognised_without_a_boot_and_only_auto_falls_back(monkeypatch):
    plain_open = os.open
    monkeypatch.setattr(
        kvm.os, "open", lambda path, *more: plain_open(os.devnull if path == "/dev/kvm" else path, *more)
    )
    monkeypatch.setattr(Path, "exists", lambda path: str(path) == "/sys/module/kvm_pvm")
    choice = selection.choose_runtime("auto")
    assert choice.name == "gvisor"
    assert "PVM" in choice.why
    with pytest.raises(HostError, match=r"asks for Firecracker, but .*PVM"):
        selection.choose_runtime("firecracker")


def test_an_unknown_runtime_is_refused_with_the_choices():
    with pytest.raises(HostError, match=r"no runtime `docker`.* auto, firecracker, gvisor"):
        selection.choose_runtime("docker")


@pytest.mark.parametrize(
    ("runtime", "minimum", "older", "newer"),
    [
        ("firecracker", "1.14", "1.9.7", "1.14.0"),
        ("gvisor", "20260817", "0.0~20240729.0", "release-20260817.0"),
        ("gvisor", "20260817.1", "release-20260817.0", "0.0~20270101.0"),
    ],
)
def test_versions_are_compared_by_their_numbers(runtime, minimum, older, newer):
    config = Config.model_validate({runtime: {"min_version": minimum}})
    unmet = selection.RUNTIMES[runtime].unmet_minimum
    assert (unmet(config, older), unmet(config, newer)) == (minimum, None)


async def test_after_a_failed_boot_only_auto_falls_back_and_it_remembers(monkeypatch, tmp_path):
    boots = []

    class Source:
        def __init__(self, _config, pool, _state_dir):
            self.choice = self.runtime = selection.choose_runtime(pool.runtime)

        async def first_clone(self):
            boots.append(self.choice.name)
            if self.choice.name == "firecracker":
                raise template.BootFailed("its agent never answered")

    monkeypatch.setattr(selection.Firecracker, "host_problem", lambda: None)
    monkeypatch.setattr(template, "TemplateRestorer", Source)
    with pytest.raises(template.BootFailed):
        await template.open_template(Config(), PoolConfig(runtime="firecracker"), tmp_path)
    for _ in range(2):
        opened, _ = await template.open_template(Config(), PoolConfig(), tmp_path)
        assert "a trial guest did not boot" in opened.choice.why
    assert boots == ["firecracker", "firecracker", "gvisor", "gvisor"]
    selection.forget_failed_boot()
    assert selection.choose_runtime("auto").name == "firecracker"


def test_auto_never_steps_down_where_firecracker_has_worked(monkeypatch):
    monkeypatch.setattr(selection.Firecracker, "host_problem", lambda: None)
    selection.remember_that_it_works("firecracker")
    selection.remember_failed_boot("it was slow")
    choice = selection.choose_runtime("auto")
    assert (choice.name, choice.may_fall_back) == ("firecracker", False)
    monkeypatch.setattr(selection.Firecracker, "host_problem", lambda: "there is no /dev/kvm")
    with pytest.raises(HostError, match=r"has worked on this host, but now there is no /dev/kvm"):
        selection.choose_runtime("auto")


@pytest.mark.parametrize(
    ("deployment", "server", "is_refused"),
    [
        ("", {"listen": "127.0.0.1:7420"}, False),
        ("", {"listen": "0.0.0.0:7420", "behind_proxy": True}, True),
        ("service", {}, True),
        ("service", {"accept_known_holes": True}, False),
    ],
)
def test_a_daemon_that_serves_others_refuses_a_runtime_with_known_holes(
    monkeypatch, deployment, server, is_refused
):
    monkeypatch.setenv("VMPOOL_DEPLOYMENT", deployment)
    monkeypatch.setitem(selection.RUNTIMES, "fake", FakeRuntime)
    choice, config = selection.choose_runtime("fake"), Config.model_validate({"server": server})
    choice.open(config, containers=False)
    monkeypatch.setattr(FakeRuntime, "warning", "It has a hole.")
    with pytest.raises(HostError, match=r"It has a hole\. To accept it") if is_refused else nullcontext():
        choice.open(config, containers=False)


@pytest.mark.parametrize("file", ["systemd/vmpool.service", "Containerfile"])
def test_the_service_and_the_image_say_that_they_serve_others(file):
    assert "VMPOOL_DEPLOYMENT=" in (Path(__file__).parents[2] / "deploy" / file).read_text()
