"""The tables of compare.py for closures on ordinary models. Each says if its targets are met."""

import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from speed import Bench, quotients
from tables import METHODS, print_header, print_row, run, spread, verdict

BASELINE = [sys.executable, str(Path(__file__).with_name("model_baseline.py"))]
OURS = [sys.executable, str(Path(__file__).with_name("model_step.py"))]
BASELINE_METHODS = {"lean-es": "mezo", "fg-activation": "forward"}
MAX_ACTIVATION_PASSES = 2
MAX_CHEAP_TIME = 4


@dataclass(frozen=True)
class Row:
    model: str
    method: str
    rank: int = 0
    target: float | None = None  # The least speed-up.


ROWS = (
    Row("mlp", "fg", target=20),
    Row("mlp", "es", target=20),
    Row("cnn", "fg", target=2.5),
    Row("cnn", "es", rank=1, target=2),
    Row("transformer", "fg", target=2.5),
    Row("transformer", "es", rank=1, target=1.7),
    Row("transformer", "es"),
    Row("gpt2", "fg"),
    Row("gpt2", "es", rank=1),
    Row("llama", "fg"),
    Row("llama", "es", rank=1),
    Row("large", "lean-es", rank=1, target=6),
    Row("cnn", "fg-activation"),
    Row("transformer", "fg-activation"),
)


def compare_row(bench: Bench, row: Row) -> bool:
    theirs, ours, passes = [], [], []
    for _ in range(bench.rounds):
        flags = {"model": row.model, "threads": bench.threads}
        baseline = run(BASELINE, method=BASELINE_METHODS.get(row.method, row.method), **flags)
        step = run(OURS, method=row.method, rank=row.rank, **flags)
        theirs.append(max(baseline.values()))
        ours.append(step["milliseconds"])
        passes.append(step["milliseconds"] / step["population"] / baseline["forward"])

    ratios = quotients(theirs, ours)
    compared = [f"{median(theirs):.0f}", f"{median(ours):.0f}", spread(ratios)]
    met, target = True, ""
    if row.method == "fg-activation":
        compared[0] = compared[2] = ""
        met = median(passes) <= MAX_ACTIVATION_PASSES
        target = verdict(f"at most {MAX_ACTIVATION_PASSES} passes", met)
    elif row.target is not None:
        met = median(ratios) >= row.target
        target = verdict(f"{row.target:g}", met)
    method = f"{row.method}, rank {row.rank}" if row.rank else row.method
    print_row(row.model, method, *compared, f"{median(passes):.2f}", target)
    return met


def compare_models(bench: Bench) -> bool:
    names = ("PyTorch, ms", "fwdgrad, ms", "Ratio", "Passes a direction", "Target")
    print_header("Model", "Method", *names)
    met = [compare_row(bench, row) for row in ROWS]
    return all(met)


def compare_cheap(scale: list[str], rounds: int) -> bool:
    print_header("Method", "By hand, ms", "fwdgrad, ms", "Ratio", "Target")
    met = True
    for method in METHODS:
        runs = [run([*scale, "cheap"], method=method) for _ in range(rounds)]
        by_hand, ours = ([times[name] for times in runs] for name in ("by_hand", "milliseconds"))
        ratios = quotients(ours, by_hand)
        reached = median(ratios) <= MAX_CHEAP_TIME
        met &= reached
        target = verdict(f"at most {MAX_CHEAP_TIME}", reached)
        print_row(method.upper(), median(by_hand), median(ours), spread(ratios), target)
    return met
