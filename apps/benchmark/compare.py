#!/usr/bin/env python3
"""Measures fwdgrad's speed beside pytorch_baseline.py, and its memory, as Markdown tables.

Each figure is a ratio between programs run one after the other, so run it on an idle machine.
It exits with 1 if a target is missed. The targets are for a CPU with two threads.
"""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import any_model
import speed
from tables import METHODS, print_header, print_row, run, verdict

HERE = Path(__file__).resolve().parent
MAX_MEMORY_GROWTH = 1.1
MAX_LEAN_MEMORY = 1.25
MIN_LOW_RANK_THROUGHPUT = 0.75
PARTS = (
    "speed",
    "models",
    "breadth",
    "cheap",
    "growth",
    "networks",
    "python",
    "processes",
    "memory",
    "large",
    "unrolled",
    "low-rank",
)


def compare_memory(ours: list[str], threads: int) -> bool:
    """Memory grows until the population fills a chunk, which on the torch backend 10 do not."""
    names = ("S = 10, MiB", "S = 100, MiB", "S = 1000, MiB", "1000 over 100", "Target")
    print_header("Method", "Backend", *names)
    met = True
    for backend in ("fused", "torch"):
        for method in METHODS:
            flags = {"method": method, "backend": backend, "width": 1000, "threads": threads}
            # As many members in all, since the heap takes a few chunks to settle.
            least, small, large = (
                run(ours, population=size, steps=2000 // size - 1, **flags)["peak_mib"]
                for size in (10, 100, 1000)
            )
            reached = large / small < MAX_MEMORY_GROWTH
            met &= reached
            target = verdict(f"below {MAX_MEMORY_GROWTH}", reached)
            print_row(method.upper(), backend, least, small, large, f"{large / small:.2f}", target)
    return met


def compare_large(scale: list[str]) -> bool:
    print_header("Step", "Time, ms", "Peak, MiB", "Ratio", "Target")
    steps = {name: run([*scale, "large"], method=name) for name in ("inference", "lean-es", "adam")}
    ratios = {name: s["peak_mib"] / steps["inference"]["peak_mib"] for name, s in steps.items()}
    met = ratios["lean-es"] <= MAX_LEAN_MEMORY
    for name, step in steps.items():
        target = verdict(f"at most {MAX_LEAN_MEMORY}", met) if name == "lean-es" else ""
        print_row(name, step["milliseconds"], step["peak_mib"], f"{ratios[name]:.2f}", target)
    return met


def compare_unrolled(scale: list[str]) -> bool:
    print_header("Method", "10 steps, MiB", "1,000 steps, MiB", "Ratio", "Target")
    met = True
    for method in (*METHODS, "bp"):
        short, long = (
            run([*scale, "unrolled"], method=method, length=length)["peak_mib"]
            for length in (10, 1000)
        )
        reached = method == "bp" or long / short < MAX_MEMORY_GROWTH
        met &= reached
        target = "" if method == "bp" else verdict(f"below {MAX_MEMORY_GROWTH}", reached)
        print_row(method.upper(), short, long, f"{long / short:.2f}", target)
    return met


def compare_low_rank(scale: list[str], rounds: int) -> bool:
    print_header("Work", "Time, ms", "Share of inference's throughput", "Target")
    runs = [run([*scale, "low-rank"]) for _ in range(rounds)]
    met = True
    for work in ("inference", "evaluation", "estimate"):
        shares = [times["inference"] / times[work] for times in runs]
        share = statistics.median(shares)
        reached = work != "evaluation" or share >= MIN_LOW_RANK_THROUGHPUT
        met &= reached
        print_row(
            work,
            statistics.median(times[work] for times in runs),
            f"{share:.0%} ({min(shares):.0%} to {max(shares):.0%})",
            verdict(f"{MIN_LOW_RANK_THROUGHPUT:.0%}", reached) if work == "evaluation" else "",
        )
    return met


def run_breadth(threads: int) -> bool:
    """It needs transformers and PEFT, and so runs in a process of its own."""
    command = [sys.executable, str(HERE / "breadth.py"), f"--threads={threads}"]
    return subprocess.run(command, check=False).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default=str(HERE.parents[1] / "build/apps/step_benchmark"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, help="pairs of runs behind each ratio")
    parser.add_argument("--mpirun", default=str(HERE.parents[1] / ".env/build/bin/mpirun"))
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    args = parser.parse_args()
    scale = [str(Path(args.program).with_name("scale_benchmark")), f"--threads={args.threads}"]
    bench = speed.Bench(Path(args.program), args.threads, args.rounds)
    parts: dict[str, Callable[[], bool]] = {
        "speed": lambda: speed.compare_baseline(bench, args.device),
        "models": lambda: any_model.compare_models(bench),
        "breadth": lambda: run_breadth(args.threads),
        "cheap": lambda: any_model.compare_cheap(scale, args.rounds),
        "growth": lambda: speed.compare_growth(bench),
        "networks": lambda: speed.compare_networks(bench),
        "python": lambda: speed.compare_python(bench),
        "processes": lambda: speed.compare_processes(bench, args.mpirun),
        "memory": lambda: compare_memory([args.program], args.threads),
        "large": lambda: compare_large(scale),
        "unrolled": lambda: compare_unrolled(scale),
        "low-rank": lambda: compare_low_rank(scale, args.rounds),
    }
    met = [parts[name]() for name in args.only if name == "speed" or args.device == "cpu"]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
