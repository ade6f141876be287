"""The template `data`: the image of `python`, with its libraries imported and used once."""

import io

import matplotlib.pyplot as plt
import pandas as pd

table = pd.read_csv(io.StringIO("name,amount\na,1\nb,2\n"))
table.groupby("name").amount.sum().plot.bar(title="Fonts are loaded at the first text")
plt.savefig(io.BytesIO())
plt.close("all")
repr(table), table.to_html()
