"""Inspect's own checks of a provider, and whole tasks with a scripted model."""

import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import CORRECT, INCORRECT, Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import OutputLimitExceededError, SandboxUnavailableError, sandbox
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from vmpool import Client

# Three checks make an account with Debian's adduser, which the image lacks.
ADDUSER = '#!/bin/sh\nfor name; do :; done\nexec /usr/sbin/useradd "$name"\n'


@pytest.fixture
async def sandbox_env():
    provider = registry_find_sandboxenv("vmpool")
    environments = await provider.sample_init("checks", None, {})
    await environments["default"]._box.write_file("/usr/bin/adduser", ADDUSER, mode=0o755, user="root")
    yield environments["default"]
    await provider.sample_cleanup("checks", None, environments, False)


async def test_what_a_model_can_bring_about_is_an_error_that_inspect_shows_it(sandbox_env):
    assert (await sandbox_env.exec(["no-such-program"])).returncode == 127
    assert (await sandbox_env.exec(["bash", "-c", "/etc/passwd"])).returncode == 126
    assert "/nowhere" in (await sandbox_env.exec(["ls"], cwd="/nowhere")).stderr
    with pytest.raises(OutputLimitExceededError):
        await sandbox_env.exec(["head", "-c", "11M", "/dev/zero"])
    await sandbox_env._box.kill()
    with pytest.raises(SandboxUnavailableError):
        await sandbox_env.exec(["true"])


async def test_cleaning_up_kills_what_a_run_left(sandbox_env):
    assert (await sandbox_env.connection()).command == f"vmpool shell {sandbox_env._box.id}"
    await sandbox_env.cli_cleanup(None)
    assert Client().list() == []


@scorer(metrics=[accuracy()])
def answer_file():
    async def score(state, target):
        return Score(value=CORRECT if await sandbox().read_file("answer") == target.text else INCORRECT)

    return score


def evaluate(directory, config, command):
    def reply(messages, *_):
        if messages[-1].role == "tool":
            output = ModelOutput.from_content("mockllm/model", "done")
        else:
            output = ModelOutput.for_tool_call("mockllm/model", "bash", {"command": command})
        # Without it, Inspect downloads a tokenizer to count.
        output.usage = ModelUsage()
        return output

    samples = [Sample("Add.", target=f"{40 + number}\n", files={"number": str(number)}) for number in (1, 2)]
    task = Task(
        samples, solver=[use_tools(bash()), generate()], scorer=answer_file(), sandbox=("vmpool", config)
    )
    model = get_model("mockllm/model", custom_outputs=reply)
    (log,) = eval(task, model=model, log_dir=str(directory / "logs"), display="none")
    assert Client().list(labels={"framework": "inspect"}) == []
    return log


def test_a_task_with_its_own_dockerfile_runs_to_a_score(tmp_path):
    (tmp_path / "base").write_text("40")
    (tmp_path / "bash").write_text('#!/bin/sh\n[ "$1" = --login ] && shift\nexec sh "$@"\n')
    dockerfile = "FROM template://small\nWORKDIR /task\nCOPY base .\nCOPY --chmod=+x bash /sbin/\n"
    (tmp_path / "Dockerfile").write_text(dockerfile)
    log = evaluate(tmp_path, str(tmp_path / "Dockerfile"), "echo $(($(cat base) + $(cat number))) >answer")
    assert (log.status, log.results.scores[0].metrics["accuracy"].value) == ("success", 1)


def test_a_task_takes_a_size_and_its_log_can_be_read(tmp_path):
    from inspect_ai.log import read_eval_log

    from vmpool.integrations.inspect import VmpoolConfig

    config = VmpoolConfig(disk_mib=64, allow=[])
    log = evaluate(tmp_path, config, "echo 41 >answer")
    assert log.results.scores[0].metrics["accuracy"].value == 0.5
    assert read_eval_log(log.location).eval.sandbox.config == config


async def test_a_compose_file_is_refused_by_name():
    with pytest.raises(Exception, match="does not read Compose files"):
        await registry_find_sandboxenv("vmpool").task_init("task", "compose.yaml")
