"""How a step's time and memory grow with each size, beside the growth of its arithmetic."""

import argparse
import sys
from pathlib import Path

from benchmarks.contenders import Trial
from benchmarks.step_time import Result, measure

BASE = {"group": 4, "prompt": 128, "completion": 16, "dataset": 1000}
TITLES = {
    "group": "Group size",
    "prompt": "Prompt tokens",
    "completion": "Completion tokens",
    "dataset": "Dataset rows",
}
FACTORS = (1, 3, 10)

Curves = dict[str, list[float]]


def ratios(results: list[Result]) -> Curves:
    values = {
        "arithmetic": [one.work.sampling_flop + one.work.learning_flop for one in results],
        "time": [one.step_seconds for one in results],
        "memory": [one.peak_gb for one in results],
    }
    return {name: [value / curve[0] for value in curve] for name, curve in values.items()}


def plot(by_size: dict[str, Curves], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.6), layout="constrained")
    panels = figure.subplots(1, len(by_size), sharey=True)
    for panel, (size, curves) in zip(panels, by_size.items(), strict=True):
        for (name, curve), style in zip(curves.items(), ("k--", "o-", "s-"), strict=True):
            panel.plot(FACTORS, curve, style, label=name, markersize=4)
        panel.set_xticks(FACTORS, [f"{factor}x" for factor in FACTORS])
        panel.set_xlabel(f"{TITLES[size]}, from {BASE[size]:,}")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="Multiple of the first point", ylim=(0, None))
    panels[-1].legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    options = parser.parse_args()

    def at(**changed: int) -> Result | None:
        return measure(Trial("steadyrl", "growth", options.model, "cpu", "float32", 3, sizes=BASE | changed))

    print(f"Sizes: {', '.join(BASE)}")
    by_size = {}
    for size, first in BASE.items():
        # The first point is measured anew for each size, since a machine's speed drifts.
        if None in (results := [at(**{size: first * factor}) for factor in FACTORS]):
            return 1
        by_size[size] = ratios(results)
        print(f"{FACTORS[-1]}x {size}: " + ", ".join(f"{name} {by[-1]:.1f}x" for name, by in by_size[size].items()))
    if options.plot:
        plot(by_size, options.plot)
    return 0


if __name__ == "__main__":
    sys.exit(main())
