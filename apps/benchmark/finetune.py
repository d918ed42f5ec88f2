"""Compares the fine-tuning methods on pretrained models, and prints docs/finetuning.md's tables.

Losses come from runs of one thread each, side by side. Then each method's step is timed alone, on
two threads, and MeZO is charged the time of its authors' step. All of it takes two hours of one
core. Each run's result is kept in --out, so that a second call makes only those that are missing.
"""

import argparse
import hashlib
import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import tables
from fwdgrad._recipes import RECIPES

DISTILGPT2 = "distilbert/distilgpt2"
FACTORS = (0.5, 1, 2)
MEZO_STEPS = 1000
SEARCH_STEPS = {"fzoo": 75, "own-credit": 100, "head-bp": 30, "bp-last": 30, "bp": 30}
# These two go on at their default rates, which the search chose.
LONG_STEPS = {"own-credit": 300, "head-bp": 300}
OTHER_STEPS = {"mezo": 100, "own-credit": 100, "head-bp": 10}
REVIEW_SECONDS = 20

Result = dict[str, Any]


@dataclass(frozen=True)
class Task:
    name: str
    model: str
    text: Path
    lora: int = 0


class Runs:
    """Starts finetune_run.py, unless an earlier call has kept the result."""

    def __init__(self, folder: Path, jobs: int) -> None:
        self.folder = folder
        self.jobs = jobs

    def one(self, task: Task, kind: str, method: str, factor: float = 1, steps: int = 0) -> Result:
        rate = ""
        if kind != "cost":
            recipe = RECIPES[method]
            rate = f"{factor * (recipe.lora_rate if task.lora else recipe.rate):.3g}"
        key = repr((task.model, task.text.name, task.lora, kind, method, rate, steps))
        path = self.folder / f"{method}-{hashlib.sha256(key.encode()).hexdigest()[:12]}.json"
        if not path.exists():
            result = tables.run(
                [sys.executable, str(Path(__file__).with_name("finetune_run.py"))],
                **{"kind": kind, "model": task.model, "text": task.text, "lora": task.lora},
                **{"method": method, "factor": factor, "steps": steps},
                threads=2 if kind == "cost" else 1,
            )
            path.write_text(json.dumps({"key": key} | result))
        kept: Result = json.loads(path.read_text())
        return kept

    def searched(
        self, task: Task, kind: str, steps: dict[str, int], factors: tuple[float, ...] = FACTORS
    ) -> dict[str, list[Result]]:
        """Returns each method's results at each multiple of its default rate."""
        with ThreadPoolExecutor(self.jobs) as pool:
            started = {
                method: [pool.submit(self.one, task, kind, method, f, count) for f in factors]
                for method, count in steps.items()
            }
        return {method: [run.result() for run in runs] for method, runs in started.items()}

    def seconds(self, task: Task, method: str, steps: float) -> float:
        cost = self.one(task, "cost", "mezo-in-place" if method == "mezo" else method)
        return float(cost["first_seconds"] + (steps - 1) * cost["seconds"]) if steps else 0


def best(results: list[Result]) -> Result:
    return min(
        results, key=lambda result: math.inf if math.isnan(result["loss"]) else result["loss"]
    )


def by_rate(results: list[Result]) -> str:
    return "; ".join(f"{result['rate']:.2g}: {result['loss']:.3f}" for result in results)


def first_at_or_below(result: Result, loss: float) -> tuple[int, int] | None:
    """Returns the step and the passes of the first validation from which the loss stays there."""
    points = result["points"]
    for i, (step, passes, _) in enumerate(points):
        if all(later <= loss for _, _, later in points[i:]):
            return step, passes
    return None


