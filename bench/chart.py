"""Draws the JSON of fleets.py."""

import argparse
import json
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from fleets import JAX, PYTORCH

GROUPS = {
    "PyTorch's loop": (["loop"], "#c4c4c4"),
    "PyTorch's best": (PYTORCH, "#7a7a7a"),
    "JAX's best": (JAX, "#e69f00"),
    "covey": (["covey"], "#0072b2"),
}


def best(result: dict, labels: list[str]) -> float:
    own = result["contestants"]
    return max((own[label]["median"] for label in labels if label in own), default=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    run = json.loads(args.json.read_text())
    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "covey", "font.size": 9})
    figure = Figure((8, 3), layout="constrained")
    axes, results = figure.subplots(), run["workloads"].values()
    for place, (label, (labels, colour)) in enumerate(GROUPS.items()):
        heights = [best(result, labels) / best(result, PYTORCH) for result in results]
        places = [i + 0.2 * (place - 1.5) for i in range(len(heights))]
        bars = axes.bar(places, heights, 0.19, label=label, color=colour)
        axes.bar_label(bars, [f"{height:.1f}" if height else "" for height in heights], fontsize=8)
    axes.set_xticks(range(len(results)), run["workloads"])
    axes.set(title=run["machine"], ylabel="Speed, with PyTorch's best as 1")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=len(GROUPS))
    figure.savefig(args.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
