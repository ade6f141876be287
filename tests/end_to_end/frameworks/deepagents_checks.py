"""LangChain's own tests of a back end, and an agent with a scripted model."""

import pytest
from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_tests import integration_tests

from vmpool import Client
from vmpool.integrations.deepagents import VmpoolSandbox

# These expect what Deep Agents' protocol has since ruled out, in methods that the base class implements.
OUTDATED = {
    "test_write_existing_file_fails": "write overwrites",
    "test_glob_with_directories": "glob gives only files",
    "test_glob": "glob gives absolute paths",
    "test_glob_basic_pattern": "glob gives absolute paths",
    "test_glob_hidden_files_explicitly": "glob gives absolute paths",
    "test_glob_with_character_class": "glob gives absolute paths",
    "test_glob_with_question_mark": "glob gives absolute paths",
}


@pytest.fixture(autouse=True)
def expect_outdated_tests_to_fail(request):
    if reason := OUTDATED.get(request.node.name):
        request.node.add_marker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))


class TestStandard(integration_tests.SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        with Client() as client, client.create() as box:
            yield VmpoolSandbox(box)


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def test_an_agent_writes_a_program_runs_it_and_hears_of_its_mistakes():
    calls = [
        (
            "write_file",
            {"file_path": "/workspace/a.py", "content": "import sys\nprint(6 * 7, file=sys.stderr)"},
        ),
        ("execute", {"command": "echo before; python3 /workspace/a.py; echo after"}),
        ("execute", {"command": "sleep 600", "timeout": 1}),
        ("execute", {"command": "echo 'unclosed"}),
        ("execute", {"command": "echo \0"}),
    ]
    turns = [
        AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": str(number)}])
        for number, (name, arguments) in enumerate(calls)
    ]
    with Client() as client, client.create() as box:
        agent = create_deep_agent(ScriptedModel(messages=iter([*turns, "done"])), backend=VmpoolSandbox(box))
        messages = agent.invoke({"messages": "Multiply."})["messages"]
    _, ran, slept, unclosed, refused = (message.text for message in messages if message.type == "tool")
    assert ran.startswith("before\n42\nafter\n")
    assert ("1 s" in slept, "unexpected EOF" in unclosed, "NUL" in refused) == (True, True, True)
    assert messages[-1].text == "done"
