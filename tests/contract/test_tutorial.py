import re

import pytest

from tests.support.assets import CHECKOUT

pytestmark = pytest.mark.slow

EXAMPLE = re.compile(r"```python\n([^`]*)```\n\n```text\n([^`]*)```")


def test_each_example_of_the_tutorial_prints_what_it_shows(daemon, monkeypatch, capsys):
    page = (CHECKOUT / "docs/tutorial.md").read_text()
    examples = EXAMPLE.findall(page)
    assert 0 < len(examples) == page.count("```python")
    monkeypatch.setenv("VMPOOL_URL", daemon.url)
    monkeypatch.delenv("VMPOOL_TOKEN", raising=False)
    variables = {}
    for code, shown in examples:
        exec(code, variables)
        assert capsys.readouterr().out == shown, code
