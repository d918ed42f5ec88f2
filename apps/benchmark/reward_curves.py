"""Prints a table of the runs of rewards.py whose output is in FILES, and draws their curves."""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy

from tables import print_header, print_row

COLOURS = {"es": "tab:blue", "grpo": "tab:orange"}
SMOOTHED_STEPS = 4
Runs = dict[str, dict[str, list[dict[str, Any]]]]


def print_table(runs: Runs) -> None:
    print_header("Task", "Method", "Seeds", "Steps", "Held-out reward", "Text loss", "Peak, MiB")
    for task, methods in runs.items():
        for method, seeds in methods.items():
            ends = [run["curve"][-1] for run in seeds]
            median = {
                key: statistics.median(end[key] for end in ends)
                for key in ("step", "reward", "text_loss", "peak_mib")
            }
            rewards = [end["reward"] for end in ends]
            reward = f"{median['reward']:.2f} ({min(rewards):.2f} to {max(rewards):.2f})"
            cells = median["step"], reward, f"{median['text_loss']:.2f}", median["peak_mib"]
            print_row(task, method, len(seeds), *cells)


def draw(runs: Runs, path: Path) -> None:
    figure, panels = plt.subplots(1, len(runs), figsize=(4.5 * len(runs), 3.4), squeeze=False)
    for panel, (task, methods) in zip(panels[0], runs.items(), strict=True):
        for method, seeds in methods.items():
            for number, run in enumerate(seeds):
                steps = numpy.array(run["training"])
                windows = numpy.lib.stride_tricks.sliding_window_view(steps, SMOOTHED_STEPS, 0)
                label = None if number else method.upper()
                panel.plot(*windows.mean(2).T, color=COLOURS[method], alpha=0.7, label=label)
                for point in run["curve"]:
                    colour = COLOURS[method] if point["step"] else "grey"
                    panel.plot(point["seconds"], point["reward"], "o", color=colour)
        panel.set(title=task, xlabel="Seconds on one thread", ylabel="Reward", ylim=(0, 1))
        panel.legend(title="Lines: training\nDots: held out", loc="best", fontsize=8)
    figure.tight_layout()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE")
    parser.add_argument("--plot", type=Path, default=Path("rewards.png"))
    options = parser.parse_args()
    runs: Runs = defaultdict(lambda: defaultdict(list))
    for file in options.files:
        run = json.loads(file.read_text(encoding="utf-8"))
        runs[run["options"]["task"]][run["options"]["method"]].append(run)
    print_table(runs)
    draw(runs, options.plot)


if __name__ == "__main__":
    main()
