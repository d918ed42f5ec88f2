"""Compares the fine-tuning methods on pretrained models, and prints docs/benchmarks.md's tables.

`--part time` gives each method the same processor time on one thread, at a short and a long
context, and draws finetuning.png. That takes ten minutes. `--part steps` gives each a number of
steps, and searches the rates, which takes two hours of one core. Each run's result is kept in
--out, so that a second call makes only those that are missing.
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
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTORS = (0.5, 1, 2)
MEZO_STEPS = 1000
SEARCH_STEPS = {"fzoo": 75, "own-credit": 100, "head-bp": 30, "bp-last": 30, "bp": 30}
# These two go on at their default rates, which the search chose.
LONG_STEPS = {"own-credit": 300, "head-bp": 300}
OTHER_STEPS = {"mezo": 100, "own-credit": 100, "head-bp": 10}
# Backprop on LoRA keeps its default rate. On SST-2 it takes as many steps as MeZO.
LORA_CURVE_STEPS = 30
LORA_OTHER_STEPS = 10
REVIEW_SECONDS = 20
# Sequences in a batch, tokens in a sequence, and seconds of training.
SHAPES = ((4, 32, 20), (1, 1024, 30))
TIMED_METHODS = {
    "bp-lora": "Backprop on LoRA, checkpointed",
    "head-bp": "head-bp (backprop through the head)",
    "mezo": "MeZO (forward-only)",
}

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

    def run(self, **flags: object) -> Result:
        # A new default rate makes a new run.
        key = repr((flags, [(recipe.rate, recipe.lora_rate) for recipe in RECIPES.values()]))
        name = f"{flags['method']}-{hashlib.sha256(key.encode()).hexdigest()[:12]}.json"
        if not (path := self.folder / name).exists():
            program = [sys.executable, str(Path(__file__).with_name("finetune_run.py"))]
            path.write_text(json.dumps({"key": key} | tables.run(program, **flags)))
        kept: Result = json.loads(path.read_text())
        return kept

    def one(self, task: Task, kind: str, method: str, factor: float = 1, steps: int = 0) -> Result:
        return self.run(
            **{"kind": kind, "model": task.model, "text": task.text, "lora": task.lora},
            **{"method": method, "factor": factor, "steps": steps},
            threads=2 if kind == "cost" else 1,
        )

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


def compare_at_equal_time(runs: Runs, text: Path) -> None:
    tables.print_header(
        "Model, batch", "Method", "Rate", "Steps", "Seconds", "MiB", "Over inference", "Loss"
    )
    cases = {}
    for name, model in (("distilgpt2", DISTILGPT2), ("SmolLM2", SMOLLM2)):
        for batch_size, context, seconds in SHAPES:
            flags = {"model": model, "text": text, "batch-size": batch_size, "context": context}
            results = {
                method: runs.run(
                    **{"kind": "timed", "method": method, "threads": 1} | flags,
                    seconds=0 if method == "inference" else seconds,
                )
                for method in ("inference", *TIMED_METHODS)
            }
            shape = f"{batch_size} \N{MULTIPLICATION SIGN} {context:,}"
            cases[f"{name}\n{shape}"] = results
            for method, result in results.items():
                tables.print_row(
                    f"{name}, {shape}",
                    method,
                    "" if method == "inference" else f"{result['rate']:.2g}",
                    result["steps"],
                    f"{result['seconds']:.1f}",
                    f"{result['peak_mib']:.0f}",
                    f"{result['peak_mib'] / results['inference']['peak_mib']:.2f}",
                    f"{result['loss']:.3f}",
                )
    plot_equal_time(cases, runs.folder / "finetuning.png")


def plot_equal_time(cases: dict[str, dict[str, Result]], path: Path) -> None:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    gains, memories = figure.subplots(1, 2)
    for i, (method, label) in enumerate(TIMED_METHODS.items()):
        places = [case + 0.28 * (i - 1) for case in range(len(cases))]
        pairs = [(results[method], results["inference"]) for results in cases.values()]
        gain = [plain["loss"] - trained["loss"] for trained, plain in pairs]
        memory = [trained["peak_mib"] / plain["peak_mib"] for trained, plain in pairs]
        gains.bar_label(gains.bar(places, gain, 0.28, label=label), fmt="{:z.2f}", fontsize=8)
        memories.bar_label(memories.bar(places, memory, 0.28), fmt="%.2f", fontsize=8)
    gains.set(title="Fall in held-out loss, in about equal time", ylabel="Nats a token")
    memories.set(title="Peak memory", ylabel="Multiple of inference")
    memories.axhline(1, color="grey", linewidth=0.5)
    for axes in (gains, memories):
        axes.set_xticks(range(len(cases)), list(cases))
        axes.set_xlabel("Model, and sequences \N{MULTIPLICATION SIGN} tokens in a batch")
        axes.margins(y=0.08)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def compare_on_plays(runs: Runs, task: Task) -> None:
    # MeZO is the best known of these methods, so its rates lie closer together.
    searched = runs.searched(task, "curve", {"mezo": MEZO_STEPS}, (0.7067, 1, 1.4134))
    searched |= runs.searched(task, "curve", SEARCH_STEPS)
    searched |= runs.searched(task, "curve", {"bp-lora": LORA_CURVE_STEPS}, (1,))
    chosen = {method: best(results) for method, results in searched.items()}
    chosen |= {m: run for m, (run,) in runs.searched(task, "curve", LONG_STEPS, (1,)).items()}
    tables.print_header("Method", "Steps", "Loss at each rate", "Loss by step, at the best rate")
    for method, results in searched.items():
        curve = "; ".join(f"{step}: {loss:.3f}" for step, _, loss in chosen[method]["points"])
        tables.print_row(method, results[0]["points"][-1][0], by_rate(results), curve)

    inference = runs.one(task, "cost", "inference")
    tables.print_header("Step", "Seconds", "Peak MiB", "Over inference", "Whole process, the same")
    for method in ("inference", "mezo-in-place", *searched):
        cost = runs.one(task, "cost", method)
        ratios = [f"{cost[key] / inference[key]:.2f}" for key in ("peak_mib", "process_mib")]
        tables.print_row(method, f"{cost['seconds']:.2f}", f"{cost['peak_mib']:.0f}", *ratios)


def compare_defaults(runs: Runs, tasks: list[Task]) -> None:
    columns = OTHER_STEPS | {"bp-lora": LORA_OTHER_STEPS}
    tables.print_header("Task", "Start", *(f"{m}, {steps} steps" for m, steps in columns.items()))
    for task in tasks:
        # LoRA has default rates of its own, which this search chose.
        searched = runs.searched(task, "loss", OTHER_STEPS, FACTORS if task.lora else (1,))
        searched |= runs.searched(task, "loss", {"bp-lora": LORA_OTHER_STEPS}, (1,))
        start = runs.one(task, "loss", "mezo")["loss"]
        tables.print_row(task.name, f"{start:.3f}", *map(by_rate, searched.values()))


def compare_on_reviews(runs: Runs, task: Task) -> None:
    """Rates are chosen on reviews held out of the training set, and never on the test set."""
    methods = ("mezo", "fzoo", "own-credit", "head-bp")
    steps = {m: round(REVIEW_SECONDS * 100 / runs.seconds(task, m, 100)) for m in methods}
    tables.print_header("Method", f"Steps in {REVIEW_SECONDS} s", "Loss at each rate", "Accuracy")
    tables.print_row("none", 0, "", f"{runs.one(task, 'loss', 'mezo')['accuracy']:.1%}")
    searched = runs.searched(task, "loss", steps, (0.25, 1))
    steps["bp-lora"] = LORA_OTHER_STEPS
    searched |= runs.searched(task, "loss", {"bp-lora": LORA_OTHER_STEPS}, (1,))
    for method, results in searched.items():
        tables.print_row(
            method, steps[method], by_rate(results), f"{best(results)['accuracy']:.1%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="Tiny Shakespeare")
    parser.add_argument("--part", choices=("time", "steps"), default="time")
    parser.add_argument("--sst2", type=Path, help="has sst2.train.txt and sst2.dev.txt")
    parser.add_argument("--out", type=Path, default=Path("build/finetune"))
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.part == "steps" and not arguments.sst2:
        parser.error("--part steps needs --sst2")
    arguments.out.mkdir(parents=True, exist_ok=True)
    runs = Runs(arguments.out, arguments.jobs)
    plays = arguments.text
    if arguments.part == "time":
        compare_at_equal_time(runs, plays)
        return
    reviews = arguments.out / "reviews.txt"
    lines = (arguments.sst2 / "sst2.train.txt").read_text(encoding="utf-8").splitlines(True)
    reviews.write_text("".join(line[2:] for line in lines), encoding="utf-8")

    compare_on_plays(runs, Task("distilgpt2", DISTILGPT2, plays))
    others = [
        Task("gpt2", "openai-community/gpt2", plays),
        Task("SmolLM2-135M-Instruct", SMOLLM2, plays),
        Task("distilgpt2 on film reviews", DISTILGPT2, reviews),
        Task("distilgpt2 with LoRA", DISTILGPT2, plays, lora=8),
    ]
    compare_defaults(runs, others)
    compare_on_reviews(runs, Task("SST-2", DISTILGPT2, arguments.sst2))


if __name__ == "__main__":
    main()
