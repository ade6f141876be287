"""The default image does the usual work with no network."""

import pytest

from tests.support.guest import output_of, value_of

pytestmark = pytest.mark.slow

WORK = {
    "data": """
import pandas as pd, seaborn, sklearn.datasets, sklearn.linear_model, struct, tqdm
iris = sklearn.datasets.load_iris(as_frame=True).frame
samples = iris.iloc[:, :4], iris.target
assert sklearn.linear_model.LinearRegression().fit(*samples).score(*samples) > 0.9
iris.to_parquet("/mnt/data/a.parquet"); iris.to_feather("/workspace/a.feather")
assert pd.read_parquet("/mnt/data/a.parquet").equals(iris)
assert "|--" in iris.head().to_markdown().replace(":", "")
assert "<table" in iris.head().style.background_gradient().to_html()
# The records of the oldest .xls: its beginning, its code page, one number, and its end.
records = [(9, struct.pack("<2H", 7, 16)), (0x42, struct.pack("<H", 1252))]
records += [(3, struct.pack("<7xd", 42)), (10, b"")]
open("a.xls", "wb").write(b"".join(struct.pack("<2H", kind, len(data)) + data for kind, data in records))
assert pd.read_excel("a.xls", header=None)[0][0] == 42
""",
    "documents": """
import bs4, jinja2, matplotlib.pyplot as plt, plotly.express, pypdf, requests, yaml
plt.title("Report"); plt.savefig("a.pdf"); plt.close()
assert "Report" in pypdf.PdfReader("a.pdf").pages[0].extract_text()
page = jinja2.Template("<b>{{ n }}</b>").render(yaml.safe_load("n: 7"))
assert bs4.BeautifulSoup(page, "lxml").b.text == "7"
assert len(plotly.express.bar(y=[1]).to_html()) > 1_000_000
""",
}


@pytest.mark.parametrize("kind", WORK)
def test_the_libraries_work(box, kind):
    cell = box.run_code(WORK[kind])
    assert (cell.error, cell.stderr) == (None, "")


def test_importing_pandas_starts_no_thread_that_would_keep_the_sandbox_busy(box):
    assert value_of(box, "import os, pandas; len(os.listdir('/proc/self/task'))") == "1"


def test_the_tools_work(box):
    script = """set -eu
    mkdir -p /workspace/r && cd /workspace/r && git init -q
    echo '{"n": 1}' >a.json && git add . && git commit -qm one
    sed -i s/1/2/ a.json && git diff >../p && patch -sRp1 <../p && jq .n a.json && rg -c n a.json
    sqlite3 :memory: 'select 6 * 7'; tree -i --noreport; zip -q ../a.zip a.json
    python3 -m http.server 8123 >/dev/null 2>&1 &
    until ss -ltn 2>/dev/null | grep -q :8123; do sleep 0.1; done"""
    assert output_of(box, script).split() == ["1", "1", "42", ".", "a.json"]


@pytest.mark.parametrize(
    "style",
    ["", "import seaborn; seaborn.set_theme()", "plt.rcParams['font.sans-serif'] = ['SimHei']"],
)
def test_a_chart_has_every_glyph_of_chinese_japanese_and_korean(box, style):
    chart = f"import matplotlib.pyplot as plt\n{style}\n"
    chart += "plt.bar(['销售额', 'ひらがなカナ', '한국어'], [1, -2, 3]);"
    cell = box.run_code(chart)
    assert (len(cell.displays), cell.stderr) == (1, "")
    if not style:
        assert box.run_command("python -", stdin=f"{chart} plt.savefig('a.png')").stderr == ""
        missing = box.run_code("plt.title('ሀ');").stderr
        assert ("Glyph" in missing, ".vmpool" in missing) == (True, False)


def test_time_zones_are_known_by_their_older_names_too(box):
    assert output_of(box, "TZ=Asia/Calcutta date +%z; TZ=Japan date +%z") == "+0530\n+0900\n"
    code = "import pandas as pd; pd.Timestamp('2024-07-01 12:00', tz='UTC').tz_convert('US/Eastern').hour"
    assert value_of(box, code) == "8"
    assert value_of(box, "import zoneinfo; zoneinfo.ZoneInfo('Europe/Kiev').key") == "'Europe/Kiev'"
