"""Compares examples/control.py with ARS on Swimmer and HalfCheetah, for docs/benchmarks.md.

It takes about 45 minutes of one core. Each run's result is kept in
--out, so that a second call makes only those that are missing.
"""

import argparse
import hashlib
import json
import math
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from matplotlib.figure import Figure

import fwdgrad
import tables

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import control

POINTS = 50
METHODS = ("Noise-reuse ES", "ARS")


@dataclass(frozen=True)
class Task:
    name: str
    seeds: int
    target: float
    # At each of these numbers of steps, the policy is scored on 100 episodes.
    marks: tuple[int, ...]
    # The published step size, sigma, pairs and kept pairs of ARS.
    ars: tuple[float, float, int, int]

    def settings(self, method: str) -> control.Settings:
        own = control.SETTINGS.get(self.name, control.Settings())
        if method != "ARS":
            return own
        lr, sigma, pairs, kept = self.ars
        rule = fwdgrad.BestPairs(kept)
        es: fwdgrad.EstimatorOptions = {
            "population": pairs,
            "sigma": sigma,
            "rule": rule,
        }
        return control.Settings(1000, 1, lr, decay=math.inf, whiten=own.whiten, es=es)


TASKS = (
    Task("Swimmer-v5", 5, 325, (500_000,), (0.02, 0.01, 1, 1)),
    Task("HalfCheetah-v5", 3, 3400, (3_000_000, 4_000_000, 5_000_000), (0.02, 0.03, 32, 4)),
)


def run(task: Task, method: str, seed: int, folder: Path) -> dict[str, list[float]]:
    """Returns the curve, whose points are means of 5 episodes, and the score at each mark."""
    key = repr((task, method, task.settings(METHODS[0]), seed))
    path = folder / f"{task.name}-{hashlib.sha256(key.encode()).hexdigest()[:12]}.json"
    if not path.exists():
        torch.set_num_threads(1)
        found: dict[str, list[float]] = {"steps": [], "returns": [], "scores": []}
        training = control.train(task.name, task.settings(method), seed, workers=1)
        steps, policy = next(training)
        while len(found["scores"]) < len(task.marks):
            if steps >= len(found["steps"]) * task.marks[-1] / POINTS:
                found["steps"].append(steps)
                found["returns"].append(control.score(task.name, policy, episodes=5))
            within_budget = policy
            steps, policy = next(training)
            if steps > task.marks[len(found["scores"])]:
                found["scores"].append(control.score(task.name, within_budget, episodes=100))
        training.close()
        path.write_text(json.dumps(found))
    result: dict[str, list[float]] = json.loads(path.read_text())
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/control"))
    parser.add_argument("--jobs", type=int, default=2)
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(flags.jobs) as pool:
        jobs = {
            (task, method): [
                pool.submit(run, task, method, s, flags.out) for s in range(task.seeds)
            ]
            for task in TASKS
            for method in METHODS
        }

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    tables.print_header("Task", "Steps", *METHODS)
    for task, axes in zip(TASKS, figure.subplots(1, 2), strict=True):
        runs = [[job.result() for job in jobs[task, method]] for method in METHODS]
        for place, mark in enumerate(task.marks):
            scores = [[each["scores"][place] for each in of_method] for of_method in runs]
            tables.print_row(task.name, f"{mark:,}", *(tables.spread(each, 0) for each in scores))
        for method, of_method, colour in zip(METHODS, runs, ("C0", "C1"), strict=True):
            for seed, each in enumerate(of_method):
                millions = [steps / 1e6 for steps in each["steps"]]
                axes.plot(millions, each["returns"], colour, lw=1, label=None if seed else method)
        axes.axhline(task.target, color="grey", linestyle=":", label=f"A return of {task.target:,}")
        axes.set(title=task.name, xlabel="Millions of simulator steps", ylabel="Return")
        axes.legend(fontsize="small")
    figure.savefig(flags.out / "control.png", dpi=100)


if __name__ == "__main__":
    main()
