"""Compares examples/cma_es.cpp with the package cma, whose active update is turned off.

It needs cma and the built example, and takes under a minute. The problem, the start, sigma and the
target repeat those of the example. Both methods count the evaluations of whole generations.
"""

import argparse
import statistics
import subprocess
from pathlib import Path

import cma
import numpy as np

import tables

SEEDS = 11
DIMENSION = 20
TARGET = 1e-8
MOST_EVALUATIONS = 100_000
MOST_RATIO = 1.3


def evaluations_of_example(program: Path, seed: int) -> int:
    result = subprocess.run([program, str(seed)], capture_output=True, text=True, check=True)
    return int(result.stdout.split()[0])


def evaluations_of_cma(seed: int) -> int:
    curvatures = np.logspace(0, 6, DIMENSION)
    irregular = np.sin(np.arange(DIMENSION**2) ** 2).reshape(DIMENSION, DIMENSION)
    rotation, _ = np.linalg.qr(irregular)
    # To cma, a seed of 0 means the time of day.
    options = {"CMA_active": False, "seed": seed + 1, "verbose": -9}
    search = cma.CMAEvolutionStrategy(np.full(DIMENSION, 3.0), 1.0, options)
    evaluations = 0
    while evaluations < MOST_EVALUATIONS:
        candidates = search.ask()
        losses = np.square(np.array(candidates) @ rotation) @ curvatures
        evaluations += len(losses)
        if losses.min() <= TARGET:
            return evaluations
        search.tell(candidates, losses.tolist())
    raise RuntimeError(f"cma did not reach the target with the seed {seed}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--example", type=Path, default=Path("build/examples/cma_es"))
    program = parser.parse_args().example.resolve()

    ours: list[float] = [evaluations_of_example(program, seed) for seed in range(SEEDS)]
    theirs: list[float] = [evaluations_of_cma(seed) for seed in range(SEEDS)]
    tables.print_header("Method", "Evaluations")
    tables.print_row("examples/cma_es.cpp", tables.spread(ours, 0))
    tables.print_row(f"cma {cma.__version__}, with no active update", tables.spread(theirs, 0))
    ratio = statistics.median(ours) / statistics.median(theirs)
    target = tables.verdict(f"at most {MOST_RATIO}", ratio <= MOST_RATIO)
    print(f"\nThe ratio of the medians is {ratio:.2f}. Target: {target}.")


if __name__ == "__main__":
    main()
