"""Draws the results in a sandbox, so that the host needs no plotting library."""

from pathlib import Path

from vmpool.bench.figures import check
from vmpool.bench.harness import Harness

_DRAW = """
import json, os
from matplotlib.figure import Figure

results = json.load(open("results.json"))
os.mkdir("plots")
if timed := [f for f in results["figures"] if f["baseline"] and f["ours"]["unit"] == "ms"]:
    axes = Figure((10, 1 + 0.5 * len(timed))).subplots()
    for shift, side in ((-0.2, "ours"), (0.2, "baseline")):
        rows = [n + shift for n in range(len(timed))]
        axes.barh(rows, [f[side]["p50"] for f in timed], 0.4, label=side.replace("ours", "vmpool"))
    labels = [f"{f['ours']['name']}\\nagainst {f['baseline']['name']}" for f in timed]
    axes.set_yticks(range(len(timed)), labels)
    axes.set(xscale="log", xlabel="median, ms")
    axes.invert_yaxis()
    axes.legend()
    axes.figure.savefig("plots/latency.svg", bbox_inches="tight")
if curve := results["curve"]:
    axes = Figure().subplots()
    for rank in ("p50", "p95", "p99"):
        axes.plot([s["offered_per_s"] for s in curve], [s["latency"][rank] for s in curve], "o-", label=rank)
    axes.set(yscale="log", xlabel="offered runs a second", ylabel="create + first cell, ms")
    axes.legend()
    axes.figure.savefig("plots/load.svg", bbox_inches="tight")
"""


def draw(harness: Harness, directory: Path) -> None:
    """Plots the `results.json` in `directory`, and writes the SVG files beside it."""
    with harness.daemon(ready=0) as daemon, daemon.client.create() as box:
        box.write_file("results.json", (directory / "results.json").read_bytes())
        check(box.run_code(_DRAW).error, None)
        drawn = {entry.name for entry in box.list_files("plots")}
        for name in drawn & {"latency.svg", "load.svg"}:
            (directory / name).write_bytes(box.read_file(f"plots/{name}"))
