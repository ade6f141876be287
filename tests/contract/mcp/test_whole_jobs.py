"""Jobs that a user gives a model, from their folder to a finished file."""

import subprocess
import sys
import urllib.request
import zipfile

import pytest

from tests.support.mcp import ask, found, over_stdio, run_to_the_end
from tests.support.repository import fill, git, repository, state_of
from vmpool.deadlines import SCALE

pytestmark = [pytest.mark.lab, pytest.mark.slow]


async def test_a_failing_test_is_mended_and_the_patch_applies_to_the_original(daemon, tmp_path):
    project = repository(
        tmp_path / "shop",
        {
            "price.py": "def total(net, tax):\r\n    return net - tax\r\n",
            "test_price.py": "from price import total\n\ndef test_total():\n    assert total(40, 2) == 42\n",
            ".gitignore": "__pycache__/\n",
        },
    )
    before = state_of(project)
    async with over_stdio(daemon, options=["--workspace", project, "--output", tmp_path / "out"]) as mcp:
        assert "1 failed" in await run_to_the_end(mcp, "run_command", command="pytest -q")
        assert "net - tax" in (await ask(mcp, "read_file", path="price.py", line=2, lines=1))[0]
        await ask(
            mcp,
            "edit_file",
            path="price.py",
            old="tax):\n    return net - tax",
            new="tax):\n    return net + tax  # mended",
        )
        assert "1 passed" in await run_to_the_end(
            mcp, "run_command", command="pytest -q && git diff >/tmp/fix.patch"
        )
        assert str(tmp_path / "out/fix.patch") in (await ask(mcp, "export_file", path="/tmp/fix.patch"))[0]
    assert state_of(project) == before
    git(project, "apply", tmp_path / "out/fix.patch")
    assert (
        project / "price.py"
    ).read_bytes() == b"def total(net, tax):\r\n    return net + tax  # mended\r\n"
    subprocess.run(
        [sys.executable, "-c", "import test_price; test_price.test_total()"], cwd=project, check=True
    )


MESSY = '\ufeffRegion ; Amount\r\n north ;"1.200,50"\r\n東京;80\r\n\r\nNorth;n/a\r\nNORTH;99,50\r\n'
REPORT = """
import pandas as pd
import matplotlib.pyplot as plt
from docx import Document

sales = pd.read_csv("sales.csv", sep=";", decimal=",", thousands=".").rename(columns=str.strip).dropna()
totals = sales.groupby(sales.Region.str.strip().str.title()).Amount.sum()
totals.plot.bar()
plt.savefig("chart.png")
totals.to_excel("totals.xlsx", engine="xlsxwriter")
report = Document()
report.add_paragraph(f"North sold {totals['North']:.0f}.")
report.add_picture("chart.png")
report.save("report.docx")
"""


@pytest.mark.timeout(600 * SCALE)
async def test_a_messy_table_becomes_a_chart_a_workbook_and_a_report(daemon, tmp_path):
    folder, out = fill(tmp_path / "data", {"sales.csv": MESSY}), tmp_path / "out"
    async with over_stdio(daemon, options=["--workspace", folder, "--output", out]) as mcp:
        said = await run_to_the_end(mcp, "run_code", code=REPORT)
        assert "<image>" in said
        assert "[error]" not in said
        assert "[stderr]" not in said
        for name in ("chart.png", "totals.xlsx", "report.docx"):
            await ask(mcp, "export_file", path=name)
    with zipfile.ZipFile(out / "totals.xlsx") as workbook, zipfile.ZipFile(out / "report.docx") as report:
        assert "東京" in workbook.read("xl/sharedStrings.xml").decode()
        assert b"<v>1300</v>" in workbook.read("xl/worksheets/sheet1.xml")
        assert b"North sold 1300." in report.read("word/document.xml")
        assert report.read("word/media/image1.png") == (out / "chart.png").read_bytes()


async def test_a_c_program_is_compiled_and_run(daemon):
    source = "#include <math.h>\n#include <stdio.h>\n"
    source += 'int main(int n, char **_) { printf("%g\\n", sqrt(1764 * n)); }\n'
    async with over_stdio(daemon) as mcp:
        await ask(mcp, "write_file", path="root.c", content=source)
        said = await run_to_the_end(mcp, "run_command", command="make -s root LDLIBS=-lm && ./root")
        assert said == "42\n\n[Exit code 0.]"


async def test_a_web_server_is_started_and_fetched_from(daemon):
    async with over_stdio(daemon) as mcp:
        await ask(mcp, "write_file", path="site/index.html", content="<h1>Open</h1>")
        started = await ask(
            mcp, "run_command", command="cd site && python -m http.server 8000", background=True
        )
        log = ""
        while "Serving HTTP" not in log:
            log, state = await ask(mcp, "job", job_id=found("job_id", started))
            assert "Still running" in state, log
        assert (await ask(mcp, "run_command", command="wget -qO- http://localhost:8000"))[
            0
        ] == "<h1>Open</h1>"
        (url,) = await ask(mcp, "port_url", port=8000)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            assert page.read() == b"<h1>Open</h1>"
        assert '"GET / HTTP/1.1" 200' in (await ask(mcp, "job", job_id=found("job_id", started)))[0]
