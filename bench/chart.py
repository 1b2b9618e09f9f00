"""Draw the results that `bench.race --json` saved: a bar for the median, a line for the spread."""

import argparse
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.contenders import CONTENDERS, Contender
from bench.results import Heat, Results
from bench.tables import number

# Text stays text, and the same results give the same file.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "stager", "font.size": 9}


def _colour(contender: Contender) -> str:
    if contender.software == "stager":
        return "#0969da"
    return "#8c959f" if contender.is_peer else "#d0d7de"


def _draw_heat(axes: Axes, heat: Heat) -> None:
    for row, who in enumerate(heat.runs):
        rate, rates = heat.rate(who), heat.rates(who)
        axes.barh(row, rate, height=0.7, color=_colour(CONTENDERS[who]))
        axes.hlines(row, min(rates), max(rates), color="#24292f", linewidth=0.8)
        label = number(rate) + heat.mark(who)
        axes.annotate(label, (max(rates), row), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(heat.runs)), [CONTENDERS[who].label for who in heat.runs])
    axes.set_title(f"{heat.workload} ({heat.unit})", loc="left", fontsize=10)
    axes.invert_yaxis()
    axes.margins(x=0.18)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results: Results, path: Path) -> None:
    heats = results.heats
    columns = min(2, len(heats))
    rows = -(-len(heats) // columns)
    caption = f"Longer is faster. Median and spread of {results.settings['rounds']} on loopback."
    if results.has_shorter_lists:
        caption += " * A shorter list."
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(4.5 * columns, 1.9 * rows + 0.3), layout="constrained")
        for index, heat in enumerate(heats, start=1):
            _draw_heat(figure.add_subplot(rows, columns, index), heat)
        figure.supxlabel(caption, fontsize=8, color="#57606a")
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("results", type=Path, metavar="RESULTS.json")
    parser.add_argument("chart", type=Path, metavar="CHART.svg")
    args = parser.parse_args()
    draw(Results.load(args.results), args.chart)
