"""Compares SNES with cma's diagonal CMA-ES and EvoTorch's SNES, for docs/benchmarks.md.

It needs the packages cma and evotorch, and takes about two minutes. Each method has its default
settings and one thread, and a generation's losses come from one product in float64.
"""

import argparse
import logging
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cma
import evotorch
import numpy as np
import torch
from evotorch.algorithms import SNES
from matplotlib.figure import Figure

import fwdgrad
import tables

SEEDS = 5
TARGET = 1e-8
MOST_EVALUATIONS = 100_000
TIMED_ROUNDS = 9
TIMED_GENERATIONS = {100: 300, 100_000: 10}

# It yields the losses of one generation after another.
Search = Iterator[torch.Tensor]


def curvatures(dimension: int) -> torch.Tensor:
    return torch.logspace(0, 6, dimension, dtype=torch.float64)


def ours(dimension: int, seed: int, path_weight: float | None = None) -> Search:
    weights = curvatures(dimension)
    x = torch.full_like(weights, 3)
    options: dict[str, Any] = {} if path_weight is None else {"path_weight": path_weight}
    optimizer = fwdgrad.optim.SNES([x], sigma=1.0, seed=seed, **options)
    while True:
        candidates = optimizer.ask()
        losses = candidates.dense().square() @ weights
        optimizer.tell(candidates, losses)
        yield losses


def diagonal_cma(dimension: int, seed: int) -> Search:
    weights = curvatures(dimension).numpy()
    # To cma, a seed of 0 means the time of day.
    options = {"CMA_diagonal": True, "seed": seed + 1, "verbose": -9}
    search = cma.CMAEvolutionStrategy(np.full(dimension, 3.0), 1.0, options)
    while True:
        candidates = search.ask()
        losses = np.square(candidates) @ weights
        search.tell(candidates, losses.tolist())
        yield torch.from_numpy(losses)


def evotorch_snes(dimension: int, seed: int) -> Search:
    weights = curvatures(dimension)
    problem = evotorch.Problem(
        "min",
        lambda candidates: candidates.square() @ weights,
        solution_length=dimension,
        dtype=torch.float64,
        seed=seed,
        vectorized=True,
    )
    search = SNES(problem, stdev_init=1.0, center_init=torch.full_like(weights, 3))
    while True:
        search.step()
        yield search.population.evals[:, 0]


METHODS: dict[str, Callable[[int, int], Search]] = {
    "fwdgrad's SNES": ours,
    "The same, with a path weight of 1": partial(ours, path_weight=1),
    "The same, with a path weight of 0": partial(ours, path_weight=0),
    "cma's diagonal CMA-ES": diagonal_cma,
    "EvoTorch's SNES": evotorch_snes,
}


def curve_of(search: Search) -> dict[int, float]:
    """Returns each generation's lowest loss, by the evaluations so far, up to the target."""
    curve, evaluations = {}, 0
    for losses in search:
        evaluations += len(losses)
        curve[evaluations] = float(losses.min())
        if curve[evaluations] <= TARGET or evaluations >= MOST_EVALUATIONS:
            break
    return curve


def microseconds_each(search: Search, generations: int) -> float:
    next(search)
    start = time.perf_counter()
    evaluations = sum(len(next(search)) for _ in range(generations))
    return 1e6 * (time.perf_counter() - start) / evaluations


def timings(dimension: int, generations: int) -> dict[str, float]:
    """The methods take turns, so that a change in the machine's load meets them all."""
    rounds = [
        {
            name: microseconds_each(make(dimension, seed), generations)
            for name, make in METHODS.items()
        }
        for seed in range(TIMED_ROUNDS)
    ]
    return {name: statistics.median(each[name] for each in rounds) for name in METHODS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/ellipsoid.png"))
    out = parser.parse_args().out
    out.parent.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="cma")

    times = [timings(*size_and_count) for size_and_count in TIMED_GENERATIONS.items()]
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    sizes = (f"µs for each, D = {dimension:,}" for dimension in TIMED_GENERATIONS)
    tables.print_header("Method", "Evaluations", *sizes)
    for number, (name, method) in enumerate(METHODS.items()):
        curves = [curve_of(method(100, seed)) for seed in range(SEEDS)]
        for seed, curve in enumerate(curves):
            label = None if seed else name
            axes.semilogy(list(curve), list(curve.values()), f"C{number}", lw=0.7, label=label)
        evaluations = tables.spread([max(curve) for curve in curves], 0)
        tables.print_row(name, evaluations, *(f"{each[name]:,.0f}" for each in times))
    axes.set(title="The ellipsoid in 100 dimensions", xlabel="Evaluations", ylabel="Loss")
    axes.legend(fontsize="small")
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    main()
