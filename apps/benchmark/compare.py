#!/usr/bin/env python3
"""Measures fwdgrad's speed beside pytorch_baseline.py, and its memory, as Markdown tables.

Each figure is a ratio between programs run one after the other, so run it on an idle machine.
It exits with 1 if a target is missed. The targets are for a CPU with two threads.
"""

import argparse
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
BASELINE = [sys.executable, str(HERE / "pytorch_baseline.py")]
METHODS = ("fg", "es")
MAX_MEMORY_GROWTH = 1.1


@dataclass(frozen=True)
class Case:
    width: int
    population: int
    steps: int
    targets: dict[str, float]  # The least speed-up, by backend.


CASES = (
    Case(width=1000, population=100, steps=5, targets={"fused": 15}),
    Case(width=100, population=100, steps=20, targets={"fused": 12, "torch": 1}),
    Case(width=20, population=10, steps=200, targets={"fused": 2}),
)


def run(program: list[str], **flags: object) -> dict[str, float]:
    """Runs a program that prints one JSON object."""
    command = program + [f"--{name}={value}" for name, value in flags.items()]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    figures: dict[str, float] = json.loads(result.stdout)
    return figures


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def compare_speed(ours: list[str], device: str, threads: int, rounds: int) -> bool:
    print_header("Width, S", "Method", "Backend", "PyTorch, ms", "fwdgrad, ms", "Ratio", "Target")
    met = True
    for case in CASES:
        steps = case.steps if device == "cpu" else 200
        shared = {"width": case.width, "population": case.population, "threads": threads}
        for method in METHODS:
            theirs: list[float] = []
            times: dict[str, list[float]] = {backend: [] for backend in case.targets}
            for _ in range(rounds):
                variants = run(BASELINE, method=method, device=device, steps=steps, **shared)
                theirs.append(min(variants.values()))
                for backend, samples in times.items():
                    flags = {"method": method, "device": device, "backend": backend}
                    samples.append(run(ours, steps=5 * steps, **flags, **shared)["milliseconds"])
            for backend, target in case.targets.items():
                ratios = [a / b for a, b in zip(theirs, times[backend], strict=True)]
                ratio = statistics.median(ratios)
                reached = ratio >= target or device != "cpu"
                met &= reached
                print_row(
                    f"{case.width}, {case.population}",
                    method.upper(),
                    backend,
                    f"{statistics.median(theirs):.2f}",
                    f"{statistics.median(times[backend]):.2f}",
                    f"{ratio:.1f} ({min(ratios):.1f} to {max(ratios):.1f})",
                    f"{target:g}{'' if reached else ', MISSED'}" if device == "cpu" else "",
                )
    return met


def compare_memory(ours: list[str], threads: int) -> bool:
    print_header("Method", "Backend", "S = 10, MiB", "S = 1000, MiB", "Ratio", "Target")
    met = True
    for backend in ("fused", "torch"):
        for method in METHODS:
            flags = {"method": method, "backend": backend, "width": 1000, "threads": threads}
            # As many members in all, since the heap takes a few chunks to settle.
            small = run(ours, population=10, steps=199, **flags)["peak_mib"]
            large = run(ours, population=1000, steps=1, **flags)["peak_mib"]
            reached = large / small < MAX_MEMORY_GROWTH
            met &= reached
            target = f"below {MAX_MEMORY_GROWTH}{'' if reached else ', MISSED'}"
            print_row(method.upper(), backend, small, large, f"{large / small:.2f}", target)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default=str(HERE.parents[1] / "build/apps/step_benchmark"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="pairs of runs behind each ratio")
    args = parser.parse_args()
    met = compare_speed([args.program], args.device, args.threads, args.rounds)
    if args.device == "cpu":
        met &= compare_memory([args.program], args.threads)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