def compare_on_plays(runs: Runs, task: Task) -> None:
    # MeZO sets the target for all the others, so its rates lie closer together.
    searched = runs.searched(task, "curve", {"mezo": MEZO_STEPS}, (0.7067, 1, 1.4134))
    searched |= runs.searched(task, "curve", SEARCH_STEPS)
    chosen = {method: best(results) for method, results in searched.items()}
    chosen |= {m: run for m, (run,) in runs.searched(task, "curve", LONG_STEPS, (1,)).items()}
    tables.print_header("Method", "Steps", "Loss at each rate")
    for method, results in searched.items():
        tables.print_row(method, results[0]["points"][-1][0], by_rate(results))

    target = chosen["mezo"]["loss"]
    allowed = runs.seconds(task, "mezo", MEZO_STEPS)
    tables.print_header("Method", f"Steps to {target:.3f}", "Passes", "Seconds", "MeZO's time over")
    for method, result in chosen.items():
        if reached := first_at_or_below(result, target):
            seconds = runs.seconds(task, method, reached[0])
            tables.print_row(method, *reached, f"{seconds:.1f}", f"{allowed / seconds:.0f}")
        else:
            tables.print_row(method, "not reached", "", "", "")

    tables.print_header("Backprop's steps", "Its loss", "head-bp's in ten times as many")
    guessed = {step: loss for step, _, loss in chosen["head-bp"]["points"]}
    for step, _, loss in chosen["bp"]["points"][1:]:
        if 10 * step in guessed:
            tables.print_row(step, f"{loss:.3f}", f"{guessed[10 * step]:.3f}")

    inference = runs.one(task, "cost", "inference")
    tables.print_header("Step", "Seconds", "Peak MiB", "Over inference", "Whole process, the same")
    for method in ("inference", "mezo-in-place", *searched):
        cost = runs.one(task, "cost", method)
        ratios = [f"{cost[key] / inference[key]:.2f}" for key in ("peak_mib", "process_mib")]
        tables.print_row(method, f"{cost['seconds']:.2f}", f"{cost['peak_mib']:.0f}", *ratios)
    plot_curves(runs, task, chosen)


def plot_curves(runs: Runs, task: Task, chosen: dict[str, Result]) -> None:
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    by_time, by_passes = figure.subplots(1, 2, sharey=True)
    for method, result in chosen.items():
        steps, passes, losses = zip(*result["points"][1:], strict=True)
        recipe = RECIPES[method]
        style = {"none": ".-", "head": ".-."}.get(recipe.backward_pass, ".:")
        by_time.plot([runs.seconds(task, method, s) for s in steps], losses, style)
        by_passes.plot(passes, losses, style, label=recipe.label)
    for axes in (by_time, by_passes):
        axes.axhline(chosen["mezo"]["loss"], color="grey", linewidth=0.5)
    by_time.set(
        xscale="log", xlabel="Seconds on two threads", ylabel="Held-out loss (nats a token)"
    )
    by_passes.set(xscale="log", xlabel="Forward passes")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(runs.folder / "finetuning.png", dpi=100)


def compare_defaults(runs: Runs, tasks: list[Task]) -> None:
    tables.print_header(
        "Task", "Start", *(f"{m}, {steps} steps" for m, steps in OTHER_STEPS.items())
    )
    for task in tasks:
        # LoRA has default rates of its own, which this search chose.
        searched = runs.searched(task, "loss", OTHER_STEPS, FACTORS if task.lora else (1,))
        start = runs.one(task, "loss", "mezo")["loss"]
        tables.print_row(task.name, f"{start:.3f}", *map(by_rate, searched.values()))


def compare_on_reviews(runs: Runs, task: Task) -> None:
    """Rates are chosen on reviews held out of the training set, and never on the test set."""
    methods = ("mezo", "fzoo", "own-credit", "head-bp")
    steps = {m: round(REVIEW_SECONDS * 100 / runs.seconds(task, m, 100)) for m in methods}
    tables.print_header("Method", f"Steps in {REVIEW_SECONDS} s", "Loss at each rate", "Accuracy")
    tables.print_row("none", 0, "", f"{runs.one(task, 'loss', 'mezo')['accuracy']:.1%}")
    for method, results in runs.searched(task, "loss", steps, (0.25, 1)).items():
        tables.print_row(
            method, steps[method], by_rate(results), f"{best(results)['accuracy']:.1%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="Tiny Shakespeare")
    parser.add_argument("--sst2", type=Path, required=True, help="has sst2.train.txt, sst2.dev.txt")
    parser.add_argument("--out", type=Path, default=Path("build/finetune"))
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    runs = Runs(arguments.out, arguments.jobs)
    plays = arguments.text
    reviews = arguments.out / "reviews.txt"
    lines = (arguments.sst2 / "sst2.train.txt").read_text(encoding="utf-8").splitlines(True)
    reviews.write_text("".join(line[2:] for line in lines), encoding="utf-8")

    compare_on_plays(runs, Task("distilgpt2", DISTILGPT2, plays))
    others = [
        Task("gpt2", "openai-community/gpt2", plays),
        Task("SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct", plays),
        Task("distilgpt2 on film reviews", DISTILGPT2, reviews),
        Task("distilgpt2 with LoRA", DISTILGPT2, plays, lora=8),
    ]
    compare_defaults(runs, others)
    compare_on_reviews(runs, Task("SST-2", DISTILGPT2, arguments.sst2))


if __name__ == "__main__":
    main()
