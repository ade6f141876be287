import pytest

from guest_agent.preload import begins_by_importing_pandas


@pytest.mark.parametrize(
    "cell",
    [
        "import pandas as pd",
        "\n# Load the data\nimport os, json  # first\r\nfrom pathlib import Path\r\nimport pandas as pd\r\n",
        "import numpy as np, pandas as pd; pd.DataFrame()",
        "%matplotlib inline\nimport matplotlib.pyplot as plt\nfrom pandas.api.types import is_bool",
    ],
)
def test_a_cell_that_only_imports_before_pandas_may_have_it_preloaded(cell):
    assert begins_by_importing_pandas(cell.encode())


@pytest.mark.parametrize(
    "cell",
    [
        "",
        "import pandas_datareader",
        "from mine import pandas",
        "# import pandas",
        "%pip install -U pandas\nimport pandas",
        "import os; os.environ['OMP_NUM_THREADS'] = '1'\nimport pandas",
        "import sys\nsys.path.insert(0, 'vendor')\nimport pandas",
        "import " + "a, " * 100_000 + "pandas",
        "import " + " " * 100_000 + ";",
    ],
    ids=lambda cell: cell[:30],
)
def test_any_other_may_not(cell):
    assert not begins_by_importing_pandas(cell.encode())
